"""A recorded workload, run on a simulated clock."""
