"""Stopping checkpointable jobs, to give GPUs back to a service or to a team within its quota."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

from gpuplan.config.services import ServiceSettings
from gpuplan.control.dispatch import dispatch
from gpuplan.control.ledger import Ledger
from gpuplan.control.memory import Reservation
from gpuplan.control.outlook import SHORTEST_LOAN, Outlook
from gpuplan.control.queue import Queue
from gpuplan.domain.plan import Proposal
from gpuplan.domain.workloads import Attempt, Submission


def reclaim_for_services(outlook: Outlook, ledger: Ledger) -> None:
    """For a floor that free GPUs could not restore."""
    for need in outlook.needs:
        service, floor = need.service, int(need.floor[0])
        while ledger.can_grow(service, floor):
            victims = _stoppable(outlook, ledger, ledger.nodes_to_grow_on(service))
            if not _stop_until(ledger, victims, partial(_has_room_for_replica, ledger, service)):
                break
            ledger.grow(service, floor)


def reclaim_for_quotas(outlook: Outlook, ledger: Ledger, reserved: Mapping[str, Reservation]) -> None:
    """For a job within its team's quota, from teams over theirs, and only if dispatch then starts it."""
    if not outlook.teams or not _borrowers(outlook, ledger, ledger.free):
        return
    admission, queue, refused = ledger.admission, Queue(outlook), set()
    for job in (queue.jobs[index] for index in queue.order(Proposal())):
        is_owed = job.gpus <= admission.quota_left(job.team) < math.inf and admission.allows(job, job.gpus)
        if not is_owed or job.id in ledger.started or (shape := ledger.shape_of(job)) in refused:
            continue
        if not any(
            _start_by_stopping(outlook, ledger, job, pool, reserved) for pool in ledger.pools_for(job)
        ):
            refused.add(shape)


def _start_by_stopping(
    outlook: Outlook, ledger: Ledger, job: Submission, pool: str, reserved: Mapping[str, Reservation]
) -> bool:
    seconds = outlook.safe_seconds(job, outlook.pace(job, job.gpus, pool))
    closed = ledger.admission.unfit(job) | ledger.admission.in_maintenance(seconds)
    usable = {node.name for node in ledger.pools[pool]} - closed
    has_room = partial(ledger.free_block, job, ledger.free.keys() - usable)
    if stopped := _stop_until(ledger, _borrowers(outlook, ledger, usable), has_room):
        dispatch(outlook.of(ledger.outcome()), ledger, Proposal(), reserved, only=job.id)
        for attempt in stopped if job.id not in ledger.started else ():
            ledger.spare(attempt)
    return job.id in ledger.started


def _has_room_for_replica(ledger: Ledger, service: ServiceSettings) -> bool:
    return any(ledger.free[node] >= service.replica_gpus for node in ledger.nodes_to_grow_on(service))


def _stoppable(outlook: Outlook, ledger: Ledger, nodes: Collection[str]) -> list[Attempt]:
    """Those on these nodes, the cheapest to stop first."""
    settings, now = outlook.settings, outlook.snapshot.time

    def cost(attempt: Attempt) -> float:
        return attempt.job.priority * attempt.gpus * settings.seconds_lost(attempt.job, now - attempt.started)

    running = (
        a for a in outlook.snapshot.running if settings.may_stop(a.job) and a.job.id not in ledger.stopped
    )
    return sorted((attempt for attempt in running if any(node in nodes for node in attempt.nodes)), key=cost)


def _borrowers(outlook: Outlook, ledger: Ledger, nodes: Collection[str]) -> list[Attempt]:
    """Only so many of each team's as bring it within its quota, and none too young to have made progress."""
    left: dict[str, float] = {}
    borrowers = []
    for attempt in _stoppable(outlook, ledger, nodes):
        team, is_young = attempt.job.team, outlook.snapshot.time - attempt.started < SHORTEST_LOAN
        if not is_young and left.setdefault(team, ledger.admission.quota_left(team)) < 0:
            left[team] += attempt.gpus
            borrowers.append(attempt)
    return borrowers


def _stop_until(ledger: Ledger, victims: Iterable[Attempt], has_room: Callable[[], object]) -> list[Attempt]:
    """Stop the first victims that make room, less any that prove needless; or none, if all would not do."""
    stopped = []
    for attempt in victims:
        if has_room():
            break
        ledger.stop(attempt)
        stopped.append(attempt)
    is_enough = has_room()
    for attempt in stopped[::-1]:
        ledger.spare(attempt)
        if is_enough and not has_room():
            ledger.stop(attempt)
    return [attempt for attempt in stopped if attempt.job.id in ledger.stopped]
