"""The full planner: solve the count model from the fast plan, and place its answer with the fast builder."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpuplan.planning import fast
from gpuplan.planning.narrowing import counts_of, most_promising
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
    """`solution` stops no job. `stopping` is the MILP's answer if that stops some, in its own workspace."""

    solution: Solution
    bound: float
    warnings: tuple[str, ...] = ()
    stopping: tuple[Workspace, Solution] | None = None


def solve_full(space: Workspace, first: Solution, deadline: float) -> Outcome:
    """Improve on `first` until `deadline`, on the monotonic clock."""
    relaxation = Relaxation(space.problem, space.layout, space.waiting, space.jobs)
    rounds = int(np.clip(2e8 // max(1, len(relaxation.choices.job)), fast.PRICE_ROUNDS, PRICE_ROUNDS))
    prices = fast.market_of(space, rounds).price
    bound = min(relaxation.bound_at(prices), relaxation.bound_at(0 * prices))
    if not (len(relaxation.choices.job) or space.problem.services or relaxation.stoppables):
        return Outcome(first, bound)

    asked = most_promising(relaxation, prices, first, MOST_CHOICES)
    now = time.monotonic()
    finish_by = time.time() + SOLVER_SHARE * (deadline - now)
    wait_until = now + WAIT_SHARE * (deadline - now)
    question = Question(asked, counts_of(space, asked.choices, first), finish_by)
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
    chosen = asked.choices.where(answer.chosen)
    stopping = _place_with_stops(space, chosen, answer.stops, deadline) if answer.stops else None
    placed = _place(space, space, chosen, deadline) or best
    for start in sorted((placed, best), key=lambda solution: -solution.worth):
        if best.worth < good_enough:
            best = _better(best, _keep_searching(space, start, deadline, lambda s: s.worth < good_enough))
    return Outcome(_better(best, placed), bound, stopping=stopping)


def _place_with_stops(
    asked: Workspace, chosen: Choices, stops: dict[str, int], deadline: float
) -> tuple[Workspace, Solution] | None:
    """This takes up to half of the time left."""
    space = Workspace(asked.problem, stops)
    placed = _place(space, asked, chosen, deadline)
    halfway = (time.monotonic() + deadline) / 2
    return None if placed is None else (space, _keep_searching(space, placed, halfway, lambda _: True))


def _place(space: Workspace, asked: Workspace, chosen: Choices, deadline: float) -> Solution | None:
    """Build the chosen jobs by start, and then any others that still fit. `asked` numbers the choices."""
    numbers = {job.id: number for number, job in enumerate(space.waiting)}
    jobs = [numbers[asked.waiting[job].id] for job in chosen.job]
    start = np.full(len(space.waiting), math.inf)
    option = space.jobs.first_option[:-1].copy()
    start[jobs] = chosen.start
    option[jobs] += chosen.option - asked.jobs.first_option[chosen.job]
    size = space.jobs.size[option]
    built = []
    for lead in (0.0, *fast.LEADS):
        if time.monotonic() < deadline:
            built.append(fast.build(space, np.lexsort((-size, start - lead * np.log2(size))), option))
    return max(built, key=lambda solution: solution.worth, default=None)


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
