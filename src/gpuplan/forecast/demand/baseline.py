"""The demand forecast before LightGBM: a weekly profile, corrected by recent demand, and its usual miss.

All of it is in square roots of GPUs, where errors are of about one size by night and by day.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cache

import holidays
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.signal import lfilter

from gpuplan.config.services import EventSettings, ServiceSettings
from gpuplan.forecast.demand.series import DemandSeries
from gpuplan.model.units import DAY, HOUR, MINUTE, WEEK, Floats, Instant, Ints

LEVEL_HALF_LIFE = DAY
LEVEL_DOUBT = 0.05
LEVEL_FADES_IN = 4 * DAY
HIGHEST_LEVEL = 3  # Nine times the GPUs. Beyond it the profile is near zero, and its shape is noise.
SURGE_HALF_LIFE = HOUR
SURGE_FADES_IN = 6 * HOUR
SURGE_THRESHOLD = 1.5
SURGE_WIDENING = 2
ERROR_HALF_LIVES = (DAY, WEEK)
HOLIDAY_WIDENING = 1.5
NO_SPREAD = 1e-9

FEATURES = (
    "lead_hours",
    "expected_level",
    "profile_slope",
    "day_off",
    "last_error",
    "error_of_3_hours",
    "distance_from_last_value",
    "spread_of_6_hours",
    "spread_at_this_time_of_day",
    # Boosters of format 1 read only the features above.
    "distance_from_latest_sample",
    "burst_within_step",
)

# How the weekly profile weighs earlier days.
HALF_LIFE_DAYS = 21
SAME_WEEKDAY, SAME_KIND_OF_DAY, OTHER_DAY = 1.0, 0.5, 0.02
DOUBT_IN_DAYS = 1.0

EPOCH = date(1970, 1, 1)
WEEKEND = (5, 6)
SHORTEST_SLOT = 30 * MINUTE


@dataclass(frozen=True, slots=True, eq=False)
class BaselineForecast:
    """The profile's forecast of one service.

    A row for each period. LightGBM forecasts (root of demand − centre) / spread from `features`.
    """

    lead: Floats
    centre: Floats
    spread: Floats
    features: Floats


class DemandHistory:
    """A series on its service's calendar, with announced events taken out.

    What changes from one period to the next is worked out once, for every period, from the periods up to it.
    """

    def __init__(self, series: DemandSeries, service: ServiceSettings, now: Instant) -> None:
        self.period = series.period
        self.calendar = _local_calendar(service, period_starts(series, now), series.period)
        self.roots = np.sqrt(_without_events(series, service, now))
        self._to_latest = np.sqrt(series.latest) - np.sqrt(series.gpus)
        if not np.any(np.abs(self._to_latest) > 0):
            # With one sample to a period, the newest tells nothing that the last value does not.
            self._to_latest[:] = np.nan
        self._profile = WeeklyProfile.of(self.roots, self.calendar)
        self._today = self.calendar.day[len(self.roots)]
        self._expected = self._profile.expected(self._today)
        self._usual_root = self._recent(self.roots, WEEK)
        self._days_seen = np.maximum(np.cumsum(~np.isnan(self.roots + self._past)) * self.period / DAY, 1)

    @property
    def _past(self) -> Floats:
        return self._expected[: len(self.roots)]

    def coming(self) -> BaselineForecast:
        """Every period of the calendar that comes after the series."""
        ahead = np.arange(len(self.calendar.day) - len(self.roots))
        return self.baseline(np.full(len(ahead), len(self.roots)), ahead)

    def baseline(self, known: Ints, ahead: Ints) -> BaselineForecast:
        """A row for each pair: period `known + ahead`, forecast from the first `known` periods alone.

        What changes slowly, such as the errors' autocorrelation, is as of the least of `known`. So those
        should lie within days of each other.
        """
        calendar, first, last, target = self.calendar, int(known.min()), known - 1, known + ahead
        roots, past = self.roots[: known.max()], self._past[: known.max()]
        doubt = LEVEL_DOUBT * self._usual_root[first - 1]
        level = self._level(roots, past, doubt, LEVEL_HALF_LIFE)
        errors = roots - past * np.append(1, level[:-1])
        last_error, usual = np.nan_to_num(errors[last]), self._usual_error(errors)[last]

        (before, coming), days = self._profile_at(known, target), calendar.day[target]
        lead = (ahead + 1.0) * self.period
        persistence = self._persistence(errors[:first], int(ahead.max()) + 1)[ahead]
        fade = 0.5 ** (lead / LEVEL_FADES_IN)
        rescaled = coming * (1 + (level[last] - 1) * fade)
        centre = np.maximum(rescaled + persistence * last_error, 0)
        drift = self._recent((level - 1) ** 2, WEEK)[last] * coming**2
        # A surge may last or pass, so it widens the forecast and leaves its centre alone.
        surge = self._surge(roots, past, doubt, level)[last] * coming * 0.5 ** (lead / SURGE_FADES_IN)
        spread = np.sqrt(
            usual**2 * (1 - persistence**2)
            + drift * (1 - fade**2)
            + (SURGE_WIDENING * (1 - persistence) * surge) ** 2
        )
        spread *= np.where(calendar.holiday[days], HOLIDAY_WIDENING, 1)

        features = {
            "lead_hours": lead / HOUR,
            "expected_level": centre / np.maximum(self._usual_root[last], NO_SPREAD),
            "profile_slope": (coming - before) / usual,
            "day_off": calendar.day_off[days],
            "last_error": last_error / usual,
            "error_of_3_hours": self._recent(errors, 3 * HOUR)[last] / usual,
            "distance_from_last_value": (centre - roots[last]) / usual,
            "spread_of_6_hours": np.sqrt(self._recent(errors**2, 6 * HOUR)[last]) / usual,
            "spread_at_this_time_of_day": self._spread_by_slot(errors[:first])[calendar.slot[target]] / usual,
            "distance_from_latest_sample": (centre - roots[last] - self._to_latest[last]) / spread,
            "burst_within_step": self._recent(np.abs(self._to_latest), HOUR)[last] / usual,
        }
        return BaselineForecast(lead, centre, spread, np.column_stack([features[name] for name in FEATURES]))

    def _profile_at(self, known: Ints, target: Ints) -> Floats:
        """The profile in the period before each target and in the target, as of the day of `known`."""
        values, days = np.empty((2, len(target))), self.calendar.day[known]
        for today in np.unique(days):
            expected = self._expected if today == self._today else self._profile.expected(today)
            own = days == today
            values[:, own] = expected[target[own] - 1], expected[target[own]]
        return values

    def _usual_error(self, errors: Floats) -> Floats:
        """After each period, the recent root mean square, raised where few days stand behind it."""
        variances = [self._recent(errors**2, half_life) for half_life in ERROR_HALF_LIVES]
        raised = np.sqrt(np.mean(variances, axis=0)) * (1 + 1 / self._days_seen[: len(errors)])
        return np.asarray(np.maximum(raised, NO_SPREAD))

    def _level(self, roots: Floats, profile: Floats, doubt: float, half_life: float) -> Floats:
        """After each period, recent demand over what the profile expected. A gap draws it back to 1."""
        pairs = np.where(np.isnan(roots + profile), 0, [roots, profile])
        decay = 0.5 ** (self.period / half_life)
        observed, expected = lfilter([1 - decay], [1, -decay], pairs) + doubt
        return np.minimum(_ratio(observed, expected, otherwise=1), HIGHEST_LEVEL)

    def _surge(self, roots: Floats, profile: Floats, doubt: float, level: Floats) -> Floats:
        """After each period, how far the last hours stand above the level, beyond their usual wandering."""
        above = self._level(roots, profile, doubt, SURGE_HALF_LIFE) - level
        return np.maximum(above - SURGE_THRESHOLD * self._recent(np.abs(above), WEEK), 0)

    def _persistence(self, errors: Floats, periods: int) -> Floats:
        """The share of an error that remains after each lead: the autocorrelation, never rising again."""
        spectrum = np.fft.rfft(np.where(np.isnan(errors), 0, errors), n=2 * len(errors) + periods)
        covariance = np.fft.irfft(np.abs(spectrum) ** 2)
        correlation = np.resize(covariance, periods + 1)[1:] / max(covariance[0], NO_SPREAD)
        return np.minimum.accumulate(np.clip(correlation, 0, 0.99))

    def _recent(self, values: Floats, half_life: float) -> Floats:
        """After each period, the exponentially weighted mean of the values so far, or 0 if there is none."""
        seen, decay = ~np.isnan(values), 0.5 ** (self.period / half_life)
        total, weight = lfilter([1.0], [1.0, -decay], [np.where(seen, values, 0), seen])
        return np.asarray(total / np.where(weight, weight, 1))

    def _spread_by_slot(self, errors: Floats) -> Floats:
        seen = np.flatnonzero(~np.isnan(errors))
        slots, size = self.calendar.slot[seen], self.calendar.slots_a_day
        sums = np.array([np.bincount(slots, np.abs(errors[seen]), size), np.bincount(slots, None, size)])
        slot = np.arange(size)
        total, count = sums[:, slot - 1] + 2 * sums + sums[:, (slot + 1) % size]
        return _ratio(total, count, otherwise=np.nan)


def period_starts(series: DemandSeries, now: Instant) -> Floats:
    """The series' periods, and those that follow it until a week from `now`."""
    return np.arange(series.start, now + WEEK + series.period, series.period)


