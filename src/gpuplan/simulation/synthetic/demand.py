"""Synthetic services: their demand, and what they held before gpuplan planned for them.

Demand has a working day and an evening, a quieter weekend, drift, noise and bursts. The past holdings follow
a timetable, with now and then a launch.

Demand ignores holidays and announced events.
"""

import math

import numpy as np
import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.ingest.demand import DEMAND_COLUMNS, demand_table
from gpuplan.ingest.jobs import to_instants, to_times
from gpuplan.model.units import DAY, HOUR, MINUTE, Floats, Instant, Ints
from gpuplan.simulation.synthetic.rng import KeyedRng

USUAL_PEAK = 0.85
BURST_SECONDS = 3 * MINUTE
BURST_CHANCE = 0.02

MORNING_HOUR, NIGHT_SHARE = 6, 0.5
# For one day, a service is scaled by hand beyond its maximum, for a rush that does not come.
DAYS_BETWEEN_LAUNCHES, LAUNCH_SHARE = 14, 1.25


def synthetic_demand(
    settings: Settings, start: Instant, end: Instant, seed: int = 0, every_seconds: float | None = None
) -> pd.DataFrame:
    """Samples from `start` until before `end`, on the clock. Samples finer than a step also show bursts."""
    interval = float(every_seconds or settings.step_seconds)
    times = np.arange(math.ceil(start / interval), math.ceil(end / interval), dtype=np.float64) * interval
    tables = [demand_table([])]
    for service in settings.services:
        gpus = _gpus(service, times, f"{seed}/{service.name}", bursts=interval < settings.step_seconds)
        columns = {"time": to_times(pd.Series(times)), "service": service.name, "gpus": gpus}
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables).astype(DEMAND_COLUMNS).sort_values("time", kind="stable", ignore_index=True)


def _gpus(service: ServiceSettings, times: Floats, seed: str, bursts: bool) -> Floats:
    drift = 0.05 * _smooth_noise(seed, times, 2 * DAY) + 0.07 * _smooth_noise(seed, times, 2 * HOUR)
    noise = KeyedRng(seed, times.astype(np.int64)).lognormal("noise", 0.03)
    share = USUAL_PEAK * _season(service, times, seed) * np.exp(drift) * noise
    if bursts:
        rng = KeyedRng(seed, (times // BURST_SECONDS).astype(np.int64))
        share *= 1 + rng.chance("burst", BURST_CHANCE) * 0.25 * rng.lognormal("burst size", 0.5)
    return (service.max_gpus * np.minimum(share, 1)).round(2)


def _season(service: ServiceSettings, times: Floats, seed: str) -> Floats:
    """From about 0.1 at night to 1 at the week's peak. Each service has habits of its own."""
    busiest, evening, night, weekend = KeyedRng(seed, np.arange(4)).uniform("habits")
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
    keys = knots.astype(np.int64)
    left, right = (KeyedRng(seed, keys + side).normal(f"drift {seconds}") for side in (0, 1))
    return np.asarray(left + (right - left) * fraction)


def synthetic_holdings(settings: Settings, demand: pd.DataFrame) -> pd.DataFrame:
    """`time`, `service`, `gpus` and `floor`, for each step that has demand on record."""
    rows = []
    for service in settings.services:
        times = demand.loc[demand["service"] == service.name, "time"]
        steps = to_instants(times) // settings.step_seconds * settings.step_seconds
        for step, gpus in dict(zip(steps, timetabled_gpus(service, times), strict=True)).items():
            rows.append((step, service.name, gpus, service.min_gpus))
    return pd.DataFrame(rows, columns=["time", "service", "gpus", "floor"])


def timetabled_gpus(service: ServiceSettings, times: "pd.Series[pd.Timestamp]") -> Ints:
    night = times.dt.tz_convert(service.time_zone).dt.hour < MORNING_HOUR
    launch = to_instants(times) // DAY % DAYS_BETWEEN_LAUNCHES == 0
    share = np.select([night, launch], [NIGHT_SHARE, LAUNCH_SHARE], 1)
    replicas = np.ceil(share * service.max_gpus / service.replica_gpus).astype(np.int64)
    return np.asarray(np.maximum(replicas * service.replica_gpus, service.min_gpus))
