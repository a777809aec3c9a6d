"""Why a job does not start sooner, in plain words.

It is judged in the last step in which it waits: the one before its start, or the plan's last.
"""

from collections.abc import Mapping

from gpuplan.domain.cluster import Node
from gpuplan.domain.plan import Plan
from gpuplan.domain.problem import Job, Problem
from gpuplan.domain.runs import Run
from gpuplan.planning.kernels.arrays import RISK, SHORTFALL
from gpuplan.planning.waiting.blockers import Blockers
from gpuplan.planning.waiting.fit import eligible, shape_of
from gpuplan.planning.waiting.misfits import misfit
from gpuplan.planning.waiting.moment import Moment
from gpuplan.planning.waiting.supply import service_floors
from gpuplan.planning.waiting.wording import named


class Reasons:
    def __init__(
        self, problem: Problem, plan: Plan, runs: Mapping[str, Run], starts: Mapping[str, int | None]
    ) -> None:
        self._problem, self._plan, self._runs, self._starts = problem, plan, runs, starts
        self._floors = service_floors(problem, plan)
        self._misfits: dict[object, str | None] = {}
        self._eligible: dict[object, list[Node]] = {}
        self._blockers: dict[int, Blockers] = {}

    def of(self, job: Job, verdict: int | None) -> str:
        """`verdict` is what stopped the planner from placing it, if the planner says."""
        run = self._runs.get(job.id)
        if self._starts[job.id] is None:
            return self._never(job)
        step = (run.start if run else self._problem.horizon_steps) - 1
        if others := [other for other in job.after if self._is_unfinished(other, step)]:
            return self._dependency(others)
        if job.release_step > step and not run:
            return f"It may not start before step {job.release_step}, after this plan ends."
        if (shape := shape_of(job)) not in self._eligible:
            self._eligible[shape] = eligible(self._problem, job)
        nodes = self._eligible[shape]
        if not run and verdict in (RISK, SHORTFALL):
            return self._choice(nodes, verdict)
        blocker = self._blockers_in(step).of(job, nodes, run)
        if job.release_step > step:
            return f"{blocker} It may not start before step {job.release_step}.".lstrip()
        return blocker or self._choice(nodes, verdict)

    def _blockers_in(self, step: int) -> Blockers:
        if step not in self._blockers:
            moment = Moment(self._problem, self._plan, self._runs.values(), step)
            self._blockers[step] = Blockers(self._problem, moment)
        return self._blockers[step]

    def _never(self, job: Job) -> str:
        if (key := (shape_of(job), job.team)) not in self._misfits:
            self._misfits[key] = misfit(self._problem, job, self._floors)
        stuck = (other for other in job.after if self._starts.get(other, 0) is None)
        return self._misfits[key] or f"It depends on {named('job', stuck)}, which can never start."

    def _is_unfinished(self, job_id: str, step: int) -> bool:
        if run := self._runs.get(job_id):
            return run.end > step or run.is_stopped
        return job_id in self._starts

    def _dependency(self, others: list[str]) -> str:
        stopped = [other for other in others if other in self._runs and self._runs[other].is_stopped]
        note = f" This plan stops {named('job', stopped)}." if stopped else ""
        return f"It depends on {named('job', others)}, which must end first.{note}"

    def _choice(self, nodes: list[Node], verdict: int | None) -> str:
        """No rule keeps it waiting: the planner chose to."""
        pools = {node.pool for node in nodes}
        names = [service.name for service in self._problem.services if service.pool in pools]
        services = named("service", names) if names else "other work"
        if verdict == RISK:
            return (
                f"It may still be running when its GPUs are needed by {services}, and is not worth that risk."
            )
        if verdict == SHORTFALL:
            return f"The only room for it is on GPUs needed by {services}, and it is not worth the shortfall."
        if names:
            return f"GPUs are free, but the planner found no gain in starting it sooner beside {services}."
        return "GPUs are free, but the planner found no gain in starting it sooner."
