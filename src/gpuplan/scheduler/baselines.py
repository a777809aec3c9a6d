"""The simple policies that gpuplan is compared with. Each obeys the same rules, swap caps included.

`fifo`, `first_fit`, `shortest_first` and `backfill` keep every service at its peak, and differ only in the
order of jobs. `reactive` and `reactive_shortest_first` scale services on their present demand, and kill jobs
to get GPUs back. `least_attained_service` scales them likewise, but stops only checkpointable jobs, and also
for each other. `night_window` lends a fixed number of GPUs for the same hours of every day. None of them
weighs risk, and in none does one pool hold up another.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from zoneinfo import ZoneInfo

import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.model.forecasts import Forecasts
from gpuplan.model.jobs import Attempt, GpusByNode, JobSpec
from gpuplan.model.placement import find_block
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import HOUR, MINUTE, Instant
from gpuplan.scheduler.cluster_state import ClusterState, whole_replicas
from gpuplan.scheduler.parameters import DEFAULT_PARAMETERS, SchedulerParameters
from gpuplan.scheduler.state import Decision, Policy, Progress, SchedulerState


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
        self.progress = state.progress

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

    def follow_demand(self, victims: Sequence[Attempt]) -> None:
        """Scale services on the current step's demand, and stop the first victims that are in their way."""

        def target(service: ServiceSettings) -> int:
            wanted = (
                self.forecasts.demand[service.name].quantiles[0, 0] / self.parameters.reactive_utilization
            )
            gpus = math.ceil(wanted / service.replica_gpus) * service.replica_gpus
            return min(max(gpus, service.min_gpus), service.max_gpus)

        self.scale_services(target)
        for service in self.services:
            nodes = self.nodes_in([service.pool])
            for attempt in victims:
                if not self.can_grow(service, target(service)):
                    break
                if attempt.job.id not in self.stopped and not nodes.isdisjoint(attempt.nodes):
                    self.stop(attempt)
                    self.grow(service, target(service))
        # While the swap cap holds a service back, a job started in its pool would soon be stopped.
        owed = {service.pool for service in self.services if self.held(service) < target(service)}
        self.admission.drained |= self.nodes_in(owed)

    def nodes_in(self, pools: Iterable[str]) -> set[str]:
        return {node.name for pool in pools for node in self.pools.get(pool, ())}

    def pool_of(self, nodes: GpusByNode) -> str:
        return next(pool for pool, own in self.pools.items() if any(node.name in nodes for node in own))

    def usable_pools(self, job: JobSpec) -> set[str]:
        unfit = self.admission.unfit(job)
        return {pool for pool in self.pools_for(job) if any(n.name not in unfit for n in self.pools[pool])}

    def few_enough(self, jobs: Iterable[JobSpec]) -> list[JobSpec]:
        """Those that have a pool with enough free GPUs, which is quicker to tell than whether they fit."""
        idle = {pool: self.free_in(pool) for pool in self.pools}
        most = max(idle.values(), default=0)
        return [j for j in jobs if j.gpus <= (idle.get(j.pools[0], 0) if len(j.pools) == 1 else most)]

    def start_shortest_first(self) -> None:
        def cost(job: JobSpec) -> float:
            done = self.seconds_credited(job)
            return job.gpus * (self.forecasts.run_times[job.id].quantile(0.5, done) - done) / job.priority

        self.start_what_fits(sorted(self.few_enough(self.snapshot.waiting), key=cost))

    def seconds_credited(self, job: JobSpec) -> float:
        return self.progress[job.id].seconds if job.id in self.progress else 0.0

    def credit_stopped(self, less_lost_work: bool) -> None:
        """Remember how long the jobs that were stopped have run, and forget the jobs that have ended."""
        if not self.stopped:
            return
        now, present = self.snapshot.time, [*self.snapshot.waiting, *(a.job for a in self.snapshot.running)]
        progress = {job.id: self.progress[job.id] for job in present if job.id in self.progress}
        for attempt in self.stopped.values():
            ran = now - attempt.started
            lost = self.settings.seconds_lost(attempt.job, ran) if less_lost_work else 0.0
            progress[attempt.job.id] = Progress(self.seconds_credited(attempt.job) + ran - lost, now)
        self.progress = progress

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
        after = replace(
            state, step_start=turn.step_start, swaps_spent=turn.swaps_spent(), progress=turn.progress
        )
        return Decision(turn.actions(), after)

    return policy


