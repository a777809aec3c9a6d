"""One trial of a size sweep: a case replayed on another cluster, and held to the targets.

Jobs that still wait when the replay ends are charged the wait still to come. Ending their waits there would
flatter a small cluster.
"""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from gpuplan.config.settings import Settings
from gpuplan.ingest.jobs import job_specs
from gpuplan.model.eligibility import requirements_of
from gpuplan.model.errors import InputError
from gpuplan.model.jobs import GpusByNode, JobSpec
from gpuplan.model.placement import block_for, could_ever_start
from gpuplan.model.units import HOUR, Instant
from gpuplan.scheduler.admission import eligibility_of
from gpuplan.simulation.case import Case
from gpuplan.simulation.metrics import Trace, replay_metrics
from gpuplan.simulation.replay import POLICIES, simulate
from gpuplan.simulation.sizing_options import (
    SizingOption,
    SizingResult,
    SizingTargets,
    SizingTrial,
    TrialMetrics,
)

GPU_HOURS = "GPU-hours"
ROUNDING = 1e-9


def run_trial(case: Case, targets: SizingTargets, option: SizingOption) -> SizingTrial:
    groups, priced = case.settings.nodes, _cost_unit(case.settings) != GPU_HOURS
    gpus = [group.gpus * option.nodes[group.name] for group in groups]
    prices = [case.settings.pool(group.pool).price if priced else 1 for group in groups]
    cost = float(np.dot(gpus, np.array(prices))) * (case.end - case.start) / HOUR
    trial = SizingTrial(option.policy, option.nodes, option.served, sum(gpus), cost)
    try:
        resized = replace(case, settings=option.applied_to(case.settings))
    except InputError as error:
        return replace(trial, misses=(str(error).partition(";")[0],))
    if misfits := _too_big(job_specs(case.arrivals), resized.settings):
        return replace(trial, misses=(f"too small for {_some_jobs(misfits)}",))
    named = POLICIES[option.policy]
    trace = simulate(resized, named.policy(resized), named.forecaster(resized))
    measured, stranded = _measure(case, trace)
    no_room = [f"no room beside the services for {_some_jobs(stranded)}"] if stranded else []
    return replace(trial, measured=measured, misses=(*no_room, *_missed(measured, targets)))


def summarize(case: Case, targets: SizingTargets, trials: Sequence[SizingTrial]) -> SizingResult:
    pools, notes = case.settings.cluster_pools(), list(case.notes)
    if 0 < len(unpriced := [pool.name for pool in pools if pool.price is None]) < len(pools):
        notes.append(f"Cost is in GPU-hours, as these pools have no price: {', '.join(unpriced)}.")
    return SizingResult(case.start, case.end, _cost_unit(case.settings), targets, trials, notes)


def _cost_unit(settings: Settings) -> str:
    """Money only if every pool has a price, or the others would look free."""
    priced = all(pool.price is not None for pool in settings.cluster_pools())
    return settings.currency if priced else GPU_HOURS


def _measure(case: Case, trace: Trace) -> tuple[TrialMetrics, list[JobSpec]]:
    starts = {a.job.id: a.started for a in trace.attempts if a.outcome != "preempted"}
    jobs = list(job_specs(case.arrivals))
    waiting = [job for job in jobs if job.id not in starts]
    run_seconds = dict(zip(case.arrivals["id"], case.arrivals["run_seconds"], strict=True))
    starts |= _late_starts(trace, waiting, run_seconds)
    judged = (job for job in jobs if job.id not in case.carried)
    waits = np.array([starts.get(job.id, trace.end) - job.submitted for job in judged]) / HOUR
    stranded, found = [job for job in waiting if job.id not in starts], replay_metrics(trace)
    measured = TrialMetrics(
        mean_wait_hours=float(waits.mean()),
        p99_wait_hours=float(np.quantile(waits, 0.99, method="inverted_cdf")),
        unmet_demand={name: service.unmet_demand for name, service in found.services.items()},
        utilization=found.utilization,
        waiting_at_end=len(waiting),
        stranded=len(stranded),
    )
    return measured, stranded


def _missed(measured: TrialMetrics, targets: SizingTargets) -> Iterator[str]:
    if targets.mean_wait_hours is not None and measured.mean_wait_hours > targets.mean_wait_hours:
        yield "mean wait"
    if targets.p99_wait_hours is not None and measured.p99_wait_hours > targets.p99_wait_hours:
        yield "P99 wait"
    for service, most in targets.unmet_demand.items():
        if measured.unmet_demand[service] > most + ROUNDING:
            yield f"unmet demand of {service}"


def _some_jobs(jobs: Sequence[JobSpec]) -> str:
    largest = max(jobs, key=lambda job: job.gpus)
    return f"job {largest.id} ({largest.gpus} GPUs)" + (f" and {len(jobs) - 1:,} more" if jobs[1:] else "")


def _too_big(jobs: Iterable[JobSpec], settings: Settings) -> list[JobSpec]:
    """The jobs that would not fit even if the cluster were empty."""
    rules = eligibility_of(settings, settings.cluster_nodes())
    return [job for queue in _by_shape(jobs) if not could_ever_start(queue[0], rules) for job in queue]


def _late_starts(
    trace: Trace, waiting: Iterable[JobSpec], run_seconds: Mapping[str, float]
) -> dict[str, Instant]:
    """When first fit would start them, if no more came and the services kept what they hold at the end.

    A job that never finds room is left out.
    """
    nodes = trace.settings.cluster_nodes()
    rules, room = eligibility_of(trace.settings, nodes), {node.name: node.gpus for node in nodes}
    ends: list[tuple[Instant, int, GpusByNode]] = []
    tie_break = count()

    def take(block: GpusByNode, sign: int = 1) -> None:
        room.update({node: room[node] - sign * gpus for node, gpus in block.items()})

    def run(block: GpusByNode, until: Instant) -> None:
        take(block)
        heapq.heappush(ends, (until, next(tie_break), block))

    for holdings in trace.holdings.values():
        take(holdings[-1].nodes)
    for attempt in trace.attempts:
        if attempt.ended and attempt.ended >= trace.end:
            run(attempt.nodes, attempt.ended)

    now, starts, queues = trace.end, {}, _by_shape(waiting)
    while queues := sorted(filter(None, queues), key=lambda queue: queue[0].submitted):
        for queue in queues:
            if block := block_for(queue[0], rules, room):
                job = queue.popleft()
                starts[job.id] = now
                run(block, now + run_seconds[job.id])
                break
        else:
            if not ends:
                break
            now, _, freed = heapq.heappop(ends)
            take(freed, sign=-1)
    return starts


def _by_shape(jobs: Iterable[JobSpec]) -> list[deque[JobSpec]]:
    """Where the first job of a shape does not fit, none does."""
    queues: dict[object, deque[JobSpec]] = {}
    for job in jobs:
        queues.setdefault((job.gpus, job.gpus_per_node, requirements_of(job)), deque()).append(job)
    return list(queues.values())
