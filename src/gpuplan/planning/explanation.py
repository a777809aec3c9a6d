"""A plan's expected starts and reasons, which cost nothing until they are read."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from gpuplan.domain.plan import Plan, WaitingJob
from gpuplan.domain.problem import Job, Problem
from gpuplan.domain.runs import Run, runs_of
from gpuplan.planning.waiting.reasons import Reasons
from gpuplan.planning.waiting.starts import starts_past_horizon


def explained(problem: Problem, draft: Plan, blockers: Mapping[str, int]) -> Plan:
    """The draft, with every job that it does not place listed as waiting.

    `blockers` has what stopped each job that the planner tried, in the order in which it tried them.
    """
    placed = {entry.id for entry in draft.jobs}
    left = [job for job in blockers if job not in placed]
    if len(placed) + len(left) < len(problem.jobs):
        left += [job.id for job in problem.jobs if job.id not in placed and job.id not in blockers]
    explanation = _Explanation(problem, draft, left, blockers)
    waiting = tuple([WaitingJob(job, explanation) for job in left])
    return replace(draft, waiting=waiting, explanation=explanation)


class _Explanation:
    def __init__(self, problem: Problem, draft: Plan, left: list[str], blockers: Mapping[str, int]) -> None:
        self._problem, self._draft, self._left, self._blockers = problem, draft, left, blockers

    @cached_property
    def starts(self) -> dict[str, int | None]:
        starts: dict[str, int | None] = {entry.id: entry.start for entry in self._draft.jobs if entry.start}
        if self._left:
            left = [self._jobs[job] for job in self._left]
            starts |= dict.fromkeys(self._left)
            starts |= starts_past_horizon(self._problem, self._draft, self._runs, left)
        return starts

    @cached_property
    def reasons(self) -> dict[str, str]:
        reasons = Reasons(self._problem, self._draft, self._runs, self.starts)
        return {job: reasons.of(self._jobs[job], self._blockers.get(job)) for job in self.starts}

    @cached_property
    def _jobs(self) -> dict[str, Job]:
        return {job.id: job for job in self._problem.jobs}

    @cached_property
    def _runs(self) -> dict[str, Run]:
        return {run.job.id: run for run in runs_of(self._problem, self._draft.jobs)}
