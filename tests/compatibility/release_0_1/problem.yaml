# A synthetic problem that sets every key of version 1.
version: 1
step_minutes: 60
horizon_steps: 6
half_life_hours: 10
penalty: 6
pools:
  - {name: h100, speed: 2, gpu_memory_gb: 80, price: 4}
nodes:
  - {name: a, gpus: 8, pool: h100, island: east, cpus: 96, memory_gb: 1024}
  - {name: b, gpus: 8, pool: h100, island: east}
  - {name: c, gpus: 2, pool: h100, state: drained}
teams:
  - {name: vision, quota: 12, borrow: 4, share: 2, used: 900}
maintenance:
  - {name: firmware, start_step: 5, end_step: 6, nodes: [c]}
services:
  - name: chat
    priority: 3
    min_gpus: 2
    max_gpus: 4
    swap_cap: 2
    holding: [b/6, b/7]
    demand: [2, 2, 2, 4, 4, 2]
    pool: h100
    replica_gpus: 2
jobs:
  - {id: running, gpus: 2, hours: 1, holding: [a/0, a/1], checkpointable: true, lost_hours: 0.25}
  - id: train
    kind: training
    priority: 2
    gpus: 4
    hours: 4
    max_gpus: 8
    speedup: 1.5
    release_step: 1
    pools: [h100]
    nodes: [a, b]
    gpus_per_node: 4
    team: vision
    gpu_memory_gb: 70
    cpus: 16
    memory_gb: 128
    deadline_step: 5
    after: [running]
  - {id: too-big, gpus: 64, hours: 1}
