"""What a plan is worth."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuplan.domain.cluster import node_of
from gpuplan.domain.plan import PlacedJob, Plan
from gpuplan.domain.problem import Job, Problem, RiskTable, acceleration
from gpuplan.domain.survival import chances_at
from gpuplan.domain.units import HOUR, Floats


@dataclass(frozen=True, slots=True)
class Score:
    """`shortfall` is unmet demand in GPU-hours. `utilization` counts a service's GPUs up to its demand."""

    objective: float
    value: float
    utilization: float
    shortfall: float


def score(problem: Problem, plan: Plan) -> Score:
    jobs = {job.id: job for job in problem.jobs}
    placed = [(jobs[entry.id], entry) for entry in plan.jobs]
    hours, horizon = problem.step_hours, problem.horizon_steps
    value = sum(job_value(problem, job, len(entry.gpus), entry.start) for job, entry in placed)
    busy = sum(
        len(entry.gpus) * min(job.hours_on(len(entry.gpus)), (horizon - entry.start) * hours)
        for job, entry in placed
    )
    starts = {entry.id: entry.start for entry in plan.jobs}
    costs = sum(job.wait_cost * starts.get(job.id, horizon) * hours for job in problem.jobs)
    if problem.risk is not None:
        costs += _risk(problem, problem.risk, placed)

    shortfall = 0.0
    held = {entry.name: entry.gpus for entry in plan.services}
    for service in problem.services:
        served = sum(map(min, service.demand, map(len, held[service.name]))) * hours
        unmet = sum(service.demand) * hours - served
        busy += served
        shortfall += unmet
        costs += problem.penalty * service.priority * unmet
    capacity = sum(node.gpus for node in problem.nodes) * horizon * hours
    return Score(float(value - costs), float(value), float(busy / (capacity or 1)), float(shortfall))


def job_value(problem: Problem, job: Job, size: int, start: int) -> float:
    hours = job.hours_on(size)
    if hours <= 0:
        return 0.0
    decay = problem.decay
    steps_left = problem.horizon_steps - start
    whole = min(int(hours / problem.step_hours), steps_left)
    worked = problem.step_hours * (whole if decay == 1 else (1 - decay**whole) / (1 - decay))
    if whole < steps_left:
        worked += (hours - whole * problem.step_hours) * decay**whole
    return job.priority * job.gpus * job.hours / hours * worked * decay**start


def expected_loads(problem: Problem, starts: Sequence[tuple[Job, int, int]], hours: Floats) -> Floats:
    """[start, time]: the GPUs that each (job, size, step) is expected to hold, that many hours from now."""
    facts = [
        (size, step, job.hours_on(size), acceleration(job.gpus, size, job.speedup))
        for job, size, step in starts
    ]
    size, step, run_hours, faster = np.array(facts, float).reshape(-1, 4).T[:, :, None]
    elapsed = hours - step * problem.step_hours
    running = (elapsed < run_hours).astype(np.float64)
    curves = {row: job.survival for row, (job, _, _) in enumerate(starts) if job.survival is not None}
    running[list(curves)] = chances_at(list(curves.values()), (elapsed * HOUR * faster)[list(curves)])
    return np.asarray(size * running * (elapsed >= 0))


def _risk(problem: Problem, risk: RiskTable, placed: list[tuple[Job, PlacedJob]]) -> float:
    pool_of = {node.name: node.pool for node in problem.nodes}
    starts = defaultdict(list)
    for job, entry in placed:
        if not job.holding:
            starts[pool_of[node_of(entry.gpus[0])]].append((job, len(entry.gpus), entry.start))
    return sum(
        risk.price(pool, expected_loads(problem, starts[pool], risk.hours).sum(axis=0))
        for pool in risk.cost
        if pool in starts
    )
