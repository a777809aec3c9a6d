"""What each service must hold: an upper quantile of its demand, early enough to ramp and warm up."""

import math
from dataclasses import dataclass

import numpy as np

from gpuplan.config.services import ServiceSettings
from gpuplan.domain.forecasts import QUANTILE_LEVELS, DemandForecast
from gpuplan.domain.smoothing import smooth
from gpuplan.domain.units import MINUTE, Floats, Instant, Ints


@dataclass(frozen=True, slots=True, eq=False)
class Need:
    """`quantiles` and `floor` have a row for each step from the current one. No job may cut into `floor`."""

    service: ServiceSettings
    penalty: float
    quantiles: Floats
    floor: Ints
    comfort: int

    @property
    def firm(self) -> Ints:
        """What a job that cannot be stopped may not cut into."""
        return np.maximum(self.floor, self.service.unlent_gpus)


def need_of(service: ServiceSettings, forecast: DemandForecast, step_start: Instant, penalty: float) -> Need:
    step = forecast.step_seconds
    first = min(max(int((step_start + step / 2 - forecast.start) // step), 0), len(forecast.quantiles) - 1)
    warmup_steps = service.warmup_minutes * MINUTE / step

    def holding(level: float) -> Ints:
        return smooth(
            _ahead(forecast.quantile(level)[first:], math.ceil(warmup_steps)),
            min_gpus=service.min_gpus,
            max_gpus=service.max_gpus,
            swap_cap=service.swap_cap,
            replica_gpus=service.replica_gpus,
            swap_cost_steps=warmup_steps,
        )

    # One more GPU is worth holding while the chance of needing it, times the penalty, beats lending it.
    floor = holding(max(0.5, 1 - 1 / penalty))
    quantiles = np.minimum(forecast.quantiles[first:], service.max_gpus)
    if service.replica_gpus > 1:  # A job that takes one GPU of a replica's takes the use of them all.
        quantiles = np.ceil(quantiles / service.replica_gpus) * service.replica_gpus
    comfort = max(int(holding(QUANTILE_LEVELS[-1])[0]), service.unlent_gpus)
    return Need(service, penalty, quantiles, floor, comfort)


def _ahead(demand: Floats, steps: int) -> Floats:
    padded = np.pad(demand, (0, steps), mode="edge")
    return np.asarray(np.lib.stride_tricks.sliding_window_view(padded, steps + 1).max(axis=1))
