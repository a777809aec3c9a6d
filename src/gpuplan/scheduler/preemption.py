"""Stopping checkpointable jobs, to give GPUs back to a service or to a team within its quota."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

from gpuplan.config.services import ServiceSettings
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.snapshot import Reason
from gpuplan.scheduler.cluster_state import ClusterState
from gpuplan.scheduler.context import SchedulingContext
from gpuplan.scheduler.dispatch import dispatch
from gpuplan.scheduler.lending import floor_reason
from gpuplan.scheduler.queue import Queue
from gpuplan.scheduler.state import Reservation, StandingPlan


def preempt_for_services(context: SchedulingContext, cluster: ClusterState) -> None:
    """For a floor that free GPUs could not restore."""
    for target in context.targets:
        service, floor = target.service, int(target.floor[0])
        while cluster.can_grow(service, floor):
            victims = _stoppable(context, cluster, cluster.nodes_to_grow_on(service))
            with cluster.because(floor_reason(target)):
                if not _stop_until(cluster, victims, partial(_has_room_for_replica, cluster, service)):
                    break
                cluster.grow(service, floor)


def preempt_for_quotas(
    context: SchedulingContext, cluster: ClusterState, reserved: Mapping[str, Reservation]
) -> None:
    """For a job within its team's quota, from teams over theirs, and only if dispatch then starts it."""
    if not context.teams or not _borrowers(context, cluster, cluster.free):
        return
    admission, queue, refused = cluster.admission, Queue(context), set()
    for job in (queue.jobs[index] for index in queue.order()):
        is_owed = job.gpus <= admission.quota_left(job.team) < math.inf and admission.allows(job, job.gpus)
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


def _stoppable(context: SchedulingContext, cluster: ClusterState, nodes: Collection[str]) -> list[Attempt]:
    """Those on these nodes, the cheapest to stop first."""
    settings, now = context.settings, context.snapshot.time

    def cost(attempt: Attempt) -> float:
        return attempt.job.priority * attempt.gpus * settings.seconds_lost(attempt.job, now - attempt.started)

    running = (
        a for a in context.snapshot.running if settings.may_stop(a.job) and a.job.id not in cluster.stopped
    )
    return sorted((attempt for attempt in running if any(node in nodes for node in attempt.nodes)), key=cost)


def _borrowers(context: SchedulingContext, cluster: ClusterState, nodes: Collection[str]) -> list[Attempt]:
    """Only so many of each team's as bring it within its quota, and none too young to have made progress."""
    left: dict[str, float] = {}
    borrowers = []
    for attempt in _stoppable(context, cluster, nodes):
        team, is_young = (
            attempt.job.team,
            context.snapshot.time - attempt.started < context.parameters.shortest_loan,
        )
        if not is_young and left.setdefault(team, cluster.admission.quota_left(team)) < 0:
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
