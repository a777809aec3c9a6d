"""What step 0 has room for, as the MILP is told it: GPUs, blocks of each size, quotas and usage limits.

The limits count GPUs by node but choose no node, so the MILP's answer is placed afterwards, and any start
that then finds no block is dropped.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.optimizer.live.problem import JobClass, Limit, Option
from gpuplan.scheduler.cluster_state import ClusterState
from gpuplan.scheduler.dispatch import PoolDispatch
from gpuplan.scheduler.lending import Lender
from gpuplan.scheduler.problem import Step
from gpuplan.scheduler.reservations import barred_nodes
from gpuplan.scheduler.state import Reservation


@dataclass(frozen=True, slots=True, eq=False)
class _Start:
    """An option that may be taken now, a job of its class, and the nodes that it must keep off."""

    option: Option
    job: JobSpec
    barred: frozenset[str]


def step_0_limits(step: Step, reserved: Mapping[str, Reservation], heuristic: ClusterState) -> list[Limit]:
    """All the limits. `heuristic` is the cluster as the heuristic's answer leaves it."""
    running = {attempt.job.id: attempt for attempt in step.context.snapshot.running}
    stops = {each: running[each.jobs[0]] for each in step.problem.classes if each.stop}
    limits, starts = list[Limit](), list[_Start]()
    for number, pool in enumerate(step.context.pools):
        here = list(_possible_starts(step, number, reserved.get(pool)))
        stops_here = {
            each: attempt for each, attempt in stops.items() if step.context.pool_of(attempt) == pool
        }
        limits += [*_gpus(step, pool, here, stops_here), *_blocks(step, pool, here, stops_here)]
        starts += here
    possible = {start.option for start in starts}
    others = {
        option: 1.0 for each in step.problem.classes for option in each.options if option not in possible
    }
    limits += [*_quotas(step, starts, stops, heuristic), *_usage_limits(step, starts)]
    return [*limits, Limit(0, others, {}, {})]


def _possible_starts(step: Step, number: int, reservation: Reservation | None) -> Iterator[_Start]:
    context, admission, pool = step.context, step.cluster.admission, step.problem.pools[number].name
    starts = [
        (option, job)
        for job_class in step.problem.classes
        if not job_class.stop and (job := step.jobs[job_class.jobs[0]]).id not in step.cluster.stopped
        for option in job_class.options
        if option.pool == number and admission.allows(job, option.gpus)
    ]
    prices = np.zeros(len(starts))
    if reservation and starts:
        dispatch = PoolDispatch(context, step.cluster, pool, reservation)
        prices = dispatch.prices([job for _, job in starts], [option.gpus for option, _ in starts])
    for (option, job), price in zip(starts, prices, strict=True):
        if price < np.inf or (reservation and reservation.job_id == job.id):
            yield _Start(option, job, barred_nodes(context, admission, job, option.gpus, pool, reservation))


def _gpus(step: Step, pool: str, starts: list[_Start], stops: Mapping[JobClass, Attempt]) -> Iterator[Limit]:
    """Jobs and services share the pool, and jobs that cannot be stopped get only what `max_lent` allows."""
    context, cluster, targets = step.context, step.cluster, step.context.targets_in(pool)
    names = {target.service.name for target in targets}
    freed = {job_class: -float(attempt.gpus) for job_class, attempt in stops.items()}
    yield Limit(
        cluster.free_in(pool) + sum(cluster.held(target.service) for target in targets),
        {start.option: start.option.gpus for start in starts},
        freed,
        {service: 1 for service in step.problem.services if service.service in names},
    )
    for recallable in (False, True):
        within = [start for start in starts if recallable or not context.settings.may_stop(start.job)]
        spare = max(Lender(cluster, pool, targets, recallable).spare(), 0)
        yield Limit(spare, {start.option: start.option.gpus for start in within}, freed, {})


def _blocks(
    step: Step, pool: str, starts: list[_Start], stops: Mapping[JobClass, Attempt]
) -> Iterator[Limit]:
    """The nodes that some jobs may use hold only so many pieces of each size. A stop frees more."""
    room = Lender(step.cluster, pool, step.context.targets_in(pool)).room()
    nodes = step.context.pools[pool]

    def piece(start: _Start) -> int:
        largest = max((node.gpus for node in nodes if node.name not in start.barred), default=1)
        return min(start.job.gpus_per_node or largest, start.option.gpus, largest)

    pieces = {start: piece(start) for start in starts}
    for barred, size in dict.fromkeys((start.barred, pieces[start]) for start in starts):
        usable = {node.name for node in nodes} - barred
        taken = {
            start.option: float(start.option.gpus // own * (own // size))
            for start, own in pieces.items()
            if own >= size and start.barred >= barred
        }
        freed = {
            job_class: -float(
                sum((room[n] + gpus) // size - room[n] // size for n, gpus in on.items() if n in usable)
            )
            for job_class, on in ((job_class, attempt.nodes) for job_class, attempt in stops.items())
        }
        yield Limit(sum(max(room[node], 0) // size for node in usable), taken, freed, {})


def _usage_limits(step: Step, starts: list[_Start]) -> Iterator[Limit]:
    headroom, taken = step.cluster.admission.headroom, defaultdict[int, dict[Option, float]](dict)
    for start in starts:
        for number, amount in headroom.needs(start.job.id):
            taken[number][start.option] = amount
    return (Limit(headroom.left[number], amounts, {}, {}) for number, amounts in taken.items())


def _quotas(
    step: Step, starts: list[_Start], stops: Mapping[JobClass, Attempt], heuristic: ClusterState
) -> Iterator[Limit]:
    """A team borrows no more than under the heuristic, which first serves every team within its quota."""
    admission, taken = step.cluster.admission, Counter[str]()
    for job_id, attempt in heuristic.started.items():
        taken[attempt.job.team] += attempt.gpus * (job_id not in step.cluster.started)
    for team in admission.rules.teams:
        yield Limit(
            max(admission.quota_left(team), taken[team]),
            {start.option: start.option.gpus for start in starts if start.job.team == team},
            {job_class: -attempt.gpus for job_class, attempt in stops.items() if attempt.job.team == team},
            {},
        )
