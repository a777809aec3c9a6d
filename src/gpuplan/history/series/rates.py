"""Rates from counters, and the zeros among rates that are gaps in the record."""

import pandas as pd

from gpuplan.history.demand import RATES

GAP_REASON = "zeros taken as gaps in the record"
# A service is never idle if zeros are this rare, and its slack times are this share of its median.
MOST_ZEROS = 0.1
SLACK_QUANTILE, LEAST_SLACK = 0.02, 0.1


def counter_rates(counter: "pd.Series[float]") -> "pd.Series[float]":
    """`counter` is indexed by instant. A rate holds from its time, and a restart's interval has none."""
    counter = counter.sort_index()
    rises, seconds = -counter.diff(-1), -counter.index.to_series().diff(-1)
    return (rises / seconds)[rises >= 0]


def are_gaps(demand: pd.DataFrame) -> "pd.Series[bool]":
    """Traffic that is otherwise never near zero does not stop dead: its recorder did."""
    gaps = pd.Series(False, index=demand.index)
    rate = next((rate for rate in RATES if rate in demand), None)
    if rate is None or "gpus" in demand:
        return gaps
    for _, rates in demand[rate].groupby(demand["service"]):
        zero, flowing = rates == 0, rates[rates > 0]
        if zero.mean() <= MOST_ZEROS and flowing.quantile(SLACK_QUANTILE) >= LEAST_SLACK * flowing.median():
            gaps[zero.index[zero]] = True
    return gaps
