"""A snapshot and its forecasts as the live problem, and the way between its schedules and real jobs."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from gpuplan.model.forecasts import KNOT_SECONDS, chances_at, mean_chances
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.placement import cheapest_block
from gpuplan.model.problem import dependencies_first
from gpuplan.model.score import DEADLINE_HOURS
from gpuplan.model.units import HOUR, Floats, Instant, Ints
from gpuplan.optimizer.live.problem import (
    JobClass,
    LiveProblem,
    Load,
    Option,
    PoolCapacity,
    Replicas,
    Schedule,
    Stop,
)
from gpuplan.scheduler.cluster_state import ClusterState, whole_replicas
from gpuplan.scheduler.context import SchedulingContext
from gpuplan.scheduler.lending import Lender, kept_gpus
from gpuplan.scheduler.queue import Queue
from gpuplan.scheduler.resizing import wanted_gpus
from gpuplan.scheduler.risk import expected_unmet
from gpuplan.scheduler.service_targets import ServiceTarget
from gpuplan.scheduler.state import PlannedStart
from gpuplan.scheduler.victims import stop_costs

# Jobs are alike if their run times and costs of waiting are within the first of these factors that leaves
# few classes.
LIKENESS_FACTORS = (1.2, 2, 4, 16)
# A forecast is sure as far as the job is likely to end within this factor of its median.
SURE_WITHIN = 1.5


class Step:
    """One step's decisions as a `LiveProblem`, on a cluster whose safeguards have been seen to.

    `stoppable` are the running jobs that a solver may stop. Jobs that can never start are in no class.
    """

    def __init__(
        self, context: SchedulingContext, cluster: ClusterState, stoppable: Sequence[Attempt] = ()
    ) -> None:
        self.context, self.cluster, self.stoppable = context, cluster, stoppable
        self.queue = Queue(context)
        self._hours = context.period_seconds / HOUR
        self._pools = [self._capacity(pool) for pool in context.pools]
        self._places: dict[Hashable, list[tuple[int, int, int]]] = {}
        self._ready = _ready_times(context)
        self.jobs = {job.id: job for job in (*self.queue.jobs, *(attempt.job for attempt in stoppable))}
        classes = self._classes(self.queue, self._alike(self.queue))
        classes += self._stoppable(stoppable) if stoppable else []
        self.class_of = {job_id: job_class for job_class in classes for job_id in job_class.jobs}
        self.problem = LiveProblem(
            self._hours, self._pools, classes, list(map(self._replicas, context.targets)), self._headroom()
        )

    @cached_property
    def least_gain(self) -> float:
        """What a plan must save to replace the standing one.

        A small gain on paper is lost in the forecasts' error. A change also moves the starts that were
        planned, and that costs most where the forecasts were sharp enough for people to rely on them.
        """
        context, queue = self.context, self.queue
        is_planned = np.fromiter(map(context.state.plan.starts.__contains__, queue.ids), bool)
        median = KNOT_SECONDS[(queue.chances > 0.5).sum(axis=1).clip(max=len(KNOT_SECONDS) - 1), None]
        sureness = -np.diff(chances_at(queue.curves, median * [1 / SURE_WITHIN, SURE_WITHIN]))[:, 0]
        moved = (queue.wait_costs * sureness[queue.curve_of] ** 4) @ is_planned
        parameters = context.parameters
        return parameters.clear_gain * context.typical_priority + parameters.change_hours * float(moved)

    def step_0_of(self, decided: ClusterState) -> Schedule:
        """What has been decided on a copy of the cluster, as a schedule with no later starts."""
        starts: dict[Option, Floats] = {}
        for job_id, attempt in decided.started.items():
            for option in self.class_of[job_id].options if job_id in self.class_of else ():
                if (self._pools[option.pool].name, option.gpus) == (
                    self.context.pool_of(attempt),
                    attempt.gpus,
                ):
                    starts.setdefault(option, np.zeros(len(option.costs)))[0] += 1
        stops = frozenset(
            each for each in self.problem.classes if each.stop and each.jobs[0] in decided.stopped
        )
        held = [decided.held(target.service) for target in self.context.targets]
        return Schedule(starts, stops, dict(zip(self.problem.services, held, strict=True)))

    def classes_in(self, order: Ints) -> list[JobClass]:
        """The classes, by the first of their jobs in this order of the queue."""
        ids = map(self.queue.ids.__getitem__, order.tolist())
        return list(dict.fromkeys(self.class_of[job_id] for job_id in ids if job_id in self.class_of))

    def planned_starts(self, schedule: Schedule, order: Sequence[str]) -> dict[str, PlannedStart]:
        """For these jobs, in this order: each takes the earliest of the starts that its class has left."""
        starts = {job_class: self._starts_of(job_class, schedule) for job_class in self.problem.classes}
        return {
            job_id: PlannedStart(place, *next(starts[self.class_of[job_id]], ()))
            if job_id in self.class_of
            else PlannedStart(place)
            for place, job_id in enumerate(order)
        }

    def _starts_of(self, job_class: JobClass, schedule: Schedule) -> Iterator[tuple[Instant, str, int]]:
        """Those after step 0. A job that the schedule divides starts where the middle of it does."""
        options = [option for option in job_class.options if option in schedule.starts]
        later = np.array([schedule.starts[option][1:] for option in options]).T.ravel()
        for cell, jobs in enumerate(np.diff(np.floor(later.cumsum() + 0.5), prepend=0).astype(int).tolist()):
            period, option = 1 + cell // len(options), options[cell % len(options)]
            time = self.context.snapshot.time + float(self.context.period_seconds[period])
            yield from [(time, self._pools[option.pool].name, option.gpus)] * jobs

    def _capacity(self, pool: str) -> PoolCapacity:
        """Jobs may keep what the floors leave them now. If a floor rises, the shortfall is priced instead."""
        context, risk = self.context, self.context.risk_in(pool)
        attempts, alive = context.still_running(pool)
        running = np.array([attempt.gpus for attempt in attempts], float) @ alive
        floors = np.zeros(len(running))
        for target in context.targets_in(pool):
            floor = target.floor.take(context.period_steps[:-1], mode="clip")
            floors += np.minimum(floor, min(floor[0], self.cluster.held(target.service)))
        capacity = sum(node.gpus for node in context.pools[pool])
        closed = self.cluster.admission.drained | self.cluster.admission.in_maintenance(0)
        idle = sum(
            max(self.cluster.free[node.name], 0) for node in context.pools[pool] if node.name in closed
        )
        held = running + np.minimum(context.closed_gpus(pool), idle)
        room = np.maximum(capacity - floors, held)
        loads, costs = risk.segments(np.diff(self._hours).clip(1e-6))
        costs[0] = 0  # Step 0's shortfall is that of the replicas.
        return PoolCapacity(pool, Load(held, risk.mean), room, loads, costs)

    def _headroom(self) -> Floats:
        """`[limit, period]`: what is left of each usage limit, which grows as the running jobs end."""
        headroom = self.cluster.admission.headroom
        left = np.outer(headroom.left, np.ones(len(self._hours) - 1))
        for pool in self.context.pools if headroom.limits else ():
            for attempt, alive in zip(*self.context.still_running(pool), strict=True):
                for limit, amount in headroom.amounts(attempt.job.id):
                    left[limit] += amount * (1 - alive) * (self.context.pool_of(attempt) == pool)
        return left

    def _replicas(self, target: ServiceTarget) -> Replicas:
        service, cluster = target.service, self.cluster
        held, swaps = cluster.held(service), cluster.swaps_left(service)
        fewer = whole_replicas(
            service, min(swaps, max(held - kept_gpus(cluster, target, recallable=True), 0))
        )
        more = whole_replicas(service, min(swaps, max(service.max_gpus - held, 0)))
        gpus = np.arange(held - fewer, held + more + 1, service.replica_gpus)
        unmet = expected_unmet(target.quantiles[0], gpus) * self._hours[1]
        return Replicas(
            service.name, gpus, (unmet - unmet[-1]) * target.penalty * self.context.typical_priority
        )

    def _alike(self, queue: Queue) -> list[Ints]:
        """The queue's classes, the most urgent first. Any beyond the most that a problem holds must wait."""
        context, kinds = self.context, dict[Hashable, int]()
        kind = np.array([kinds.setdefault(self._kind_of(job), len(kinds)) for job in queue.jobs], np.int64)
        order = queue.order(context.state.plan)
        if failing := context.state.backoffs:  # No room is kept for a job that has failed to start.
            order = order[
                [
                    queue.ids[index] not in failing or self.cluster.admission.is_ready(queue.jobs[index])
                    for index in order.tolist()
                ]
            ]
        features = np.log([queue.hours, queue.wait_costs.clip(1e-9)])[:, order]
        for factor in LIKENESS_FACTORS:
            buckets = np.floor(features / math.log(factor)).astype(np.int64).tolist()
            classes = defaultdict(list)
            for index, *key in zip(order.tolist(), kind[order].tolist(), *buckets, strict=True):
                classes[tuple(key)].append(index)
            if len(classes) <= context.parameters.few_classes:
                break
        possible = [members for members in classes.values() if self._places_for(queue.jobs[members[0]])]
        if len(possible) > context.parameters.most_classes:
            possible.sort(key=lambda members: self.cluster.admission.is_limited(queue.jobs[members[0]]))
        return [np.array(members) for members in possible][: context.parameters.most_classes]

    def _kind_of(self, job: JobSpec) -> Hashable:
        """Jobs of one kind have the same choices."""
        context, admission = self.context, self.cluster.admission
        return (
            self._shape_of(job),
            context.settings.may_stop(job),
            admission.is_ready(job),
            job.id in self._ready and self._ready_period(job),
            context.deadlines.get(job.id),
            tuple(admission.headroom.needs(job.id)),
        )

    def _shape_of(self, job: JobSpec) -> Hashable:
        admission = self.cluster.admission
        sizes = job.max_gpus and tuple(self.context.fewest_gpus(job, pool) for pool in self.context.pools)
        team = job.team in admission.rules.teams and job.team
        return job.gpus, job.max_gpus, sizes, job.gpus_per_node, admission.unfit(job), team

    def _ready_period(self, job: JobSpec) -> int:
        wait = self._ready.get(job.id, 0) - self.context.snapshot.time
        return int(np.searchsorted(self.context.period_seconds[1:-1], wait, side="right"))

    def _places_for(self, job: JobSpec) -> list[tuple[int, int, int]]:
        """Each pool and size at which it could ever run, and the period in which a block should open."""
        if self.cluster.admission.headroom.forbidding(job.id):
            return []
        if (shape := self._shape_of(job)) not in self._places:
            admission, places = self.cluster.admission, []
            for number, (pool, nodes) in enumerate(self.context.pools.items()):
                usable = [node for node in nodes if node.name not in admission.unfit(job)]
                for gpus in self.context.sizes(job, pool) if usable else ():
                    if admission.rules.within_cap(job, gpus) and cheapest_block(
                        usable, gpus, job.gpus_per_node
                    ):
                        share = min(job.gpus_per_node or gpus, gpus)
                        places.append((number, gpus, self.context.opening(pool, gpus, share)))
            self._places[shape] = places
        return self._places[shape]

    def _classes(self, queue: Queue, groups: Sequence[Ints]) -> list[JobClass]:
        """A class has the mean curve of its jobs, and the costs of the middle one."""
        context, hours = self.context, self._hours
        examples = [int(group[np.argsort(queue.urgency[group])[len(group) // 2]]) for group in groups]
        rows = [
            (number, *place, context.pace(queue.jobs[index], place[1], self._pools[place[0]].name))
            for number, index in enumerate(examples)
            for place in self._places_for(queue.jobs[index])
        ]
        if not rows:
            return []
        table = np.array(rows).T
        (owner, pool, gpus, opening), pace = table[:4].astype(np.int64), table[4]
        jobs = [queue.jobs[index] for index in examples]
        chances = np.array([queue.chances[queue.curve_of[group]].mean(axis=0) for group in groups])[owner]
        since_start = np.maximum(context.period_seconds - context.period_seconds[:-1, None], 0)
        alive = mean_chances(chances, since_start * pace[:, None, None])
        may_stop = np.array([context.settings.may_stop(job) for job in jobs])[owner]
        firm = alive * (~may_stop[:, None, None] | context.is_within_loan(since_start))
        costs = queue.costs(np.array(examples)[owner], pace, hours)
        held_load, firm_load = alive * gpus[:, None, None], firm * gpus[:, None, None]
        for number, capacity in enumerate(self._pools):
            if len(here := np.flatnonzero(pool == number)):
                costs[here, :-1] += self._risk_premiums(capacity, gpus[here], firm[here])

        classes = []
        for number, (group, index) in enumerate(zip(groups, examples, strict=True)):
            own, job = np.flatnonzero(owner == number), jobs[number]
            own_costs = costs[own] + self._lateness(queue, index, pace[own])
            own_costs -= own_costs[:, 0].min()
            first = np.clip(opening[own], max(self._ready_period(job), 1), len(hours) - 2)
            options = [
                Option(
                    int(pool[row]), int(gpus[row]), cost[:-1], Load(held_load[row], firm_load[row]), period
                )
                for row, cost, period in zip(own.tolist(), own_costs, first.tolist(), strict=True)
            ]
            ids, usage = [queue.ids[i] for i in group.tolist()], self.cluster.admission.headroom.needs(job.id)
            classes.append(JobClass(ids, options, own_costs[:, -1].max(), usage=usage))
        return classes

    def _risk_premiums(self, pool: PoolCapacity, gpus: Ints, alive: Floats) -> Floats:
        """A job holds all of its GPUs or none, which is worse for a service than its mean load would be."""
        alive = alive * (np.arange(alive.shape[-1]) > 0)
        mean = pool.cost(pool.running.firm + alive * gpus[:, None, None]) - pool.cost(pool.running.firm)
        prices = self.context.risk_in(pool.name).prices(gpus, alive)
        return np.asarray(np.maximum(prices - mean.sum(axis=-1), 0))

    def _lateness(self, queue: Queue, index: int, pace: Floats) -> Floats | float:
        """The cost of a missed deadline, as problem files have it, times the chance of missing it."""
        context, job = self.context, queue.jobs[index]
        if job.id not in context.deadlines:
            return 0.0
        left = (context.deadlines[job.id] - context.snapshot.time - context.period_seconds) * pace[:, None]
        chance = np.where(left > KNOT_SECONDS[0], chances_at([context.forecasts.run_times[job.id]], left), 1)
        cluster_gpus = sum(node.gpus for node in context.snapshot.nodes)
        return np.asarray(
            chance * job.priority * (job.gpus * queue.hours[index] + cluster_gpus * DEADLINE_HOURS)
        )

    def _stoppable(self, attempts: Sequence[Attempt]) -> list[JobClass]:
        """Each is a class of its own, with what would be left of it after a stop."""
        context = self.context
        queue = Queue(context.after_stopping(attempts))
        groups = [np.array([index]) for index, job in enumerate(queue.jobs) if self._places_for(job)]
        classes, unwanted = [], {pool: self._unwanted_gpus(pool) for pool in context.pools}
        costs = stop_costs(context, self.cluster, attempts, queue)
        for job_class, (index,) in zip(self._classes(queue, groups), groups, strict=True):
            attempt = attempts[index]
            pool = context.pool_of(attempt)
            running, alive = context.still_running(pool)
            held = attempt.gpus * alive[running.index(attempt)]
            load = Load(held, attempt.gpus * context.firm_running(pool)[running.index(attempt)])
            stop = Stop(list(context.pools).index(pool), float(costs[index]), load)
            classes.append(
                replace(
                    job_class,
                    stop=stop,
                    options=_restarts(job_class, stop.pool, attempt.gpus, unwanted[pool]),
                )
            )
        return classes

    def _unwanted_gpus(self, pool: str) -> int:
        """Those that would be spare even if every waiting job started."""
        spare = Lender(self.cluster, pool, self.context.targets_in(pool), recallable=True).spare()
        return spare - wanted_gpus(self.context, self.cluster, pool)


def _restarts(job_class: JobClass, pool: int, gpus: int, unwanted: int) -> list[Option]:
    """A running job's options after a stop, with their costs beside running on.

    It grows only into `unwanted` GPUs. A larger size is less efficient, which a long queue would pay for.
    """
    same = [option for option in job_class.options if option.gpus == gpus]
    restarts = [replace(option, costs=option.costs - option.costs[0], first_period=1) for option in same]
    return restarts + [
        replace(larger, costs=larger.costs - own.costs[0])
        for own in same
        for larger in job_class.options
        if larger.pool == own.pool == pool and gpus < larger.gpus <= gpus + unwanted
    ]


def _ready_times(context: SchedulingContext) -> Mapping[str, Instant]:
    """When each job that waits for a time or for other jobs is likely to be ready."""
    snapshot = context.snapshot
    ready = {job.id: job.earliest for job in snapshot.waiting if job.earliest}
    if any(job.after for job in snapshot.waiting):
        level = context.parameters.planning_quantile
        ends = {a.job.id: snapshot.time + context.seconds_left(a, level) for a in snapshot.running}
        for job in dependencies_first(snapshot.waiting):
            ready[job.id] = max(snapshot.time, job.ready, *(ends.get(other, 0) for other in job.after))
            ends[job.id] = ready[job.id] + context.likely_seconds(job)
    return ready