def _without_events(series: DemandSeries, service: ServiceSettings, now: Instant) -> Floats:
    """The demand as it would have been without the announced events.

    An event that is over becomes a gap. One under way is divided out, so that its surprises still count.
    """
    starts = series.start + np.arange(len(series.gpus)) * series.period
    factor, added = announced(service.events, starts, series.period)
    usual = np.maximum(series.gpus - added, 0) / factor
    for event in service.events:
        if event.end.timestamp() <= now:
            usual[_during(event, starts, series.period)] = np.nan
    return usual


@dataclass(frozen=True, slots=True, eq=False)
class Calendar:
    """A service's own clock and days off.

    `day` and `slot` place each period on the local clock. The other arrays have an entry for each day.

    A holiday has the weekday of the weekend's last day.
    """

    day: Ints
    slot: Ints
    slots_a_day: int
    weekday: Ints
    day_off: NDArray[np.bool_]
    holiday: NDArray[np.bool_]


@dataclass(frozen=True, slots=True, eq=False)
class WeeklyProfile:
    """Each day's shape, as a weighted mean of the earlier days that are most like it.

    `totals` and `counts` have a row for each local day and a column for each slot.
    """

    calendar: Calendar
    totals: Floats
    counts: Floats

    @classmethod
    def of(cls, values: Floats, calendar: Calendar) -> "WeeklyProfile":
        seen = np.flatnonzero(~np.isnan(values))
        cells, days = calendar.day[seen] * calendar.slots_a_day + calendar.slot[seen], len(calendar.weekday)
        sums = [np.bincount(cells, each, days * calendar.slots_a_day) for each in (values[seen], None)]
        totals, counts = np.array(sums, np.float64).reshape(2, days, -1)
        return cls(calendar, totals, counts)

    def expected(self, today: int) -> Floats:
        """For each period, from the days before both its own and `today`. NaN at a time of day never seen."""
        calendar = self.calendar
        days = np.arange(len(calendar.weekday))
        age = np.minimum(days, today)[:, None] - days
        recency = np.append(0, 0.5 ** (days[1:] / HALF_LIFE_DAYS))[np.maximum(age, 0)]
        same_weekday = calendar.weekday[:, None] == calendar.weekday
        same_kind = calendar.day_off[:, None] == calendar.day_off
        likeness = np.where(same_weekday, SAME_WEEKDAY, np.where(same_kind, SAME_KIND_OF_DAY, OTHER_DAY))
        weights = recency * likeness
        shape = _ratio(weights @ self.totals, weights @ self.counts, otherwise=np.nan)
        shape *= self._weekday_factor(np.fmax(shape, 0), recency * same_weekday)[:, None]
        return shape[calendar.day, calendar.slot]

    def _weekday_factor(self, shape: Floats, weights: Floats) -> Floats:
        """How far this weekday has stood from the shape that it shares with others, shrunk toward 1."""
        doubt = DOUBT_IN_DAYS * shape.sum(axis=1) * len(self.calendar.day) / self.counts.size
        observed = (weights @ self.totals).sum(axis=1)
        expected = (weights @ self.counts * shape).sum(axis=1)
        return _ratio(observed + doubt, expected + doubt, otherwise=1)


