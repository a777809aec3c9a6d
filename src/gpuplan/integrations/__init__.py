"""All that knows Slurm, Kubernetes or Prometheus: one folder for each, with its export formats.

`interface` says what gpuplan needs from a cluster, and `real_cluster` joins the three into one. `exports`
picks the reader for a user's file, and `first_config` writes the settings of a cluster that it discovers.
"""
