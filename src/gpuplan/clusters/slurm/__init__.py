"""Slurm, through its own commands."""

from gpuplan.clusters.slurm.manager import Slurm, discover

__all__ = ["Slurm", "discover"]
