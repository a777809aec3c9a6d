"""What the MILP is asked: a model small enough to solve, and the plan to start from."""

import copy
import math

import numpy as np

from gpuplan.domain.score import serving_gpus
from gpuplan.domain.units import Floats, Ints
from gpuplan.planning.kernels.arrays import WAITING
from gpuplan.planning.relaxation import Choices, Counts, Relaxation
from gpuplan.planning.workspace import Solution, Workspace


def most_promising(relaxation: Relaxation, prices: Floats, first: Solution, most: int) -> Relaxation:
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
