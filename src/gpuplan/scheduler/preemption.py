"""Stopping checkpointable jobs, for a service, for a team within its quota, or for a far more urgent job."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import compress, filterfalse

import numpy as np

from gpuplan.config.services import ServiceSettings
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.snapshot import Reason
from gpuplan.scheduler.cluster_state import ClusterState
from gpuplan.scheduler.context import SchedulingContext
from gpuplan.scheduler.dispatch import PoolDispatch, dispatch
from gpuplan.scheduler.lending import floor_reason
from gpuplan.scheduler.queue import Queue, is_near_deadline
from gpuplan.scheduler.reservations import barred_nodes
from gpuplan.scheduler.resizing import can_double
from gpuplan.scheduler.state import Reservation, StandingPlan
from gpuplan.scheduler.victims import (
    Victims,
    budget_left,
    has_made_progress,
    may_stop,
    solver_may_stop,
    stop_until,
)


def stop_on_interrupted_nodes(context: SchedulingContext, cluster: ClusterState) -> None:
    """A job that is stopped before its spot node is taken away has time to write a checkpoint."""
    for attempt in context.snapshot.running if context.snapshot.interrupted else ():
        if (lost := context.snapshot.interrupted.intersection(attempt.nodes)) and may_stop(context, attempt):
            with cluster.because(
                Reason("heuristic", f"Its spot node {min(lost)} is about to be taken away.")
            ):
                cluster.stop(attempt)


def preempt_for_services(context: SchedulingContext, cluster: ClusterState) -> None:
    """For a floor that free GPUs could not restore. No job is stopped while other pods yield enough."""
    for target in context.targets:
        service, floor = target.service, int(target.floor[0])
        with cluster.because(floor_reason(target)):
            if yielding := cluster.contention.yielding_to(service.name):
                cluster.grow(service, floor, yielding=[a for a in yielding if a.terminating])
                cluster.grow(service, floor, yielding=yielding)
            grow_by_stopping(context, cluster, service, floor, context.snapshot.running, yielding)


def grow_by_stopping(
    context: SchedulingContext,
    cluster: ClusterState,
    service: ServiceSettings,
    gpus: int,
    attempts: Sequence[Attempt],
    yielding: Sequence[Attempt] = (),
) -> None:
    """Bring a service to `gpus`, by stopping as few of these running jobs as will do."""
    while (wanted := cluster.growth_to(service, gpus)) >= service.replica_gpus:
        victims = _stoppable(context, cluster, cluster.nodes_to_grow_on(service), attempts, wanted)
        has_room = partial(cluster.places_for, service, service.replica_gpus, yielding=yielding)
        if not stop_until(cluster, victims, has_room):
            break
        cluster.grow(service, gpus, yielding=yielding)


def preempt_bypassers(
    context: SchedulingContext, cluster: ClusterState, reserved: Mapping[str, Reservation]
) -> None:
    """Start each reservation's job over the pods that have slipped into its nodes as they were emptied."""
    for pool, held in reserved.items():
        if not (job := context.waiting_job(held.job_id)):
            continue
        slipped, nodes = cluster.contention.slipped_past(job)
        if not nodes or PoolDispatch(context, cluster.copy(), pool, held).start_owner():
            continue
        (trial := cluster.copy()).displace(slipped, nodes)
        if PoolDispatch(context, trial, pool, held).start_owner():
            cluster.displace(slipped, nodes.intersection(trial.started[job.id].nodes))
            PoolDispatch(context, cluster, pool, held).start_owner()
            cluster.return_unused(slipped)


def preempt_for_jobs(
    context: SchedulingContext,
    cluster: ClusterState,
    plan: StandingPlan,
    reserved: Mapping[str, Reservation],
    attempts: Sequence[Attempt],
) -> None:
    """Start the jobs that dispatch left waiting, in order, where stopping some of `attempts` is worth it."""
    if all(job.id in cluster.started for job in context.snapshot.waiting):
        return
    if attempts := [a for a in attempts if solver_may_stop(context, a) and a.job.id not in cluster.stopped]:
        _Preemption(context, cluster, plan, reserved, attempts).run()


