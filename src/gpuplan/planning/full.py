"""The full planner: solve the count model from the fast plan, and place its answer with the fast builder."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpuplan.domain.units import Floats, Ints
from gpuplan.planning import fast
from gpuplan.planning.kernels.arrays import WAITING
from gpuplan.planning.relaxation import Choices, Relaxation
from gpuplan.planning.solver import Question, SolverError, solving
from gpuplan.planning.workspace import Solution, Workspace

MOST_CHOICES = 12_000
PRICE_ROUNDS = 400

# Shares of the time left: HiGHS is asked to stop at the first, and is stopped at the second.
SOLVER_SHARE, WAIT_SHARE = 0.7, 0.9
LONGEST_ROUND_SECONDS = 0.5
MOST_IDLE_ROUNDS = 5


@dataclass(frozen=True, slots=True)
class Outcome:
    solution: Solution
    bound: float
    warnings: tuple[str, ...] = ()


def solve_full(space: Workspace, first: Solution, deadline: float) -> Outcome:
    """Improve on `first` until `deadline`, on the monotonic clock."""
    relaxation = Relaxation(space.problem, space.layout, space.waiting, space.jobs)
    rounds = int(np.clip(2e8 // max(1, len(relaxation.choices.job)), fast.PRICE_ROUNDS, PRICE_ROUNDS))
    prices = fast.market_of(space, rounds).price
    bound = min(relaxation.bound_at(prices), relaxation.bound_at(0 * prices))
    if not space.waiting and not space.problem.services:
        return Outcome(first, bound)

    asked = _most_promising(relaxation, prices, first)
    now = time.monotonic()
    finish_by = time.time() + SOLVER_SHARE * (deadline - now)
    wait_until = now + WAIT_SHARE * (deadline - now)
    question = Question(asked, _taken(asked.choices, first), space.service_counts(first), finish_by)
    best = first
    try:
        with solving(question) as solver:
            best = _keep_searching(space, first, wait_until, lambda _: solver.is_running())
            answer = solver.answer(wait_until)
    except (SolverError, OSError) as error:
        return Outcome(
            best, bound, (f"The MILP solver failed ({error}), so this plan comes from search alone.",)
        )
    if answer is None:
        # Running out of time is no fault: the plan is legal, and the prices still bound it.
        return Outcome(best, bound)

    if asked is relaxation:
        bound = min(bound, answer.bound)
    good_enough = bound - relaxation.constant - 1e-4 * abs(bound)
    placed = _place(space, asked.choices.where(answer.chosen), best, deadline)
    for start in sorted((placed, best), key=lambda solution: -solution.worth):
        if best.worth < good_enough:
            best = _better(best, _keep_searching(space, start, deadline, lambda s: s.worth < good_enough))
    return Outcome(_better(best, placed), bound)


def _most_promising(relaxation: Relaxation, prices: Floats, first: Solution) -> Relaxation:
    """A model too large to solve keeps the choices that lose least at these prices, and proves no bound."""
    choices = relaxation.choices
    if len(choices.job) <= MOST_CHOICES:
        return relaxation
    profits = relaxation.profits(prices)
    regret = (relaxation.best_profits(profits)[choices.job] - profits) / relaxation.jobs.size[choices.option]
    regret[_taken(choices, first) == 1] = -math.inf
    kept = max(MOST_CHOICES, np.count_nonzero(first.schedule.start != WAITING))
    narrowed = copy.copy(relaxation)
    narrowed.choices = choices.where(np.sort(np.argsort(regret, kind="stable")[:kept]))
    return narrowed


def _taken(choices: Choices, solution: Solution) -> Ints:
    schedule, job = solution.schedule, choices.job
    is_taken = (schedule.start[job] == choices.start) & (schedule.taken[job] == choices.option)
    return np.asarray(is_taken & (schedule.pool[job] == choices.pool), np.int64)


def _place(space: Workspace, chosen: Choices, known: Solution, deadline: float) -> Solution:
    """Build the chosen jobs by start, and then any others that still fit."""
    start = np.full(len(space.waiting), math.inf)
    option = space.jobs.first_option[:-1].copy()
    start[chosen.job], option[chosen.job] = chosen.start, chosen.option
    size = space.jobs.size[option]
    built = []
    for lead in (0.0, *fast.LEADS):
        if time.monotonic() < deadline:
            built.append(fast.build(space, np.lexsort((-size, start - lead * np.log2(size))), option))
    return max(built, key=lambda solution: solution.worth, default=known)


def _keep_searching(
    space: Workspace, best: Solution, deadline: float, is_wanted: Callable[[Solution], bool]
) -> Solution:
    """Search in rounds that grow while they are quick, until several in a row find nothing."""
    moves, idle_rounds, seconds, seed = 4, 0, 0.0, fast.SEED
    while space.waiting and idle_rounds < MOST_IDLE_ROUNDS and is_wanted(best):
        began = time.monotonic()
        if began + 3 * seconds >= deadline:
            break
        seed += 1
        found = fast.improve(space, best, moves, seed)
        seconds = time.monotonic() - began
        if seconds < LONGEST_ROUND_SECONDS / 2 and moves < 2_000 * len(space.waiting):
            moves *= 2
        else:
            idle_rounds = 0 if found.worth > best.worth else idle_rounds + 1
        best = _better(best, found)
    return best


def _better(one: Solution, other: Solution) -> Solution:
    return other if other.worth > one.worth else one
