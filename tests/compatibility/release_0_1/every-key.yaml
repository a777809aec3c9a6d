# A synthetic configuration that sets every key of version 1, each to something other than its default.
version: 1
state_dir: /var/lib/gpuplan
step_minutes: 15
currency: EUR
nodes:
  - {name: a, names: [a-first, a-second], count: 2, gpus: 8, pool: serving, island: east, cpus: 96, memory_gb: 1024}
  - {name: b, count: 3, gpus: 4, pool: batch}
pools:
  - name: serving
    manager: kubernetes
    gpu_type: H100
    gpu_memory_gb: 94
    speed: 2
    price: 2.5
    earlier_prices: [{until: "2025-01-01T00:00:00Z", price: 3}]
  - {name: batch, manager: slurm}
billing: {time_zone: Europe/Berlin, headroom: cluster, lost_work: team}
services:
  - name: chat
    team: vision
    priority: 5
    min_gpus: 2
    max_gpus: 12
    swap_cap: 4
    pool: serving
    replica_gpus: 2
    warmup_minutes: 10
    served: 99%
    max_lent: 50%
    time_zone: America/New_York
    holidays: US-CA
    events: [{name: launch, start: "2025-03-04T00:00:00Z", end: "2025-03-05T00:00:00Z", factor: 2, gpus: 1}]
    deployment: inference/chat
    apply: true
    metrics:
      model: chat-8b
      labels: {cluster: east}
      query: sum(wanted_gpus)
      replica_concurrency: 32
      max_waiting: 6
      max_first_token_seconds: 2
    replica_requests_per_second: 20
    replica_tokens_per_second: 4000
teams:
  - {name: vision, quota: 8, borrow: 4, share: 2, accounts: [cv-lab], namespaces: [imaging], max_priority: 3}
queues:
  - {name: batch, apply: true, checkpointable: true}
maintenance:
  - {name: firmware, start: "2025-03-06T00:00:00Z", end: "2025-03-06T04:00:00Z", nodes: [b-0]}
slurm: {prefix: [sudo, -n], timeout_seconds: 10, start_grace_seconds: 90}
kubernetes: {kubeconfig: /var/lib/gpuplan/kubeconfig, context: east, start_grace_seconds: 120}
prometheus:
  url: https://prometheus.example.org
  token_env: PROMETHEUS_TOKEN
  window_seconds: 120
  dcgm_labels: {cluster: east}
database: {url: "postgresql://gpuplan@db.example.org:5432/gpuplan"}
web: {host: localhost, port: 8471}
planning: {horizon_hours: 12, half_life_hours: 6, time_limit_seconds: 5, lost_work_minutes: 15, usage_half_life_days: 14}
schedule: {replan_minutes: 10, retrain_hours: 12, poll_seconds: 5, watchdog_minutes: 2}
prefect: {url: "https://prefect.example.org/api", port: 4201}
mlflow: {url: "https://mlflow.example.org", port: 5051}
simulation: {seed: 7, job_load: 0.5}
