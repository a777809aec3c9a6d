"""Forecasts, as the scheduler is given them: run times as survival curves, and demand as quantiles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from gpuplan.model.units import Floats, Instant

# Every curve is sampled here: four knots to each doubling, from a second to 194 days.
KNOTS_PER_DOUBLING = 4
KNOT_SECONDS: Floats = 2.0 ** (np.arange(24 * KNOTS_PER_DOUBLING + 1) / KNOTS_PER_DOUBLING)
_LOG_KNOTS = np.log(KNOT_SECONDS)
_KNOT_WIDTHS = np.diff(KNOT_SECONDS, prepend=0)
# Interpolating between chances that are near the smallest float overflows.
_NO_CHANCE = 1e-100

QUANTILE_LEVELS = (0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.98, 0.995)


@dataclass(frozen=True, slots=True, eq=False)
class SurvivalCurve:
    """A run-time forecast: the chance that a job still runs, by the time since its start.

    `chances[i]` is the chance of outlasting `KNOT_SECONDS[i]`. Between knots it is linear in log time.
    """

    chances: Floats

    @classmethod
    def log_normal(cls, median_seconds: float, spread: float) -> "SurvivalCurve":
        """`spread` is the standard deviation of the natural log of the run time."""
        return cls(ndtr((np.log(median_seconds) - _LOG_KNOTS) / spread))

    def at(self, seconds: Floats) -> Floats:
        return np.interp(np.log(np.maximum(seconds, 1.0)), _LOG_KNOTS, self.chances)

    def after(self, seconds: float) -> "SurvivalCurve":
        """What is left of a job that has done that much. If it has outlived the curve, as much again."""
        alive = float(self.at(np.array(seconds)))
        if alive < _NO_CHANCE:
            return SurvivalCurve.log_normal(max(seconds, 1.0), 1.0)
        return SurvivalCurve(self.at(seconds + KNOT_SECONDS) / alive)

    def quantile(self, level: float, age: float = 0.0) -> float:
        """Seconds from its start by which `level` of the jobs that reached `age` have ended."""
        alive = float(self.at(np.array(age))) if age else 1.0
        if alive < _NO_CHANCE:
            return age
        log_seconds = np.interp(-(1 - level) * alive, -self.chances, _LOG_KNOTS)
        return max(age, float(np.exp(log_seconds)))


def chances_at(curves: Sequence[SurvivalCurve], seconds: Floats) -> Floats:
    """Read many curves at once. `seconds` has one row for each curve, or one row for all."""
    chances = np.array([curve.chances for curve in curves]).reshape(len(curves), len(KNOT_SECONDS))
    position = np.log2(np.clip(seconds, 1.0, KNOT_SECONDS[-1])) * KNOTS_PER_DOUBLING
    below = np.minimum(position.astype(np.int64), len(KNOT_SECONDS) - 2)
    rows = np.arange(len(curves))[:, None]
    low, high = chances[rows, below], chances[rows, below + 1]
    return np.asarray(low + (high - low) * (position - below))


def chances_after(curves: Sequence[SurvivalCurve], seconds: Floats) -> Floats:
    """`SurvivalCurve.after` for many curves at once: a row of chances for each."""
    chances = chances_at(curves, seconds[:, None] + np.append(0, KNOT_SECONDS))
    alive, left = chances[:, :1], chances[:, 1:] / np.maximum(chances[:, :1], _NO_CHANCE)
    for row in np.flatnonzero(alive < _NO_CHANCE).tolist():
        left[row] = curves[row].after(float(seconds[row])).chances
    return np.asarray(left)


def mean_chances(chances: Floats, seconds: Floats) -> Floats:
    """The mean of each curve between each time and the next, or 0 where the two are equal.

    `chances` has a row for each curve. `seconds` has the curves as its first axis, and times as its last.
    """
    slopes = (chances + np.concatenate([chances[:, :1], chances[:, :-1]], axis=1)) / 2
    areas = (slopes * _KNOT_WIDTHS).cumsum(axis=1)
    seconds = np.minimum(seconds, KNOT_SECONDS[-1])
    above = np.ceil(np.log2(np.maximum(seconds, 1.0)) * KNOTS_PER_DOUBLING).astype(np.int64)
    cells = above + np.arange(0, chances.size, len(KNOT_SECONDS)).reshape(-1, *[1] * (seconds.ndim - 1))
    area = areas.take(cells) - slopes.take(cells) * (KNOT_SECONDS.take(above) - seconds)
    widths = np.maximum(seconds[..., 1:] - seconds[..., :-1], 1e-3)
    return np.asarray(np.minimum(np.maximum((area[..., 1:] - area[..., :-1]) / widths, 0), 1))


@dataclass(frozen=True, slots=True, eq=False)
class DemandForecast:
    """GPUs wanted by one service: a row for each step from `start`, a column for each of `QUANTILE_LEVELS`.

    A step's demand is the most that is wanted at any moment in it.
    """

    start: Instant
    step_seconds: float
    quantiles: Floats
    warning: str | None = None

    @classmethod
    def certain(
        cls, start: Instant, step_seconds: float, gpus: Floats, warning: str | None = None
    ) -> "DemandForecast":
        return cls(start, step_seconds, np.repeat(gpus[:, None], len(QUANTILE_LEVELS), axis=1), warning)

    def quantile(self, level: float) -> Floats:
        weights = [np.interp(level, QUANTILE_LEVELS, column) for column in np.eye(len(QUANTILE_LEVELS))]
        return self.quantiles @ np.array(weights)


@dataclass(frozen=True, slots=True)
class ArrivalClass:
    """Jobs of about one size and length that are expected to go on arriving. Each figure is their mean.

    They come in bursts of `burst` jobs, as an array does. `pools` are those that they may use, or any.
    """

    per_hour: float
    gpus: float
    hours: float
    priority: float = 1.0
    burst: float = 1.0
    pools: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Forecasts:
    """A curve for every waiting and running job, a week of demand for every service, and later arrivals."""

    run_times: Mapping[str, SurvivalCurve]
    demand: Mapping[str, DemandForecast]
    warnings: tuple[str, ...] = ()
    arrivals: tuple[ArrivalClass, ...] = ()
