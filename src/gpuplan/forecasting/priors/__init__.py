"""Run times and memory from arithmetic, for jobs that describe themselves."""

from gpuplan.forecasting.priors.description import Description
from gpuplan.forecasting.priors.memory import needed_memory_gb
from gpuplan.forecasting.priors.prior import Prior, prior_of
from gpuplan.forecasting.priors.sizing import fewest_gpus, gpu_memory_gb, smallest_size

__all__ = [
    "Description",
    "Prior",
    "fewest_gpus",
    "gpu_memory_gb",
    "needed_memory_gb",
    "prior_of",
    "smallest_size",
]
