"""A plan's objective is the value of its work, less the cost of shortfall and of the optional rules.

With `w(t) = 0.5 ^ (t × step hours / half_life_hours)`:

    value     = Σ jobs Σ steps  priority × w(t) × work done in step t
    objective = value − penalty × Σ services Σ steps  priority × unmet GPU-hours in step t

A job's whole work is `gpus × hours`, spread evenly over its run, so a bigger block earns nothing for the GPUs
that it wastes. The model follows Dharma AI's study "Same Cluster, 33 Points More Utilization: What Changed
Was the Order". The decay curve is our own.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuplan.model.cluster import fair_weights, node_of
from gpuplan.model.plan import Plan, ServiceHolding
from gpuplan.model.problem import Job, Problem
from gpuplan.model.runs import PlannedRun, late_jobs, runs_of, team_loads

# A missed deadline costs the job's own work, and this many hours of the whole cluster's.
DEADLINE_HOURS = 4
# A GPU-hour in the dearest pool costs this share of the work done in it: enough to break ties, and no more.
PRICE_SHARE = 0.001
# A GPU-hour above a team's quota costs this share of the humblest job's, so that a team within its own wins.
BORROWING_SHARE = 0.5


@dataclass(frozen=True, slots=True)
class Score:
    """A plan's objective, and the figures that people compare plans by.

    `shortfall` is unmet demand in GPU-hours. `utilization` counts a service's GPUs up to its demand.
    """

    objective: float
    value: float
    utilization: float
    shortfall: float


def score(problem: Problem, plan: Plan) -> Score:
    runs = runs_of(problem, plan.jobs)
    hours, horizon = problem.step_hours, problem.horizon_steps
    value = _value(problem, runs)
    busy = sum(len(run.gpus) * min(run.hours, (min(run.end, horizon) - run.start) * hours) for run in runs)
    costs = _charges(problem, runs)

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
    """A service's serving GPUs in each step are those on nodes that are not under maintenance."""
    counts = list(map(len, holding.gpus))
    for step, gpus in enumerate(holding.gpus) if problem.maintenance else ():
        if closed := problem.under_maintenance(step):
            counts[step] = sum(node_of(gpu) not in closed for gpu in gpus)
    return counts


def _value(problem: Problem, runs: Sequence[PlannedRun]) -> float:
    weights, shares, total = fair_weights(problem.teams), price_shares(problem), 0.0
    for job, _, pool, hours, start, end, is_stopped in runs:
        value = _run_value(problem, job, hours, start, end if is_stopped else None)
        total += value * weights.get(job.team, 1.0) * (1.0 if job.holding else 1 - shares.get(pool, 0.0))
    return total


def _charges(problem: Problem, runs: Sequence[PlannedRun]) -> float:
    """All that a plan pays for stops, missed deadlines and borrowing. Without those rules it is nothing."""
    total = sum(stop_cost(run.job) for run in runs if run.is_stopped)
    if late := [job for job, _ in late_jobs(problem, runs) if not job.holding]:
        cluster_gpus = sum(node.gpus for node in problem.nodes)
        total += sum(late_cost(job, cluster_gpus) for job in late)
    if loads := team_loads(problem, runs):
        decay = problem.decay
        total += borrowing_cost(problem) * sum(
            decay**step * team.borrowed(gpus)
            for team in problem.teams
            for step, gpus in enumerate(loads.get(team.name, ()))
        )
    return total


def late_cost(job: Job, cluster_gpus: int) -> float:
    """A missed deadline costs the job's own work and four hours of the whole cluster's, times its priority.

    Only a job that was waiting pays it. One that is left waiting is taken to start at the horizon.
    """
    return job.priority * (job.gpus * job.hours + cluster_gpus * DEADLINE_HOURS)


def stop_cost(job: Job) -> float:
    """A stopped job earns nothing from then on, and pays `priority × GPUs × lost_hours`."""
    return job.priority * len(job.holding) * job.lost_hours


def price_shares(problem: Problem) -> dict[str, float]:
    """A new job loses 0.1% of its value in the pool where work costs most, and in proportion elsewhere.

    That is only enough to break ties.
    """
    dearest = max((pool.price / pool.speed for pool in problem.pools), default=0) or 1
    return {pool.name: PRICE_SHARE * pool.price / pool.speed / dearest for pool in problem.pools}


def borrowing_cost(problem: Problem) -> float:
    """A GPU above a team's quota costs half of what it would earn for the least valuable job.

    This is the cost in step 0. It decays with the step, as work does.
    """
    weights = fair_weights(problem.teams)
    humblest = min((job.priority * weights.get(job.team, 1.0) for job in problem.jobs), default=0)
    return BORROWING_SHARE * humblest * problem.step_hours
