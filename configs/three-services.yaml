# A cluster for a synthetic replay: `python -m benchmarks.three_services`.
# Replicas span several GPUs and take ten minutes to warm up, and the services peak at different times.
nodes:
  - {name: node, count: 16, gpus: 8}
services:
  - {name: chat, priority: 10, replica_gpus: 4, min_gpus: 4, max_gpus: 32, swap_cap: 12, warmup_minutes: 10, served: 99.9%}
  - {name: code, priority: 5, replica_gpus: 2, min_gpus: 2, max_gpus: 16, swap_cap: 6, warmup_minutes: 10, time_zone: America/Los_Angeles}
  - {name: search, priority: 2, replica_gpus: 2, min_gpus: 2, max_gpus: 12, swap_cap: 4, warmup_minutes: 10, served: 99%, time_zone: Asia/Tokyo}
