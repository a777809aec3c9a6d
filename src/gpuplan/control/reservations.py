"""Keeping big jobs from starving: the most overdue job of each pool has nodes emptied for it."""

from collections.abc import Sequence

from gpuplan.control.ledger import Ledger
from gpuplan.control.memory import Reservation
from gpuplan.control.outlook import Outlook
from gpuplan.control.placement import find_block
from gpuplan.control.queue import wait_cost
from gpuplan.domain.cluster import Node
from gpuplan.domain.units import HOUR
from gpuplan.domain.workloads import Submission

RESERVE_AFTER_HOURS = 12.0
# A job may use reserved nodes only if it has at most this chance of delaying their owner.
OVERRUN_CHANCE = 0.2
SERVICE_DRAIN = 1.0


def reserve(outlook: Outlook, ledger: Ledger, before: dict[str, Reservation]) -> dict[str, Reservation]:
    """A reservation for each pool that has an overdue job. A job keeps its own until it starts."""
    now = outlook.snapshot.time
    overdue = [job for job in outlook.snapshot.waiting if now - job.submitted >= RESERVE_AFTER_HOURS * HOUR]
    overdue.sort(key=lambda job: -wait_cost(job, now))
    after: dict[str, Reservation] = {}
    for pool, nodes in ledger.pools.items():
        held = before.get(pool)
        taken = {reservation.job_id for reservation in after.values()}
        candidates = [job for job in overdue if pool in ledger.pools_for(job) and job.id not in taken]
        candidates.sort(key=lambda job: held is None or job.id != held.job_id)
        if job := next((job for job in candidates if can_ever_start(outlook, nodes, job)), None):
            after[pool] = _reservation(outlook, nodes, job, held if held and held.job_id == job.id else None)
    return after


def may_backfill(outlook: Outlook, job: Submission, reservation: Reservation) -> bool:
    ends = outlook.snapshot.time + outlook.forecasts.run_times[job.id].quantile(1 - OVERRUN_CHANCE)
    return ends <= reservation.due


def can_ever_start(outlook: Outlook, nodes: Sequence[Node], job: Submission) -> bool:
    """Whether the empty pool would have room for it in the services' quietest step of the week."""
    room = {node.name: node.gpus for node in nodes}
    block = find_block(nodes, room, job.gpus, job.gpus_per_node)
    kept = sum(int(need.floor.min()) for need in outlook.needs_in(nodes[0].pool))
    return block is not None and job.gpus <= sum(room.values()) - kept


def _reservation(
    outlook: Outlook, nodes: Sequence[Node], job: Submission, held: Reservation | None
) -> Reservation:
    share = job.gpus_per_node or job.gpus
    ready = _seconds_until_room(outlook, nodes, share)
    room = {node.name: node.gpus for node in nodes}
    block = find_block(nodes, room, job.gpus, job.gpus_per_node, preference=ready.__getitem__) or {}
    due = outlook.snapshot.time + max(ready[node] for node in block)
    # The promise never moves later: once it is missed, nothing more is backfilled.
    return Reservation(job.id, tuple(block), min(due, held.due) if held else due)


def _seconds_until_room(outlook: Outlook, nodes: Sequence[Node], gpus: int) -> dict[str, float]:
    """When each node is expected to have `gpus` free, or to be empty if it has fewer."""
    leaving: dict[str, list[tuple[float, int]]] = {node.name: [] for node in nodes}
    for attempt in outlook.running_in(nodes[0].pool):
        left = outlook.seconds_left(attempt)
        for node, count in attempt.nodes.items():
            leaving[node].append((left, count))
    for need in outlook.needs_in(nodes[0].pool):
        service = need.service
        for node, count in outlook.snapshot.holdings.get(service.name, {}).items():
            # Moving a replica takes two swaps.
            steps = 2 * count / service.swap_cap if service.swap_cap else float("inf")
            leaving[node].append((SERVICE_DRAIN * (1 + steps) * outlook.settings.step_seconds, count))
    ready = {}
    for node in nodes:
        free, seconds = node.gpus - sum(count for _, count in leaving[node.name]), 0.0
        for left, count in sorted(leaving[node.name]):
            if free < gpus:
                free, seconds = free + count, left
        ready[node.name] = seconds
    return ready
