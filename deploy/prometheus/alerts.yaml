# Example alerts. They expect the scrape job to be named gpuplan; see docs/guides/monitor.md.
groups:
  - name: gpuplan
    rules:
      - alert: GpuplanUnreachable
        expr: up{job="gpuplan"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: gpuplan's API does not answer, so no other alert of this group can fire.

      - alert: GpuplanPlannerSilent
        expr: gpuplan_planner_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The planner completes no cycles. See the output of `gpuplan up`.

      - alert: GpuplanCyclesFailing
        expr: gpuplan_failing_cycles > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Every cycle fails, so gpuplan starts no job. `gpuplan status` says why.

      - alert: GpuplanConfigurationBroken
        expr: gpuplan_configuration_valid == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The configuration cannot be used, so the last good one is in force. `gpuplan status` says why.

      - alert: GpuplanDatabaseDown
        expr: gpuplan_database_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The database cannot be read. `gpuplan status` says why.

      - alert: GpuplanWatchdogMissing
        expr: gpuplan_watchdog_up == 0 and ignoring (mode) gpuplan_mode{mode="apply"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Nothing would release held jobs if the planner died. Run `gpuplan watchdog`.

      - alert: GpuplanLeftPaused
        expr: gpuplan_mode{mode="paused"} == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Held jobs do not start while gpuplan is paused. Run `gpuplan resume` or `gpuplan release`.

      - alert: GpuplanSolvesStopped
        expr: gpuplan_solve_age_seconds > 3 * gpuplan_replan_interval_seconds
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Three full solves in a row are missing. See the replan flow in Prefect.

      - alert: GpuplanJobsFailToStart
        expr: gpuplan_jobs{state="backed_off"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Jobs were told to start, and did not. `gpuplan status` says why.

      - alert: GpuplanServiceSaturated
        expr: gpuplan_service_saturated == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} wants more GPUs than it holds."

      - alert: GpuplanServiceBelowFloor
        expr: gpuplan_service_placed_gpus < gpuplan_service_floor_gpus and gpuplan_service_applied == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The replicas of {{ $labels.service }} have fewer GPUs than its floor. See `gpuplan status`."

      - alert: GpuplanForecastAboveMaxGpus
        expr: gpuplan_service_highest_forecast_gpus > gpuplan_service_max_gpus
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The forecast demand of {{ $labels.service }} exceeds its max_gpus within the plan's horizon."

      - alert: GpuplanDemandUnknown
        expr: gpuplan_service_demand_known == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The demand of {{ $labels.service }} cannot be read, so it lends nothing."

      - alert: GpuplanRecurringJobWorsened
        expr: gpuplan_recurring_jobs_worsened > 0
        labels: {severity: info}
        annotations:
          summary: A recurring job's utilization or step time has worsened. `gpuplan report` names it.

      - alert: GpuplanBudgetProjectedOver
        expr: gpuplan_budget_projected > gpuplan_budget and gpuplan_budget_spent < gpuplan_budget
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "At this pace, team {{ $labels.team }} will exceed its budget for the month."

      - alert: GpuplanBudgetSpent
        expr: gpuplan_budget_spent >= gpuplan_budget
        labels: {severity: warning}
        annotations:
          summary: "Team {{ $labels.team }} has spent its budget for the month."

      - alert: GpuplanWebhookFailing
        expr: gpuplan_webhook_failures > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The webhook's messages are not being delivered. See logs/api.log in the state folder.
