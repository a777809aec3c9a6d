"""The price of a pool's GPUs: the services' expected shortfall, and the wait of jobs that are yet to arrive.

Jobs may outlast their forecasts, and demand may exceed its own, so both are taken in expectation.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import gammaincc

from gpuplan.model.forecasts import QUANTILE_LEVELS, ArrivalClass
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

# The cost of a load is read where it leaves these shares of a pool, and kept where its slope passes one of
# these shares of the price of an unmet GPU-hour.
_SHARES_LEFT = np.linspace(0, 1, 40) ** 2
_SLOPES = np.geomspace(5e-4, 0.7, 11)


@lru_cache(maxsize=4)
def period_edges(step_seconds: float, ends_hours: tuple[float, ...]) -> Ints:
    """The step, counted from the current one, in which each period begins, and then the last one's end."""
    return np.unique(np.ceil(np.array([0, *ends_hours]) * HOUR / step_seconds).astype(np.int64))


@dataclass(frozen=True, slots=True, eq=False)
class Exposure:
    """What is lost in each period for each number of GPUs that today's jobs leave of a pool.

    `losses[0, period, gpus]` is the services' expected unmet GPU-hours. `penalty` is the price of one, which
    doubles at `budget` of them. `losses[1, period, gpus]` is the cost of the wait of later arrivals.
    """

    losses: Floats
    penalty: float
    budget: float


def exposure_of(
    targets: Sequence[ServiceTarget],
    arrivals: tuple[ArrivalClass, ...],
    capacity: int,
    step_seconds: float,
    parameters: SchedulerParameters,
) -> Exposure:
    """A pool's table of losses, from its services' demand and the jobs that are expected to arrive.

    The services are taken to peak together and to be as dear as the dearest, which errs on their side. The
    GPUs that jobs leave are taken to be usable, even where they lie scattered over nodes.
    """
    edges = period_edges(step_seconds, parameters.period_ends_hours)
    periods, steps = len(edges) - 1, np.arange(edges[-1])
    columns = max(capacity, sum(target.service.max_gpus for target in targets)) + 2
    losses, floors = np.zeros((2, periods, columns)), np.zeros(periods, np.int64)
    if targets:
        demand = sum(target.quantiles.take(steps, axis=0, mode="clip") for target in targets) @ _INTERPOLATION
        cells = (np.searchsorted(edges, steps, side="right") - 1)[:, None] * columns + demand.astype(np.int64)
        above = _LEVEL_CHANCES * (demand % 1)
        mass = np.bincount(cells.ravel(), (_LEVEL_CHANCES - above).ravel(), periods * columns)
        mass += np.bincount(cells.ravel() + 1, above.ravel(), periods * columns)
        at_least = _sum_from_right(mass.reshape(periods, columns))
        losses[0] = (_sum_from_right(at_least) - at_least) * step_seconds / HOUR
        floor = sum(target.floor.take(steps, mode="clip") for target in targets)
        floors = np.add.reduceat(floor, edges[:-1]) // np.diff(edges)
    if arrivals:
        waiting = _arrivals_waiting(arrivals, capacity, columns, step_seconds, parameters)
        losses[1] = np.take_along_axis(waiting, np.arange(columns, 2 * columns) - floors[:, None], axis=1)
    allowed = sum(allowance(t.service, parameters) * max(float(t.quantiles.mean()), 1) for t in targets)
    penalty = max((target.penalty for target in targets), default=0.0)
    return Exposure(losses, penalty, budget=allowed * parameters.risk_budget_hours or 1.0)


def expected_unmet(quantiles: Floats, gpus: Ints) -> Floats:
    """For each number of GPUs, the mean of the demand above it, from one step's quantiles of demand."""
    return np.asarray(np.maximum(quantiles @ _INTERPOLATION - gpus[:, None], 0) @ _LEVEL_CHANCES)


@lru_cache(maxsize=64)
def _arrivals_waiting(
    arrivals: tuple[ArrivalClass, ...],
    capacity: int,
    columns: int,
    step_seconds: float,
    parameters: SchedulerParameters,
) -> Floats:
    """`[period, columns + gpus]`: what later arrivals pay for waiting if that many GPUs are left for them.

    The most urgent classes get the GPUs. The load that each would have by a period is taken to be gamma
    distributed. Far periods count for less, since later plans can still make room in them.
    """
    rate, gpus, hours, priority, burst = np.array(
        [(each.per_hour, each.gpus, each.hours, each.priority, each.burst) for each in arrivals]
    ).T
    urgency = parameters.hourly_wait_cost(priority, gpus) / (gpus * np.maximum(hours, step_seconds / HOUR))
    order = np.argsort(-urgency, kind="stable")
    edges = period_edges(step_seconds, parameters.period_ends_hours) * step_seconds / HOUR
    middles = (edges[:-1] + edges[1:]) / 2
    means = rate * gpus * hours * -np.expm1(-middles[:, None] / hours)
    mean = means[:, order].cumsum(axis=1)[:, :, None]
    scale = (means * gpus * burst)[:, order].cumsum(axis=1)[:, :, None] / mean
    left = np.arange(-columns, columns)
    shape, scaled = mean / scale, np.maximum(left, 0) / scale
    without_gpus = mean * gammaincc(shape + 1, scaled) - left * gammaincc(shape, scaled)
    prices = -np.diff(urgency[order], append=0) * parameters.arrival_wait_hours
    # Brief jobs add little load, but if no GPU is left, their whole stream waits until a running job ends.
    load, is_brief = rate * gpus * hours, hours < step_seconds / HOUR
    hours_to_wait = load @ (gpus * hours) / load.sum() / capacity
    stream = rate[is_brief] @ parameters.hourly_wait_cost(priority, gpus)[is_brief]
    shut_out = np.maximum(1 - left / max(load[is_brief].sum(), 1), 0) * stream * hours_to_wait
    weights = np.diff(edges) * 0.5 ** (middles / parameters.arrivals_half_life_hours)
    return np.asarray((prices @ without_gpus + shut_out) * weights[:, None])


