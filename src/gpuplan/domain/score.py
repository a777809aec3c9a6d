"""What a plan is worth."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuplan.domain.charges import charges, price_shares
from gpuplan.domain.cluster import node_of
from gpuplan.domain.plan import Plan, ServiceHolding
from gpuplan.domain.problem import Job, Problem, RiskTable, acceleration
from gpuplan.domain.runs import Run, runs_of
from gpuplan.domain.survival import chances_at
from gpuplan.domain.teams import fair_weights
from gpuplan.domain.units import HOUR, Floats


@dataclass(frozen=True, slots=True)
class Score:
    """`shortfall` is unmet demand in GPU-hours. `utilization` counts a service's GPUs up to its demand."""

    objective: float
    value: float
    utilization: float
    shortfall: float


def score(problem: Problem, plan: Plan) -> Score:
    runs = runs_of(problem, plan.jobs)
    hours, horizon = problem.step_hours, problem.horizon_steps
    value = _value(problem, runs)
    busy = sum(len(run.gpus) * min(run.hours, (min(run.end, horizon) - run.start) * hours) for run in runs)
    starts = {entry.id: entry.start for entry in plan.jobs}
    costs = sum(job.wait_cost * starts.get(job.id, horizon) * hours for job in problem.jobs)
    costs += charges(problem, runs)
    if problem.risk is not None:
        costs += _risk(problem, problem.risk, runs)

    shortfall = 0.0
    serving = {entry.name: serving_gpus(problem, entry) for entry in plan.services}
    for service in problem.services:
        served = sum(map(min, service.demand, serving[service.name])) * hours
        unmet = sum(service.demand) * hours - served
        busy += served
        shortfall += unmet
        costs += problem.penalty * service.priority * unmet
    capacity = sum(node.gpus for node in problem.nodes) * horizon * hours
    return Score(float(value - costs), float(value), float(busy / (capacity or 1)), float(shortfall))


def job_value(
    problem: Problem, job: Job, size: int, start: int, speed: float = 1.0, stop: int | None = None
) -> float:
    """Before the weights of the job's team and pool."""
    return _run_value(problem, job, job.hours_on(size, speed), start, stop)


def _run_value(problem: Problem, job: Job, hours: float, start: int, stop: int | None) -> float:
    if hours <= 0:
        return 0.0
    decay, step_hours = problem.decay, problem.step_hours
    steps_left = (problem.horizon_steps if stop is None else stop) - start
    whole = min(int(hours / step_hours), steps_left)
    worked = step_hours * (whole if decay == 1 else (1 - decay**whole) / (1 - decay))
    if whole < steps_left:
        worked += (hours - whole * step_hours) * decay**whole
    return job.priority * job.gpus * job.hours / hours * worked * decay**start


def serving_gpus(problem: Problem, holding: ServiceHolding) -> list[int]:
    """In each step, the GPUs that it holds on nodes that are not under maintenance."""
    counts = list(map(len, holding.gpus))
    for step, gpus in enumerate(holding.gpus) if problem.maintenance else ():
        if closed := problem.under_maintenance(step):
            counts[step] = sum(node_of(gpu) not in closed for gpu in gpus)
    return counts


def expected_loads(
    problem: Problem, starts: Sequence[tuple[Job, int, int]], hours: Floats, speed: float = 1.0
) -> Floats:
    """[start, time]: the GPUs that each (job, size, step) is expected to hold, that many hours from now."""
    facts = [
        (size, step, job.hours_on(size, speed), speed * acceleration(job.gpus, size, job.speedup))
        for job, size, step in starts
    ]
    size, step, run_hours, faster = np.array(facts, float).reshape(-1, 4).T[:, :, None]
    elapsed = hours - step * problem.step_hours
    running = (elapsed < run_hours).astype(np.float64)
    curves = {row: job.survival for row, (job, _, _) in enumerate(starts) if job.survival is not None}
    running[list(curves)] = chances_at(list(curves.values()), (elapsed * HOUR * faster)[list(curves)])
    return np.asarray(size * running * (elapsed >= 0))


def _value(problem: Problem, runs: Sequence[Run]) -> float:
    weights, shares, total = fair_weights(problem.teams), price_shares(problem), 0.0
    for job, _, pool, hours, start, end, is_stopped in runs:
        value = _run_value(problem, job, hours, start, end if is_stopped else None)
        total += value * weights.get(job.team, 1.0) * (1.0 if job.holding else 1 - shares.get(pool, 0.0))
    return total


def _risk(problem: Problem, risk: RiskTable, runs: Sequence[Run]) -> float:
    starts = defaultdict(list)
    for run in runs:
        if not run.job.holding:
            starts[run.pool].append((run.job, len(run.gpus), run.start))
    return sum(
        risk.price(
            pool, expected_loads(problem, starts[pool], risk.hours, problem.pool(pool).speed).sum(axis=0)
        )
        for pool in risk.cost
        if pool in starts
    )
