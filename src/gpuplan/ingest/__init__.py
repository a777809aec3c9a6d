"""Users' files, read into three validated tables: jobs, demand and utilization.

`sheets` turns any kind of file into a sheet of text, and `readers` turns a sheet into one of the tables.
Formats that belong to Slurm, Kubernetes or Prometheus are in `gpuplan.integrations`.
"""
