"""The simulated cluster, its synthetic workload, and the replays and size sweeps that run on it."""
