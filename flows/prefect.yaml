# For a Prefect server of your own; `gpuplan up` needs none of this. See docs/guides/prefect.md.
# The worker needs gpuplan installed, and the configuration at the path in GPUPLAN_CONFIG.
name: gpuplan

definitions:
  parameters: &parameters
    config: "{{ $GPUPLAN_CONFIG }}"
  work_pool: &work_pool
    name: gpuplan
  # For a configuration with `name: staging`, write installation:gpuplan-staging, and rename both deployments.
  tags: &tags ["installation:gpuplan"]
  # A run that comes due while the last is still going is dropped, not queued.
  concurrency_limit: &one_at_a_time
    limit: 1
    collision_strategy: CANCEL_NEW

deployments:
  - name: replan
    entrypoint: replan.py:replan
    schedules:
      # 90 seconds before each step of 30 minutes.
      - interval: 1800
        anchor_date: "2025-01-01T00:28:30Z"
        timezone: UTC
    parameters: *parameters
    work_pool: *work_pool
    tags: *tags
    concurrency_limit: *one_at_a_time

  - name: retrain
    entrypoint: retrain.py:retrain
    schedules:
      - cron: "0 0 * * *"
    parameters: *parameters
    work_pool: *work_pool
    tags: *tags
    concurrency_limit: *one_at_a_time
