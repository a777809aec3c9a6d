"""What the usage report is calculated from: the history of a period, and the prices of the pools."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.model.units import HOUR, Floats, Instant
from gpuplan.reports.usage.gpu_shares import gpu_shares


@dataclass(frozen=True, slots=True, eq=False)
class ReportData:
    """The stored history of the report's period. Any table may be empty, and `jobs` also has earlier weeks.

    `holdings` is what services held in each step: `time` in seconds, `service`, `gpus` and `floor`. Where it
    has no row, gpuplan was not watching, and a service is taken to have held its peak. `closed_bill` is the
    stored bill, if the period is a month that has been closed.
    """

    settings: Settings
    start: Instant
    end: Instant
    zone: str
    jobs: pd.DataFrame
    demand: pd.DataFrame
    holdings: pd.DataFrame
    utilization: pd.DataFrame
    synthetic: bool = False
    closed_bill: Mapping[str, Any] | None = None

    @property
    def local_period(self) -> tuple[datetime, datetime]:
        zone = ZoneInfo(self.zone)
        return datetime.fromtimestamp(self.start, zone), datetime.fromtimestamp(self.end, zone)


def price_of(settings: Settings, pools: "pd.Series[Any]", instants: Any) -> "pd.Series[float]":
    """The price of a GPU-hour in each of `pools`, or NaN. `instants` is one instant, or one for each."""
    times = np.broadcast_to(np.asarray(instants, float), len(pools))
    codes, names = pd.factorize(pools.fillna(""))
    prices = np.full(len(pools), np.nan)
    for code, name in enumerate(names):
        prices[codes == code] = pool_prices(settings, name, times[codes == code])
    return pd.Series(prices, pools.index)


def cost_of(settings: Settings, pools: "pd.Series[Any]", starts: Any, ends: Any) -> "pd.Series[float]":
    """The cost of one GPU from each start to its end, split wherever a price changed."""
    edges = [-np.inf, *price_changes(settings), np.inf]
    cost = pd.Series(0.0, pools.index)
    for first, last in pairwise(edges):
        seconds = np.clip(ends, first, last) - np.clip(starts, first, last)
        cost += price_of(settings, pools, first) * seconds / HOUR
    return cost


def pool_prices(settings: Settings, name: str, times: Floats) -> Floats:
    """A pool's price at each time. Work whose pool is not known is spread over the pools by their size."""
    sizes = pool_sizes(settings)
    if name in sizes:
        pool = settings.pool(name)
        earlier = sorted((old.until.timestamp(), old.price) for old in pool.earlier_prices)
        prices = np.array([*(price for _, price in earlier), pool.price], float)
        return prices[np.searchsorted([until for until, _ in earlier], times, side="right")]
    if not is_priced(settings):
        return np.full(len(times), np.nan)
    shares = [pool_prices(settings, pool, times) * gpus / sum(sizes.values()) for pool, gpus in sizes.items()]
    return np.asarray(np.nansum(shares, axis=0))


def price_changes(settings: Settings) -> list[Instant]:
    return sorted({old.until.timestamp() for pool in settings.pools for old in pool.earlier_prices})


def is_priced(settings: Settings) -> bool:
    return any(pool.price is not None for pool in settings.pools)


def pool_sizes(settings: Settings) -> Mapping[str, float]:
    """In whole GPUs."""
    return gpu_shares(settings).by_pool