def _ratio(above: Floats, below: Floats, otherwise: float) -> Floats:
    quotients = np.full(above.shape, float(otherwise))
    np.divide(above, below, out=quotients, where=below > 1e-12)
    return quotients


def _local_calendar(service: ServiceSettings, starts: Floats, period: float) -> Calendar:
    middles = pd.DatetimeIndex((starts + period / 2).astype("datetime64[s]"), tz="UTC")
    local = middles.tz_convert(service.time_zone).tz_localize(None).to_numpy().astype(np.int64)
    slots_a_day = round(DAY / max(period, SHORTEST_SLOT))
    day, slot = np.divmod(local * slots_a_day // int(DAY), slots_a_day)
    dates = [EPOCH + timedelta(days=number) for number in range(day.min(), day.max() + 1)]
    public = _public_holidays(service.holidays) if service.holidays else None
    weekend = sorted(public.weekend) if public is not None else WEEKEND
    holiday = np.array([public is not None and today in public for today in dates])
    weekday = np.where(holiday, weekend[-1], [today.weekday() for today in dates])
    return Calendar(
        day - day.min(), slot, slots_a_day, weekday, np.isin(weekday, weekend, kind="sort"), holiday
    )


def announced(events: Sequence[EventSettings], starts: Floats, seconds: float) -> tuple[Floats, Floats]:
    """The factor on the usual peak of each interval, and the GPUs added to it."""
    factor, added = np.ones(len(starts)), np.zeros(len(starts))
    for event in events:
        touched = _during(event, starts, seconds)
        covered = (starts >= event.start.timestamp()) & (starts + seconds <= event.end.timestamp())
        factor[touched if event.factor > 1 else covered] *= event.factor
        added[touched] += event.gpus
    return factor, added


def _during(event: EventSettings, starts: Floats, seconds: float) -> NDArray[np.bool_]:
    return (starts < event.end.timestamp()) & (starts + seconds > event.start.timestamp())


@cache
def _public_holidays(code: str) -> holidays.HolidayBase:
    country, _, region = code.partition("-")
    return holidays.country_holidays(country, region or None)
