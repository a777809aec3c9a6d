"""Slurm, observed and steered through its own commands, and the exports of `sacct`."""
