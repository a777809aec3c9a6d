"""The one door to the planners. Every plan is checked and scored here."""

from dataclasses import replace

from gpuplan.domain.plan import Mode, Plan, Proposal
from gpuplan.domain.problem import Problem
from gpuplan.domain.rules import inherited_faults, violations
from gpuplan.domain.score import score
from gpuplan.planning.fast import solve_fast
from gpuplan.planning.fifo import solve_fifo
from gpuplan.planning.reasons import explain
from gpuplan.planning.workspace import Solution, Workspace


def plan(
    problem: Problem,
    mode: Mode = "fast",
    *,
    time_limit: float = 30.0,
    proposal: Proposal | None = None,
    moves: int | None = None,
) -> Plan:
    if mode == "fifo":
        return _checked(problem, solve_fifo(problem))
    space = Workspace(problem)
    return _checked(problem, _read(space, solve_fast(space, proposal, moves), mode))


def _read(space: Workspace, solution: Solution, mode: Mode) -> Plan:
    jobs, services = space.placed_jobs(solution), space.holdings(solution)
    blocker = solution.schedule.blocker.tolist()
    blockers = {space.waiting[job].id: blocker[job] for job in solution.schedule.order.tolist()}
    waiting = explain(space.problem, space.layout, jobs, services, blockers)
    return Plan(mode, 0.0, tuple(jobs), tuple(waiting), tuple(services))


def _checked(problem: Problem, draft: Plan) -> Plan:
    if broken := violations(problem, draft):
        raise AssertionError(f"gpuplan made an illegal plan, which is a bug: {'; '.join(broken[:5])}")
    warnings = (*inherited_faults(problem), *draft.warnings)
    return replace(draft, objective=score(problem, draft).objective, warnings=warnings)
