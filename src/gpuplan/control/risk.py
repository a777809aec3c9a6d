"""The expected cost of lending: jobs may outlast their forecasts, and demand may exceed its own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuplan.control.headroom import Need
from gpuplan.domain.forecasts import QUANTILE_LEVELS
from gpuplan.domain.units import HOUR, Floats, Ints

# A week, in periods that lengthen with distance, or Saturday's loan would meet Monday's peak unpriced.
PERIOD_ENDS_HOURS = (
    0.5,
    1,
    1.5,
    2,
    3,
    4,
    5,
    6,
    8,
    10,
    12,
    15,
    18,
    21,
    24,
    30,
    36,
    48,
    60,
    72,
    96,
    120,
    144,
    168,
)

# Jobs of one burst end together, so the load varies more than independent jobs' would.
VARIANCE_INFLATION = 1.0

_NORMAL_POINTS, _weights = np.polynomial.hermite_e.hermegauss(5)
_NORMAL_WEIGHTS = _weights / _weights.sum()

# Demand is read at these levels, closer together in the upper tail, where shortfall arises.
_EDGES = 1 - np.geomspace(1, 1 - QUANTILE_LEVELS[-1], 20)
_LEVELS = np.append((_EDGES[:-1] + _EDGES[1:]) / 2, QUANTILE_LEVELS[-1])
_LEVEL_CHANCES = np.diff(_EDGES, append=1.0)
_INTERPOLATION = np.array([np.interp(_LEVELS, QUANTILE_LEVELS, row) for row in np.eye(len(QUANTILE_LEVELS))])


def period_edges(step_seconds: float) -> Ints:
    """The step, counted from the current one, in which each period begins, and then the last one's end."""
    return np.unique(np.ceil(np.array([0, *PERIOD_ENDS_HOURS]) * HOUR / step_seconds).astype(np.int64))


def shortfall_costs(needs: Sequence[Need], step_seconds: float) -> Floats:
    """`[period, gpus]`: the cost of leaving only that many GPUs to the services of one pool.

    They are taken to peak together and to be as dear as the dearest, which errs on their side.
    """
    edges = period_edges(step_seconds)
    steps = np.arange(edges[-1])
    demand = sum(need.quantiles.take(steps, axis=0, mode="clip") for need in needs) @ _INTERPOLATION
    columns = sum(need.service.max_gpus for need in needs) + 2
    cells = (np.searchsorted(edges, steps, side="right") - 1)[:, None] * columns + demand.astype(np.int64)
    mass = np.zeros((len(edges) - 1) * columns)
    np.add.at(mass, cells, _LEVEL_CHANCES * (1 - demand % 1))
    np.add.at(mass, cells + 1, _LEVEL_CHANCES * (demand % 1))
    at_least = _sum_from_right(mass.reshape(-1, columns))
    unmet = _sum_from_right(at_least) - at_least
    return unmet * step_seconds / HOUR * max(need.penalty for need in needs)


@dataclass(slots=True, eq=False)
class PoolRisk:
    """The batch load of one pool in each period, as a normal distribution, and what it costs the services."""

    capacity: int
    costs: Floats
    mean: Floats
    variance: Floats

    def add(self, gpus: Floats, alive: Floats) -> None:
        """Count in some jobs. `alive[job, period]` is the chance that each still runs."""
        self.mean = self.mean + gpus @ alive
        self.variance = self.variance + gpus**2 @ (alive * (1 - alive))

    def price(self, gpus: Floats, alive: Floats) -> Floats:
        """What starting each of these jobs, alone, would add to the expected cost."""
        size = gpus[:, None]
        after = self._cost(self.mean + size * alive, self.variance + size**2 * alive * (1 - alive))
        return np.asarray((after - self._cost(self.mean, self.variance)).sum(axis=1))

    def table(self) -> Floats:
        """`[period, gpus]`: the cost of that much more mean load, with the variance frozen."""
        costs = self._cost(self.mean + np.arange(self.capacity + 1.0)[:, None], self.variance)
        return np.ascontiguousarray((costs - costs[0]).T)

    def _cost(self, mean: Floats, variance: Floats) -> Floats:
        spread = np.sqrt(VARIANCE_INFLATION * variance)
        left = self.capacity - mean[..., None] - spread[..., None] * _NORMAL_POINTS
        periods, columns = self.costs.shape
        # Below zero GPUs the first slope carries on, which keeps the cost convex.
        left = np.minimum(left, columns - 1)
        below = np.clip(left, 0, columns - 2).astype(np.int64)
        cells = below + np.arange(periods)[:, None] * columns
        low, high = self.costs.take(cells), self.costs.take(cells + 1)
        return np.asarray((low + (high - low) * (left - below)) @ _NORMAL_WEIGHTS)


def _sum_from_right(table: Floats) -> Floats:
    return np.cumsum(table[:, ::-1], axis=1)[:, ::-1]