@_policy
def fifo(turn: _Turn) -> None:
    """Start each pool's jobs strictly in order of submission. A blocked job closes every pool it may use."""
    turn.reserve_peaks()
    unblocked = {pool for pool in turn.pools if turn.free_in(pool) > 0}
    for job in turn.snapshot.waiting:
        if not unblocked:
            break
        if (job.pools and unblocked.isdisjoint(job.pools)) or not turn.admission.allows(job, job.gpus):
            continue
        if len(job.pools) == 1 and job.gpus > turn.free_in(job.pools[0]):  # The usual case, told quickly.
            unblocked.remove(job.pools[0])
        elif block := turn.free_block(job, turn.nodes_in(turn.pools.keys() - unblocked)):
            turn.start(job, block)
        else:
            unblocked -= turn.usable_pools(job)


@_policy
def first_fit(turn: _Turn) -> None:
    """Start jobs in order of submission, skipping those that are blocked."""
    turn.reserve_peaks()
    turn.start_what_fits(turn.few_enough(turn.snapshot.waiting))


@_policy
def shortest_first(turn: _Turn) -> None:
    """First fit, in order of forecast GPU time over priority."""
    turn.reserve_peaks()
    turn.start_shortest_first()


@_policy
def backfill(turn: _Turn) -> None:
    """Each pool's first blocked job books nodes; later ones pass it if their time limits cannot delay it."""
    turn.reserve_peaks()
    now, small = turn.snapshot.time, turn.few_enough(turn.snapshot.waiting)
    candidates = {job.id for job in small}
    # A booking changes nothing in a pool where no job could start.
    wanted = {pool for pools in {job.pools for job in small} for pool in pools or turn.pools}
    unbooked = set(turn.pools) & wanted
    bookings: list[tuple[GpusByNode, Instant]] = []
    no_room = set()
    for job in sorted(turn.snapshot.waiting, key=lambda job: -job.priority) if small else ():
        may_book = not unbooked.isdisjoint(job.pools or unbooked)
        if not (may_book or job.id in candidates) or not turn.admission.allows(job, job.gpus):
            continue
        end = now + (job.limit_seconds or turn.forecast_limit(job)) if bookings else now
        booked = frozenset(node for nodes, due in bookings if end > due for node in nodes)
        if (shape := (turn.shape_of(job), booked)) in no_room:
            continue
        if block := turn.free_block(job, booked):
            turn.start(job, block)
            continue
        no_room.add(shape)
        if may_book and (booking := _book(turn, job, unbooked)):
            bookings.append(booking)
            unbooked.remove(turn.pool_of(booking[0]))


def _book(turn: _Turn, job: JobSpec, pools: Collection[str]) -> tuple[GpusByNode, Instant] | None:
    """The first block of these pools to come free if every running job lasts to its limit, and when."""

    def end_of(attempt: Attempt) -> Instant:
        age = turn.snapshot.time - attempt.started
        return attempt.started + (attempt.job.limit_seconds or turn.forecast_limit(attempt.job, age))

    nodes = [node for node in turn.admission.rules.usable_nodes(job) if node.pool in pools]
    names, room = {node.name for node in nodes}, dict(turn.free)
    for attempt in sorted((a for a in turn.outcome().running if not names.isdisjoint(a.nodes)), key=end_of):
        room.update({node: room[node] + gpus for node, gpus in attempt.nodes.items()})
        if block := find_block(nodes, room, job.gpus, job.gpus_per_node):
            return block, end_of(attempt)
    return None


@_policy
def reactive(turn: _Turn) -> None:
    """First fit on what is free. It reads only the current step of demand, and kills the youngest jobs."""
    turn.follow_demand(turn.snapshot.running[::-1])
    turn.start_what_fits(turn.few_enough(turn.snapshot.waiting))


@_policy
def reactive_shortest_first(turn: _Turn) -> None:
    """As `reactive`, in order of the GPU time that each job is forecast to have left, over its priority."""
    turn.follow_demand(turn.snapshot.running[::-1])
    turn.start_shortest_first()
    turn.credit_stopped(less_lost_work=True)


