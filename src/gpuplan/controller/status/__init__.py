"""The status of an installation, read from its database, switch and heartbeats, never from the cluster.

`source` opens the stored state. `overview`, `dashboard` and `shadow` read it into the models in `views`,
which `terminal` prints and `gpuplan.web` serves.
"""
