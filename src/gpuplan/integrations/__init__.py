"""All that knows Slurm, Kubernetes or Prometheus: one folder for each, with its export formats.

`interface` says what gpuplan needs from a cluster, and `real_cluster` joins the three into one.
"""
