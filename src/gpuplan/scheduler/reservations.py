"""Keeping big jobs from starving: the most overdue job of each pool has nodes emptied for it.

A job earns that once its wait has cost as much as emptying the nodes would cost others. So does a small job
that has room but has long been held back, a job near its deadline, and one that has waited a week. The wait
counts from the job's last stop. Services leave the nodes, and other jobs use them only if they should end in
time. The owner pays for its risk to the services, but not for the wait of later arrivals.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property

import numpy as np

from gpuplan.model.cluster import Node
from gpuplan.model.jobs import JobSpec
from gpuplan.model.placement import could_ever_start, find_block
from gpuplan.model.replicas import replicas_in
from gpuplan.model.units import HOUR, WEEK, Floats
from gpuplan.scheduler.admission import Admission
from gpuplan.scheduler.context import SchedulingContext
from gpuplan.scheduler.packing import empty_gpus_by_island
from gpuplan.scheduler.queue import Queue, is_near_deadline
from gpuplan.scheduler.service_targets import ServiceTarget
from gpuplan.scheduler.state import Reservation


def reserve(
    context: SchedulingContext, admission: Admission, before: Mapping[str, Reservation]
) -> dict[str, Reservation]:
    """A reservation for each pool that has an overdue job. A job keeps its own until it starts."""
    if not context.pools:
        return {}
    waiting = {job.id: job for job in context.snapshot.waiting if admission.allows(job, job.gpus)}
    owners = {pool: waiting[held.job_id] for pool, held in before.items() if held.job_id in waiting}
    after: dict[str, Reservation] = {}
    queue = Queue(context, [job for job in context.snapshot.waiting if not admission.is_limited(job)])
    for pool in context.pools:
        draining = Draining(context, admission, pool)
        if pool in owners and (renewed := draining.reservation_for(owners[pool])):
            # The due time never moves later: once it is missed, nothing more is backfilled.
            after[pool] = Reservation(renewed.job_id, renewed.nodes, min(renewed.due, before[pool].due))
            continue
        taken = {held.job_id for held in (*before.values(), *after.values())}
        for job, drain_hours in _overdue(context, admission, queue, pool):
            if (
                job.id in waiting
                and job.id not in taken
                and (new := draining.reservation_for(job))
                and new.due - context.snapshot.time <= drain_hours * HOUR
            ):
                after[pool] = new
                break
    return after


def claim_quotas(context: SchedulingContext, admission: Admission) -> None:
    """Keep quota for each team's oldest overdue job, or its smaller ones would use it up for ever."""
    rules = admission.rules
    for job in context.snapshot.waiting if rules.teams else ():
        waited = context.snapshot.time - job.ready
        is_overdue = waited >= context.parameters.quota_patience and job.gpus > 1 and admission.is_ready(job)
        may_claim = is_overdue and job.team in rules.teams and job.team not in admission.claims
        if may_claim and rules.within_cap(job, job.gpus) and could_ever_start(job, rules):
            admission.claims[job.team] = job


def barred_nodes(
    context: SchedulingContext,
    admission: Admission,
    job: JobSpec,
    gpus: int,
    pool: str,
    reservation: Reservation | None,
) -> frozenset[str]:
    """The nodes that the rules or a reservation keep the job off now.

    It may backfill reserved nodes only if it is as likely to end in time as the jobs already on them.
    """
    pace = context.pace(job, gpus, pool)
    barred = admission.barred(job, context.safe_seconds(job, pace) if context.snapshot.maintenance else 0)
    if not reservation or reservation.job_id == job.id:
        return barred
    ends = context.snapshot.time + context.run_seconds(job, context.parameters.reservation_quantile) / pace
    return barred if ends <= reservation.due else barred.union(reservation.nodes)


def _overdue(
    context: SchedulingContext, admission: Admission, queue: Queue, pool: str
) -> Iterator[tuple[JobSpec, float]]:
    """Jobs that smaller ones could pass for ever, each with the hours of draining that it may ask for."""
    parameters, queued = context.parameters, context.seconds_queued(queue.jobs)
    here = np.flatnonzero(queue.may_use(pool))
    due = [i for i in here.tolist() if is_near_deadline(context, queue.jobs[i])] if context.deadlines else []
    starved = here[queued[here] >= parameters.latest_reservation]
    pressed = [(index, np.inf) for index in [*due, *starved[np.argsort(-queue.wait_costs[starved])].tolist()]]
    for index, hours in [*pressed, *_earned(context, queue, queued, pool)]:
        if (job := queue.jobs[index]).gpus > 1 or admission.is_crowded_out(job):
            yield job, hours


