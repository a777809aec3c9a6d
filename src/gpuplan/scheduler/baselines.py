"""The simple policies that gpuplan is compared with. Each obeys the same rules, swap caps included.

`fifo`, `first_fit`, `shortest_first` and `backfill` keep every service at its peak, and differ only in the
order of jobs. `reactive` scales services on their present demand, and kills jobs to get GPUs back.
`night_window` lends a fixed number of GPUs for the same hours of every day. None of them weighs risk.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from zoneinfo import ZoneInfo

import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.model.forecasts import Forecasts
from gpuplan.model.jobs import Attempt, GpusByNode, JobSpec
from gpuplan.model.placement import block_for
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import HOUR, MINUTE, Instant
from gpuplan.scheduler.cluster_state import ClusterState, whole_replicas
from gpuplan.scheduler.parameters import DEFAULT_PARAMETERS, SchedulerParameters
from gpuplan.scheduler.state import Decision, Policy, SchedulerState


class _Turn(ClusterState):
    """The cluster in one call of a baseline, with what the baseline may look at."""

    def __init__(
        self,
        settings: Settings,
        snapshot: Snapshot,
        forecasts: Forecasts,
        state: SchedulerState,
        parameters: SchedulerParameters,
    ) -> None:
        self.step_start = settings.step_start(snapshot.time)
        swaps_spent = state.swaps_spent if state.step_start == self.step_start else {}
        super().__init__(settings, snapshot, swaps_spent, {}, parameters)
        self.settings, self.snapshot, self.services = settings, snapshot, settings.services
        self.forecasts, self.parameters = forecasts, parameters

    def scale_services(self, target: Callable[[ServiceSettings], int]) -> None:
        for scale in (self.shrink, self.grow):
            for service in self.services:
                scale(service, target(service))

    def reserve_peaks(self) -> None:
        """After a failure the swap cap slows a service's return. No job may take what it is still owed."""
        self.scale_services(lambda service: service.max_gpus)
        for service in self.services:
            owed = service.max_gpus - self.held(service)
            for node in self.nodes_to_grow_on(service) if owed > 0 else ():
                gpus = whole_replicas(service, min(owed, self.free[node]))
                self.free[node] -= gpus
                owed -= gpus

    def forecast_limit(self, job: JobSpec, age: float = 0.0) -> float:
        """The time limit that a careful user would have asked for."""
        return self.forecasts.run_times[job.id].quantile(self.parameters.limit_quantile, age)


def _policy(decide: Callable[[_Turn], None]) -> Policy:
    """Give a baseline the signature of the cycle."""

    def policy(
        settings: Settings,
        snapshot: Snapshot,
        forecasts: Forecasts,
        state: SchedulerState,
        parameters: SchedulerParameters = DEFAULT_PARAMETERS,
    ) -> Decision:
        decide(turn := _Turn(settings, snapshot, forecasts, state, parameters))
        after = replace(state, step_start=turn.step_start, swaps_spent=turn.swaps_spent())
        return Decision(turn.actions(), after)

    return policy


@_policy
def fifo(turn: _Turn) -> None:
    """Start jobs strictly in order of submission."""
    turn.reserve_peaks()
    for job in turn.snapshot.waiting:
        if turn.admission.allows(job, job.gpus) and not turn.try_to_start(job):
            break


@_policy
def first_fit(turn: _Turn) -> None:
    """Start jobs in order of submission, skipping those that are blocked."""
    turn.reserve_peaks()
    turn.start_what_fits(turn.snapshot.waiting)


@_policy
def shortest_first(turn: _Turn) -> None:
    """First fit, in order of forecast GPU time over priority."""
    turn.reserve_peaks()
    idle, curves = sum(turn.free.values()), turn.forecasts.run_times
    fitting = [job for job in turn.snapshot.waiting if job.gpus <= idle]
    fitting.sort(key=lambda job: job.gpus * curves[job.id].quantile(0.5) / job.priority)
    turn.start_what_fits(fitting)


