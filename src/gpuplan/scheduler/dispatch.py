"""The heuristic's step 0: starting jobs in order, wherever there is room and they are worth their price."""

import math
from collections.abc import Collection, Mapping
from copy import copy
from functools import cached_property
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from gpuplan.model.eligibility import OBSTACLES
from gpuplan.model.jobs import JobSpec
from gpuplan.model.snapshot import Reason
from gpuplan.model.units import Floats, Ints
from gpuplan.scheduler.cluster_state import ClusterState
from gpuplan.scheduler.context import SchedulingContext
from gpuplan.scheduler.lending import Lender
from gpuplan.scheduler.packing import empty_gpus_by_island
from gpuplan.scheduler.queue import Queue, is_near_deadline
from gpuplan.scheduler.reservations import barred_nodes
from gpuplan.scheduler.risk import PoolRisk
from gpuplan.scheduler.state import Reservation, StandingPlan

# If one job cannot start, no other can that agrees with it on these and is forecast alike.
_likeness = attrgetter("gpus", "max_gpus", "gpus_per_node", "team", "queue", "checkpointable", *OBSTACLES)


def dispatch(
    context: SchedulingContext,
    cluster: ClusterState,
    plan: StandingPlan,
    reserved: Mapping[str, Reservation],
    queue: Queue | None = None,
) -> None:
    """Start what can start, in the plan's order. Pools go by speed, price, spot first, and fullness."""
    pools = [PoolDispatch(context, cluster, pool, reserved.get(pool)) for pool in cluster.pools]
    if not (pools := [pool for pool in pools if pool.spare > 0]):
        return
    queue = queue or Queue(context)
    order = queue.order(plan)

    def preference(pool: PoolDispatch) -> tuple[float, ...]:
        hardware = context.settings.pool(pool.name)
        return -hardware.speed, hardware.price or 0, not hardware.spot, pool.spare

    for pool in sorted(pools, key=preference):
        pool.start_in_order(queue, order, plan)


def serve_reservations(
    context: SchedulingContext, cluster: ClusterState, reserved: Mapping[str, Reservation]
) -> dict[str, Reservation]:
    """Start each reservation's job, or else move services out of its way. Returns those that remain."""
    pools = (PoolDispatch(context, cluster, pool, held) for pool, held in reserved.items())
    return {pool.name: reserved[pool.name] for pool in pools if not pool.serve_owner()}


def spare_gpus(context: SchedulingContext, cluster: ClusterState) -> dict[str, int]:
    """Each pool's free GPUs, with those that its services hold above their floors."""
    return {pool: PoolDispatch(context, cluster, pool, None).spare for pool in cluster.pools}


