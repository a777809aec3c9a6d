"""Synthetic history. Each row depends only on its own time, so overlapping windows agree."""

from gpuplan.history.synthetic.demand import synthetic_demand
from gpuplan.history.synthetic.jobs import synthetic_jobs

__all__ = ["synthetic_demand", "synthetic_jobs"]
