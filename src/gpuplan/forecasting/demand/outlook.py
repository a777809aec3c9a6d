"""The forecast before LightGBM: the profile, corrected by recent demand, and how far that tends to miss.

All of it is in square roots of GPUs, where errors are of about one size by night and by day.
"""

from dataclasses import dataclass

import numpy as np
from scipy.signal import lfilter

from gpuplan.config.services import ServiceSettings
from gpuplan.domain.units import DAY, HOUR, WEEK, Floats, Instant
from gpuplan.forecasting.demand.calendar import announced, during, local_calendar
from gpuplan.forecasting.demand.profile import Profile, ratio
from gpuplan.forecasting.demand.series import Series

LEVEL_HALF_LIFE = DAY
LEVEL_FADES_IN = 4 * DAY
ERROR_HALF_LIFE = WEEK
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
)


@dataclass(frozen=True, slots=True, eq=False)
class Outlook:
    """A row for each coming period. LightGBM forecasts (root of demand − centre) / spread from `features`."""

    lead: Floats
    centre: Floats
    spread: Floats
    features: Floats


class Past:
    """A series on its service's calendar, with announced events taken out."""

    def __init__(self, series: Series, service: ServiceSettings, now: Instant) -> None:
        self.period = series.period
        starts = np.arange(series.start, now + WEEK + series.period, series.period)
        self.calendar = local_calendar(service, starts, series.period)
        self.roots = np.sqrt(_without_events(series, service, now))
        self.profile = Profile.of(self.roots, self.calendar)

    def outlook(self, known: int) -> Outlook:
        """The periods after the first `known`, from those alone."""
        roots, calendar = self.roots[:known], self.calendar
        profile = self.profile.expected(today=calendar.day[known])
        level = self._level(roots, profile[:known])
        errors = roots - profile[:known] * np.append(1, level[:-1])
        ahead = np.arange(known, len(profile))
        lead = (ahead - known + 1) * self.period
        memory = self._memory(errors, len(ahead))
        last_error = np.nan_to_num(errors[-1])
        rescaled = profile[ahead] * (1 + (level[-1] - 1) * 0.5 ** (lead / LEVEL_FADES_IN))
        centre = np.maximum(rescaled + memory * last_error, 0)
        usual = max(np.sqrt(self._recent(errors**2, ERROR_HALF_LIFE)), NO_SPREAD)
        widening = np.where(calendar.holiday[calendar.day[ahead]], HOLIDAY_WIDENING, 1)
        features = (
            lead / HOUR,
            centre / max(self._recent(roots, WEEK), NO_SPREAD),
            (profile[ahead] - profile[ahead - 1]) / usual,
            calendar.day_off[calendar.day[ahead]],
            last_error / usual,
            self._recent(errors, 3 * HOUR) / usual,
            (centre - roots[-1]) / usual,
            np.sqrt(self._recent(errors**2, 6 * HOUR)) / usual,
            self._spread_by_slot(errors / usual)[calendar.slot[ahead]],
        )
        spread = usual * np.sqrt(1 - memory**2) * widening
        return Outlook(lead, centre, spread, np.column_stack(np.broadcast_arrays(*features)))

    def _level(self, roots: Floats, profile: Floats) -> Floats:
        """After each period, recent demand over what the profile expected. A gap draws it back to 1."""
        pairs = np.where(np.isnan(roots + profile), 0, [roots, profile])
        decay = 0.5 ** (self.period / LEVEL_HALF_LIFE)
        doubt = 0.05 * self._recent(roots, WEEK)
        observed, expected = lfilter([1 - decay], [1, -decay], pairs) + doubt
        return ratio(observed, expected, otherwise=1)

    def _memory(self, errors: Floats, periods: int) -> Floats:
        """The share of an error that remains after each lead: the autocorrelation, never rising again."""
        spectrum = np.fft.rfft(np.nan_to_num(errors), n=2 * len(errors) + periods)
        covariance = np.fft.irfft(np.abs(spectrum) ** 2)
        correlation = np.resize(covariance, periods + 1)[1:] / max(covariance[0], NO_SPREAD)
        return np.minimum.accumulate(np.clip(correlation, 0, 0.99))

    def _recent(self, values: Floats, half_life: float) -> float:
        seen = np.flatnonzero(~np.isnan(values))
        if not len(seen):
            return 0.0
        weights = np.exp2((seen - seen[-1]) * (self.period / half_life))
        return float(weights @ values[seen] / weights.sum())

    def _spread_by_slot(self, errors: Floats) -> Floats:
        seen = np.flatnonzero(~np.isnan(errors))
        slots, size = self.calendar.slot[seen], self.calendar.slots_a_day
        sums = np.array([np.bincount(slots, np.abs(errors[seen]), size), np.bincount(slots, None, size)])
        total, count = np.roll(sums, 1, axis=1) + 2 * sums + np.roll(sums, -1, axis=1)
        return ratio(total, count, otherwise=np.nan)


def _without_events(series: Series, service: ServiceSettings, now: Instant) -> Floats:
    """An event that is over teaches nothing. One under way is undone, so that its surprises still count."""
    starts = series.start + np.arange(len(series.gpus)) * series.period
    factor, added = announced(service.events, starts, series.period)
    usual = np.maximum(series.gpus - added, 0) / factor
    for event in service.events:
        if event.end.timestamp() <= now:
            usual[during(event, starts, series.period)] = np.nan
    return usual
