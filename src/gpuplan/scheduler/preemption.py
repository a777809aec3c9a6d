"""Stopping checkpointable jobs, for a service, for a team within its quota, or for a far more urgent job."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import compress

import numpy as np

from gpuplan.config.services import ServiceSettings
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.snapshot import Reason
from gpuplan.scheduler.cluster_state import ClusterState
from gpuplan.scheduler.context import SchedulingContext
from gpuplan.scheduler.dispatch import PoolDispatch, dispatch
from gpuplan.scheduler.reservations import barred_nodes
from gpuplan.model.placement import cheapest_block
from collections import defaultdict
from gpuplan.scheduler.lending import Lender, floor_reason
from gpuplan.scheduler.queue import Queue, is_due
from gpuplan.scheduler.state import Reservation, StandingPlan


def preempt_for_services(context: SchedulingContext, cluster: ClusterState) -> None:
    """For a floor that free GPUs could not restore."""
    for target in context.targets:
        with cluster.because(floor_reason(target)):
            grow_by_stopping(context, cluster, target.service, int(target.floor[0]), context.snapshot.running)


def grow_by_stopping(
    context: SchedulingContext,
    cluster: ClusterState,
    service: ServiceSettings,
    gpus: int,
    attempts: Sequence[Attempt],
) -> None:
    """Bring a service to `gpus`, by stopping as few of these running jobs as will do."""
    while cluster.can_grow(service, gpus):
        victims = _stoppable(context, cluster, cluster.nodes_to_grow_on(service), attempts)
        if victims:
            ranked = Victims(context, victims)
            need = min(gpus - cluster.held(service), cluster.swaps_left(service))
            victims = [victims[i] for i in np.argsort(ranked.harm / np.minimum(ranked.gpus, need), kind="stable")]
        if not _stop_until(cluster, victims, partial(_has_room_for_replica, cluster, service)):
            break
        cluster.grow(service, gpus)


class Victims:
    def __init__(self, context: SchedulingContext, attempts: Sequence[Attempt]) -> None:
        self.attempts, now = attempts, context.snapshot.time
        done = [(now - a.started) * context.pace(a.job, a.gpus, context.pool_of(a)) for a in attempts]
        queue = Queue(context, [a.job for a in attempts], np.array(done))
        self.gpus, self.urgency = np.array([a.gpus for a in attempts]), queue.urgency
        lost = np.array([context.settings.seconds_lost(a.job, now - a.started) for a in attempts]) / 3600
        self.lost = lost * self.gpus
        self.harm = self.lost * queue.priority + queue.wait_costs * lost + context.parameters.pause_hours * queue.urgency * self.gpus


def preempt_for_jobs(context, cluster, plan, reserved) -> None:
    parameters, planning = context.parameters, context.settings.planning
    if not planning.preempt_for_jobs or all(job.id in cluster.started for job in context.snapshot.waiting):
        return
    now = context.snapshot.time
    attempts = [
        a for a in context.snapshot.running if has_made_progress(context, a) and a.job.id not in cluster.stopped
        and context.stops_so_far(a.job) < planning.max_stops_per_day * max((now - a.job.submitted) / 86400, 1)
    ]
    if not attempts:
        return
    victims, queue = Victims(context, attempts), Queue(context)
    order, refused = queue.order(), set()
    left = np.ones(len(attempts), bool)
    owners = {held.job_id for held in reserved.values()}
    waiting = np.array([i not in cluster.started and i not in cluster.stopped for i in queue.ids])
    for index in order.tolist():
        job = queue.jobs[index]
        is_pressed = is_due(context, job) or job.id in owners
        most = np.inf if is_pressed else queue.urgency[index] / parameters.urgency_to_stop
        if job.id in cluster.started or job.id in cluster.stopped or not (mask := left & (victims.urgency < most)).any():
            continue
        if not cluster.admission.allows(job, job.gpus) or (shape := (cluster.shape_of(job), is_pressed)) in refused:
            continue
        for pool in cluster.pools_for(job):
            gpus = context.fewest_gpus(job, pool)
            nodes = cluster.pools[pool]
            lender = Lender(cluster, pool, context.targets_in(pool), context.settings.may_stop(job))
            barred = barred_nodes(context, cluster.admission, job, gpus, pool, reserved.get(pool))
            unit = victims.harm / np.minimum(victims.gpus, gpus)
            here = [i for i in np.argsort(unit, kind="stable").tolist() if mask[i] and context.pool_of(attempts[i]) == pool]
            if lender.spare() + victims.gpus[here].sum() < gpus:
                continue
            room, on = lender.room(), defaultdict(list)
            for i in here:
                for node, n in attempts[i].nodes.items():
                    room[node] += n
                    on[node].append((i, n))
            surplus = max(lender.spare() - cluster.free_in(pool), 0)
            def harm(node, share):
                need, total = share - cluster.free[node.name], 0.0
                movable = room[node.name] - cluster.free[node.name] - sum(n for _, n in on[node.name])
                need -= min(movable, surplus)
                for i, n in on[node.name]:
                    if need > 0:
                        total, need = total + unit[i] * min(n, gpus), need - n
                return total + 1e3 * max(need, 0)
            block = cheapest_block([n for n in nodes if n.name not in barred], gpus, job.gpus_per_node, harm, room)
            if not block:
                continue
            names = {n.name for n in block.nodes}
            first = [i for i in here if not names.isdisjoint(attempts[i].nodes)]
            services = sum(h.get(n, 0) for h in cluster.holdings.values() for n in names)
            rest = [i for i in here if i not in first][: services + max(-lender.spare(), 0)]
            def has_room():
                return PoolDispatch(context, cluster.copy(), pool, reserved.get(pool)).start(job, gpus)
            with cluster.because(Reason("heuristic", f"Job {job.id} was far more urgent.")):
                stopped = _stop_until(cluster, [attempts[i] for i in first + rest], has_room)
            if not stopped:
                continue
            chosen = [i for i in first + rest if attempts[i].job.id in cluster.stopped]
            helped = order[(waiting & (queue.urgency > parameters.urgency_to_stop * victims.urgency[chosen].max()))[order]]
            helped = helped[(helped != index) & (queue.gpus[helped] <= (over := victims.gpus[chosen].sum() - gpus))]
            gain = queue.wait_costs[index] + queue.wait_costs[helped[queue.gpus[helped].cumsum() <= over]].sum()
            if is_pressed or victims.lost[chosen].sum() * context.typical_priority <= parameters.wait_hours_saved * gain:
                if job.id in owners and reserved.get(pool) and reserved[pool].job_id == job.id:
                    PoolDispatch(context, cluster, pool, reserved[pool]).serve_owner()
                else:
                    dispatch(context, cluster, StandingPlan(), reserved, Queue(context, [job]))
            if job.id in cluster.started:
                left[chosen] = False
                dispatch(context, cluster, plan, reserved, queue)
                waiting = np.array([i not in cluster.started for i in queue.ids]) & waiting
                break
            for attempt in stopped:
                cluster.undo_preemption(attempt)
        else:
            refused.add(shape)


def stop_for_job(
    context: SchedulingContext,
    cluster: ClusterState,
    job: JobSpec,
    attempts: Sequence[Attempt],
    has_room: Callable[[], object],
) -> None:
    """Make room for a job by stopping as few of these as will do.

    It must be due, or far more urgent than each, or two like jobs could stop each other for ever. A job that
    would borrow stops none of another team that is within its quota.
    """
    quota_left, victims = cluster.admission.quota_left, _stoppable(context, cluster, cluster.free, attempts)
    if job.gpus > quota_left(job.team):
        victims = [a for a in victims if a.job.team == job.team or not 0 <= quota_left(a.job.team) < math.inf]
    if victims and not is_due(context, job):
        most = Queue(context, [job]).urgency[0] / context.parameters.urgency_to_stop
        victims = list(compress(victims, Queue(context.after_stopping(victims)).urgency < most))
    _stop_until(cluster, victims, has_room)


def stoppable_jobs(context: SchedulingContext) -> list[Attempt]:
    """The running jobs that the MILP may stop: the least urgent, and those that gain most by growing."""
    attempts = [attempt for attempt in context.snapshot.running if has_made_progress(context, attempt)]
    if not attempts:
        return []
    queue, most = Queue(context.after_stopping(attempts)), context.parameters.most_stops
    least_urgent = np.argsort(queue.urgency, kind="stable").tolist()
    by_gain = np.argsort(-queue.wait_costs * queue.hours / queue.gpus, kind="stable").tolist()
    growing = [index for index in by_gain if can_double(attempts[index])]
    return [attempts[index] for index in dict.fromkeys([*least_urgent[:most], *growing[:most]])]


def can_double(attempt: Attempt) -> bool:
    return 2 * attempt.gpus <= (attempt.job.max_gpus or 0)


def has_made_progress(context: SchedulingContext, attempt: Attempt) -> bool:
    """Whether it may be stopped, and has run for long enough to outweigh the work that this would lose."""
    age = context.snapshot.time - attempt.started
    return age >= context.parameters.shortest_loan and _may_stop(context, attempt)


def preempt_for_quotas(
    context: SchedulingContext, cluster: ClusterState, reserved: Mapping[str, Reservation]
) -> None:
    """For a job within its team's quota, from teams over theirs, and only if dispatch then starts it."""
    if not context.teams or not _borrowers(context, cluster, cluster.free):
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
        stopped = _stop_until(cluster, _borrowers(context, cluster, usable), has_room)
    if stopped:
        _dispatch_alone(context, cluster, job, reserved)
        for attempt in stopped if job.id not in cluster.started else ():
            cluster.undo_preemption(attempt)
    return job.id in cluster.started


