"""Keeping big jobs from starving: the most overdue job of each pool has nodes emptied for it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from gpuplan.control.admission import Admission
from gpuplan.control.memory import Reservation
from gpuplan.control.outlook import Outlook
from gpuplan.control.placement import find_block
from gpuplan.control.queue import Queue, is_due
from gpuplan.domain.cluster import Node
from gpuplan.domain.plan import Proposal
from gpuplan.domain.units import HOUR, WEEK
from gpuplan.domain.workloads import Submission

EARLIEST = 6 * HOUR
LATEST = WEEK
QUOTA_PATIENCE = 24 * HOUR
LARGE_SHARE = 0.25
# A job first waits this many times as long as emptying its nodes and running it would hold up the pool.
WAIT_PER_DISRUPTION = 12
# The promise is the time by which each job on the reserved nodes has ended with this chance.
PROMISE_QUANTILE = 0.8


def reserve(
    outlook: Outlook, admission: Admission, before: Mapping[str, Reservation]
) -> dict[str, Reservation]:
    """A reservation for each pool that has an overdue job. A job keeps its own until it starts."""
    if not outlook.pools:
        return {}
    waiting = {job.id: job for job in outlook.snapshot.waiting if admission.allows(job, job.gpus)}
    owners = {pool: waiting[held.job_id] for pool, held in before.items() if held.job_id in waiting}
    pressing = sorted(
        (pair for pair in _pressing(outlook, admission) if pair[1].id in waiting), key=lambda pair: -pair[0]
    )
    after: dict[str, Reservation] = {}
    for pool in outlook.pools if owners or pressing else ():
        draining = _Draining(outlook, admission, pool)
        if pool in owners and (renewed := draining.reservation_for(owners[pool])):
            # The promise never moves later: once it is missed, nothing more is backfilled.
            after[pool] = Reservation(renewed.job_id, renewed.nodes, min(renewed.due, before[pool].due))
            continue
        taken = {held.job_id for held in (*before.values(), *after.values())}
        for _, job in pressing:
            if (
                job.id not in taken
                and (new := draining.reservation_for(job))
                and draining.is_earned(job, new)
            ):
                after[pool] = new
                break
    return after


def claim_quotas(outlook: Outlook, admission: Admission) -> None:
    """Keep quota for each team's oldest overdue job, or its smaller ones would use it up for ever."""
    most = {team.name: team.most_gpus for team in outlook.teams if team.quota is not None}
    empty = {node.name: node.gpus for node in outlook.snapshot.nodes} if most else {}
    for job in outlook.snapshot.waiting if most else ():
        is_overdue = outlook.snapshot.time - job.ready >= QUOTA_PATIENCE and admission.is_ready(job)
        if is_overdue and job.team not in admission.claims and 1 < job.gpus <= most.get(job.team, 0):
            unfit = admission.unfit(job)
            usable = (
                [n for n in nodes if n.name not in unfit]
                for pool, nodes in outlook.pools.items()
                if job.may_use(pool)
            )
            if any(find_block(nodes, empty, job.gpus, job.gpus_per_node) for nodes in usable):
                admission.claims[job.team] = job


def may_backfill(outlook: Outlook, job: Submission, reservation: Reservation) -> bool:
    """Only a job that is as likely to end in time as those that the promise rests on."""
    ends = outlook.snapshot.time + outlook.forecasts.run_times[job.id].quantile(PROMISE_QUANTILE)
    return ends <= reservation.due


