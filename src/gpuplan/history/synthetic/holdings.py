"""What synthetic services held before gpuplan planned for them: a timetable, and now and then a launch."""

import numpy as np
import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.domain.units import DAY, Ints
from gpuplan.history.jobs import to_instants

MORNING_HOUR, NIGHT_SHARE = 6, 0.5
# For one day, a service is scaled by hand beyond its maximum, for a rush that does not come.
DAYS_BETWEEN_LAUNCHES, LAUNCH_SHARE = 14, 1.25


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
