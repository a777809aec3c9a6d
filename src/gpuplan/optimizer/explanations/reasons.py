"""A plan's expected starts and reasons, which cost nothing until they are read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property

from gpuplan.model.cluster import Node
from gpuplan.model.headroom import Headroom
from gpuplan.model.plan import Plan, WaitingJob
from gpuplan.model.problem import Job, Problem, shape_of
from gpuplan.model.runs import PlannedRun, runs_of
from gpuplan.model.snapshot import UsageLimit
from gpuplan.model.wording import NEVER, named
from gpuplan.optimizer.explanations.blockers import Blockers, StepOccupancy, misfit
from gpuplan.optimizer.explanations.expected_starts import service_floors, starts_past_horizon


class Verdict(Enum):
    """What stopped a planner from placing a job. Only the live scheduler gives the last two."""

    NO_ROOM = auto()  # It found no block.
    SHORTFALL = auto()  # The job would leave too much of a service's demand unmet.
    RISK = auto()  # The job might run on into a service's peak.
    RANKED = auto()  # The job is its cluster manager's to start, in the planner's order.


def explained(
    problem: Problem, draft: Plan, verdicts: Mapping[str, Verdict], limits: Sequence[UsageLimit] = ()
) -> Plan:
    """The draft, with every job that it does not place listed as waiting.

    `verdicts` has what stopped each job that the planner tried, in the order in which it tried them.
    """
    placed = {entry.id for entry in draft.jobs}
    left = [job for job in verdicts if job not in placed]
    if len(placed) + len(left) < len(problem.jobs):
        left += [job.id for job in problem.jobs if job.id not in placed and job.id not in verdicts]
    explanation = _Explanation(problem, draft, left, verdicts, Headroom(limits))
    waiting = tuple([WaitingJob(job, explanation) for job in left])
    return replace(draft, waiting=waiting, explanation=explanation)


class _Explanation:
    def __init__(
        self,
        problem: Problem,
        draft: Plan,
        left: list[str],
        verdicts: Mapping[str, Verdict],
        headroom: Headroom,
    ) -> None:
        self._problem, self._draft, self._left, self._verdicts = problem, draft, left, verdicts
        self._headroom = headroom

    @cached_property
    def starts(self) -> dict[str, int | None]:
        starts: dict[str, int | None] = {entry.id: entry.start for entry in self._draft.jobs if entry.start}
        if self._left:
            left = [self._jobs[job] for job in self._left]
            starts |= dict.fromkeys(self._left)
            starts |= starts_past_horizon(self._problem, self._draft, self._runs, left, self._headroom)
        return starts

    @cached_property
    def reasons(self) -> dict[str, str]:
        reasons = Reasons(self._problem, self._draft, self._runs, self.starts, self._headroom)
        return {job: reasons.of(self._jobs[job], self._verdicts.get(job)) for job in self.starts}

    @cached_property
    def _jobs(self) -> dict[str, Job]:
        return {job.id: job for job in self._problem.jobs}

    @cached_property
    def _runs(self) -> dict[str, PlannedRun]:
        return {run.job.id: run for run in runs_of(self._problem, self._draft.jobs)}


class Reasons:
    """Each job that does not start now gets a reason, which names what it waits for.

    A job is judged in the last step in which it waits: the one before its planned start, or else the plan's
    last. A job that is left waiting is judged on the nodes that come nearest to having room for it.

    Where several things block a job, the first of these is named: that it can never fit, a dependency, its
    earliest start, a usage limit, its team's quota, maintenance, CPUs or memory on nodes that have its GPUs,
    and other work. If the planner found room for a job and left it waiting for a service's sake, the reason
    says that in place of the last four.
    """

    def __init__(
        self,
        problem: Problem,
        plan: Plan,
        runs: Mapping[str, PlannedRun],
        starts: Mapping[str, int | None],
        headroom: Headroom,
    ) -> None:
        self._problem, self._plan, self._runs, self._starts = problem, plan, runs, starts
        self._floors = service_floors(problem, plan)
        self._misfits: dict[object, str | None] = {}
        self._rules = problem.eligibility()
        self._blockers: dict[int, Blockers] = {}
        self._headroom, self._headrooms = headroom, dict[int, Headroom]()  # `headroom` has no job counted.

    def of(self, job: Job, verdict: Verdict | None) -> str:
        """`verdict` is what stopped the planner from placing it, if the planner says."""
        run = self._runs.get(job.id)
        if self._starts[job.id] is None:
            return self._never(job)
        step = (run.start if run else self._problem.horizon_steps) - 1
        if others := [other for other in job.after if self._is_unfinished(other, step)]:
            return self._dependency(others)
        if job.release_step > step and not run:
            return self._earliest_start(job, is_planned=False)
        if limit := self._usage_limit(job, step):
            return limit
        nodes = self._rules.suitable_nodes(job)
        if not run and verdict in (Verdict.RISK, Verdict.SHORTFALL):
            return self._choice(nodes, verdict)
        blocker = self._blockers_in(step).of(job, nodes, run)
        if job.release_step > step:
            return f"{blocker} {self._earliest_start(job, is_planned=True)}".lstrip()
        return blocker or (self._ranked(step) if verdict is Verdict.RANKED else self._choice(nodes, verdict))

    def _blockers_in(self, step: int) -> Blockers:
        if step not in self._blockers:
            occupancy = StepOccupancy(self._problem, self._plan, self._runs.values(), step)
            self._blockers[step] = Blockers(self._problem, occupancy)
        return self._blockers[step]

    def _headroom_in(self, step: int) -> Headroom:
        if step not in self._headrooms:
            self._headrooms[step] = self._headroom.copy()
            for job_id, run in self._runs.items() if self._headroom.limits else ():
                if run.start <= step < run.end:
                    self._headrooms[step].add(job_id)
        return self._headrooms[step]

    def _never(self, job: Job) -> str:
        """It could not start even on an empty cluster, or it depends on a job that could not.

        For example: It can never fit: it needs 32 GPUs, and the cluster has 8.
        """
        if limit := self._headroom.forbidding(job.id):
            return f"{NEVER} start: by itself it exceeds {limit.name}."
        if (key := (shape_of(job), job.team)) not in self._misfits:
            self._misfits[key] = misfit(self._problem, job, self._floors)
        stuck = (other for other in job.after if self._starts.get(other, 0) is None)
        return self._misfits[key] or f"It depends on {named('job', stuck)}, which can never start."

    def _is_unfinished(self, job_id: str, step: int) -> bool:
        if run := self._runs.get(job_id):
            return run.end > step or run.is_stopped
        return job_id in self._starts

    def _dependency(self, others: list[str]) -> str:
        """It depends on a job that has not ended.

        For example: It depends on job train, which must end first.
        """
        stopped = [other for other in others if other in self._runs and self._runs[other].is_stopped]
        note = f" This plan stops {named('job', stopped)}." if stopped else ""
        return f"It depends on {named('job', others)}, which must end first.{note}"

    def _earliest_start(self, job: Job, is_planned: bool) -> str:
        """Its earliest start has not come.

        For example: It may not start before step 3.
        """
        note = "" if is_planned else ", after this plan ends"
        return f"It may not start before step {job.release_step}{note}."

    def _usage_limit(self, job: Job, step: int) -> str:
        """A limit of its cluster manager has no room for it, now or in that step.

        For example: It waits for QOS normal's MaxJobsPerUser of 2.
        """
        limit = self._headroom_in(0).blocking(job.id) or self._headroom_in(step).blocking(job.id)
        return f"It waits for {limit.name}." if limit else ""

    def _ranked(self, step: int) -> str:
        """Nothing blocks it, but gpuplan only sets its priority, and Slurm starts it.

        For example: GPUs are free, and it is for its cluster manager to start it.
        """
        if not step:
            return "GPUs are free, and it is for its cluster manager to start it."
        return "GPUs are free, but its cluster manager should keep them for a job that is ahead of it."

    def _choice(self, nodes: list[Node], verdict: Verdict | None) -> str:
        """No rule keeps it waiting. The planner chose to, most often for the sake of a service.

        For example: It may still be running when its GPUs are needed by service chat, and is not worth that
        risk.
        """
        pools = {node.pool for node in nodes}
        names = [service.name for service in self._problem.services if service.pool in pools]
        services = named("service", names) if names else "other work"
        if verdict is Verdict.RISK:
            return (
                f"It may still be running when its GPUs are needed by {services}, and is not worth that risk."
            )
        if verdict is Verdict.SHORTFALL:
            return f"The only room for it is on GPUs needed by {services}, and it is not worth the shortfall."
        if names:
            return f"GPUs are free, but the planner found no gain in starting it sooner beside {services}."
        return "GPUs are free, but the planner found no gain in starting it sooner."
