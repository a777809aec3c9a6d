"""What starting a job costs the others: the price of a GPU in each step.

At these prices the jobs' own best choices about fill the cluster. That is the Lagrangian relaxation of the
capacity rows, solved by multiplicative subgradient steps.
"""

import math
from typing import NamedTuple

from gpuplan.model.units import Floats, Ints
from gpuplan.optimizer.heuristic.kernels.arrays import JobArrays
from gpuplan.optimizer.heuristic.kernels.jit import entry_point, inlined

FIRST_STRIDE, LAST_STRIDE = 0.5, 0.02
SETTLING_SHARE = 0.6


class Market(NamedTuple):
    price: Floats  # [pool, step] a first guess, and then the answer
    rent: Floats  # [pool, step] the sum of the prices before the step
    change: Floats  # [pool, step] in the GPUs asked for
    start: Floats  # [job] the mean of its choices once prices settled; the horizon stands for none
    votes: Floats  # [option] the share of those rounds in which it was chosen


@entry_point
def find_prices(jobs: JobArrays, spare: Ints, market: Market, rounds: int) -> None:
    pools, horizon = spare.shape
    settled = int(SETTLING_SHARE * rounds)
    for turn in range(rounds):
        for pool in range(pools):
            for step in range(horizon):
                market.rent[pool, step + 1] = market.rent[pool, step] + market.price[pool, step]
                market.change[pool, step] = 0.0
        for job in range(len(jobs.release)):
            _choose(jobs, market, job, (turn >= settled) / (rounds - settled))
        stride = FIRST_STRIDE * math.pow(LAST_STRIDE / FIRST_STRIDE, turn / rounds)
        for pool in range(pools):
            asked = 0.0
            for step in range(horizon):
                asked += market.change[pool, step]
                excess = (asked - spare[pool, step]) / max(1, spare[pool, step])
                market.price[pool, step] *= math.exp(stride * min(1.0, excess))


@inlined
def _choose(jobs: JobArrays, market: Market, job: int, weight: float) -> None:
    horizon = market.price.shape[1]
    profit, best_option, best_pool, best_start = -math.inf, jobs.first_option[job], 0, horizon
    for pool in range(len(market.price)):
        if jobs.eligible[job, pool]:
            for option in range(jobs.first_option[job], jobs.first_option[job + 1]):
                size, steps = jobs.size[option], jobs.steps[option, pool]
                for start in range(jobs.release[job], horizon):
                    rent = market.rent[pool, min(start + steps, horizon)] - market.rent[pool, start]
                    if jobs.gain[option, pool, start] - size * rent > profit:
                        profit = jobs.gain[option, pool, start] - size * rent
                        best_option, best_pool, best_start = option, pool, start
    market.votes[best_option] += weight
    market.start[job] += weight * (best_start if profit > 0 else horizon)
    if profit > 0:
        market.change[best_pool, best_start] += jobs.size[best_option]
        end = min(best_start + jobs.steps[best_option, best_pool], horizon)
        market.change[best_pool, end] -= jobs.size[best_option]
