"""What starting a job costs the others: the price of a GPU in each step, and the risk that it adds.

At these prices the jobs' own best choices about fill the cluster. That is the Lagrangian relaxation of the
capacity rows, solved by multiplicative subgradient steps. The risk is `expected_loads` and `RiskTable.price`
of `gpuplan.model`, compiled.
"""

import math
from typing import NamedTuple

from gpuplan.model.units import Floats, Ints
from gpuplan.optimizer.heuristic.kernels.arrays import Grid, JobArrays, RiskArrays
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


@inlined
def is_live(risk: RiskArrays) -> bool:
    return bool(risk.cost.shape[1] > 0)


@inlined
def chance_running(risk: RiskArrays, job: int, option: int, pool: int, start: int, period: int) -> float:
    elapsed = risk.elapsed[start, period]
    if elapsed < 0:
        return 0.0
    if risk.curve[job, 0] < 0:
        return 1.0 if elapsed < risk.hours[option, pool] else 0.0
    last = risk.curve.shape[1] - 1
    position = min(max(risk.knot[start, period] + risk.shift[option, pool], 0.0), last)
    below = min(int(position), last - 1)
    low, high = risk.curve[job, below], risk.curve[job, below + 1]
    chance: float = low + (high - low) * (position - below)
    return chance


@inlined
def added_risk(
    jobs: JobArrays, risk: RiskArrays, grid: Grid, job: int, option: int, pool: int, start: int, enough: float
) -> float:
    """Stops counting once it reaches `enough`."""
    added = 0.0
    for period in range(risk.cost.shape[1]):
        load = jobs.size[option] * chance_running(risk, job, option, pool, start, period)
        if load > 0:
            before = grid.expected[pool, period]
            added += _price(risk, pool, period, before + load) - _price(risk, pool, period, before)
            if added >= enough:
                break
    return added


@inlined
def _price(risk: RiskArrays, pool: int, period: int, load: float) -> float:
    below = min(int(load), risk.cost.shape[2] - 2)
    low, high = risk.cost[pool, period, below], risk.cost[pool, period, below + 1]
    price: float = low + (high - low) * (load - below)
    return price
