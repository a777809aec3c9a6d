"""The optional rules as rows of the count model. Each may be looser than its rule, but never tighter."""

import math
from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter

import numpy as np
import pulp

from gpuplan.domain.charges import borrowing_cost
from gpuplan.domain.cluster import Node, by_pool
from gpuplan.domain.problem import Job
from gpuplan.domain.rules.sharing import RESOURCES
from gpuplan.domain.runs import running_now, team_loads
from gpuplan.planning.count_variables import CountModel, negated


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
        for resource in RESOURCES:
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
