"""Run times and memory from arithmetic, for jobs that describe themselves."""

from gpuplan.forecasting.priors.description import Description
from gpuplan.forecasting.priors.prior import Prior, prior_of

__all__ = ["Description", "Prior", "prior_of"]