@_policy
def least_attained_service(turn: _Turn) -> None:
    """Jobs that have had the least GPU time go first, and stop checkpointable ones that have had more.

    As in Tiresias, GPU time counts in a few levels, so that like jobs do not keep stopping each other. Only
    checkpointable jobs borrow from the services, which can therefore always get their GPUs back.
    """
    now, parameters, may_stop = turn.snapshot.time, turn.parameters, turn.settings.may_stop

    def gpu_hours(job: JobSpec, age: float = 0.0) -> float:
        return job.gpus * (turn.seconds_credited(job) + age) / HOUR

    def level(job: JobSpec, age: float = 0.0) -> int:
        return bisect_right(parameters.attained_levels_gpu_hours, gpu_hours(job, age))

    stoppable = [attempt for attempt in turn.snapshot.running if may_stop(attempt.job)]
    stoppable.sort(key=lambda attempt: -gpu_hours(attempt.job, now - attempt.started))
    turn.follow_demand(stoppable)
    settled = [a for a in stoppable if now - a.started >= parameters.attained_shortest_run]
    levels = [(level(a.job, now - a.started), a) for a in settled] if turn.snapshot.waiting else []
    unlent, no_room = _unlent_gpus(turn), set()
    queue = turn.snapshot.waiting if levels else turn.few_enough(turn.snapshot.waiting)
    for job in sorted(queue, key=lambda job: (level(job), job.gpus)):
        shape = turn.shape_of(job), may_stop(job)
        if shape in no_room or not turn.admission.allows(job, job.gpus):
            continue
        barred = turn.nodes_in(pool for pool, gpus in unlent.items() if gpus < job.gpus and not may_stop(job))
        own = level(job)
        victims = [a for theirs, a in levels if theirs > own and a.job.id not in turn.stopped]
        if block := turn.free_block(job, barred) or _make_room(turn, job, barred, victims):
            turn.start(job, block)
            if not may_stop(job) and (pool := turn.pool_of(block)) in unlent:
                unlent[pool] -= job.gpus
        else:
            no_room.add(shape)
    turn.credit_stopped(less_lost_work=False)


def _unlent_gpus(turn: _Turn) -> dict[str, int]:
    """In each pool that has services, the GPUs beside their peaks that no unstoppable job holds."""
    fixed = [attempt for attempt in turn.snapshot.running if not turn.settings.may_stop(attempt.job)]
    unlent = {}
    for pool in turn.pools.keys() & {service.pool for service in turn.services}:
        nodes = turn.nodes_in([pool])
        taken = sum(attempt.gpus for attempt in fixed if not nodes.isdisjoint(attempt.nodes))
        peaks = sum(service.max_gpus for service in turn.services if service.pool == pool)
        unlent[pool] = sum(node.gpus for node in turn.pools[pool]) - peaks - taken
    return unlent


def _make_room(turn: _Turn, job: JobSpec, barred: set[str], victims: Sequence[Attempt]) -> GpusByNode | None:
    """The first block that the victims would leave, in their order. Only those in its way are stopped."""
    barred = barred | turn.admission.barred(job, job.limit_seconds or 0)
    nodes = [node for node in turn.snapshot.nodes if node.name not in barred]

    def block_without(count: int) -> GpusByNode | None:
        room = dict(turn.free)
        for attempt in victims[:count]:
            for node, gpus in attempt.nodes.items():
                room[node] += gpus
        return find_block(nodes, room, job.gpus, job.gpus_per_node)

    if not victims or not block_without(len(victims)):
        return None
    count = bisect_right(range(len(victims)), False, key=lambda count: bool(block_without(count)))
    block = block_without(count) or {}
    for attempt in reversed(victims[:count]):  # The last is needed, and may make earlier ones needless.
        if any(turn.free[node] < block[node] for node in attempt.nodes if node in block):
            turn.stop(attempt)
    return block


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
    small = turn.few_enough(turn.snapshot.waiting)
    for pool in turn.pools if small else ():
        services = [service for service in turn.services if service.pool == pool]
        lent = sum(service.max_gpus - turn.held(service) for service in services)
        owed = sum(max(0, target(service) - turn.held(service)) for service in services)
        shuts = min(filter(None, (left[service.name] for service in services)), default=0.0)
        jobs = [job for job in small if job.may_use(pool) and job.id not in turn.started]
        _lend_in_pool(turn, pool, jobs, lent, owed, shuts)


def _lend_in_pool(
    turn: _Turn, pool: str, jobs: Sequence[JobSpec], lent: int, owed: int, shuts: float
) -> None:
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
