"""Kubernetes: the workloads that gpuplan queues, the services that it scales, and every other pod with a GPU.

`manager` is the way in. It reads objects into an `inventory`, makes a `snapshot` of that, and carries out a
cycle's `actions`. Only the modules in `workloads/` know the kinds of job. docs/architecture.md has the rest.
"""
