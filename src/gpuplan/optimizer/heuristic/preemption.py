"""Stopping checkpointable jobs to give GPUs back: to a service that falls short, or a team within its quota.

Each trial plans the problem anew with some more jobs stopped, and is kept if it scores higher.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from gpuplan.model.plan import Plan
from gpuplan.model.runs import PlannedRun, runs_of, team_loads
from gpuplan.model.score import score, serving_gpus, stop_cost
from gpuplan.optimizer.heuristic.solve import SizedOrder, build_in_order
from gpuplan.optimizer.heuristic.workspace import Solution, Workspace

MOST_TRIALS = 32
MOST_UNDOINGS = 16
LEAST_RISE = 1e-6


class _Candidate(NamedTuple):
    space: Workspace
    solution: Solution
    plan: Plan
    objective: float


class _StopChoice(NamedTuple):
    """The jobs in `first` go to the head of the order."""

    stops: tuple[tuple[str, int], ...]
    first: tuple[str, ...] = ()


def with_preemption(space: Workspace, solution: Solution) -> tuple[Workspace, Solution]:
    if not any(job.checkpointable for job in space.gpu_index.running):
        return space, solution
    best, tried = _attempt(space, solution), set[_StopChoice]()
    while len(tried) < MOST_TRIALS:
        runs = runs_of(space.problem, best.plan.jobs)
        claims = (*_for_services(best, runs), *_for_teams(best, runs))
        before = best
        for trials in claims:
            for trial in trials:
                if trial not in tried and len(tried) < MOST_TRIALS:
                    tried.add(trial)
                    found = _replan(
                        before, {**before.space.gpu_index.stops, **dict(trial.stops)}, trial.first
                    )
                    best = found if found.objective > best.objective + LEAST_RISE else best
            if best is not before:
                break
        if best is before:
            break
    for job_id in list(best.space.gpu_index.stops)[:MOST_UNDOINGS]:
        found = _replan(
            best, {other: at for other, at in best.space.gpu_index.stops.items() if other != job_id}
        )
        best = found if found.objective >= best.objective else best
    return best.space, best.solution


def _attempt(space: Workspace, solution: Solution) -> _Candidate:
    plan = Plan("fast", 0.0, tuple(space.placed_jobs(solution)), (), tuple(space.holdings(solution)))
    return _Candidate(space, solution, plan, score(space.problem, plan).objective)


def _replan(known: _Candidate, stops: dict[str, int], first: tuple[str, ...] = ()) -> _Candidate:
    schedule, ids = known.solution.schedule, [job.id for job in known.space.waiting]
    sizes = dict(zip(ids, known.space.jobs.size[schedule.option].tolist(), strict=True))
    order = SizedOrder((*first, *(ids[job] for job in schedule.order.tolist())), sizes)
    space = Workspace(known.space.problem, stops)
    return _attempt(space, build_in_order(space, order))


def _for_services(known: _Candidate, runs: Sequence[PlannedRun]) -> Iterator[list[_StopChoice]]:
    """For each rise in a service's shortfall, stops just then, and early enough for its swap cap."""
    problem = known.space.problem
    for service, holding in zip(problem.services, known.plan.services, strict=True):
        served = zip(service.demand, serving_gpus(problem, holding), strict=True)
        lacks = [max(0, math.ceil(min(demand, service.max_gpus) - gpus)) for demand, gpus in served]
        nodes = {node.name for node in problem.nodes if node.pool == service.pool and node.state == "up"}
        for step, (before, lack) in enumerate(zip([0, *lacks], lacks, strict=False)):
            if lack > before and service.swap_cap:
                victims = _victims(runs, nodes, step, service.replica_gpus)
                ramp = -(-lack // service.swap_cap) - 1
                steps = dict.fromkeys((step, max(0, step - ramp)))
                yield [_StopChoice(stops) for at in steps for stops in _enough(victims, lack, at)]


def _for_teams(known: _Candidate, runs: Sequence[PlannedRun]) -> Iterator[list[_StopChoice]]:
    """For each job that waits although its team has quota for it, stops of jobs that no quota covers."""
    space, problem = known.space, known.space.problem
    loads, quotas = team_loads(problem, runs), {team.name: team.quota or 0 for team in problem.teams}
    starts, seen = {run.job.id: run.start for run in runs}, set[object]()
    for number in known.solution.schedule.order.tolist():
        job, step = space.waiting[number], int(space.jobs.release[number])
        size = job.sizes()[0]
        is_owed = job.team in loads and loads[job.team][step] + size <= quotas[job.team]
        kind = job.team, size, step, job.pools, job.nodes
        if is_owed and starts.get(job.id) != step and kind not in seen:
            seen.add(kind)
            covered = {team for team, load in loads.items() if load[step] <= quotas[team]}
            borrowers = [run for run in runs if run.job.team not in covered]
            nodes = {node.name for node in problem.eligibility().usable_nodes(job)}
            victims = _victims(borrowers, nodes, step, size)
            yield [_StopChoice(stops, (job.id,)) for stops in _enough(victims, size, step)]


def _victims(runs: Sequence[PlannedRun], nodes: set[str], step: int, block: int) -> list[PlannedRun]:
    """The cheapest to stop come first. For a block, they come node by node, from the one that yields most."""
    victims = [
        run
        for run in runs
        if run.job.holding and run.job.checkpointable and run.end > step and nodes.intersection(run.nodes())
    ]
    victims.sort(key=lambda run: (run.job.priority, stop_cost(run.job) / len(run.gpus)))
    if block > 1:
        yields = Counter[str]()
        for run in victims:
            yields[run.nodes()[0]] += len(run.gpus)
        place = {node: place for place, node in enumerate(yields)}
        victims.sort(key=lambda run: (-min(block, yields[run.nodes()[0]]), place[run.nodes()[0]]))
    return victims


def _enough(victims: Sequence[PlannedRun], gpus: int, step: int) -> list[tuple[tuple[str, int], ...]]:
    """The first victims: one, as many as hold that many GPUs, and twice that in case they are scattered."""
    count = 1 + sum(freed < gpus for freed in accumulate(len(run.gpus) for run in victims))
    counts = sorted({min(len(victims), some) for some in (1, count, 2 * count)} - {0})
    return [tuple((run.job.id, step) for run in victims[:some]) for some in counts]