def _dispatch_alone(
    context: SchedulingContext, cluster: ClusterState, job: JobSpec, reserved: Mapping[str, Reservation]
) -> None:
    context = context.of(cluster.outcome())
    others = {pool: held for pool, held in reserved.items() if held.job_id not in (job.id, *cluster.started)}
    dispatch(context, cluster, StandingPlan(), others, Queue(context, [job]))


def _has_room_for_replica(cluster: ClusterState, service: ServiceSettings) -> bool:
    return any(cluster.free[node] >= service.replica_gpus for node in cluster.nodes_to_grow_on(service))


def _may_stop(context: SchedulingContext, attempt: Attempt) -> bool:
    return context.settings.may_stop(attempt.job) and not attempt.terminating


def _stoppable(
    context: SchedulingContext, cluster: ClusterState, nodes: Collection[str], attempts: Sequence[Attempt]
) -> list[Attempt]:
    """Those of `attempts` that may be stopped and are on these nodes, the cheapest to stop first."""
    settings, now = context.settings, context.snapshot.time

    def cost(attempt: Attempt) -> float:
        return attempt.job.priority * attempt.gpus * settings.seconds_lost(attempt.job, now - attempt.started)

    running = (a for a in attempts if _may_stop(context, a) and a.job.id not in cluster.stopped)
    return sorted((attempt for attempt in running if any(node in nodes for node in attempt.nodes)), key=cost)


def _borrowers(context: SchedulingContext, cluster: ClusterState, nodes: Collection[str]) -> list[Attempt]:
    """Only so many of each team's as bring it within its quota, and none too young to have made progress."""
    left: dict[str, float] = {}
    borrowers = []
    for attempt in _stoppable(context, cluster, nodes, context.snapshot.running):
        team = attempt.job.team
        if (
            has_made_progress(context, attempt)
            and left.setdefault(team, cluster.admission.quota_left(team)) < 0
        ):
            left[team] += attempt.gpus
            borrowers.append(attempt)
    return borrowers


def _stop_until(
    cluster: ClusterState, victims: Iterable[Attempt], has_room: Callable[[], object]
) -> list[Attempt]:
    """Stop the first victims that make room, less any that prove needless; or none, if all would not do."""
    stopped = []
    for attempt in victims:
        if has_room():
            break
        cluster.stop(attempt)
        stopped.append(attempt)
    is_enough = has_room()
    for attempt in stopped[::-1]:
        cluster.undo_preemption(attempt)
        if is_enough and not has_room():
            cluster.stop(attempt)
    return [attempt for attempt in stopped if attempt.job.id in cluster.stopped]
