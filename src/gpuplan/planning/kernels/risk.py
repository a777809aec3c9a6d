"""The risk that one more job adds. This is `domain.score.expected_loads` and `RiskTable.price`, compiled."""

from gpuplan.planning.kernels.arrays import Grid, Jobs, Risk
from gpuplan.planning.kernels.jit import inlined


@inlined
def is_live(risk: Risk) -> bool:
    return bool(risk.cost.shape[1] > 0)


@inlined
def chance_running(risk: Risk, job: int, option: int, pool: int, start: int, period: int) -> float:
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
    jobs: Jobs, risk: Risk, grid: Grid, job: int, option: int, pool: int, start: int, enough: float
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
def _price(risk: Risk, pool: int, period: int, load: float) -> float:
    below = min(int(load), risk.cost.shape[2] - 2)
    low, high = risk.cost[pool, period, below], risk.cost[pool, period, below + 1]
    price: float = low + (high - low) * (load - below)
    return price
