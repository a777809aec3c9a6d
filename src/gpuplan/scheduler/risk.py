"""The expected cost of lending: jobs may outlast their forecasts, and demand may exceed its own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuplan.model.forecasts import QUANTILE_LEVELS
from gpuplan.model.units import HOUR, Floats, Ints
from gpuplan.scheduler.parameters import SchedulerParameters
from gpuplan.scheduler.service_targets import ServiceTarget, allowance

_NORMAL_POINTS, _weights = np.polynomial.hermite_e.hermegauss(5)
_NORMAL_WEIGHTS = _weights / _weights.sum()

# Demand is read at these levels, closer together in the upper tail, where shortfall arises.
_EDGES = 1 - np.geomspace(1, 1 - QUANTILE_LEVELS[-1], 20)
_LEVELS = np.append((_EDGES[:-1] + _EDGES[1:]) / 2, QUANTILE_LEVELS[-1])
_LEVEL_CHANCES = np.diff(_EDGES, append=1.0)
_INTERPOLATION = np.array([np.interp(_LEVELS, QUANTILE_LEVELS, row) for row in np.eye(len(QUANTILE_LEVELS))])


def period_edges(step_seconds: float, parameters: SchedulerParameters) -> Ints:
    """The step, counted from the current one, in which each period begins, and then the last one's end."""
    return np.unique(
        np.ceil(np.array([0, *parameters.period_ends_hours]) * HOUR / step_seconds).astype(np.int64)
    )


@dataclass(frozen=True, slots=True, eq=False)
class Exposure:
    """Expected unmet demand for each number of GPUs left to a pool's services.

    `unmet[period, gpus]` is in GPU-hours. `penalty` is the price of one, which doubles at `budget` of them.
    """

    unmet: Floats
    penalty: float
    budget: float


def exposure_of(
    targets: Sequence[ServiceTarget], step_seconds: float, parameters: SchedulerParameters
) -> Exposure:
    """The services are taken to peak together and to be as dear as the dearest, which errs on their side."""
    edges = period_edges(step_seconds, parameters)
    periods, steps = len(edges) - 1, np.arange(edges[-1])
    if not targets:
        return Exposure(np.zeros((periods, 2)), penalty=0.0, budget=1.0)
    demand = sum(target.quantiles.take(steps, axis=0, mode="clip") for target in targets) @ _INTERPOLATION
    columns = sum(target.service.max_gpus for target in targets) + 2
    cells = (np.searchsorted(edges, steps, side="right") - 1)[:, None] * columns + demand.astype(np.int64)
    mass = np.zeros(periods * columns)
    np.add.at(mass, cells, _LEVEL_CHANCES * (1 - demand % 1))
    np.add.at(mass, cells + 1, _LEVEL_CHANCES * (demand % 1))
    at_least = _sum_from_right(mass.reshape(periods, columns))
    allowed = sum(
        allowance(target.service, parameters) * max(float(target.quantiles.mean()), 1) for target in targets
    )
    return Exposure(
        unmet=(_sum_from_right(at_least) - at_least) * step_seconds / HOUR,
        penalty=max(target.penalty for target in targets),
        budget=allowed * parameters.risk_budget_hours,
    )


class PoolRisk:
    """The batch load of one pool in each period, as a normal distribution, and the price of adding to it."""

    def __init__(
        self, capacity: int, exposure: Exposure, typical_priority: float, parameters: SchedulerParameters
    ) -> None:
        self._capacity, self._exposure = capacity, exposure
        self._correlation = parameters.overrun_correlation
        self._penalty = exposure.penalty * typical_priority
        self._mean, self._sum_of_variances, self._sum_of_spreads = np.zeros((3, len(exposure.unmet)))

    def add(self, gpus: Sequence[int], alive: Floats) -> None:
        """Count in some jobs. `alive[job, period]` is the chance that each still runs."""
        sizes, doubt = np.array(gpus, dtype=float), np.abs(alive * (1 - alive))
        self._mean += sizes @ alive
        self._sum_of_variances += sizes**2 @ doubt
        self._sum_of_spreads += sizes @ np.sqrt(doubt)

    def prices(self, gpus: Sequence[int], alive: Sequence[Floats]) -> Floats:
        """The cost of the shortfall that starting each of these jobs, alone, would add."""
        if not self._penalty or not gpus:
            return np.zeros(len(gpus))
        sizes, size_of = np.unique([0, *gpus], return_inverse=True)
        unmet = self._unmet_with(sizes)
        added = (np.array(alive) * (unmet - unmet[0])[size_of[1:]]).sum(axis=1)
        return np.asarray(added * self._price_at(unmet[0].sum() + added / 2))

    def table(self) -> Floats:
        """`[period, gpus]`: the cost of that much more mean load, with the variance and the price frozen."""
        unmet = self._unmet_with(np.arange(self._capacity + 1))
        return np.ascontiguousarray((unmet - unmet[0]).T * self._price_at(unmet[0].sum()))

    def _price_at(self, expected: Floats) -> Floats:
        """It rises before any shortfall is seen, so no one bet can spend weeks of a service's allowance."""
        return self._penalty * (1 + expected / self._exposure.budget)

    def _unmet_with(self, more_gpus: Ints) -> Floats:
        """`[choice, period]`: the expected unmet GPU-hours with that many more GPUs taken."""
        spread = np.sqrt(
            (1 - self._correlation) * self._sum_of_variances + self._correlation * self._sum_of_spreads**2
        )
        load = self._mean[:, None] + spread[:, None] * _NORMAL_POINTS
        unmet = self._exposure.unmet
        periods, columns = unmet.shape
        # Below zero GPUs the first slope carries on, which keeps the cost convex.
        left = np.minimum(self._capacity - more_gpus[:, None, None] - load, columns - 1)
        below = np.clip(left, 0, columns - 2).astype(np.int64)
        cells = below + np.arange(periods)[:, None] * columns
        low, high = unmet.take(cells), unmet.take(cells + 1)
        return np.asarray((low + (high - low) * (left - below)) @ _NORMAL_WEIGHTS)


def _sum_from_right(table: Floats) -> Floats:
    return np.cumsum(table[:, ::-1], axis=1)[:, ::-1]
