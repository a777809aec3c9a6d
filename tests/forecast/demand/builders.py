import numpy as np
import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.ingest.jobs import to_times
from gpuplan.model.units import HOUR, WEEK
from gpuplan.simulation.synthetic.demand import synthetic_demand

STEP = HOUR / 2


def at(time):
    return pd.Timestamp(time).timestamp()


MONDAY = at("2026-03-02T00:00Z")


def chat(**settings):
    return ServiceSettings(**{"name": "chat", "max_gpus": 40, "swap_cap": 10} | settings)


def table(times, gpus):
    return pd.DataFrame({"time": to_times(pd.Series(times)), "service": "chat", "gpus": gpus})


def office_hours(until, weeks=4, zone="UTC", every=HOUR):
    """20 GPUs from 09:00 to 17:00 on weekdays, and otherwise 4."""
    times = np.arange(until - weeks * WEEK, until, every)
    local = to_times(pd.Series(times)).dt.tz_convert(zone).dt
    return table(times, np.where(local.hour.between(9, 16) & (local.day_of_week < 5), 20.0, 4.0))


def synthetic(start, end, every_seconds=None):
    settings = Settings(nodes=[{"name": "node", "count": 8, "gpus": 8}], services=[chat()])
    return synthetic_demand(settings, start, end, every_seconds=every_seconds)


def quantile_at(forecast, time, level=0.5):
    return forecast.quantile(level)[int((time - forecast.start) // forecast.step_seconds)]
