"""The way in to the solvers. Every plan is checked and scored here."""

import math
import time
from contextlib import nullcontext
from dataclasses import replace
from typing import get_args

from gpuplan.model.checker import checked
from gpuplan.model.errors import InputError
from gpuplan.model.plan import Mode, Plan
from gpuplan.model.problem import Problem
from gpuplan.model.score import score
from gpuplan.optimizer.explanations.reasons import Verdict, explained
from gpuplan.optimizer.fifo import solve_fifo
from gpuplan.optimizer.heuristic.kernels.jit import interpreted
from gpuplan.optimizer.heuristic.preemption import with_preemption
from gpuplan.optimizer.heuristic.solve import solve_fast
from gpuplan.optimizer.heuristic.workspace import Solution, Workspace
from gpuplan.optimizer.milp.solve import solve_full

LONGEST_LIMIT_SECONDS = 86_400
MOST_INTERPRETED_WORK = 25_000  # About two seconds of plain Python.
WORK_OF_A_WORKLOAD = 4  # In each step, where a GPU counts 1.


def plan(problem: Problem, mode: Mode = "fast", *, time_limit: float = 30.0) -> Plan:
    """Plan a problem, and check the plan against the rules.

    `fast` searches a fixed number of moves, and always gives the same plan. `full` improves on that for up to
    `time_limit` seconds, and reports a bound on what any plan can score. `fifo` is the baseline.

    The time limit leaves out loading or compiling the kernels, and the fast plan is always finished.
    """
    if mode not in get_args(Mode):
        raise InputError(f"mode: {mode!r} is unknown; use {', '.join(get_args(Mode))}.")
    if not 0 < time_limit <= LONGEST_LIMIT_SECONDS:
        raise InputError(f"time limit: must be above 0 and at most {LONGEST_LIMIT_SECONDS:,} seconds.")
    if mode == "fifo":
        return _checked(problem, solve_fifo(problem))
    space = Workspace(problem)
    began = time.monotonic()
    solution = solve_fast(space)
    solved = time.monotonic()
    quick = _checked(problem, _read(problem, *with_preemption(space, solution), mode))
    if mode == "fast":
        return quick

    time_to_check = time.monotonic() - solved
    outcome = solve_full(space, solution, deadline=began + time_limit - 2 * time_to_check)
    found = filter(None, (with_preemption(space, outcome.solution), outcome.stopping))
    best = max(
        quick, *(_checked(problem, _read(problem, *one, mode)) for one in found), key=lambda p: p.objective
    )
    bound, warnings = _proven(outcome.bound, best), best.warnings + outcome.warnings
    if bound is None:
        warnings += ("The MILP solver's bound is below this plan's objective, so it is not reported.",)
    return replace(best, bound=bound, warnings=warnings)


def plan_once(problem: Problem, mode: Mode, *, time_limit: float) -> Plan:
    """The same as `plan`, for a process that plans only one problem, as `gpuplan plan` does.

    In fast mode, a small problem's inner loops run as plain Python. That takes about as long as loading
    compiled ones, and far less than compiling them. A problem is small up to about 100 jobs on 64 GPUs over
    48 steps. Full mode searches against the clock, so it always compiles.
    """
    gpus, workloads = sum(node.gpus for node in problem.nodes), len(problem.jobs) + len(problem.services)
    is_small = problem.horizon_steps * (gpus + WORK_OF_A_WORKLOAD * workloads) <= MOST_INTERPRETED_WORK
    with interpreted() if is_small and mode == "fast" else nullcontext():
        return plan(problem, mode, time_limit=time_limit)


def _read(problem: Problem, space: Workspace, solution: Solution, mode: Mode) -> Plan:
    jobs, services = space.placed_jobs(solution), space.holdings(solution)
    order, declined = solution.schedule.order.tolist(), solution.schedule.declined.tolist()
    verdicts = {
        space.waiting[job].id: Verdict.SHORTFALL if declined[job] else Verdict.NO_ROOM for job in order
    }
    return explained(problem, Plan(mode, 0.0, tuple(jobs), (), tuple(services)), verdicts)


def _checked(problem: Problem, draft: Plan) -> Plan:
    return replace(checked(problem, draft), objective=score(problem, draft).objective)


def _proven(bound: float, best: Plan) -> float | None:
    """Rounding may leave a bound just below the plan. One that is clearly below it proves nothing."""
    if bound >= best.objective:
        return bound
    return best.objective if math.isclose(bound, best.objective, rel_tol=1e-6, abs_tol=1e-5) else None
