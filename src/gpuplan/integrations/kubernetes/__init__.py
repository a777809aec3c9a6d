"""Kubernetes: the workloads that gpuplan queues, the Deployments that serve, and every other pod with a GPU.

A workload is a Job or a lone pod. Two modules know its kind:

- `workloads` reads it as a `JobSpec` and its attempts.
- `start_stop` starts it, suspends it and hands it back. A lone pod is only observed.

`manager` is the way in. It lists objects into an `inventory`, makes a `snapshot` of that, and carries out a
cycle's `actions`. `services` and `autoscalers` scale Deployments, and `kubectl_export` reads a user's file.
"""
