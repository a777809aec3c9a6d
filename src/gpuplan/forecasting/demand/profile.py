"""The weekly profile: each day's shape, as a weighted mean of the earlier days that are most like it."""

from dataclasses import dataclass

import numpy as np

from gpuplan.domain.units import Floats
from gpuplan.forecasting.demand.calendar import Calendar

HALF_LIFE_DAYS = 21
SAME_WEEKDAY, SAME_KIND_OF_DAY, OTHER_DAY = 1.0, 0.5, 0.02
DOUBT_IN_DAYS = 1.0


@dataclass(frozen=True, slots=True, eq=False)
class Profile:
    """`totals` and `counts` have a row for each local day and a column for each slot."""

    calendar: Calendar
    totals: Floats
    counts: Floats

    @classmethod
    def of(cls, values: Floats, calendar: Calendar) -> "Profile":
        seen = np.flatnonzero(~np.isnan(values))
        cells = calendar.day[seen], calendar.slot[seen]
        totals, counts = np.zeros((2, len(calendar.weekday), calendar.slots_a_day))
        np.add.at(totals, cells, values[seen])
        np.add.at(counts, cells, 1)
        return cls(calendar, totals, counts)

    def expected(self, today: int) -> Floats:
        """For each period, from the days before both its own and `today`. NaN at a time of day never seen."""
        calendar = self.calendar
        days = np.arange(len(calendar.weekday))
        age = np.minimum(days, today)[:, None] - days
        recency = np.where(age > 0, 0.5 ** (age / HALF_LIFE_DAYS), 0)
        same_weekday = calendar.weekday[:, None] == calendar.weekday
        same_kind = calendar.day_off[:, None] == calendar.day_off
        likeness = np.where(same_weekday, SAME_WEEKDAY, np.where(same_kind, SAME_KIND_OF_DAY, OTHER_DAY))
        weights = recency * likeness
        shape = ratio(weights @ self.totals, weights @ self.counts, otherwise=np.nan)
        shape *= self._weekday_factor(np.nan_to_num(shape), recency * same_weekday)[:, None]
        return shape[calendar.day, calendar.slot]

    def _weekday_factor(self, shape: Floats, weights: Floats) -> Floats:
        """How far this weekday has stood from the shape that it shares with others, shrunk toward 1."""
        doubt = DOUBT_IN_DAYS * shape.sum(axis=1) * len(self.calendar.day) / self.counts.size
        observed = (weights @ self.totals).sum(axis=1)
        expected = (weights @ self.counts * shape).sum(axis=1)
        return ratio(observed + doubt, expected + doubt, otherwise=1)


def ratio(above: Floats, below: Floats, otherwise: float) -> Floats:
    quotients = np.full(above.shape, float(otherwise))
    np.divide(above, below, out=quotients, where=below > 1e-12)
    return quotients
