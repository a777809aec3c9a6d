"""How well a backtest went, in figures that can be compared between a long window and a short one."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import CensoredData, ecdf

from gpuplan.forecasting import demand, run_time

# Misses in the logarithm of the run time: from none to a factor of 400.
_MISSES = np.linspace(0, 6, 601)


@dataclass(frozen=True, slots=True)
class Reading:
    """`evidence` counts the outcomes that are roughly independent, which are far fewer than the rows."""

    error: float
    p90_coverage: float
    evidence: int


NO_READING = Reading(math.nan, math.nan, 0)


def run_time_reading(backtest: pd.DataFrame) -> Reading:
    """The error is the median log error, by Kaplan-Meier: in a short window only short jobs have ended."""
    ran = backtest.dropna(subset="run_seconds")
    ended = ran[~ran["lower_bound"]]
    if ended.empty:
        return NO_READING
    misses = np.log(ran["run_seconds"].clip(lower=1.0) / ran["p50_seconds"])
    below = ecdf(CensoredData.right_censored(misses, ran["lower_bound"])).cdf.evaluate
    error = (below(_MISSES) - below(-_MISSES) < 0.5).mean() * _MISSES[-1]
    # A sweep's jobs miss together, so a team's jobs of one hour count once.
    bursts = ended.groupby(["team", ended["submitted"].dt.floor("h")], dropna=False).ngroups
    return Reading(float(error), run_time.metrics(backtest)["p90_coverage"], bursts)


def demand_reading(backtest: pd.DataFrame) -> Reading:
    if backtest.empty:
        return NO_READING
    metrics = demand.metrics(backtest)
    # A surge lasts for hours, and may reach every service.
    spells = backtest["time"].dt.floor("2h").nunique()
    return Reading(metrics["weighted_error"], metrics["p90_coverage"], spells)
