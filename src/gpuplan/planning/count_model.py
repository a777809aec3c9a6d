"""The MILP over counts. It minimizes the objective's negative, less a constant."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
import pulp

from gpuplan.domain.score import expected_loads
from gpuplan.domain.units import Floats
from gpuplan.planning import count_rules
from gpuplan.planning.count_variables import CountModel, Terms, negated
from gpuplan.planning.relaxation import Counts, Relaxation

RISK_SEGMENTS = 8


def build(relaxation: Relaxation, first: Counts) -> CountModel:
    model = CountModel(relaxation, first)
    start_each_job_at_most_once(model)
    respect_capacity(model)
    cap_service_swaps(model)
    hold_whole_replicas(model)
    price_unmet_demand(model)
    price_risk(model)
    count_rules.stop_each_job_at_most_once(model)
    count_rules.follow_dependencies(model)
    count_rules.cap_teams_and_price_borrowing(model)
    count_rules.fit_cpus_and_memory(model)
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
    for pool, name in enumerate(relaxation.pools):
        services = [number for number, s in enumerate(relaxation.problem.services) if s.pool == name]
        sizes = model.sizes * (relaxation.choices.pool == pool)
        for step, capacity in enumerate(relaxation.capacity[pool].tolist()):
            frees = {one.job.id: int(one.frees[pool, step]) for one in relaxation.stoppables}
            jobs = model.load(step, sizes) + negated(model.freed(step, frees))
            serving = [term for service in services for term in model.serving(service, step)]
            if jobs or serving:
                model.require(jobs + serving, pulp.LpConstraintLE, capacity)
            if jobs and (open_to_jobs := int(relaxation.open[pool, step])) < capacity:
                model.require(jobs, pulp.LpConstraintLE, open_to_jobs)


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
    for number, service in enumerate(problem.services):
        for step, demand in enumerate(service.demand):
            serving = model.serving(number, step)
            if len(serving) > 1:
                model.require(serving, pulp.LpConstraintGE, 0)
            unmet = model.variable(max(0, demand - model.total(serving)))
            model.require([(unmet, 1), *serving], pulp.LpConstraintGE, demand)
            model.costs.append((unmet, problem.penalty * service.priority * problem.step_hours))


def price_risk(model: CountModel) -> None:
    """A few of the table's own segments, extended. It is convex, so they lie below it and the bound holds."""
    relaxation, risk = model.relaxation, model.relaxation.problem.risk
    if risk is None:
        return
    choices = relaxation.choices
    jobs = [relaxation.waiting[job] for job in choices.job]
    starts = list(zip(jobs, model.sizes.tolist(), choices.start.tolist(), strict=True))
    for pool, name in enumerate(relaxation.pools):
        columns = np.flatnonzero(choices.pool == pool).tolist()
        speed = relaxation.problem.pool(name).speed
        loads = expected_loads(relaxation.problem, [starts[column] for column in columns], risk.hours, speed)
        for load, row in zip(loads.T.tolist(), risk.cost.get(name, ()), strict=False):
            terms = [(model.starts[c], gpus) for c, gpus in zip(columns, load, strict=True) if gpus > 1e-6]
            if terms and row[-1] > 0:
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
