"""The simple policies that gpuplan is compared with. Each obeys the same rules, swap caps included.

`fifo`, `first_fit`, `shortest_first` and `backfill` keep every service at its peak, and differ only in the
order of jobs. `reactive` scales services on their present demand, and kills jobs to get GPUs back.
`NightWindow` lends a fixed number of GPUs for the same hours of every day. None of them weighs risk.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from zoneinfo import ZoneInfo

import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.model.forecasts import Forecasts
from gpuplan.model.jobs import GpusByNode, JobSpec
from gpuplan.model.placement import find_block
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import HOUR, MINUTE, Instant
from gpuplan.scheduler.cluster_state import ClusterState, whole_replicas
from gpuplan.scheduler.parameters import DEFAULT_PARAMETERS, SchedulerParameters
from gpuplan.scheduler.state import Decision, SchedulerState


def fifo(
    settings: Settings,
    snapshot: Snapshot,
    forecasts: Forecasts,
    state: SchedulerState,
    parameters: SchedulerParameters = DEFAULT_PARAMETERS,
) -> Decision:
    """Start jobs strictly in order of submission."""
    cluster = _beside_peaks(settings, snapshot, state, parameters)
    for job in snapshot.waiting:
        if cluster.admission.allows(job, job.gpus) and not cluster.try_to_start(job):
            break
    return _decide(settings, snapshot, state, cluster)


def first_fit(
    settings: Settings,
    snapshot: Snapshot,
    forecasts: Forecasts,
    state: SchedulerState,
    parameters: SchedulerParameters = DEFAULT_PARAMETERS,
) -> Decision:
    """Start jobs in order of submission, skipping those that are blocked."""
    cluster = _beside_peaks(settings, snapshot, state, parameters)
    cluster.start_what_fits(snapshot.waiting)
    return _decide(settings, snapshot, state, cluster)


def shortest_first(
    settings: Settings,
    snapshot: Snapshot,
    forecasts: Forecasts,
    state: SchedulerState,
    parameters: SchedulerParameters = DEFAULT_PARAMETERS,
) -> Decision:
    """First fit, in order of forecast GPU time over priority."""
    cluster = _beside_peaks(settings, snapshot, state, parameters)
    idle = sum(cluster.free.values())
    fitting = [job for job in snapshot.waiting if job.gpus <= idle]
    fitting.sort(key=lambda job: job.gpus * forecasts.run_times[job.id].quantile(0.5) / job.priority)
    cluster.start_what_fits(fitting)
    return _decide(settings, snapshot, state, cluster)


def backfill(
    settings: Settings,
    snapshot: Snapshot,
    forecasts: Forecasts,
    state: SchedulerState,
    parameters: SchedulerParameters = DEFAULT_PARAMETERS,
) -> Decision:
    """The first blocked job books nodes; later ones may pass it if their time limits cannot delay it."""
    cluster = _beside_peaks(settings, snapshot, state, parameters)
    idle = sum(cluster.free.values())
    booked: GpusByNode = {}
    due = math.inf
    no_room = set()
    for job in sorted(snapshot.waiting, key=lambda job: -job.priority) if idle else ():
        if (booked and job.gpus > idle) or not cluster.admission.allows(job, job.gpus):
            continue
        in_the_way = bool(booked) and snapshot.time + _limit(parameters, forecasts, job) > due
        if (shape := (cluster.shape_of(job), in_the_way)) in no_room:
            continue
        if block := cluster.free_block(job, booked if in_the_way else ()):
            cluster.start(job, block)
            idle -= job.gpus
            continue
        no_room.add(shape)
        if not booked:
            booked, due = _book(cluster, forecasts, job, parameters)
    return _decide(settings, snapshot, state, cluster)


def _beside_peaks(
    settings: Settings, snapshot: Snapshot, state: SchedulerState, parameters: SchedulerParameters
) -> ClusterState:
    """After a failure the swap cap slows a service's return. No job may take what it is still owed."""
    cluster = _scale_services(settings, snapshot, state, parameters)
    for service in settings.services:
        owed = service.max_gpus - cluster.held(service)
        for node in cluster.nodes_to_grow_on(service) if owed > 0 else ():
            gpus = whole_replicas(service, min(owed, cluster.free[node]))
            cluster.free[node] -= gpus
            owed -= gpus
    return cluster


def _limit(parameters: SchedulerParameters, forecasts: Forecasts, job: JobSpec, age: float = 0.0) -> float:
    return job.limit_seconds or forecasts.run_times[job.id].quantile(parameters.limit_quantile, age)


def _book(
    cluster: ClusterState, forecasts: Forecasts, job: JobSpec, parameters: SchedulerParameters
) -> tuple[GpusByNode, Instant]:
    """The first block to come free if every running job lasts to its limit, and when."""
    state, room = cluster.outcome(), dict(cluster.free)
    usable = cluster.admission.rules.usable_nodes(job)
    ends = [
        (a.started + _limit(parameters, forecasts, a.job, state.time - a.started), a.nodes)
        for a in state.running
    ]
    for end, nodes in sorted(ends, key=lambda pair: pair[0]):
        room.update({node: room[node] + gpus for node, gpus in nodes.items()})
        if block := find_block(usable, room, job.gpus, job.gpus_per_node):
            return block, end
    return {}, math.inf


