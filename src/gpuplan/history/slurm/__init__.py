"""Reading what Slurm prints. Nothing here runs a command."""
