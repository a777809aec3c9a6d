# Copy this to gpuplan.yaml and edit it. Only `nodes` is required.
# docs/reference/configuration.md lists every key.
version: 2

# The database, the models and the logs. A relative path lies beside this file.
state_dir: .gpuplan

# A plan has one column for each step, and each replan commits only the first.
step_minutes: 30

# Groups of identical nodes. These are named a100-0 to a100-3, and h100-0 and h100-1.
nodes:
  - {name: a100, count: 4, gpus: 8}
  - {name: h100, count: 2, gpus: 8, pool: h100}

# Optional. With these, estimates fit each type of GPU, and have a cost.
pools:
  - {name: default, gpu_type: A100, price: 1.5}
  - {name: h100, gpu_type: H100, price: 2.8}

# Real-time inference. Jobs borrow the GPUs that a service does not need.
services:
  - name: chat
    priority: 5              # A job's priority is 1 unless it says otherwise.
    min_gpus: 2
    max_gpus: 16
    swap_cap: 4              # GPUs gained plus GPUs given up, in one step.
    served: 99.5%            # The share of its demand to serve. Less is lent when it falls short.
    time_zone: Europe/Berlin # Its users' week follows this clock.
  - name: code
    pool: h100
    replica_gpus: 2          # It scales by whole replicas, each inside one node.
    warmup_minutes: 10
    min_gpus: 2
    max_gpus: 8
    swap_cap: 2

# The values from here on are the defaults.
planning:
  horizon_hours: 24
  half_life_hours: 12        # Work this far ahead is worth half.
  time_limit_seconds: 30     # For each replan's full solve.
  preempt_for_jobs: true     # A checkpointable job may be stopped for a more urgent one, and resumes later.
  max_stops_per_day: 4       # After this many stops for each day since its submission, no job displaces it.

schedule:
  replan_minutes: 30         # Left out, it follows step_minutes.
  retrain_hours: 24

# Both servers listen on 127.0.0.1 only.
prefect:
  port: 4200
mlflow:
  port: 5050

# The synthetic workload that the simulated cluster is fed.
simulation:
  seed: 0
  job_load: 0.95             # Jobs ask for this share of the GPUs that the services' peaks leave.
