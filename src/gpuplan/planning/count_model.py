"""The MILP over counts. It minimizes the objective's negative, less a constant."""

from collections import defaultdict
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import pulp

from gpuplan.domain.score import expected_loads
from gpuplan.domain.units import Floats, Ints
from gpuplan.planning.relaxation import Relaxation

Variable: TypeAlias = Any
Terms: TypeAlias = list[tuple[Variable, float]]

RISK_SEGMENTS = 8


class CountModel:
    """`starts[i]` is 1 if choice i is taken. Every variable is given its value in the plan to start from."""

    def __init__(self, relaxation: Relaxation, taken: Ints, held: Ints) -> None:
        self.relaxation, self.taken, self.held = relaxation, taken, held
        self.lp = pulp.LpProblem("counts", pulp.LpMinimize)
        self.costs: Terms = []
        self.values: dict[str, float] = {}
        choices = relaxation.choices
        gains = relaxation.jobs.gain[choices.option, choices.pool, choices.start].tolist()
        self.starts = [self.variable(value, 0, 1, pulp.LpInteger) for value in taken.tolist()]
        self.costs += [(start, -gain) for start, gain in zip(self.starts, gains, strict=True)]
        self.holds = [
            [self.variable(*bounded, pulp.LpInteger) for bounded in zip(*rows, strict=True)]
            for rows in zip(held.tolist(), relaxation.fewest.tolist(), relaxation.most.tolist(), strict=True)
        ]

    def variable(self, value: float, low: float = 0, high: float | None = None, kind: str = "") -> Variable:
        name = f"v{len(self.values)}"
        self.values[name] = value
        return self.lp.add_variable(name, low, high, kind or pulp.LpContinuous)

    def require(self, terms: Terms, sense: int, limit: float) -> None:
        self.lp.addConstraint(pulp.LpConstraint(pulp.LpAffineExpression(terms), sense, rhs=limit))

    def total(self, terms: Terms) -> float:
        return sum(self.values[variable.name] * weight for variable, weight in terms)


def build(relaxation: Relaxation, taken: Ints, held: Ints) -> CountModel:
    model = CountModel(relaxation, taken, held)
    start_each_job_at_most_once(model)
    respect_capacity(model)
    cap_service_swaps(model)
    hold_whole_replicas(model)
    price_unmet_demand(model)
    price_risk(model)
    model.lp.setObjective(pulp.LpAffineExpression(model.costs))
    return model


def start_each_job_at_most_once(model: CountModel) -> None:
    by_job: dict[int, Terms] = defaultdict(list)
    for job, start in zip(model.relaxation.choices.job.tolist(), model.starts, strict=True):
        by_job[job].append((start, 1))
    for terms in by_job.values():
        model.require(terms, pulp.LpConstraintLE, 1)


def respect_capacity(model: CountModel) -> None:
    relaxation = model.relaxation
    choices, jobs = relaxation.choices, relaxation.jobs
    ends, sizes = choices.start + jobs.steps[choices.option, choices.pool], jobs.size[choices.option].tolist()
    for pool, name in enumerate(relaxation.pools):
        holds = [h for h, s in zip(model.holds, relaxation.problem.services, strict=True) if s.pool == name]
        for step, capacity in enumerate(relaxation.capacity[pool].tolist()):
            running = np.flatnonzero((choices.pool == pool) & (choices.start <= step) & (step < ends))
            terms = [(model.starts[choice], sizes[choice]) for choice in running.tolist()]
            if terms or holds:
                model.require(terms + [(hold[step], 1) for hold in holds], pulp.LpConstraintLE, capacity)


def cap_service_swaps(model: CountModel) -> None:
    """The bounds of step 0 hold its cap already."""
    for service, holds in zip(model.relaxation.problem.services, model.holds, strict=True):
        for before, after in pairwise(holds):
            model.require([(after, 1), (before, -1)], pulp.LpConstraintLE, service.swap_cap)
            model.require([(before, 1), (after, -1)], pulp.LpConstraintLE, service.swap_cap)


def hold_whole_replicas(model: CountModel) -> None:
    relaxation = model.relaxation
    for service, holds, now in zip(relaxation.problem.services, model.holds, relaxation.held, strict=True):
        size = service.replica_gpus
        for hold in holds if size > 1 else ():
            replicas = model.variable(model.values[hold.name] // size, kind=pulp.LpInteger)
            model.require([(hold, 1), (replicas, -size)], pulp.LpConstraintEQ, int(now % size))


def price_unmet_demand(model: CountModel) -> None:
    problem = model.relaxation.problem
    for service, holds in zip(problem.services, model.holds, strict=True):
        for demand, hold in zip(service.demand, holds, strict=True):
            unmet = model.variable(max(0, demand - model.values[hold.name]))
            model.require([(unmet, 1), (hold, 1)], pulp.LpConstraintGE, demand)
            model.costs.append((unmet, problem.penalty * service.priority * problem.step_hours))


def price_risk(model: CountModel) -> None:
    """A few of the table's own segments, extended. It is convex, so they lie below it and the bound holds."""
    relaxation, risk = model.relaxation, model.relaxation.problem.risk
    if risk is None:
        return
    choices = relaxation.choices
    jobs = [relaxation.waiting[job] for job in choices.job]
    starts = zip(jobs, relaxation.jobs.size[choices.option].tolist(), choices.start.tolist(), strict=True)
    loads = expected_loads(relaxation.problem, list(starts), risk.hours)
    for pool, name in enumerate(relaxation.pools):
        in_pool = choices.pool == pool
        for period, row in enumerate(risk.cost.get(name, ())):
            columns = np.flatnonzero(in_pool & (loads[:, period] > 1e-6)).tolist()
            if columns and row[-1] > 0:
                terms = [(model.starts[column], loads[column, period]) for column in columns]
                _price_load(model, terms, row)


def _price_load(model: CountModel, terms: Terms, row: Floats) -> None:
    now = model.total(terms)
    load = model.variable(now)
    model.require([*terms, (load, -1)], pulp.LpConstraintEQ, 0)
    # The segments are closest together around the starting plan's load, where the answer is likely to be.
    offsets = np.geomspace(1, len(row), RISK_SEGMENTS // 2)
    points = np.unique(
        np.concatenate((now - offsets, [now], now + offsets)).clip(0, len(row) - 2).astype(int)
    )
    slopes = row[points + 1] - row[points]
    intercepts = row[points] - slopes * points
    cost = model.variable(max(0.0, (intercepts + slopes * now).max()))
    for slope, intercept in zip(slopes.tolist(), intercepts.tolist(), strict=True):
        model.require([(cost, 1), (load, -slope)], pulp.LpConstraintGE, intercept)
    model.costs.append((cost, 1))