def reactive(
    settings: Settings,
    snapshot: Snapshot,
    forecasts: Forecasts,
    state: SchedulerState,
    parameters: SchedulerParameters = DEFAULT_PARAMETERS,
) -> Decision:
    """First fit on what is free. It reads only the current step of demand, and kills the youngest jobs."""

    def target(service: ServiceSettings) -> int:
        wanted = forecasts.demand[service.name].quantiles[0, 0] / parameters.reactive_utilization
        gpus = math.ceil(wanted / service.replica_gpus) * service.replica_gpus
        return min(max(gpus, service.min_gpus), service.max_gpus)

    cluster = _scale_services(settings, snapshot, state, parameters, target)
    owed = 0
    for service in settings.services:
        nodes = {node.name for node in cluster.pools.get(service.pool, ())}
        for attempt in reversed(snapshot.running):
            if not cluster.can_grow(service, target(service)):
                break
            if attempt.job.id not in cluster.stopped and not nodes.isdisjoint(attempt.nodes):
                cluster.stop(attempt)
                cluster.grow(service, target(service))
        owed += max(0, target(service) - cluster.held(service))
    # While the swap cap holds a service back, a job started now would only be killed in the next step.
    if not owed:
        cluster.start_what_fits(snapshot.waiting)
    return _decide(settings, snapshot, state, cluster)


@dataclass(frozen=True, slots=True)
class LendingWindow:
    """The hours of each day in which a service lends.

    From `opens` o'clock in the service's time zone, and for `hours`, it keeps only `gpus`.
    """

    opens: int
    hours: int
    gpus: int


def best_window(
    service: ServiceSettings, demand: pd.DataFrame, parameters: SchedulerParameters = DEFAULT_PARAMETERS
) -> LendingWindow:
    """The window that would have lent the most GPU-hours while covering each of its hours' usual demand."""
    own = demand[demand["service"] == service.name]
    by_hour = own["gpus"].groupby(own["time"].dt.tz_convert(service.time_zone).dt.hour)
    usual = (
        by_hour.quantile(parameters.night_window_quantile)
        .reindex(range(24), fill_value=service.max_gpus)
        .tolist()
        * 2
    )

    def window(opens: int, hours: int) -> LendingWindow:
        gpus = math.ceil(max(usual[opens : opens + hours]) / service.replica_gpus) * service.replica_gpus
        return LendingWindow(
            opens, hours, min(max(gpus, service.min_gpus, service.unlent_gpus), service.max_gpus)
        )

    windows = [window(opens, hours) for opens in range(24) for hours in range(1, 24)]
    return max(windows, key=lambda window: window.hours * (service.max_gpus - window.gpus))


@dataclass(frozen=True, slots=True)
class NightWindow:
    """The policy that lends GPUs in a fixed daily window.

    First fit. A job may borrow only if forecast to end in the window. Services ramp up before it shuts.
    """

    windows: Mapping[str, LendingWindow]

    def __call__(
        self,
        settings: Settings,
        snapshot: Snapshot,
        forecasts: Forecasts,
        state: SchedulerState,
        parameters: SchedulerParameters = DEFAULT_PARAMETERS,
    ) -> Decision:
        left = {service.name: self._seconds_left(service, snapshot) for service in settings.services}

        def target(service: ServiceSettings) -> int:
            steps = max(0, (left[service.name] - service.warmup_minutes * MINUTE) // settings.step_seconds)
            return max(self.windows[service.name].gpus, service.max_gpus - int(steps) * service.swap_cap)

        cluster = _scale_services(settings, snapshot, state, parameters, target)
        lent = sum(service.max_gpus - cluster.held(service) for service in settings.services)
        owed = sum(max(0, target(service) - cluster.held(service)) for service in settings.services)
        shuts = min((seconds for seconds in left.values() if seconds), default=0.0)

        def outlasts_window(job_id: str, age: float = 0.0) -> bool:
            return (
                not shuts
                or forecasts.run_times[job_id].quantile(parameters.limit_quantile, age) - age > shuts
            )

        idle = sum(cluster.free.values()) - owed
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
                if (job.gpus <= unlent or not stays) and cluster.try_to_start(job):
                    idle, unlent = idle - job.gpus, unlent - job.gpus * stays
        return _decide(settings, snapshot, state, cluster)

    def _seconds_left(self, service: ServiceSettings, snapshot: Snapshot) -> float:
        window, local = (
            self.windows[service.name],
            datetime.fromtimestamp(snapshot.time, ZoneInfo(service.time_zone)),
        )
        since_opening = (local.hour - window.opens) % 24 * HOUR + local.minute * MINUTE + local.second
        return max(0.0, window.hours * HOUR - since_opening)


def _scale_services(
    settings: Settings,
    snapshot: Snapshot,
    state: SchedulerState,
    parameters: SchedulerParameters,
    target: Callable[[ServiceSettings], int] = lambda service: service.max_gpus,
) -> ClusterState:
    same_step = state.step_start == settings.step_start(snapshot.time)
    cluster = ClusterState(
        settings, snapshot, state.swaps_spent if same_step else {}, warming={}, parameters=parameters
    )
    for scale in (cluster.shrink, cluster.grow):
        for service in settings.services:
            scale(service, target(service))
    return cluster


def _decide(settings: Settings, snapshot: Snapshot, state: SchedulerState, cluster: ClusterState) -> Decision:
    step_start = settings.step_start(snapshot.time)
    return Decision(
        cluster.actions(), replace(state, step_start=step_start, swaps_spent=cluster.swaps_spent())
    )
