# A synthetic problem that uses every optional rule: gpuplan plan configs/rules.yaml
# docs/reference/problem-file.md explains each field.
step_minutes: 60
horizon_steps: 12

pools:
  - {name: h100, speed: 2, gpu_memory_gb: 80, price: 4}
  - {name: l40, gpu_memory_gb: 48, price: 1}

nodes:
  - {name: h-0, gpus: 8, pool: h100, island: east, cpus: 96, memory_gb: 1024}
  - {name: h-1, gpus: 8, pool: h100, island: east, cpus: 96, memory_gb: 1024}
  - {name: h-2, gpus: 8, pool: h100, island: west, cpus: 96, memory_gb: 1024}
  - {name: l-0, gpus: 8, pool: l40, cpus: 32, memory_gb: 256}
  - {name: l-1, gpus: 4, pool: l40, state: drained}

teams:
  - {name: vision, quota: 12, borrow: 4, used: 900}
  - {name: speech, quota: 8, borrow: 8, used: 300}

maintenance:
  - {name: firmware, start_step: 6, end_step: 8, nodes: [h-2]}

services:
  - name: chat
    pool: l40
    replica_gpus: 2
    priority: 3
    min_gpus: 2
    max_gpus: 8
    swap_cap: 4
    holding: [l-0/6, l-0/7]
    demand: [2, 2, 2, 4, 8, 8, 8, 6, 4, 2, 2, 2]

jobs:
  # Running. Only `sweep` may be stopped.
  - {id: sweep, team: vision, gpus: 4, hours: 20, holding: [l-0/0, l-0/1, l-0/2, l-0/3], checkpointable: true, lost_hours: 0.25}
  - {id: export, team: speech, gpus: 1, hours: 3, holding: [l-1/0]}
  # A pipeline with a deadline. Training takes four GPUs on each of two nodes.
  - {id: tokenize, team: speech, gpus: 1, hours: 2, cpus: 64, memory_gb: 512}
  - {id: train, team: speech, gpus: 8, gpus_per_node: 4, hours: 8, gpu_memory_gb: 70, after: [tokenize]}
  - {id: evaluate, team: speech, gpus: 3, hours: 2, after: [train], deadline_step: 7}
  - {id: finetune, team: vision, gpus: 6, hours: 10, priority: 2, pools: [h100]}
  - {id: burn-in, gpus: 8, hours: 4, nodes: [h-2], release_step: 5}