class _Preemption:
    """One pass over the queue, which trades running jobs for waiting ones."""

    def __init__(
        self,
        context: SchedulingContext,
        cluster: ClusterState,
        plan: StandingPlan,
        reserved: Mapping[str, Reservation],
        attempts: Sequence[Attempt],
    ) -> None:
        self._context, self._cluster, self._plan, self._reserved = context, cluster, plan, reserved
        self._victims, self._queue = Victims(context, attempts), Queue(context)
        self._order = self._queue.order()
        self._still_running = np.ones(len(attempts), bool)
        self._owners = {held.job_id for held in reserved.values()}

    def run(self) -> None:
        cluster, queue, refused = self._cluster, self._queue, set()
        least = self._victims.urgency.min() * self._context.parameters.urgency_to_stop
        for index in self._order.tolist():
            job = queue.jobs[index]
            is_pressed = is_near_deadline(self._context, job) or job.id in self._owners
            if not (is_pressed or queue.urgency[index] > least) or not self._is_waiting(job.id):
                continue
            shape = cluster.shape_of(job), is_pressed
            if shape in refused or not cluster.admission.allows(job, job.gpus):
                continue
            pools = filterfalse(self._context.is_saturated, cluster.pools_for(job))
            if any(self._start(index, pool, is_pressed) for pool in pools):
                dispatch(self._context, cluster, self._plan, self._reserved, queue)
            else:
                refused.add(shape)

    def _is_waiting(self, job_id: str) -> bool:
        return not (
            job_id in self._cluster.started or job_id in self._cluster.stopped or job_id in self._plan.held
        )

    def _start(self, index: int, pool: str, is_pressed: bool) -> bool:
        """Whether the job could be started. If not, nothing is stopped.

        One that is near its deadline may stop any job, and one that has reserved nodes any that is smaller.
        """
        context, cluster, victims, job = self._context, self._cluster, self._victims, self._queue.jobs[index]
        gpus, reservation = context.fewest_gpus(job, pool), self._reserved.get(pool)
        barred = barred_nodes(context, cluster.admission, job, gpus, pool, reservation)
        nodes = [node for node in cluster.pools[pool] if node.name not in barred]
        urgency = self._queue.urgency[index]
        if is_pressed:
            urgency = np.where(is_near_deadline(context, job) | (victims.gpus < gpus), np.inf, urgency)
        among = self._still_running & victims.outranked_by(job, urgency, cluster.admission)
        if not nodes or not (in_the_way := victims.in_the_way(job, nodes, cluster, among)):
            return False
        with cluster.because(Reason("heuristic", f"Its GPUs went to job {job.id}, which is more urgent.")):
            stopped = stop_until(
                cluster,
                (victims.attempts[victim] for victim in in_the_way),
                lambda: PoolDispatch(context, cluster.copy(), pool, reservation).start(job, gpus),
            )
        chosen = [victim for victim in in_the_way if victims.attempts[victim].job.id in cluster.stopped]
        if chosen and reservation and reservation.job_id == job.id:
            PoolDispatch(context, cluster, pool, reservation).start_owner()
        elif chosen and (is_pressed or self._pays(index, gpus, chosen)):
            dispatch(context, cluster, StandingPlan(), self._reserved, Queue(context, [job]))
        if job.id in cluster.started:
            self._still_running[chosen] = False
            return True
        for attempt in stopped:
            cluster.undo_stop(attempt)
        return False

    def _pays(self, index: int, gpus: int, chosen: list[int]) -> bool:
        """Whether the work lost is worth the waits that end: the job's, and those of any that also fit."""
        context, victims, queue, order = self._context, self._victims, self._queue, self._order
        left_over = victims.gpus[chosen].sum() - gpus
        least = victims.urgency[chosen].max() * context.parameters.urgency_to_stop
        others = order[((queue.urgency > least) & (queue.gpus <= left_over))[order] & (order != index)]
        others = others[np.array([self._is_waiting(queue.ids[other]) for other in others.tolist()], bool)]
        others = others[[not self._cluster.admission.is_limited(queue.jobs[i]) for i in others.tolist()]]
        others = others[queue.gpus[others].cumsum() <= left_over]
        hours = context.parameters.wait_hours_saved * budget_left(context, self._cluster)
        saved = hours * (queue.wait_costs[index] + queue.wait_costs[others].sum())
        return bool(victims.lost[chosen].sum() * context.typical_priority <= saved)


def stop_for_job(
    context: SchedulingContext,
    cluster: ClusterState,
    job: JobSpec,
    attempts: Sequence[Attempt],
    has_room: Callable[[], object],
) -> None:
    """Make room for a job by stopping as few as will do of those of `attempts` that it outranks."""
    if victims := _stoppable(context, cluster, cluster.free, attempts, job.gpus):
        urgency = np.inf if is_near_deadline(context, job) else Queue(context, [job]).urgency[0]
        outranked = Victims(context, victims).outranked_by(job, urgency, cluster.admission)
        stop_until(cluster, compress(victims, outranked), has_room)