class PoolDispatch:
    """Starts jobs in one pool. Each start uses up room, and raises the price of the next."""

    def __init__(
        self, context: SchedulingContext, cluster: ClusterState, name: str, reservation: Reservation | None
    ) -> None:
        self.name, self._context, self._cluster, self._reservation = name, context, cluster, reservation
        self._lenders = {
            recallable: Lender(cluster, name, context.targets_in(name), recallable)
            for recallable in (False, True)
        }
        self.spare = self._lenders[True].spare()
        self._no_room: set[object] = set()

    def start_in_order(self, queue: Queue, order: Ints, plan: StandingPlan) -> None:
        """Jobs within their team's quota go before any that would borrow."""
        if len(order := order[queue.may_use(self.name)[order]]):
            order = order[self.may_fit(queue)[order]]
        if (admission := self._cluster.admission).headroom.limits:
            order = order[[not admission.is_limited(queue.jobs[index]) for index in order.tolist()]]
        order, too_dear = self._affordable(queue, order)
        if not len(order):
            return
        held, idle = set(plan.held), plan.idle.get(self.name, math.inf)
        # Starting a job that the plan has just stopped would undo that stop.
        progress, since = self._context.state.progress, self._context.step_start
        skipped = {job_id for job_id in held.intersection(progress) if progress[job_id].stopped >= since}
        skipped.update(self._cluster.started, self._cluster.stopped)
        refused, borrowers = set(), list[int]()
        wanted, priorities = int(queue.gpus[order].sum()), self._context.snapshot.priorities
        for indexes in (order.tolist(), borrowers):
            for index in indexes:
                if self.spare <= 0:
                    return
                job = queue.jobs[index]
                if job.id in skipped or (job.id in held and self.spare - job.gpus < idle):
                    continue
                if (likeness := (queue.curve_of[index], _likeness(job), priorities.get(job.id))) in refused:
                    continue
                if not admission.is_ready(job):
                    wanted -= job.gpus
                elif indexes is not borrowers and job.gpus > admission.quota_left(job.team):
                    borrowers.append(index)
                else:
                    wanted -= job.gpus
                    if index in too_dear or not self._start_at_best_size(
                        queue, index, plan, self.spare - wanted
                    ):
                        refused.add(likeness)

    def may_fit(self, queue: Queue) -> NDArray[np.bool_]:
        """For each job, whether it may use the pool, and the GPUs are there, on one node or on empty ones."""
        room, nodes = self._lenders[True].room(), self._cluster.pools[self.name]
        largest = max(*(room[node.name] for node in nodes), 0, *empty_gpus_by_island(nodes, room).values())
        has_block = (queue.gpus <= largest) | queue.states_shape
        return np.asarray(queue.may_use(self.name) & (queue.gpus <= self.spare) & has_block)

    def serve_owner(self) -> bool:
        """Whether the reservation's job could be started. If not, the services begin to leave its nodes."""
        assert self._reservation
        if not (has_started := self.start_owner()) and self.spare > 0:
            with self._cluster.because(_reason_to_reserve(self._context, self._owner[0])):
                rivals = self._cluster.contention.rivals_of_job(self._owner[0])
                safe = [node for node in self._reservation.nodes if not any(node in p.nodes for p in rivals)]
                self._lenders[False].drain(safe)
        return has_started

    def start_owner(self) -> bool:
        """Start the reservation's job, if it has room and is worth its risk. Later arrivals must wait."""
        context, (job, gpus, worth) = self._context, self._owner
        if job.id not in self._cluster.started and gpus <= self.spare:
            firm = context.firm_if_started([job], [gpus], self.name)
            if context.risk_in(self.name).shortfall_prices([gpus], firm)[0] <= worth:
                with self._cluster.because(_reason_to_reserve(context, job)):
                    self.start(job, gpus)
        return job.id in self._cluster.started

    def start(self, job: JobSpec, gpus: int) -> bool:
        """Start the job if the rules and the floors leave it a block, whatever its price."""
        # A saturated service might recall a loan within minutes, so it makes none.
        is_recallable = self._context.settings.may_stop(job) and not self._context.is_saturated(self.name)
        lender = self._lenders[is_recallable]
        if gpus > lender.spare() or not self._cluster.admission.allows(job, gpus):
            return False
        barred = barred_nodes(self._context, self._cluster.admission, job, gpus, self.name, self._reservation)
        priority = self._cluster.contention.priority_of(job)
        if (shape := (lender, gpus, job.gpus_per_node, barred, priority)) in self._no_room:
            return False
        if not (block := lender.clear_block(job, gpus, barred)):
            self._no_room.add(shape)
            return False
        self._cluster.start(job, block)
        self.spare -= gpus
        return True

    def prices(self, jobs: Collection[JobSpec], gpus: list[int]) -> Floats:
        """What starting each would cost others. It is infinite if that would put a reservation off."""
        context = self._context
        prices = self._risk.prices(gpus, context.firm_if_started(list(jobs), gpus, self.name))
        if not self._reservation:
            return prices
        _, size, worth = self._owner
        others = copy(self._risk)
        others.add([-size], self._owners_load)
        slack = (worth - others.shortfall_prices([size], self._owners_load)[0]) / 2
        return np.where(prices > max(context.parameters.share_of_owners_risk * worth, slack), np.inf, prices)

    def gains(self, queue: Queue, index: int, sizes: list[int]) -> Floats:
        """What starting a job now at each size gains, after its price, over leaving it for the horizon."""
        context, job = self._context, queue.jobs[index]
        pace = np.array([context.pace(job, size, self.name) for size in sizes])
        delays = np.array([0, context.settings.planning.horizon_hours])
        costs = queue.costs(np.full(len(sizes), index), pace, delays)
        return np.asarray(costs[0, 1] - costs[:, 0] - self.prices([job] * len(sizes), sizes))

    def _affordable(self, queue: Queue, order: Ints) -> tuple[Ints, set[int]]:
        """Price the first job of each curve and size. Prices only rise, so one that is too dear stays so.

        Returns the order without those that are too dear and have no like, and the rest that are too dear.
        """
        if len(order) < 2:
            return order, set()
        kinds = queue.curve_of[order] * (self.spare + 1) + queue.gpus[order]
        _, first, kind_of = np.unique(kinds, return_index=True, return_inverse=True)
        examples = [queue.jobs[index] for index in order[first].tolist()]
        prices = self.prices(examples, [job.gpus for job in examples])
        is_dear = np.array([not job.max_gpus for job in examples]) & (prices > queue.worth(order[first]))
        is_dropped = is_dear & (np.bincount(kind_of) == 1)
        return order[~is_dropped[kind_of]], set(order[first[is_dear & ~is_dropped]].tolist())

    def _start_at_best_size(self, queue: Queue, index: int, plan: StandingPlan, idle: int) -> bool:
        """It grows as far as the plan says, or else into `idle` GPUs, which no other job wants."""
        context, job = self._context, queue.jobs[index]
        planned = plan.starts.get(job.id)
        is_sized = planned is not None and plan.by == "milp" and planned.pool == self.name
        fewest, *larger = context.sizes(job, self.name)
        most = min(planned.gpus if planned and is_sized else idle, self.spare)
        if fewest > self.spare:
            return False
        sizes = [fewest, *(size for size in larger if size <= most)]
        gains = self.gains(queue, index, sizes)
        with self._cluster.because(_reason(context, job, plan)):
            for option in np.argsort(-gains, kind="stable").tolist():
                if gains[option] >= 0 and self.start(job, sizes[option]):
                    self._risk.add(
                        [sizes[option]], context.firm_if_started([job], [sizes[option]], self.name)
                    )
                    return True
        return False

    @cached_property
    def _owner(self) -> tuple[JobSpec, int, float]:
        """The reservation's job, its size, and its worth, which doubles again and again once it is late."""
        assert self._reservation
        context, parameters = self._context, self._context.parameters
        job = context.waiting_job(self._reservation.job_id)
        assert job
        doublings = max(context.snapshot.time - self._reservation.due, 0) / parameters.late_doubling
        worth = Queue(context, [job]).worth(np.zeros(1, np.int64))[0]
        return (
            job,
            context.sizes(job, self.name)[0],
            worth * 2 ** min(doublings, parameters.most_late_doublings),
        )

    @cached_property
    def _risk(self) -> PoolRisk:
        """Of the jobs that run, those started since the snapshot, and the one that has reserved nodes."""
        context, risk = self._context, self._context.risk_in(self.name)
        for attempt in self._cluster.started.values():
            if attempt.job.id not in context.running_ids and context.pool_of(attempt) == self.name:
                risk.add([attempt.gpus], context.firm_if_started([attempt.job], [attempt.gpus], self.name))
        if stopped := self._cluster.stopped:
            gpus = [-a.gpus * (a.job.id in stopped) for a in context.still_running(self.name)[0]]
            risk.add(gpus, context.firm_running(self.name))
        if self._reservation:
            risk.add([self._owner[1]], self._owners_load)
        return risk

    @cached_property
    def _owners_load(self) -> Floats:
        assert self._reservation
        (job, size, _), now = self._owner, self._context.snapshot.time
        return self._context.firm_if_started([job], [size], self.name, max(self._reservation.due - now, 0))


def _reason_to_reserve(context: SchedulingContext, job: JobSpec) -> Reason:
    why = "is so near its deadline" if is_near_deadline(context, job) else "has waited so long"
    return Reason("heuristic", f"Job {job.id} {why} that it reserved nodes.")


def _reason(context: SchedulingContext, job: JobSpec, plan: StandingPlan) -> Reason:
    if is_near_deadline(context, job):
        return Reason("heuristic", f"The deadline of job {job.id} is near.")
    if plan.by == "milp" and job.id in plan.starts:
        return Reason("heuristic", f"Job {job.id} was the first in the MILP's order that had room.")
    return Reason("heuristic", f"Job {job.id} was the most urgent that had room and was worth its risk.")
