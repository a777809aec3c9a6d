"""Seeded random problems that mix every optional rule."""

import itertools
import pickle
import time

import pytest

from gpuplan.model.checker import violations
from gpuplan.optimizer.heuristic.solve import market_of, solve_fast
from gpuplan.optimizer.heuristic.workspace import Workspace
from gpuplan.optimizer.milp import highs
from gpuplan.optimizer.milp.relaxation import Relaxation
from gpuplan.optimizer.milp.solve import counts_of
from gpuplan.optimizer.milp.solver_process import SolverInput
from gpuplan.optimizer.planner import plan
from tests.optimizer.brute_force import TINY, best_objective, count_plans
from tests.optimizer.builders import random_ruled_problem


def bounds(problem, folder):
    """The bound from GPU prices, and the MILP's. The solver runs in this process, which is quicker."""
    space = Workspace(problem)
    relaxation = Relaxation(problem, space.gpu_index, space.waiting, space.jobs)
    yield relaxation.bound_at(market_of(space, 100).price)
    if len(relaxation.choices.job) or problem.services or relaxation.stoppables:
        first = counts_of(space, relaxation.choices, solve_fast(space))
        highs.solve(SolverInput(relaxation, first, time.time() + 30), folder / "answer")
        yield pickle.loads((folder / "answer").read_bytes()).bound


def tiny_problems(count):
    candidates = (random_ruled_problem(seed, **TINY) for seed in itertools.count())
    return itertools.islice((p for p in candidates if len(p.jobs) > 1 and count_plans(p) < 1500), count)


@pytest.mark.parametrize("mode", ["fast", "fifo"])
def test_plans_are_legal(mode):
    for seed in range(400):
        problem = random_ruled_problem(seed)
        assert violations(problem, plan(problem, mode)) == [], seed


def test_both_bounds_are_above_brute_force_which_is_above_the_plan(tmp_path):
    for problem in tiny_problems(150):
        best = best_objective(problem)
        assert min(bounds(problem, tmp_path)) + 1e-5 >= best >= plan(problem).objective - 1e-6, problem


def test_full_mode_lies_between_fast_mode_and_brute_force():
    short = (p for p in tiny_problems(1000) if plan(p).objective < best_objective(p) - 1e-6)
    for problem in itertools.islice(short, 3):
        full = plan(problem, "full")
        assert not any("MILP" in warning for warning in full.warnings)
        assert full.bound + 1e-5 >= best_objective(problem) >= full.objective - 1e-6
        assert full.objective >= plan(problem).objective
