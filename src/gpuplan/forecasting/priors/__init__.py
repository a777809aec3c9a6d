"""Run times and memory from arithmetic, for jobs that describe themselves."""

from gpuplan.forecasting.priors.description import Description
from gpuplan.forecasting.priors.memory import fewest_gpus, training_memory_gb
from gpuplan.forecasting.priors.prior import Prior, prior_of

__all__ = ["Description", "Prior", "fewest_gpus", "prior_of", "training_memory_gb"]
