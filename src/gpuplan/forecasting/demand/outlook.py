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
        level = self._level(roots, profile[:known], LEVEL_HALF_LIFE)
        errors = roots - profile[:known] * np.append(1, level[:-1])
        last_error, usual = np.nan_to_num(errors[-1]), self._usual_error(errors)

        coming, days = profile[known:], calendar.day[known:]
        lead = np.arange(1, len(coming) + 1, dtype=np.float64) * self.period
        memory, fade = self._memory(errors, len(coming)), 0.5 ** (lead / LEVEL_FADES_IN)
        rescaled = coming * (1 + (level[-1] - 1) * fade)
        centre = np.maximum(rescaled + memory * last_error, 0)
        drift = self._recent((level - 1) ** 2, WEEK) * coming**2
        # A surge may last or pass, so it widens the forecast and leaves its centre alone.
        surge = self._surge(roots, profile[:known], level) * coming * 0.5 ** (lead / SURGE_FADES_IN)
        spread = np.sqrt(
            usual**2 * (1 - memory**2) + drift * (1 - fade**2) + (SURGE_WIDENING * (1 - memory) * surge) ** 2
        )
        spread *= np.where(calendar.holiday[days], HOLIDAY_WIDENING, 1)

        features = {
            "lead_hours": lead / HOUR,
            "expected_level": centre / max(self._recent(roots, WEEK), NO_SPREAD),
            "profile_slope": np.diff(profile[known - 1 :]) / usual,
            "day_off": calendar.day_off[days],
            "last_error": last_error / usual,
            "error_of_3_hours": self._recent(errors, 3 * HOUR) / usual,
            "distance_from_last_value": (centre - roots[-1]) / usual,
            "spread_of_6_hours": np.sqrt(self._recent(errors**2, 6 * HOUR)) / usual,
            "spread_at_this_time_of_day": self._spread_by_slot(errors / usual)[calendar.slot[known:]],
        }
        columns = np.broadcast_arrays(*(features[name] for name in FEATURES))
        return Outlook(lead, centre, spread, np.column_stack(columns))

    def _usual_error(self, errors: Floats) -> float:
        """The recent root mean square, raised where few days stand behind it."""
        variance = np.mean([self._recent(errors**2, half_life) for half_life in ERROR_HALF_LIVES])
        days = max(np.count_nonzero(~np.isnan(errors)) * self.period / DAY, 1)
        return max(float(np.sqrt(variance) * (1 + 1 / days)), NO_SPREAD)

    def _level(self, roots: Floats, profile: Floats, half_life: float) -> Floats:
        """After each period, recent demand over what the profile expected. A gap draws it back to 1."""
        pairs = np.where(np.isnan(roots + profile), 0, [roots, profile])
        decay = 0.5 ** (self.period / half_life)
        doubt = LEVEL_DOUBT * self._recent(roots, WEEK)
        observed, expected = lfilter([1 - decay], [1, -decay], pairs) + doubt
        return np.minimum(ratio(observed, expected, otherwise=1), HIGHEST_LEVEL)

    def _surge(self, roots: Floats, profile: Floats, level: Floats) -> float:
        """How far the last hours stand above the level, beyond their usual wandering."""
        above = self._level(roots, profile, SURGE_HALF_LIFE) - level
        return max(float(above[-1] - SURGE_THRESHOLD * self._recent(np.abs(above), WEEK)), 0)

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