@_policy
def backfill(turn: _Turn) -> None:
    """The first blocked job books nodes; later ones may pass it if their time limits cannot delay it."""
    turn.reserve_peaks()
    idle, now = sum(turn.free.values()), turn.snapshot.time
    booked: GpusByNode = {}
    due = math.inf
    no_room = set()
    for job in sorted(turn.snapshot.waiting, key=lambda job: -job.priority) if idle else ():
        if (booked and job.gpus > idle) or not turn.admission.allows(job, job.gpus):
            continue
        in_the_way = bool(booked) and now + (job.limit_seconds or turn.forecast_limit(job)) > due
        if (shape := (turn.shape_of(job), in_the_way)) in no_room:
            continue
        if block := turn.free_block(job, booked if in_the_way else ()):
            turn.start(job, block)
            idle -= job.gpus
            continue
        no_room.add(shape)
        if not booked:
            booked, due = _book(turn, job)


def _book(turn: _Turn, job: JobSpec) -> tuple[GpusByNode, Instant]:
    """The first block to come free if every running job lasts to its limit, and when."""

    def end_of(attempt: Attempt) -> Instant:
        age = turn.snapshot.time - attempt.started
        return attempt.started + (attempt.job.limit_seconds or turn.forecast_limit(attempt.job, age))

    room = dict(turn.free)
    for attempt in sorted(turn.outcome().running, key=end_of):
        room.update({node: room[node] + gpus for node, gpus in attempt.nodes.items()})
        if block := block_for(job, turn.admission.rules, room):
            return block, end_of(attempt)
    return {}, math.inf


@_policy
def reactive(turn: _Turn) -> None:
    """First fit on what is free. It reads only the current step of demand, and kills the youngest jobs."""

    def target(service: ServiceSettings) -> int:
        wanted = turn.forecasts.demand[service.name].quantiles[0, 0] / turn.parameters.reactive_utilization
        gpus = math.ceil(wanted / service.replica_gpus) * service.replica_gpus
        return min(max(gpus, service.min_gpus), service.max_gpus)

    turn.scale_services(target)
    owed = 0
    for service in turn.services:
        nodes = {node.name for node in turn.pools.get(service.pool, ())}
        for attempt in reversed(turn.snapshot.running):
            if not turn.can_grow(service, target(service)):
                break
            if attempt.job.id not in turn.stopped and not nodes.isdisjoint(attempt.nodes):
                turn.stop(attempt)
                turn.grow(service, target(service))
        owed += max(0, target(service) - turn.held(service))
    # While the swap cap holds a service back, a job started now would only be killed in the next step.
    if not owed:
        turn.start_what_fits(turn.snapshot.waiting)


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
    return _policy(partial(_lend_in_windows, windows))


def _lend_in_windows(windows: Mapping[str, LendingWindow], turn: _Turn) -> None:
    now = turn.snapshot.time
    left = {service.name: windows[service.name].seconds_left(service, now) for service in turn.services}

    def target(service: ServiceSettings) -> int:
        steps = max(0, (left[service.name] - service.warmup_minutes * MINUTE) // turn.settings.step_seconds)
        return max(windows[service.name].gpus, service.max_gpus - int(steps) * service.swap_cap)

    turn.scale_services(target)
    lent = sum(service.max_gpus - turn.held(service) for service in turn.services)
    owed = sum(max(0, target(service) - turn.held(service)) for service in turn.services)
    shuts = min((seconds for seconds in left.values() if seconds), default=0.0)

    def outlasts_window(job: JobSpec, age: float = 0.0) -> bool:
        return not shuts or turn.forecast_limit(job, age) - age > shuts

    idle = sum(turn.free.values()) - owed
    fitting = [job for job in turn.snapshot.waiting if job.gpus <= idle]
    leaving = [a for a in turn.snapshot.running if fitting and not outlasts_window(a.job, now - a.started)]
    unlent = idle + owed - lent + sum(attempt.gpus for attempt in leaving)
    for job in fitting:
        if job.gpus <= idle:
            stays = outlasts_window(job)
            if (job.gpus <= unlent or not stays) and turn.try_to_start(job):
                idle, unlent = idle - job.gpus, unlent - job.gpus * stays