def stoppable_jobs(context: SchedulingContext, cluster: ClusterState) -> list[Attempt]:
    """The running jobs that the MILP may stop: the least urgent, and those that gain most by growing."""
    attempts = [attempt for attempt in context.snapshot.running if solver_may_stop(context, attempt)]
    if not attempts or not budget_left(context, cluster):
        return []
    queue, most = Queue(context.after_stopping(attempts)), context.parameters.most_stops
    least_urgent = np.argsort(queue.urgency, kind="stable").tolist()
    by_gain = np.argsort(-queue.wait_costs * queue.hours / queue.gpus, kind="stable").tolist()
    growing = [index for index in by_gain if can_double(attempts[index])]
    return [attempts[index] for index in dict.fromkeys([*least_urgent[:most], *growing[:most]])]


def preempt_for_quotas(
    context: SchedulingContext, cluster: ClusterState, reserved: Mapping[str, Reservation]
) -> None:
    """For a job within its team's quota, from teams over theirs, and only if dispatch then starts it."""
    if not context.teams or not _borrowers(context, cluster, cluster.free, 1):
        return
    admission, queue, refused = cluster.admission, Queue(context), set()
    for job in (queue.jobs[index] for index in queue.order()):
        is_owed = admission.is_owed(job) and admission.allows(job, job.gpus)
        if not is_owed or job.id in cluster.started or (shape := cluster.shape_of(job)) in refused:
            continue
        _dispatch_alone(context, cluster, job, reserved)
        if job.id not in cluster.started and not any(
            _start_by_stopping(context, cluster, job, pool, reserved) for pool in cluster.pools_for(job)
        ):
            refused.add(shape)


def _start_by_stopping(
    context: SchedulingContext,
    cluster: ClusterState,
    job: JobSpec,
    pool: str,
    reserved: Mapping[str, Reservation],
) -> bool:
    seconds = context.safe_seconds(job, context.pace(job, job.gpus, pool))
    closed = cluster.admission.unfit(job) | cluster.admission.in_maintenance(seconds)
    usable = {node.name for node in cluster.pools[pool]} - closed
    has_room = partial(cluster.free_block, job, cluster.free.keys() - usable)
    text = f"Its team was over its quota, and job {job.id} of team {job.team} was owed the GPUs."
    with cluster.because(Reason("heuristic", text)):
        stopped = stop_until(cluster, _borrowers(context, cluster, usable, job.gpus), has_room)
    if stopped:
        _dispatch_alone(context, cluster, job, reserved)
        for attempt in stopped if job.id not in cluster.started else ():
            cluster.undo_stop(attempt)
    return job.id in cluster.started


def _dispatch_alone(
    context: SchedulingContext, cluster: ClusterState, job: JobSpec, reserved: Mapping[str, Reservation]
) -> None:
    context = context.of(cluster.outcome())
    others = {pool: held for pool, held in reserved.items() if held.job_id not in (job.id, *cluster.started)}
    dispatch(context, cluster, StandingPlan(), others, Queue(context, [job]))


def _stoppable(
    context: SchedulingContext,
    cluster: ClusterState,
    nodes: Collection[str],
    attempts: Sequence[Attempt],
    wanted: int,
) -> list[Attempt]:
    """Those of `attempts` on these nodes that may be stopped, the cheapest for each wanted GPU first."""
    running = (a for a in attempts if may_stop(context, a) and a.job.id not in cluster.stopped)
    there = [attempt for attempt in running if any(node in nodes for node in attempt.nodes)]
    return there and [there[index] for index in Victims(context, there).cheapest_first(wanted)]


def _borrowers(
    context: SchedulingContext, cluster: ClusterState, nodes: Collection[str], wanted: int
) -> list[Attempt]:
    """Only so many of each team's as bring it within its quota, and none too young to have made progress."""
    left: dict[str, float] = {}
    borrowers = []
    for attempt in _stoppable(context, cluster, nodes, context.snapshot.running, wanted):
        team = attempt.job.team
        if (
            has_made_progress(context, attempt)
            and left.setdefault(team, cluster.admission.quota_left(team)) < 0
        ):
            left[team] += attempt.gpus
            borrowers.append(attempt)
    return borrowers
