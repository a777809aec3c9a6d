"""The baseline that lends a fixed number of GPUs for the same hours of every day."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from zoneinfo import ZoneInfo

import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.model.jobs import JobSpec
from gpuplan.model.units import HOUR, MINUTE, Instant
from gpuplan.scheduler.baselines.turn import Turn, baseline
from gpuplan.scheduler.parameters import DEFAULT_PARAMETERS, SchedulerParameters
from gpuplan.scheduler.state import Policy


@dataclass(frozen=True, slots=True)
class LendingWindow:
    """The hours of each day in which a service lends.

    From `opens` o'clock in the service's time zone, and for `hours`, it keeps only `gpus`.
    """

    opens: int
    hours: int
    gpus: int

    def seconds_left(self, service: ServiceSettings, now: Instant) -> float:
        local = datetime.fromtimestamp(now, ZoneInfo(service.time_zone))
        since_opening = (local.hour - self.opens) % 24 * HOUR + local.minute * MINUTE + local.second
        return max(0.0, self.hours * HOUR - since_opening)


def best_window(
    service: ServiceSettings, demand: pd.DataFrame, parameters: SchedulerParameters = DEFAULT_PARAMETERS
) -> LendingWindow:
    """The window that would have lent the most GPU-hours while covering each of its hours' usual demand."""
    own = demand[demand["service"] == service.name]
    by_hour = own["gpus"].groupby(own["time"].dt.tz_convert(service.time_zone).dt.hour)
    covered = by_hour.quantile(parameters.night_window_quantile)
    usual = covered.reindex(range(24), fill_value=service.max_gpus).tolist() * 2
    least = max(service.min_gpus, service.unlent_gpus)

    def window(opens: int, hours: int) -> LendingWindow:
        gpus = math.ceil(max(usual[opens : opens + hours]) / service.replica_gpus) * service.replica_gpus
        return LendingWindow(opens, hours, min(max(gpus, least), service.max_gpus))

    windows = [window(opens, hours) for opens in range(24) for hours in range(1, 24)]
    return max(windows, key=lambda window: window.hours * (service.max_gpus - window.gpus))


def night_window(windows: Mapping[str, LendingWindow]) -> Policy:
    """First fit. A job may borrow only if forecast to end in the window. Services ramp up before it shuts."""
    return baseline(partial(_lend_in_windows, windows))


def _lend_in_windows(windows: Mapping[str, LendingWindow], turn: Turn) -> None:
    now = turn.snapshot.time
    left = {service.name: windows[service.name].seconds_left(service, now) for service in turn.services}

    def target(service: ServiceSettings) -> int:
        steps = max(0, (left[service.name] - service.warmup_minutes * MINUTE) // turn.settings.step_seconds)
        return max(windows[service.name].gpus, service.max_gpus - int(steps) * service.swap_cap)

    turn.scale_services(target)
    small = turn.few_enough(turn.snapshot.waiting)
    for pool in turn.pools if small else ():
        services = [service for service in turn.services if service.pool == pool]
        lent = sum(service.max_gpus - turn.held(service) for service in services)
        owed = sum(max(0, target(service) - turn.held(service)) for service in services)
        shuts = min(filter(None, (left[service.name] for service in services)), default=0.0)
        jobs = [job for job in small if job.may_use(pool) and job.id not in turn.started]
        _lend_in_pool(turn, pool, jobs, lent, owed, shuts)


def _lend_in_pool(turn: Turn, pool: str, jobs: Sequence[JobSpec], lent: int, owed: int, shuts: float) -> None:
    """Its services have `lent` GPUs, and are `owed` some back. Their first window `shuts` in that long."""

    def outlasts_window(job: JobSpec, age: float = 0.0) -> bool:
        return not shuts or turn.forecast_limit(job, age) - age > shuts

    now, idle = turn.snapshot.time, turn.free_in(pool) - owed
    if not (fitting := [job for job in jobs if job.gpus <= idle]):
        return
    elsewhere = turn.nodes_in(turn.pools.keys() - {pool})
    running = (attempt for attempt in turn.snapshot.running if elsewhere.isdisjoint(attempt.nodes))
    unlent = idle + owed - lent + sum(a.gpus for a in running if not outlasts_window(a.job, now - a.started))
    no_room = set()
    for job in fitting:
        if job.gpus > idle or not turn.admission.allows(job, job.gpus) or turn.shape_of(job) in no_room:
            continue
        if (stays := outlasts_window(job)) and job.gpus > unlent:
            continue
        if block := turn.free_block(job, elsewhere):
            turn.start(job, block)
            idle, unlent = idle - job.gpus, unlent - job.gpus * stays
        else:
            no_room.add(turn.shape_of(job))
