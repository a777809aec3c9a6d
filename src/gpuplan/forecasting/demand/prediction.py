"""A week of demand for one service, made afresh from the latest samples."""

import math

import numpy as np
import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.domain.forecasts import DemandForecast
from gpuplan.domain.units import DAY, WEEK, Floats, Instant, iso
from gpuplan.forecasting.demand.calendar import announced
from gpuplan.forecasting.demand.model import DemandModel
from gpuplan.forecasting.demand.outlook import Past
from gpuplan.forecasting.demand.series import Series, known_series

LEAST_DAYS_SEEN = 5


def forecast(
    model: DemandModel | None,
    samples: pd.DataFrame,
    service: ServiceSettings,
    now: Instant,
    step_seconds: float,
) -> DemandForecast:
    """Without a model the profile answers alone. Without fit samples the service keeps its peak."""
    steps = now - now % step_seconds + np.arange(math.ceil(WEEK / step_seconds)) * step_seconds
    series = known_series(samples, service.name, now, step_seconds)
    if series is None or not _covers_a_week(series):
        return _peak(service, steps, step_seconds, "has less than a week of demand history")
    if series.stale:
        return _peak(
            service, steps, step_seconds, f"has had no demand sample since {iso(series.last_sample)}"
        )
    outlook = Past(series, service, now).outlook(len(series.gpus))
    by_period = (model or DemandModel()).quantiles(service.name, outlook)
    ahead = series.position(steps).astype(np.int64) - len(series.gpus)
    factor, added = announced(service.events, steps, step_seconds)
    quantiles = by_period[np.maximum(ahead, 0)] * factor[:, None] + added[:, None]
    # A sample that is taken less often than every step may already tell the first steps.
    quantiles[ahead < 0] = series.at(steps[ahead < 0])[:, None]
    unseen = np.isnan(quantiles)
    warning = f"{service.name} has no demand history at some times of day, and keeps its peak then."
    quantiles = np.where(unseen, service.max_gpus, quantiles.round(6))
    return DemandForecast(float(steps[0]), step_seconds, quantiles, warning if unseen.any() else None)


def _covers_a_week(series: Series) -> bool:
    """Until a week has passed, the busiest day may be one that was never seen."""
    seen = int(np.count_nonzero(~np.isnan(series.gpus))) * series.period
    return len(series.gpus) * series.period >= WEEK and seen >= LEAST_DAYS_SEEN * DAY


def _peak(service: ServiceSettings, steps: Floats, step_seconds: float, reason: str) -> DemandForecast:
    gpus = np.full(len(steps), float(service.max_gpus))
    warning = f"{service.name} {reason}, so it keeps its peak of {service.max_gpus} GPUs."
    return DemandForecast.certain(float(steps[0]), step_seconds, gpus, warning)
