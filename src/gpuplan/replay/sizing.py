"""One trial of a sweep: a case replayed on another cluster, and held to the targets."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gpuplan.config.settings import Settings
from gpuplan.domain.errors import InputError
from gpuplan.domain.units import HOUR
from gpuplan.domain.workloads import Submission
from gpuplan.history.jobs import submissions
from gpuplan.replay.case import Case
from gpuplan.replay.clock import simulate
from gpuplan.replay.policies import CONTENDERS
from gpuplan.replay.sizing_backlog import late_starts, too_big
from gpuplan.replay.sizing_options import Option
from gpuplan.reporting.figures import figures
from gpuplan.reporting.size_results import Measured, Sizing, Targets, Trial
from gpuplan.reporting.trace import Trace

GPU_HOURS = "GPU-hours"
ROUNDING = 1e-9


def run_trial(case: Case, targets: Targets, option: Option) -> Trial:
    groups, priced = case.settings.nodes, _cost_unit(case.settings) != GPU_HOURS
    gpus = [group.gpus * option.nodes[group.name] for group in groups]
    prices = [case.settings.pool(group.pool).price if priced else 1 for group in groups]
    cost = float(np.dot(gpus, np.array(prices))) * (case.end - case.start) / HOUR
    trial = Trial(option.policy, option.nodes, option.served, sum(gpus), cost)
    try:
        resized = replace(case, settings=option.applied_to(case.settings))
    except InputError as error:
        return replace(trial, misses=(str(error).partition(";")[0],))
    if misfits := too_big(submissions(case.arrivals), resized.settings.cluster_nodes()):
        return replace(trial, misses=(f"too small for {_some_jobs(misfits)}",))
    contender = CONTENDERS[option.policy]
    trace = simulate(resized, contender.policy(resized), contender.foresight(resized))
    measured, stranded = _measure(case, trace)
    no_room = [f"no room beside the services for {_some_jobs(stranded)}"] if stranded else []
    return replace(trial, measured=measured, misses=(*no_room, *_missed(measured, targets)))


def summarize(case: Case, targets: Targets, trials: Sequence[Trial]) -> Sizing:
    pools, notes = case.settings.cluster_pools(), list(case.notes)
    if 0 < len(unpriced := [pool.name for pool in pools if pool.price is None]) < len(pools):
        notes.append(f"Cost is in GPU-hours, as these pools have no price: {', '.join(unpriced)}.")
    return Sizing(case.start, case.end, _cost_unit(case.settings), targets, trials, notes)


def _cost_unit(settings: Settings) -> str:
    """Money only if every pool has a price, or the others would look free."""
    priced = all(pool.price is not None for pool in settings.cluster_pools())
    return settings.currency if priced else GPU_HOURS


def _measure(case: Case, trace: Trace) -> tuple[Measured, list[Submission]]:
    starts = {a.job.id: a.started for a in trace.attempts if a.outcome != "preempted"}
    jobs = list(submissions(case.arrivals))
    waiting = [job for job in jobs if job.id not in starts]
    run_seconds = dict(zip(case.arrivals["id"], case.arrivals["run_seconds"], strict=True))
    starts |= late_starts(trace, waiting, run_seconds)
    judged = (job for job in jobs if job.id not in case.carried)
    waits = np.array([starts.get(job.id, trace.end) - job.submitted for job in judged]) / HOUR
    stranded, found = [job for job in waiting if job.id not in starts], figures(trace)
    measured = Measured(
        mean_wait_hours=float(waits.mean()),
        p99_wait_hours=float(np.quantile(waits, 0.99, method="inverted_cdf")),
        unmet_demand={name: service.unmet_demand for name, service in found.services.items()},
        utilization=found.utilization,
        waiting_at_end=len(waiting),
        stranded=len(stranded),
    )
    return measured, stranded


def _missed(measured: Measured, targets: Targets) -> Iterator[str]:
    if targets.mean_wait_hours is not None and measured.mean_wait_hours > targets.mean_wait_hours:
        yield "mean wait"
    if targets.p99_wait_hours is not None and measured.p99_wait_hours > targets.p99_wait_hours:
        yield "P99 wait"
    for service, most in targets.unmet_demand.items():
        if measured.unmet_demand[service] > most + ROUNDING:
            yield f"unmet demand of {service}"


def _some_jobs(jobs: Sequence[Submission]) -> str:
    largest = max(jobs, key=lambda job: job.gpus)
    return f"job {largest.id} ({largest.gpus} GPUs)" + (f" and {len(jobs) - 1:,} more" if jobs[1:] else "")
