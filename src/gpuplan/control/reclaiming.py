"""Stopping checkpointable jobs, to give GPUs back to a service or to a team within its quota."""

from collections.abc import Sequence

from gpuplan.control.ledger import Ledger
from gpuplan.control.outlook import Outlook
from gpuplan.control.placement import find_block
from gpuplan.control.queue import Queue
from gpuplan.domain.cluster import Node
from gpuplan.domain.plan import Proposal
from gpuplan.domain.workloads import Attempt, GpusByNode


def reclaim_for_services(outlook: Outlook, ledger: Ledger) -> None:
    """For a floor that free GPUs could not restore."""
    for need in outlook.needs:
        service, floor = need.service, int(need.floor[0])
        while ledger.can_grow(service, floor):
            usable = set(ledger.nodes_to_grow_on(service))
            nodes = [node for node in outlook.snapshot.nodes if node.name in usable]
            replica = service.replica_gpus
            if not _make_room(ledger, _stoppable(outlook, ledger), nodes, replica, replica):
                break
            ledger.grow(service, floor)


def reclaim_for_quotas(outlook: Outlook, ledger: Ledger) -> None:
    """For a job within its team's quota, from teams that are over theirs."""
    admission = ledger.admission
    if not _borrowers(outlook, ledger):
        return
    queue = Queue(outlook)
    for job in (queue.jobs[index] for index in queue.order(Proposal())):
        is_owed = job.gpus <= admission.quota_left(job.team) < float("inf")
        if not is_owed or job.id in ledger.started or not admission.allows(job, job.gpus):
            continue
        if ledger.free_block(job):  # It waits for a service's sake, so a stop would gain nothing.
            continue
        barred = admission.barred(job, outlook.safe_seconds(job))
        for pool in ledger.pools_for(job):
            nodes = [node for node in ledger.pools[pool] if node.name not in barred]
            if block := _make_room(ledger, _borrowers(outlook, ledger), nodes, job.gpus, job.gpus_per_node):
                ledger.start(job, block)
                break


def _stoppable(outlook: Outlook, ledger: Ledger) -> list[Attempt]:
    """The cheapest to stop first."""
    settings, now = outlook.settings, outlook.snapshot.time
    running = (
        a for a in outlook.snapshot.running if settings.may_stop(a.job) and a.job.id not in ledger.stopped
    )
    return sorted(
        running, key=lambda a: a.job.priority * a.gpus * settings.seconds_lost(a.job, now - a.started)
    )


def _borrowers(outlook: Outlook, ledger: Ledger) -> list[Attempt]:
    """Only so many of each team's jobs as bring it back within its quota."""
    left: dict[str, float] = {}
    borrowers = []
    for attempt in _stoppable(outlook, ledger) if outlook.teams else ():
        team = attempt.job.team
        if left.setdefault(team, ledger.admission.quota_left(team)) < 0:
            left[team] += attempt.gpus
            borrowers.append(attempt)
    return borrowers


def _make_room(
    ledger: Ledger, victims: Sequence[Attempt], nodes: Sequence[Node], gpus: int, gpus_per_node: int | None
) -> GpusByNode | None:
    """Stop the first of `victims` that clear a block, or none at all."""
    room = dict(ledger.free)
    for count, attempt in enumerate(victims, start=1):
        room.update({node: room[node] + held for node, held in attempt.nodes.items()})
        if block := find_block(nodes, room, gpus, gpus_per_node):
            for victim in reversed(victims[:count]):
                if any(ledger.free[node] < block.get(node, 0) for node in victim.nodes):
                    ledger.stop(victim)
            return block
    return None
