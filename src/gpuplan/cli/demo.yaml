# The demo's cluster. It is simulated, and its jobs and demand are synthetic.
state_dir: state
nodes:
  - {name: node, count: 4, gpus: 8}
pools:
  - {gpu_type: A100, price: 1.5}
services:
  - {name: chat, team: product, priority: 5, min_gpus: 1, max_gpus: 12, swap_cap: 4, warmup_minutes: 2}
planning:
  time_limit_seconds: 4
