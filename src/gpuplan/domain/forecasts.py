"""What the cycle is told about the future."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gpuplan.domain.survival import SurvivalCurve
from gpuplan.domain.units import Floats, Instant

QUANTILE_LEVELS = (0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.98, 0.995)


@dataclass(frozen=True, slots=True, eq=False)
class DemandForecast:
    """GPUs wanted by one service: a row for each step from `start`, a column for each of `QUANTILE_LEVELS`.

    A step's demand is the most that is wanted at any moment in it.
    """

    start: Instant
    step_seconds: float
    quantiles: Floats
    warning: str | None = None

    @classmethod
    def certain(
        cls, start: Instant, step_seconds: float, gpus: Floats, warning: str | None = None
    ) -> "DemandForecast":
        return cls(start, step_seconds, np.repeat(gpus[:, None], len(QUANTILE_LEVELS), axis=1), warning)

    def quantile(self, level: float) -> Floats:
        weights = [np.interp(level, QUANTILE_LEVELS, column) for column in np.eye(len(QUANTILE_LEVELS))]
        return self.quantiles @ np.array(weights)


@dataclass(frozen=True, slots=True)
class Forecasts:
    """A curve for every waiting and running job, by id, and a week of demand for every service, by name."""

    run_times: Mapping[str, SurvivalCurve]
    demand: Mapping[str, DemandForecast]
    warnings: tuple[str, ...] = ()
