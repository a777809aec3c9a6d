# A synthetic problem. The service needs 2 of 8 GPUs for two hours, so the job can borrow the rest until then.
step_minutes: 60
horizon_steps: 4
nodes:
  - {name: node-0, gpus: 8}
services:
  - {name: chat, min_gpus: 1, max_gpus: 6, swap_cap: 4, holding: [node-0/6, node-0/7], demand: [2, 2, 6, 6]}
jobs:
  - {id: night, kind: training, gpus: 4, hours: 2}
