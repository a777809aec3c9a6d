"""A planner's answer: for each GPU and each step, one workload or none.

A plan's jobs in time: where each runs, when it ends, and what their teams hold.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from gpuplan.model.cluster import node_of
from gpuplan.model.problem import Job, Problem

Mode: TypeAlias = Literal["fast", "full", "fifo"]


@dataclass(frozen=True, slots=True)
class PlacedJob:
    """A running job that is to be stopped gives up its GPUs at the start of step `stop`."""

    id: str
    start: int
    gpus: tuple[str, ...]
    stop: int | None = None


@dataclass(frozen=True, slots=True)
class Wait:
    """`expected_start` is a step, which may lie past the horizon. It is None if the job can never start."""

    id: str
    expected_start: int | None
    reason: str


class Explanation(Protocol):
    """Both cover every job that does not start at step 0. A planner works each out when it is first read."""

    @property
    def starts(self) -> Mapping[str, int | None]: ...

    @property
    def reasons(self) -> Mapping[str, str]: ...


@dataclass(frozen=True, slots=True)
class StoredExplanation:
    starts: Mapping[str, int | None] = field(default_factory=dict)
    reasons: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class WaitingJob:
    id: str
    explanation: Explanation = field(default_factory=StoredExplanation, compare=False, repr=False)

    @property
    def reason(self) -> str:
        return self.explanation.reasons[self.id]


@dataclass(frozen=True, slots=True)
class ServiceHolding:
    """`gpus[step]` are the GPUs that the service holds in that step."""

    name: str
    gpus: tuple[tuple[str, ...], ...]


@dataclass(frozen=True, slots=True)
class Proposal:
    """All of a plan that outlives the state it was made for: an order of jobs, and their sizes."""

    order: tuple[str, ...] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Plan:
    """`jobs` are in the order in which the planner placed them. No legal plan scores above `bound`."""

    mode: Mode
    objective: float
    jobs: tuple[PlacedJob, ...]
    waiting: tuple[WaitingJob, ...]
    services: tuple[ServiceHolding, ...]
    bound: float | None = None
    warnings: tuple[str, ...] = ()
    explanation: Explanation = field(default_factory=StoredExplanation, compare=False, repr=False)

    @property
    def waits(self) -> tuple[Wait, ...]:
        """Every job that does not start at step 0: those planned for later, then those left waiting."""
        reasons = self.explanation.reasons
        return tuple(Wait(job, start, reasons[job]) for job, start in self.explanation.starts.items())

    @property
    def gap(self) -> float | None:
        """The most by which a better plan could beat this one, as a share of the bound."""
        if self.bound is None:
            return None
        return max(0.0, self.bound - self.objective) / max(abs(self.bound), abs(self.objective), 1e-9)

    def start_of(self, job_id: str) -> int | None:
        """The step in which a job starts, or None if it is left waiting."""
        starts = {job.id: job.start for job in self.jobs} | dict.fromkeys(job.id for job in self.waiting)
        return starts[job_id]

    def to_dict(self) -> dict[str, Any]:
        told = {w.id: {"expected_start": w.expected_start, "reason": w.reason} for w in self.waits}
        return {
            "mode": self.mode,
            "objective": self.objective,
            "bound": self.bound,
            "jobs": [
                {"id": j.id, "start": j.start, "gpus": list(j.gpus), "stop": j.stop, **told.get(j.id, {})}
                for j in self.jobs
            ],
            "waiting": [{"id": job.id, **told.get(job.id, {})} for job in self.waiting],
            "services": [{"name": s.name, "gpus": [list(gpus) for gpus in s.gpus]} for s in self.services],
            "warnings": list(self.warnings),
        }


def proposal_of(plan: Plan) -> Proposal:
    order = (*(job.id for job in plan.jobs), *(job.id for job in plan.waiting))
    return Proposal(order, {job.id: len(job.gpus) for job in plan.jobs})


class PlannedRun(NamedTuple):
    """It holds `gpus` from `start` up to `end`, which may lie past the horizon. `hours` ignores a stop."""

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
