"""Full mode: solve the MILP from the heuristic's plan, and place its answer with the heuristic's builder.

A problem with too many choices is first narrowed to the most promising ones.
"""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpuplan.model.errors import SolverError
from gpuplan.model.score import serving_gpus
from gpuplan.model.units import Floats, Ints
from gpuplan.optimizer.heuristic import solve
from gpuplan.optimizer.heuristic.kernels.arrays import WAITING
from gpuplan.optimizer.heuristic.workspace import Solution, Workspace
from gpuplan.optimizer.milp.relaxation import Choices, Counts, Relaxation
from gpuplan.optimizer.milp.solver_process import SolverInput, solving

MOST_CHOICES = 12_000
PRICE_ROUNDS = 400

# Shares of the time left: HiGHS is asked to stop at the first, and is stopped at the second.
SOLVER_SHARE, WAIT_SHARE = 0.7, 0.9
LONGEST_ROUND_SECONDS = 0.5
MOST_IDLE_ROUNDS = 5


@dataclass(frozen=True, slots=True)
class MilpResult:
    """What the MILP found, and the bound that it proved.

    `solution` stops no job. `stopping` is the MILP's answer if that stops some, in its own workspace.
    """

    solution: Solution
    bound: float
    warnings: tuple[str, ...] = ()
    stopping: tuple[Workspace, Solution] | None = None


def solve_full(space: Workspace, first: Solution, deadline: float) -> MilpResult:
    """Improve on the fast plan with a MILP over counts of GPUs, while the search goes on.

    The result is never worse than the fast plan. Unlike that, it may stop a job for a deadline or for more
    valuable work. HiGHS runs in a child process, which is killed if it overruns, and its best solution so far
    is kept. If it fails, the search's plan is returned with a warning.

    The bound is the lower of the MILP's dual bound and the Lagrangian bound at the GPU prices. Past 12,000
    choices the MILP keeps only the most promising, and so supplies no bound. It counts GPUs by pool, so the
    bound is loose where islands, named nodes or one node's CPUs decide.
    """
    # `deadline` is on the monotonic clock.
    relaxation = Relaxation(space.problem, space.gpu_index, space.waiting, space.jobs)
    rounds = int(np.clip(2e8 // max(1, len(relaxation.choices.job)), solve.PRICE_ROUNDS, PRICE_ROUNDS))
    prices = solve.market_of(space, rounds).price
    bound = min(relaxation.bound_at(prices), relaxation.bound_at(0 * prices))
    if not (len(relaxation.choices.job) or space.problem.services or relaxation.stoppables):
        return MilpResult(first, bound)

    asked = _most_promising(relaxation, prices, first, MOST_CHOICES)
    now = time.monotonic()
    finish_by = time.time() + SOLVER_SHARE * (deadline - now)
    wait_until = now + WAIT_SHARE * (deadline - now)
    given = SolverInput(asked, counts_of(space, asked.choices, first), finish_by)
    best = first
    try:
        with solving(given) as solver:
            best = _keep_searching(space, first, wait_until, lambda _: solver.is_running())
            answer = solver.answer(wait_until)
    except (SolverError, OSError) as error:
        return MilpResult(
            best, bound, (f"The MILP solver failed ({error}), so this plan comes from search alone.",)
        )
    if answer is None:
        # Running out of time is no fault: the plan is legal, and the prices still bound it.
        return MilpResult(best, bound)

    if asked is relaxation:
        bound = min(bound, answer.bound)
    good_enough = bound - relaxation.constant - 1e-4 * abs(bound)
    chosen = asked.choices.where(answer.chosen)
    stopping = _place_with_stops(space, chosen, answer.stops, deadline) if answer.stops else None
    placed = _place(space, space, chosen, deadline) or best
    for start in sorted((placed, best), key=lambda solution: -solution.worth):
        if best.worth < good_enough:
            best = _better(best, _keep_searching(space, start, deadline, lambda s: s.worth < good_enough))
    return MilpResult(_better(best, placed), bound, stopping=stopping)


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
    for lead in (0.0, *solve.LEADS):
        if time.monotonic() < deadline:
            built.append(solve.build(space, np.lexsort((-size, start - lead * np.log2(size))), option))
    return max(built, key=lambda solution: solution.worth, default=None)


def _keep_searching(
    space: Workspace, best: Solution, deadline: float, is_wanted: Callable[[Solution], bool]
) -> Solution:
    """Search in rounds that grow while they are quick, until several in a row find nothing."""
    moves, idle_rounds, seconds, seed = 4, 0, 0.0, solve.SEED
    while space.waiting and idle_rounds < MOST_IDLE_ROUNDS and is_wanted(best):
        began = time.monotonic()
        if began + 3 * seconds >= deadline:
            break
        seed += 1
        found = solve.improve(space, best, moves, seed)
        seconds = time.monotonic() - began
        if seconds < LONGEST_ROUND_SECONDS / 2 and moves < 2_000 * len(space.waiting):
            moves *= 2
        else:
            idle_rounds = 0 if found.worth > best.worth else idle_rounds + 1
        best = _better(best, found)
    return best


def _better(one: Solution, other: Solution) -> Solution:
    return other if other.worth > one.worth else one


def _most_promising(relaxation: Relaxation, prices: Floats, first: Solution, most: int) -> Relaxation:
    """A model too large to solve keeps the choices that lose least at these prices, and proves no bound."""
    choices = relaxation.choices
    if len(choices.job) + sum(len(one.steps) for one in relaxation.stoppables) <= most:
        return relaxation
    profits = relaxation.profits(prices)
    regret = (relaxation.best_profits(profits)[choices.job] - profits) / relaxation.jobs.size[choices.option]
    regret[_taken(choices, first) == 1] = -math.inf
    kept = max(most, np.count_nonzero(first.schedule.start != WAITING))
    narrowed = copy.copy(relaxation)
    narrowed.choices = choices.where(np.sort(np.argsort(regret, kind="stable")[:kept]))
    narrowed.stoppables = [
        one.only(gains.argmax(axis=0, keepdims=True))
        for one in relaxation.stoppables
        if (gains := one.profits(prices)).max() > 0
    ]
    return narrowed


def counts_of(space: Workspace, choices: Choices, solution: Solution) -> Counts:
    held = space.service_counts(solution)
    serving = [serving_gpus(space.problem, holding) for holding in space.holdings(solution)]
    return Counts(_taken(choices, solution), held, held - np.array(serving, np.int64).reshape(held.shape))


def _taken(choices: Choices, solution: Solution) -> Ints:
    schedule, job = solution.schedule, choices.job
    is_taken = (schedule.start[job] == choices.start) & (schedule.taken[job] == choices.option)
    return np.asarray(is_taken & (schedule.pool[job] == choices.pool), np.int64)
