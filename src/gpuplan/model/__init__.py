"""The things that gpuplan plans with, and the rules that they obey. Nothing here does I/O.

A live cluster is a `Snapshot` of nodes, jobs and services. The optimizer turns a `Problem` into a `Plan`,
which `checker` holds to the rules and `score` values. All other code asks `eligibility` and `placement`
whether and where a job may start.
"""