def _earned(context: SchedulingContext, queue: Queue, queued: Floats, pool: str) -> list[tuple[int, float]]:
    """A job of each size, and the hours of draining that its size has earned, the costliest wait first.

    As in the ski-rental problem, nodes are emptied once waiting has cost as much as that would cost others.
    Jobs of one size can follow each other onto the same nodes, so the most urgent of them count together.
    """
    parameters, capacity = context.parameters, sum(node.gpus for node in context.pools[pool])
    here = np.flatnonzero(queue.may_use(pool))
    old = here[queued[here] >= parameters.earliest_reservation]
    if not len(old):
        return []
    arrivals = [(each.per_hour, each.priority, each.gpus) for each in context.arrivals_in(pool)]
    per_hour, priority, sizes = np.reshape(arrivals, (-1, 3)).T
    arriving = parameters.hours_of_arrivals * per_hour @ parameters.hourly_wait_cost(priority, sizes)
    everyone = queue.wait_costs[here].sum() + arriving
    floors = sum(int(target.floor[0]) for target in context.targets_in(pool))
    spare = capacity - floors - sum(attempt.gpus for attempt in context.running_in(pool))
    earned = []
    for gpus in np.unique(queue.gpus[old]).tolist():
        like = old[queue.gpus[old] == gpus]
        like = like[np.argsort(-queue.urgency[like], kind="stable")]
        paid = np.cumsum(queue.wait_costs[like] * queued[like] / HOUR)
        # Even if no other job is in sight, one like it is taken to be held up.
        others = np.maximum(everyone - queue.wait_costs[like].cumsum(), queue.first_wait_costs[like[0]])
        hourly = parameters.drain_cost * np.sqrt(gpus / capacity) * np.maximum(others, 1e-9)
        if gpus >= parameters.wide_share * capacity and queue.hours[like[0]] < parameters.brief_hours:
            hourly *= parameters.brief_discount
        hours = paid / hourly - queue.hours[like].cumsum()
        if gpus >= parameters.wide_share * capacity and queued[like[0]] >= parameters.longest_wide_wait:
            hours[0] = max(hours[0], parameters.short_delay_hours - queue.hours[like[0]])
        is_small_and_fits = gpus <= min(spare, parameters.small_share * capacity)
        if is_small_and_fits and queued[like].max() >= parameters.longest_hold:
            # An hour is enough for replicas to leave its nodes.
            earned.append((paid[-1], int(like[queued[like].argmax()]), max(float(hours.max()), 1)))
        elif hours.max() > 0:
            earned.append((paid[hours.argmax()], int(like[0]), float(hours.max())))
    return [(index, hours) for _, index, hours in sorted(earned, reverse=True)]


class Draining:
    """When the nodes of one pool would empty, if nothing new started on them."""

    def __init__(self, context: SchedulingContext, admission: Admission, pool: str) -> None:
        self._admission = admission
        self._context, self._pool, self._nodes = context, pool, context.pools[pool]
        self._sizes = {node.name: node.gpus for node in self._nodes}
        self._seconds_until = cache(self._seconds_until_room)

    def reservation_for(self, job: JobSpec) -> Reservation | None:
        """None for a job that the empty pool could not hold, even in the services' quietest step."""
        kept = sum(int(target.firm.min()) for target in self._context.targets_in(self._pool))
        gpus = self._context.fewest_gpus(job, self._pool)
        if not job.may_use(self._pool) or gpus > sum(self._sizes.values()) - kept:
            return None
        ready = self._seconds_until(job.gpus_per_node or gpus)
        seconds = self._context.safe_seconds(job, self._context.pace(job, gpus, self._pool))
        unfit = self._admission.unfit(job) | self._admission.in_maintenance(seconds)
        nodes = [node for node in self._nodes if node.name not in unfit]
        # Of the nodes that empty as soon, those of the smallest island are the least missed.
        islands = empty_gpus_by_island(self._nodes, self._sizes)
        rank = {node.name: (ready[node.name], islands[node.island]) for node in nodes}
        block = find_block(nodes, self._sizes, gpus, job.gpus_per_node, rank.__getitem__)
        if not block:
            return None
        return Reservation(
            job.id, tuple(block), self._context.snapshot.time + max(map(ready.__getitem__, block))
        )

    @cached_property
    def _leaving(self) -> dict[str, list[tuple[float, int]]]:
        return _departures(self._context, self._nodes)

    def _seconds_until_room(self, gpus: int) -> dict[str, float]:
        """When each node has `gpus` free, or is empty if it has fewer."""
        ready = dict.fromkeys(self._sizes, 0.0)
        for node, leaving in self._leaving.items():
            free = self._sizes[node] - sum(count for _, count in leaving)
            for seconds, count in leaving:
                if free < gpus:
                    free, ready[node] = free + count, seconds
        return ready


def _departures(context: SchedulingContext, nodes: Sequence[Node]) -> dict[str, list[tuple[float, int]]]:
    """For each node, in time order: the seconds until some GPUs come free, and how many."""
    leaving: dict[str, list[tuple[float, int]]] = {node.name: [] for node in nodes}
    for attempt in context.running_in(nodes[0].pool):
        seconds = context.seconds_left(attempt, context.parameters.reservation_quantile)
        for node, count in attempt.nodes.items():
            leaving[node].append((seconds, count))
    for target in context.targets_in(nodes[0].pool):
        cap, step = target.service.swap_cap, context.settings.step_seconds
        staying = _staying(context, target)
        for node, count in context.snapshot.holdings.get(target.service.name, {}).items():
            # Moving a GPU to another node takes two swaps.
            seconds = (1 + 2 * count / cap) * step if cap and node not in staying else 52 * WEEK
            leaving[node].append((seconds, count))
    return {node: sorted(departures) for node, departures in leaving.items()}


def _staying(context: SchedulingContext, target: ServiceTarget) -> set[str]:
    """The nodes that a service cannot leave: all if it is paused, or else those of its lowest ordinals."""
    service, holding = target.service, context.snapshot.holdings.get(target.service.name, {})
    state = context.snapshot.services.get(service.name)
    if state and not state.may_shrink:
        return set(holding)
    if not service.has_ordinals:
        return set()
    replicas = replicas_in(holding, service.replica_gpus, state.replicas if state else ())
    return {node for replica in replicas[: target.firm.min() // service.replica_gpus] for node in replica}
