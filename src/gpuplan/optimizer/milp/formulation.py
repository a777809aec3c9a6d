"""The MILP over counts of GPUs: its variables, and a function for each family of rows.

`build` lists the rows. The model minimizes the objective's negative, less a constant. The rows of an optional
rule may be looser than the rule, but never tighter.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import pairwise
from operator import attrgetter
from typing import Any, TypeAlias, get_args

import numpy as np
import pulp
from numpy.typing import NDArray

from gpuplan.model.cluster import Node, by_pool
from gpuplan.model.eligibility import Resource
from gpuplan.model.problem import Job
from gpuplan.model.runs import running_now, team_loads
from gpuplan.model.score import borrowing_cost
from gpuplan.optimizer.milp.relaxation import Counts, Relaxation

Variable: TypeAlias = Any
Terms: TypeAlias = list[tuple[Variable, float]]


class CountModel:
    """The MILP's variables, and the sums over them from which its rows are made.

    `starts[i]` is 1 if choice i is taken, and `stops[job id][i]` if the job stops at its i-th step.

    `parked[service][step]` are those of its `holds` that are on nodes under maintenance. Every variable is
    given its value in the plan to start from.
    """

    def __init__(self, relaxation: Relaxation, first: Counts) -> None:
        self.relaxation = relaxation
        self.lp = pulp.LpProblem("counts", pulp.LpMinimize)
        self.values: dict[str, float] = {}
        choices, jobs = relaxation.choices, relaxation.jobs
        self.sizes = jobs.size[choices.option]
        self.ends = choices.start + jobs.steps[choices.option, choices.pool]
        self.starts = [self.variable(value, 0, 1, pulp.LpInteger) for value in first.taken.tolist()]
        gains = jobs.gain[choices.option, choices.pool, choices.start]
        self.costs: Terms = list(zip(self.starts, (-gains).tolist(), strict=True))
        self.stops: dict[str, list[Variable]] = {}
        for stoppable in relaxation.stoppables:
            self.stops[stoppable.job.id] = [self.variable(0, 0, 1, pulp.LpInteger) for _ in stoppable.steps]
            self.costs += zip(self.stops[stoppable.job.id], stoppable.losses.tolist(), strict=True)
        held, fewest, most = first.held.tolist(), relaxation.fewest.tolist(), relaxation.most.tolist()
        self.holds = [
            [self.variable(*bounded, pulp.LpInteger) for bounded in zip(*rows, strict=True)]
            for rows in zip(held, fewest, most, strict=True)
        ]
        self.parked = [
            {step: self.variable(now[step], 0, room) for step, room in enumerate(rooms) if room}
            for now, rooms in zip(first.parked.tolist(), relaxation.parking.tolist(), strict=True)
        ]

    def variable(self, value: float, low: float = 0, high: float | None = None, kind: str = "") -> Variable:
        name = f"v{len(self.values)}"
        self.values[name] = value
        return self.lp.add_variable(name, low, high, kind or pulp.LpContinuous)

    def require(self, terms: Terms, sense: int, limit: float) -> None:
        self.lp.addConstraint(pulp.LpConstraint(pulp.LpAffineExpression(terms), sense, rhs=limit))

    def total(self, terms: Terms) -> float:
        return sum(self.values[variable.name] * weight for variable, weight in terms)

    def chosen(self, weights: NDArray[Any]) -> Terms:
        """The sum of the weights of the choices taken."""
        return [(self.starts[choice], float(weights[choice])) for choice in np.flatnonzero(weights).tolist()]

    def load(self, step: int, weights: NDArray[Any]) -> Terms:
        """The same, for those that run in this step."""
        return self.chosen(weights * ((self.relaxation.choices.start <= step) & (step < self.ends)))

    def freed(self, step: int, weights: Mapping[str, float]) -> Terms:
        """The sum of the weights, by id, of the jobs that would run in this step but have been stopped."""
        return [
            (stop, weights[one.job.id])
            for one in self.relaxation.stoppables
            if weights.get(one.job.id) and step < one.end
            for stop, when in zip(self.stops[one.job.id], one.steps.tolist(), strict=True)
            if when <= step
        ]

    def serving(self, service: int, step: int) -> Terms:
        parked = self.parked[service].get(step)
        return [(self.holds[service][step], 1), *([] if parked is None else [(parked, -1)])]


def negated(terms: Terms) -> Terms:
    return [(variable, -weight) for variable, weight in terms]


def build(relaxation: Relaxation, first: Counts) -> CountModel:
    model = CountModel(relaxation, first)
    start_each_job_at_most_once(model)
    respect_capacity(model)
    cap_service_swaps(model)
    hold_whole_replicas(model)
    price_unmet_demand(model)
    stop_each_job_at_most_once(model)
    follow_dependencies(model)
    cap_teams_and_price_borrowing(model)
    fit_cpus_and_memory(model)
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


def stop_each_job_at_most_once(model: CountModel) -> None:
    for stops in model.stops.values():
        model.require([(stop, 1) for stop in stops], pulp.LpConstraintLE, 1)


def follow_dependencies(model: CountModel) -> None:
    """By each step, a job has started only if those before it have ended. Running ones set its release."""
    choices, waiting = model.relaxation.choices, model.relaxation.waiting
    numbers = {job.id: number for number, job in enumerate(waiting)}
    for number, job in enumerate(waiting):
        if not job.after:
            continue
        is_mine = choices.job == number
        for earlier in dict.fromkeys(job.after):
            if earlier in model.stops:
                stopped = [(stop, 1.0) for stop in model.stops[earlier]]
                model.require(model.chosen(is_mine) + stopped, pulp.LpConstraintLE, 1)
            elif earlier in numbers:
                is_earlier = choices.job == numbers[earlier]
                for step in np.unique(choices.start[is_mine]):
                    started = model.chosen(is_mine & (choices.start <= step))
                    ended = model.chosen(is_earlier & (model.ends <= step))
                    model.require(started + negated(ended), pulp.LpConstraintLE, 0)


def cap_teams_and_price_borrowing(model: CountModel) -> None:
    relaxation, problem = model.relaxation, model.relaxation.problem
    loads, price = team_loads(problem, running_now(problem)), borrowing_cost(problem)
    for team in problem.teams:
        if team.quota is None:
            continue
        is_member = np.array([job.team == team.name for job in relaxation.waiting], bool)
        sizes = model.sizes * is_member[relaxation.choices.job]
        held = {s.job.id: len(s.job.holding) for s in relaxation.stoppables if s.job.team == team.name}
        for step, running in enumerate(loads[team.name]):
            new, freed = model.load(step, sizes), model.freed(step, held)
            room, most_freed = team.most_gpus - running, sum(held.values())
            # Over its cap, its room is convex in the GPUs freed, so the chord lies above it.
            slope = 1.0 if room >= 0 else max(0, most_freed + room) / max(1, most_freed)
            if new:
                model.require(
                    new + [(stop, -slope * gpus) for stop, gpus in freed], pulp.LpConstraintLE, max(0, room)
                )
            change = new + negated(freed)
            borrowed = model.variable(max(0, running + model.total(change) - team.quota))
            model.require([*change, (borrowed, -1)], pulp.LpConstraintLE, team.quota - running)
            model.costs.append((borrowed, price * problem.decay**step))


def fit_cpus_and_memory(model: CountModel) -> None:
    """Summed over each pool whose nodes all have a limit."""
    problem = model.relaxation.problem
    for pool, nodes in by_pool(node for node in problem.nodes if node.state == "up").items():
        for resource in get_args(Resource):
            if all(getattr(node, resource) is not None for node in nodes):
                _fit_resource(model, pool, nodes, attrgetter(resource))


def _fit_resource(
    model: CountModel, pool: str, nodes: list[Node], amount: Callable[[Job | Node], float]
) -> None:
    relaxation, problem = model.relaxation, model.relaxation.problem
    room = {node.name: np.full(problem.horizon_steps, float(amount(node))) for node in nodes}
    held: dict[str, float] = defaultdict(float)
    for run in running_now(problem):
        for node in room.keys() & run.nodes():
            room[node][: run.end] -= amount(run.job)
            held[run.job.id] += amount(run.job)
    largest = max(node.gpus for node in nodes)
    jobs = [relaxation.waiting[job] for job in relaxation.choices.job]
    needs = np.array(
        [
            amount(j) * math.ceil(size / (j.gpus_per_node or largest))
            for j, size in zip(jobs, model.sizes, strict=True)
        ]
    )
    needs *= relaxation.choices.pool == relaxation.pools.index(pool)
    for step, limit in enumerate(np.maximum(list(room.values()), 0).sum(axis=0).tolist()):
        if new := model.load(step, needs):
            model.require(new + negated(model.freed(step, held)), pulp.LpConstraintLE, limit)
