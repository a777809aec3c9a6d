"""What each part of the report is given, and what it gives back.

The period of a report, on the calendar of its time zone.

What a GPU-hour cost, and when. Work whose pool is not known is spread over the pools by their size.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any, Literal, TypeAlias
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.model.errors import InputError
from gpuplan.model.units import HOUR, Floats, Instant

Unit: TypeAlias = Literal["hours", "money", "share", "count", "number", "time"]

FIRST_YEAR, LAST_YEAR = 2000, 2200


@dataclass(frozen=True, slots=True, eq=False)
class ReportData:
    """All that is known of a period. Any table may be empty, and `jobs` also has the weeks before it.

    `holdings` is what services held in each step: `time` in seconds, `service`, `gpus` and `floor`. Where it
    is silent, gpuplan was not watching, and a service is taken to have held its peak.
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


@dataclass(frozen=True, slots=True, eq=False)
class ReportTable:
    """`name` names its files. A column with no unit is text, and a missing value is unknown, never zero."""

    name: str
    title: str
    rows: pd.DataFrame
    units: Mapping[str, Unit] = field(default_factory=dict)
    note: str = ""


@dataclass(frozen=True, slots=True)
class Finding:
    """Something worth acting on. `money` is None without prices, and `table` names its evidence."""

    what: str
    remedy: str
    gpu_hours: float
    money: float | None
    table: str
    is_waste: bool = True


@dataclass(frozen=True, slots=True)
class Section:
    title: str
    tables: Sequence[ReportTable] = ()
    findings: Sequence[Finding] = ()
    notes: Sequence[str] = ()


def read_period(
    start: str | None, until: str | None, month: str | None, zone: str
) -> tuple[Instant | None, Instant | None]:
    if zone != "UTC" and zone not in available_timezones():
        raise InputError(f"--time-zone: '{zone}' is no time zone. Name an IANA one, such as Europe/Berlin.")
    if month is None:
        return _time("--from", start, zone), _time("--until", until, zone)
    if start or until:
        raise InputError("--month is a whole period. Leave out --from and --until, or --month.")
    if not re.fullmatch(r"2[01][0-9][0-9]-(0[1-9]|1[0-2])", month):
        raise InputError(f"--month: '{month}' is not a month. Write it like 2026-03.")
    return _month_bounds(month, zone)


def month_of(start: Instant, end: Instant, zone: str) -> str | None:
    """Its name, if the period is exactly one month."""
    month = f"{local(start, zone):%Y-%m}"
    return month if _month_bounds(month, zone) == (start, end) else None


def local(time: Instant, zone: str) -> datetime:
    return datetime.fromtimestamp(time, ZoneInfo(zone))


def _month_bounds(month: str, zone: str) -> tuple[Instant, Instant]:
    first = datetime.fromisoformat(f"{month}-01").replace(tzinfo=ZoneInfo(zone))
    return first.timestamp(), (first + timedelta(days=31)).replace(day=1).timestamp()


def _time(option: str, text: str | None, zone: str) -> Instant | None:
    if text is None:
        return None
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(f"{option}: '{text}' is no time. Write 2026-03-01 or 2026-03-01T09:00Z.") from None
    if not FIRST_YEAR <= time.year < LAST_YEAR:
        raise InputError(f"{option}: '{text}' is out of range. Give a year from {FIRST_YEAR} to {LAST_YEAR}.")
    if time.tzinfo is None:
        time = time.replace(tzinfo=ZoneInfo(zone))
        if time.utcoffset() != time.replace(fold=1).utcoffset():
            raise InputError(
                f"{option}: the clocks in {zone} change at '{text}'. Add an offset, like +01:00."
            )
    return time.timestamp()


def price_of(settings: Settings, pools: "pd.Series[Any]", instants: Any) -> "pd.Series[float]":
    """NaN if unpriced. `instants` is one instant, or one for each of `pools`."""
    times = np.broadcast_to(np.asarray(instants, float), len(pools))
    codes, names = pd.factorize(pools.fillna(""))
    prices = np.full(len(pools), np.nan)
    for code, name in enumerate(names):
        prices[codes == code] = pool_prices(settings, name, times[codes == code])
    return pd.Series(prices, pools.index)


def cost_of(settings: Settings, pools: "pd.Series[Any]", starts: Any, ends: Any) -> "pd.Series[float]":
    """Of one GPU from each start to its end, split wherever a price changed."""
    edges = [-np.inf, *price_changes(settings), np.inf]
    cost = pd.Series(0.0, pools.index)
    for first, last in pairwise(edges):
        seconds = np.clip(ends, first, last) - np.clip(starts, first, last)
        cost += price_of(settings, pools, first) * seconds / HOUR
    return cost


def pool_prices(settings: Settings, name: str, times: Floats) -> Floats:
    sizes = pool_sizes(settings)
    if name in sizes:
        pool = settings.pool(name)
        earlier = sorted((old.until.timestamp(), old.price) for old in pool.earlier_prices)
        prices = np.array([*(price for _, price in earlier), pool.price], float)
        return prices[np.searchsorted([until for until, _ in earlier], times, side="right")]
    if not is_priced(settings):
        return np.full(len(times), np.nan)
    shares = [pool_prices(settings, pool, times) * gpus / sizes.total() for pool, gpus in sizes.items()]
    return np.asarray(np.nansum(shares, axis=0))


def price_changes(settings: Settings) -> list[Instant]:
    return sorted({old.until.timestamp() for pool in settings.pools for old in pool.earlier_prices})


def is_priced(settings: Settings) -> bool:
    return any(pool.price is not None for pool in settings.pools)


def pool_sizes(settings: Settings) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for group in settings.nodes:
        sizes[group.pool] += group.count * group.gpus
    return sizes
