"""Synthetic demand: a working day and an evening, a quieter weekend, drift, noise and bursts."""

import math

import numpy as np
import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.domain.units import DAY, HOUR, MINUTE, Floats, Instant
from gpuplan.history.demand import DEMAND_COLUMNS, demand_table
from gpuplan.history.jobs import to_times
from gpuplan.history.synthetic.dice import Dice

USUAL_PEAK = 0.85
BURST_SECONDS = 3 * MINUTE
BURST_CHANCE = 0.02


def synthetic_demand(
    settings: Settings, start: Instant, end: Instant, seed: int = 0, every_seconds: float | None = None
) -> pd.DataFrame:
    """Samples from `start` until before `end`, on the clock. Samples finer than a step also show bursts."""
    interval = float(every_seconds or settings.step_seconds)
    times = np.arange(math.ceil(start / interval), math.ceil(end / interval), dtype=np.float64) * interval
    tables = [demand_table([])]
    for service in settings.services:
        gpus = _gpus(service, times, f"{seed}/{service.name}", bursts=interval < settings.step_seconds)
        tables.append(
            pd.DataFrame({"time": to_times(pd.Series(times)), "service": service.name, "gpus": gpus})
        )
    return pd.concat(tables).astype(DEMAND_COLUMNS).sort_values("time", kind="stable", ignore_index=True)


def _gpus(service: ServiceSettings, times: Floats, seed: str, bursts: bool) -> Floats:
    drift = 0.05 * _smooth_noise(seed, times, 2 * DAY) + 0.07 * _smooth_noise(seed, times, 2 * HOUR)
    noise = Dice(seed, times.astype(np.int64)).lognormal("noise", 0.03)
    share = USUAL_PEAK * _season(service, times, seed) * np.exp(drift) * noise
    if bursts:
        dice = Dice(seed, (times // BURST_SECONDS).astype(np.int64))
        share *= 1 + dice.chance("burst", BURST_CHANCE) * 0.25 * dice.lognormal("burst size", 0.5)
    return (service.max_gpus * np.minimum(share, 1)).round(2)


def _season(service: ServiceSettings, times: Floats, seed: str) -> Floats:
    """From about 0.1 at night to 1 at the week's peak. Each service has habits of its own."""
    busiest, evening, night, weekend = Dice(seed, np.arange(4)).uniform("habits")
    local = to_times(pd.Series(times)).dt.tz_convert(service.time_zone).dt
    hours = (local.hour + local.minute / 60).to_numpy()

    def bump(centre: float, sharpness: float) -> Floats:
        return np.asarray(np.exp(sharpness * (np.cos((hours - centre) * math.tau / 24) - 1)))

    awake = np.maximum(bump(11 + 4 * busiest, 1.6), (0.3 + 0.5 * evening) * bump(20, 4))
    awake *= np.where(local.day_of_week >= 5, 0.3 + 0.4 * weekend, 1)
    floor = 0.05 + 0.1 * night
    return np.asarray(floor + (1 - floor) * awake)


def _smooth_noise(seed: str, times: Floats, seconds: float) -> Floats:
    knots, fraction = np.divmod(times / seconds, 1)
    left, right = (Dice(seed, knots.astype(np.int64) + side).normal(f"drift {seconds}") for side in (0, 1))
    return np.asarray(left + (right - left) * fraction)
