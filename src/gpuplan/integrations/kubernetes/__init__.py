"""Kubernetes: the workloads that gpuplan queues, the services that it scales, and every other pod with a GPU.

`manager` is the way in. It reads objects into an `inventory`, makes a `snapshot` of that, and carries out a
cycle's `actions`. Only the modules in `workloads/` know the kinds of job.

| Stage | Modules |
|---|---|
| Reading objects | api, watches, inventory, nodes, node_constraints, devices, dra, spot |
| A workload as a job | job_specs, layout, attempts, recorded_attempts, and observed for other pods |
| Who holds each GPU, and who may take it | snapshot, free_gpus, holdings, pending, priorities |
| Changing the cluster | actions, gang, start_stop, moves, autoscalers, events, closures, release |
| `init` and `doctor` | discovery, checks, service_checks, priority_checks, rights |
"""
