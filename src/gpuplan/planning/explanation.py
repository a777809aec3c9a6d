"""A plan's expected starts and reasons, which cost nothing until they are read."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from gpuplan.domain.plan import Plan, WaitingJob
from gpuplan.domain.problem import Problem
from gpuplan.planning.layout import Layout
from gpuplan.planning.reasons import explain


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
        return dict.fromkeys(self._left)

    @cached_property
    def reasons(self) -> dict[str, str]:
        return explain(
            self._problem, Layout(self._problem), self._draft.jobs, self._draft.services, self._blockers
        )
