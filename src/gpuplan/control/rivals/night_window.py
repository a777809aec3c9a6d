"""A rival that lends a fixed number of GPUs for the same hours of every day."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.control.memory import Memory
from gpuplan.control.policy import Decision
from gpuplan.control.rivals.reserved import LIMIT_QUANTILE
from gpuplan.control.rivals.scaling import decide, scale_services
from gpuplan.domain.forecasts import Forecasts
from gpuplan.domain.snapshot import Snapshot
from gpuplan.domain.units import HOUR, MINUTE

COVERED_QUANTILE = 0.95


@dataclass(frozen=True, slots=True)
class Window:
    """From `opens` o'clock in the service's time zone, and for `hours`, it keeps only `gpus`."""

    opens: int
    hours: int
    gpus: int


def best_window(service: ServiceSettings, demand: pd.DataFrame) -> Window:
    """The window that would have lent the most GPU-hours while covering each of its hours' usual demand."""
    own = demand[demand["service"] == service.name]
    by_hour = own["gpus"].groupby(own["time"].dt.tz_convert(service.time_zone).dt.hour)
    usual = by_hour.quantile(COVERED_QUANTILE).reindex(range(24), fill_value=service.max_gpus).tolist() * 2

    def window(opens: int, hours: int) -> Window:
        gpus = math.ceil(max(usual[opens : opens + hours]) / service.replica_gpus) * service.replica_gpus
        return Window(opens, hours, min(max(gpus, service.min_gpus, service.unlent_gpus), service.max_gpus))

    windows = [window(opens, hours) for opens in range(24) for hours in range(1, 24)]
    return max(windows, key=lambda window: window.hours * (service.max_gpus - window.gpus))


@dataclass(frozen=True, slots=True)
class NightWindow:
    """First fit. A job may borrow only if forecast to end in the window. Services ramp up before it shuts."""

    windows: Mapping[str, Window]

    def __call__(
        self, settings: Settings, snapshot: Snapshot, forecasts: Forecasts, memory: Memory
    ) -> Decision:
        left = {service.name: self._seconds_left(service, snapshot) for service in settings.services}

        def target(service: ServiceSettings) -> int:
            steps = max(0, (left[service.name] - service.warmup_minutes * MINUTE) // settings.step_seconds)
            return max(self.windows[service.name].gpus, service.max_gpus - int(steps) * service.swap_cap)

        ledger = scale_services(settings, snapshot, memory, target)
        lent = sum(service.max_gpus - ledger.held(service) for service in settings.services)
        owed = sum(max(0, target(service) - ledger.held(service)) for service in settings.services)
        shuts = min((seconds for seconds in left.values() if seconds), default=0.0)

        def outlasts_window(job_id: str, age: float = 0.0) -> bool:
            return not shuts or forecasts.run_times[job_id].quantile(LIMIT_QUANTILE, age) - age > shuts

        idle = sum(ledger.free.values()) - owed
        fitting = [job for job in snapshot.waiting if job.gpus <= idle]
        leaving = [
            a
            for a in snapshot.running
            if fitting and not outlasts_window(a.job.id, snapshot.time - a.started)
        ]
        unlent = idle + owed - lent + sum(attempt.gpus for attempt in leaving)
        for job in fitting:
            if job.gpus <= idle:
                stays = outlasts_window(job.id)
                if (job.gpus <= unlent or not stays) and ledger.try_to_start(job):
                    idle, unlent = idle - job.gpus, unlent - job.gpus * stays
        return decide(settings, snapshot, memory, ledger)

    def _seconds_left(self, service: ServiceSettings, snapshot: Snapshot) -> float:
        window, local = (
            self.windows[service.name],
            datetime.fromtimestamp(snapshot.time, ZoneInfo(service.time_zone)),
        )
        since_opening = (local.hour - window.opens) % 24 * HOUR + local.minute * MINUTE + local.second
        return max(0.0, window.hours * HOUR - since_opening)
