"""Forecasts made at past moments from what was then known, beside what happened."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from sklearn.metrics import mean_pinball_loss

from gpuplan.config.services import ServiceSettings
from gpuplan.forecast.demand.model import DemandForecaster, DemandModel
from gpuplan.forecast.demand.series import known_series
from gpuplan.ingest.jobs import to_times
from gpuplan.model.forecasts import QUANTILE_LEVELS
from gpuplan.model.units import DAY, WEEK, Floats, Instant

MOST_ORIGINS = 100
QUANTILE_COLUMNS = {level: f"p{level * 100:g}" for level in QUANTILE_LEVELS}
COLUMNS = ("origin", "time", "actual", "last_week", *QUANTILE_COLUMNS.values())
METRICS = ("weighted_error", "weighted_error_of_last_week", "p90_coverage", "p98_coverage", "loss")


def backtest(
    model: DemandModel | None,
    samples: pd.DataFrame,
    services: Sequence[ServiceSettings],
    start: Instant,
    end: Instant,
    step_seconds: float,
) -> pd.DataFrame:
    """A row for each service, origin and step of the next day whose demand was known at `end`.

    Its columns are `service` and `COLUMNS`. Train the model on the time before `start`.
    """
    origins = _origins(start, end, step_seconds)
    names, blocks = [], [np.empty((0, len(COLUMNS)))]
    for service in services:
        truth = known_series(samples, service.name, end, step_seconds)
        if truth is None:
            continue
        forecaster = DemandForecaster(model, samples, service, step_seconds)
        for origin in origins:
            times = np.arange(origin, origin + DAY, step_seconds)
            quantiles = forecaster.forecast(origin).quantiles[: len(times)]
            facts = np.full(len(times), origin), times, truth.at(times), truth.at(times - WEEK)
            blocks.append(np.column_stack([*facts, quantiles]))
            names += [service.name] * len(times)
    table = pd.DataFrame(np.concatenate(blocks), columns=list(COLUMNS))
    table.insert(0, "service", pd.Series(names, dtype="str"))
    table = table.assign(origin=to_times(table["origin"]), time=to_times(table["time"]))
    return table.dropna(subset="actual", ignore_index=True)


def metrics(backtest: pd.DataFrame) -> dict[str, float]:
    """The errors and the mean pinball `loss`, as shares of demand, and the coverage. NaN with no rows."""
    if backtest.empty:
        return dict.fromkeys(METRICS, math.nan)
    actual = backtest["actual"]
    losses = [
        mean_pinball_loss(actual, backtest[name], alpha=level) for level, name in QUANTILE_COLUMNS.items()
    ]
    # The two errors are compared, so they cover the same rows.
    paired = backtest.dropna(subset="last_week") if backtest["last_week"].notna().any() else backtest
    figures = (
        _weighted_error(paired, "p50"),
        _weighted_error(paired, "last_week"),
        _coverage(backtest, 0.9),
        _coverage(backtest, 0.98),
        float(np.mean(losses) / (actual.mean() or 1)),
    )
    return dict(zip(METRICS, figures, strict=True))


def calibration(backtest: pd.DataFrame) -> pd.DataFrame:
    """For each level, the share of steps whose demand was at most that quantile."""
    observed = [_coverage(backtest, level) for level in QUANTILE_LEVELS]
    return pd.DataFrame({"level": QUANTILE_LEVELS, "observed": observed})


def _origins(start: Instant, end: Instant, step_seconds: float) -> Floats:
    steps = np.arange(math.ceil(start / step_seconds), math.ceil(end / step_seconds)) * float(step_seconds)
    # Drawn at random, since every nth step could fall at the same few times of day.
    return np.sort(np.random.default_rng(0).permutation(steps)[:MOST_ORIGINS])


def _weighted_error(backtest: pd.DataFrame, column: str) -> float:
    errors = (backtest[column] - backtest["actual"]).abs()
    return float(errors.mean() / (backtest["actual"].mean() or 1))


def _coverage(backtest: pd.DataFrame, level: float) -> float:
    return float((backtest["actual"] <= backtest[QUANTILE_COLUMNS[level]] + 1e-6).mean())
