"""A plan's jobs in time: where each runs, when it ends, and what their teams hold."""

import math
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from gpuplan.model.cluster import node_of
from gpuplan.model.plan import PlacedJob
from gpuplan.model.problem import Job, Problem


class PlannedRun(NamedTuple):
    """A placed job, with its pool and its end worked out.

    It holds `gpus` from `start` up to `end`, which may lie past the horizon. `hours` ignores a stop.
    """

    job: Job
    gpus: tuple[str, ...]
    pool: str
    hours: float
    start: int
    end: int
    is_stopped: bool

    def nodes(self) -> list[str]:
        return list(dict.fromkeys(map(node_of, self.gpus)))


def runs_of(problem: Problem, placed: Iterable[PlacedJob]) -> list[PlannedRun]:
    jobs = {job.id: job for job in problem.jobs}
    pool_of = {node.name: node.pool for node in problem.nodes}
    speeds = {pool.name: pool.speed for pool in problem.pools}
    step_hours, runs = problem.step_hours, []
    for entry in placed:
        job, pool = jobs[entry.id], pool_of.get(node_of(entry.gpus[0]), "")
        hours = job.hours_on(len(entry.gpus), speeds.get(pool, 1.0))
        end = entry.start + max(1, math.ceil(hours / step_hours - 1e-9)) if entry.stop is None else entry.stop
        runs.append(PlannedRun(job, entry.gpus, pool, hours, entry.start, end, entry.stop is not None))
    return runs


def running_now(problem: Problem) -> list[PlannedRun]:
    """The jobs that are running already, if none is stopped."""
    return runs_of(problem, (PlacedJob(job.id, 0, job.holding) for job in problem.jobs if job.holding))


def team_loads(problem: Problem, runs: Iterable[PlannedRun]) -> dict[str, list[int]]:
    """For each team with a quota, the GPUs that its jobs hold in each step."""
    horizon = problem.horizon_steps
    changes = {team.name: [0] * (horizon + 1) for team in problem.teams if team.quota is not None}
    for run in runs if changes else ():
        if change := changes.get(run.job.team):
            change[run.start] += len(run.gpus)
            change[min(run.end, horizon)] -= len(run.gpus)
    return {team: list(accumulate(change[:-1])) for team, change in changes.items()}


def late_jobs(problem: Problem, runs: Iterable[PlannedRun]) -> Iterator[tuple[Job, int | None]]:
    """Each job that is to miss its deadline, and its end: None if it must first start after the horizon."""
    due = [(job, job.deadline_step) for job in problem.jobs if job.deadline_step is not None]
    ends = {run.job.id: run.end for run in runs if not run.is_stopped} if due else {}
    for job, deadline in due:
        end = ends.get(job.id)
        if (end or problem.horizon_steps + problem.run_steps(job, job.sizes()[0])) > deadline:
            yield job, end