class PoolRisk:
    """The firm load of one pool in each period, as a normal distribution, and the price of adding to it."""

    def __init__(
        self, capacity: int, exposure: Exposure, typical_priority: float, parameters: SchedulerParameters
    ) -> None:
        self._capacity, self._exposure = capacity, exposure
        self._correlation = parameters.overrun_correlation
        self._penalty = exposure.penalty * typical_priority
        self.mean, self._sum_of_variances, self._sum_of_spreads = np.zeros((3, exposure.losses.shape[1]))

    def add(self, gpus: Sequence[int], alive: Floats) -> None:
        """Count jobs in, or out with negative GPUs. `alive[job, period]` is the chance that each runs."""
        sizes, doubt = np.array(gpus, dtype=float), np.abs(alive * (1 - alive))
        self.mean = self.mean + sizes @ alive
        self._sum_of_variances = np.maximum(self._sum_of_variances + (sizes * np.abs(sizes)) @ doubt, 0)
        self._sum_of_spreads = self._sum_of_spreads + sizes @ np.sqrt(doubt)

    def prices(self, gpus: Sequence[int] | Ints, alive: Floats) -> Floats:
        """The cost that starting each of these jobs, alone, would add. `alive` is `[job, ..., period]`."""
        return np.add(*self._both_prices(gpus, alive))

    def shortfall_prices(self, gpus: Sequence[int], alive: Floats) -> Floats:
        """The services' part of `prices`."""
        return self._both_prices(gpus, alive)[0]

    def segments(self, period_hours: Floats) -> tuple[Floats, Floats]:
        """`[period, point]`: some mean loads and their cost, with the variance and the price frozen."""
        loads = np.unique((self._capacity * (1 - _SHARES_LEFT)).round())
        # Closed GPUs count as load, and jobs may overrun on them.
        loads = np.append(loads, 2 * self._capacity)
        unmet, waiting = self._losses_at(loads[:, None] + np.zeros(len(self.mean)))
        costs = (unmet * self._price_at(self._losses_at(self.mean[None])[0].sum()) + waiting).T
        slopes = np.diff(costs) / np.diff(loads)
        dearest = self._penalty or float(np.median(slopes[:, -1] / period_hours))
        inner = (slopes[:, None, :] <= (dearest * period_hours[:, None] * _SLOPES)[:, :, None]).sum(axis=2)
        points = np.pad(inner, ((0, 0), (1, 1)), constant_values=(0, len(loads) - 1))
        return loads[points], np.take_along_axis(costs, points, axis=1)

    def _both_prices(self, gpus: Sequence[int] | Ints, alive: Floats) -> tuple[Floats, Floats]:
        sizes = np.array(sorted({0, *gpus}))
        losses = self._losses_at(self.mean + sizes[:, None])
        added = (losses - losses[:, :1])[:, sizes.searchsorted(gpus)]
        unmet, waiting = np.einsum("kjp,j...p->kj...", added, alive)
        return unmet * self._price_at(losses[0, 0].sum() + unmet / 2), waiting

    def _price_at(self, expected: Floats) -> Floats:
        """It rises before any shortfall is seen, so no one bet can spend weeks of a service's allowance."""
        return self._penalty * (1 + expected / self._exposure.budget)

    def _losses_at(self, mean: Floats) -> Floats:
        """`[kind, choice, period]`: both kinds of expected loss, for a mean load of `[choice, period]`."""
        spread = np.sqrt(
            (1 - self._correlation) * self._sum_of_variances + self._correlation * self._sum_of_spreads**2
        )
        _, periods, columns = self._exposure.losses.shape
        left = np.minimum(self._capacity - mean[:, :, None] - spread[:, None] * _NORMAL_POINTS, columns - 1)
        # Below zero GPUs the first slope carries on, which keeps the cost convex.
        below = np.minimum(np.maximum(left, 0), columns - 2).astype(np.int64)
        cells, losses = below + np.arange(periods)[:, None] * columns, self._exposure.losses.reshape(2, -1)
        low, high = losses.take(cells, axis=1), losses.take(cells + 1, axis=1)
        return np.asarray((low + (high - low) * (left - below)) @ _NORMAL_WEIGHTS)


def _sum_from_right(table: Floats | Ints) -> Floats:
    return np.cumsum(table[:, ::-1], axis=1, dtype=np.float64)[:, ::-1]
