"""A service's own clock, days off and announced events."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cache

import holidays
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpuplan.config.services import EventSettings, ServiceSettings
from gpuplan.domain.units import DAY, MINUTE, Floats, Ints

EPOCH = date(1970, 1, 1)
WEEKEND = (5, 6)
SHORTEST_SLOT = 30 * MINUTE


@dataclass(frozen=True, slots=True, eq=False)
class Calendar:
    """`day` and `slot` place each period on the local clock. The other arrays have an entry for each day.

    A holiday has the weekday of the weekend's last day.
    """

    day: Ints
    slot: Ints
    slots_a_day: int
    weekday: Ints
    day_off: NDArray[np.bool_]
    holiday: NDArray[np.bool_]


def local_calendar(service: ServiceSettings, starts: Floats, period: float) -> Calendar:
    middles = pd.DatetimeIndex((starts + period / 2).astype("datetime64[s]"), tz="UTC")
    local = middles.tz_convert(service.time_zone).tz_localize(None).to_numpy().astype(np.int64)
    slots_a_day = round(DAY / max(period, SHORTEST_SLOT))
    day, slot = np.divmod(local * slots_a_day // int(DAY), slots_a_day)
    dates = [EPOCH + timedelta(days=number) for number in range(day.min(), day.max() + 1)]
    public = _public_holidays(service.holidays) if service.holidays else None
    weekend = sorted(public.weekend) if public is not None else WEEKEND
    holiday = np.array([public is not None and today in public for today in dates])
    weekday = np.where(holiday, weekend[-1], [today.weekday() for today in dates])
    return Calendar(day - day.min(), slot, slots_a_day, weekday, np.isin(weekday, weekend), holiday)


def announced(events: Sequence[EventSettings], starts: Floats, seconds: float) -> tuple[Floats, Floats]:
    """The factor on the usual peak of each interval, and the GPUs added to it."""
    factor, added = np.ones(len(starts)), np.zeros(len(starts))
    for event in events:
        touched = during(event, starts, seconds)
        covered = (starts >= event.start.timestamp()) & (starts + seconds <= event.end.timestamp())
        factor[touched if event.factor > 1 else covered] *= event.factor
        added[touched] += event.gpus
    return factor, added


def during(event: EventSettings, starts: Floats, seconds: float) -> NDArray[np.bool_]:
    return (starts < event.end.timestamp()) & (starts + seconds > event.start.timestamp())


@cache
def _public_holidays(code: str) -> holidays.HolidayBase:
    country, _, region = code.partition("-")
    return holidays.country_holidays(country, region or None)
