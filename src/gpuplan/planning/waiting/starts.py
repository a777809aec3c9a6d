"""Expected starts: the plan's own, then those of a list schedule that continues it."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from gpuplan.domain.cluster import by_pool
from gpuplan.domain.plan import Plan
from gpuplan.domain.problem import Job, Problem
from gpuplan.domain.runs import Run
from gpuplan.planning.waiting.fit import shape_of
from gpuplan.planning.waiting.list_schedule import NEVER, UNLIMITED, Backlog, list_schedule
from gpuplan.planning.waiting.openings import Openings
from gpuplan.planning.waiting.supply import FARTHEST_STEP, service_floors, supply_after


def starts_past_horizon(
    problem: Problem, plan: Plan, runs: Mapping[str, Run], left: Sequence[Job]
) -> dict[str, int]:
    """For those of the jobs left waiting that can ever start."""
    pools, jobs = list(by_pool(problem.nodes)), _dependencies_first(left)
    if not (pools and jobs):
        return {}
    limited = (team.name for team in problem.teams if team.quota is not None)
    teams = {name: resource for resource, name in enumerate(limited, len(pools))}
    running_on = [run for run in runs.values() if run.end > problem.horizon_steps]
    supply = supply_after(problem, plan, running_on, pools, teams)
    floors = service_floors(problem, plan)
    most = {pool: gpus - floors[pool] for pool, gpus in zip(pools, supply.gpus.tolist(), strict=False)}
    backlog = _backlog(problem, jobs, runs, Openings(problem, running_on, most), teams)
    start, end = np.full((2, len(jobs)), NEVER, np.int64)
    list_schedule(supply, backlog, start, end)
    steps = zip(jobs, start.tolist(), strict=True)
    return {job.id: problem.horizon_steps + step for job, step in steps if step != NEVER}


def _backlog(
    problem: Problem,
    jobs: list[Job],
    runs: Mapping[str, Run],
    openings: Openings,
    teams: Mapping[str, int],
) -> Backlog:
    shapes = list(map(shape_of, jobs))
    examples = dict(zip(shapes, jobs, strict=True))
    row = {shape: index for index, shape in enumerate(examples)}
    table = np.array([openings.of(job) for job in examples.values()], np.int64)[[row[s] for s in shapes]]
    size, opening = table[:, :, 0].copy(), table[:, :, 1]

    gpus, hours, speedup = np.array([(job.gpus, job.hours, job.speedup) for job in jobs], float).T[:, :, None]
    speed = [problem.pool(pool).speed for pool in openings.most] * speedup ** np.log2(size.clip(1) / gpus)
    steps = np.ceil(hours / speed / problem.step_hours - 1e-9).clip(1, FARTHEST_STEP).astype(np.int64)
    released = [_released(problem, job, runs) if job.after else job.release_step for job in jobs]
    ready = np.maximum(opening, np.array(released, float).clip(0, FARTHEST_STEP).astype(np.int64)[:, None])

    number = {job.id: index for index, job in enumerate(jobs)}
    after = [[number[other] for other in job.after if other in number] if job.after else [] for job in jobs]
    return Backlog(
        size,
        steps,
        np.ascontiguousarray(ready - problem.horizon_steps),
        np.array([teams.get(job.team, UNLIMITED) for job in jobs], np.int64),
        np.fromiter(accumulate(map(len, after), initial=0), np.int64),
        np.array([other for others in after for other in others], np.int64),
    )


def _released(problem: Problem, job: Job, runs: Mapping[str, Run]) -> int:
    """A stopped job is taken to resume when the plan ends."""
    step = job.release_step
    for run in (runs[other] for other in job.after if other in runs):
        if run.is_stopped:
            redone = round(run.job.lost_hours / problem.step_hours)
            rest = problem.run_steps(run.job, len(run.gpus)) - run.end + redone
            step = max(step, problem.horizon_steps + rest)
        step = max(step, run.end)
    return step


def _dependencies_first(jobs: Sequence[Job]) -> list[Job]:
    """Otherwise in the given order. Jobs in or behind a cycle are left out."""
    if not any(job.after for job in jobs):
        return list(jobs)
    ids = {job.id for job in jobs}
    missing = [ids.intersection(job.after) for job in jobs]
    followers = defaultdict(list)
    for index, others in enumerate(missing):
        for other in others:
            followers[other].append(index)
    ready, ordered = [index for index, others in enumerate(missing) if not others], []
    while ready:
        ordered.append(job := jobs[heapq.heappop(ready)])
        for index in followers[job.id]:
            missing[index].remove(job.id)
            if not missing[index]:
                heapq.heappush(ready, index)
    return ordered