def _pressing(outlook: Outlook, admission: Admission) -> Iterator[tuple[float, Submission]]:
    """Jobs that smaller ones could pass for ever, with the cost of their wait.

    A middling job is left to the order for now, unless its wait costs more than all those ahead of it do.
    """
    queue, ahead = Queue(outlook), 0.0
    large = LARGE_SHARE * min(sum(node.gpus for node in nodes) for nodes in outlook.pools.values())
    for index in queue.order(Proposal()):
        job, cost = queue.jobs[index], queue.wait_costs[index]
        age = outlook.snapshot.time - job.ready
        gpus = max(outlook.fewest_gpus(job, pool) for pool in outlook.pools)
        is_overdue = age >= EARLIEST and (age >= LATEST or gpus >= large or cost >= ahead)
        is_pressed = (is_overdue or is_due(outlook, job)) and not outlook.bookings.get(job.id)
        if is_pressed and (gpus > 1 or admission.is_crowded_out(job)):
            yield cost, job
        ahead += cost


class _Draining:
    """When the nodes of one pool would empty, if nothing new started on them."""

    def __init__(self, outlook: Outlook, admission: Admission, pool: str) -> None:
        self._admission = admission
        self._outlook, self._pool, self._nodes = outlook, pool, outlook.pools[pool]
        self._sizes = {node.name: node.gpus for node in self._nodes}
        self._leaving = _departures(outlook, self._nodes)
        self._seconds_until = cache(self._seconds_until_room)

    def reservation_for(self, job: Submission) -> Reservation | None:
        """None for a job that the empty pool could not hold, even in the services' quietest step."""
        kept = sum(int(need.firm.min()) for need in self._outlook.needs_in(self._pool))
        gpus = self._outlook.fewest_gpus(job, self._pool)
        if not job.may_use(self._pool) or gpus > sum(self._sizes.values()) - kept:
            return None
        ready = self._seconds_until(job.gpus_per_node or gpus)
        seconds = self._outlook.safe_seconds(job, self._outlook.pace(job, gpus, self._pool))
        unfit = self._admission.unfit(job) | self._admission.in_maintenance(seconds)
        nodes = [node for node in self._nodes if node.name not in unfit]
        block = find_block(nodes, self._sizes, gpus, job.gpus_per_node, ready.__getitem__)
        if not block:
            return None
        return Reservation(
            job.id, tuple(block), self._outlook.snapshot.time + max(map(ready.__getitem__, block))
        )

    def is_earned(self, job: Submission, reservation: Reservation) -> bool:
        now = self._outlook.snapshot.time
        blocking = (
            reservation.due - now + self._outlook.forecasts.run_times[job.id].quantile(PROMISE_QUANTILE)
        )
        disruption = blocking * job.gpus / sum(self._sizes.values())
        earned = min(EARLIEST + WAIT_PER_DISRUPTION * disruption, LATEST)
        return now - job.ready >= earned or is_due(self._outlook, job)

    def _seconds_until_room(self, gpus: int) -> dict[str, float]:
        """When each node has `gpus` free, or is empty if it has fewer."""
        ready = dict.fromkeys(self._sizes, 0.0)
        for node, leaving in self._leaving.items():
            free = self._sizes[node] - sum(count for _, count in leaving)
            for seconds, count in leaving:
                if free < gpus:
                    free, ready[node] = free + count, seconds
        return ready


def _departures(outlook: Outlook, nodes: Sequence[Node]) -> dict[str, list[tuple[float, int]]]:
    """For each node, in time order: the seconds until some GPUs come free, and how many."""
    leaving: dict[str, list[tuple[float, int]]] = {node.name: [] for node in nodes}
    for attempt in outlook.running_in(nodes[0].pool):
        seconds = outlook.seconds_left(attempt, PROMISE_QUANTILE)
        for node, count in attempt.nodes.items():
            leaving[node].append((seconds, count))
    for need in outlook.needs_in(nodes[0].pool):
        cap, step = need.service.swap_cap, outlook.settings.step_seconds
        for node, count in outlook.snapshot.holdings.get(need.service.name, {}).items():
            # Moving a GPU to another node takes two swaps.
            leaving[node].append(((1 + 2 * count / cap) * step if cap else 52 * WEEK, count))
    return {node: sorted(departures) for node, departures in leaving.items()}
