"""A service's samples as they were known at an instant, on a regular grid. Forecasts read them only here."""

from dataclasses import dataclass
from statistics import median

import numpy as np
import pandas as pd

from gpuplan.ingest.demand import SHORTEST_GAP
from gpuplan.model.units import HOUR, WEEK, Floats, Instant

HISTORY_READ = 8 * WEEK
LONGEST_PERIOD = 4 * HOUR
RECENT_SAMPLES = 24


@dataclass(frozen=True, slots=True, eq=False)
class DemandSeries:
    """The most GPUs wanted in each whole period from `start`; NaN in a gap.

    A period is a step, or the samples' own interval where that is several steps. `latest` has, for
    each period, the newest sample that was known while that period was the last whole one.
    """

    start: Instant
    period: float
    gpus: Floats
    last_sample: Instant
    stale: bool
    latest: Floats

    def position(self, times: Floats) -> Floats:
        return np.floor((times - self.start) / self.period)

    def at(self, times: Floats) -> Floats:
        positions = np.clip(self.position(times), -1, len(self.gpus)).astype(np.int64)
        return np.append(self.gpus, np.nan)[positions]


class ServiceSamples:
    """One service's samples, read from the demand table once. Of two with the same time, the later counts."""

    def __init__(self, samples: pd.DataFrame, service: str) -> None:
        self._times, self._gpus = _samples_of(samples, service)

    def series(self, now: Instant, step_seconds: float) -> DemandSeries | None:
        """The series at `now`, or None without two samples. A sample is known one step after its time."""
        known = slice(
            np.searchsorted(self._times, now - HISTORY_READ),
            np.searchsorted(self._times, now - step_seconds, side="right"),
        )
        return _series(self._times[known], self._gpus[known], now, step_seconds)


def known_series(
    samples: pd.DataFrame, service: str, now: Instant, step_seconds: float
) -> DemandSeries | None:
    return ServiceSamples(samples, service).series(now, step_seconds)


def _series(times: Floats, gpus: Floats, now: Instant, step_seconds: float) -> DemandSeries | None:
    if len(times) < 2:
        return None
    intervals = np.diff(times)
    usual = median(intervals[-RECENT_SAMPLES:].tolist())
    # A sample holds until the next, unless the silence is far longer than this service's usual ones.
    longest = max(SHORTEST_GAP, 3 * float(np.sort(intervals)[int(0.9 * (len(intervals) - 1))]))
    ends = times + np.append(np.where(intervals > longest, np.minimum(usual, intervals), intervals), usual)
    period = _period(times[-RECENT_SAMPLES:], usual, step_seconds)
    start = times[0] - times[0] % period
    whole_periods = (times[-1] + min(usual, period) - start) // period
    edges = start + np.arange(whole_periods + 1) * period
    stale = now - step_seconds - times[-1] > longest
    # Each period is given the same look past its end as the last one has now.
    looks = times[-1] - (edges[-1] - edges[1:])
    latest = np.append(np.nan, gpus)[np.searchsorted(times, looks, side="right")]
    return DemandSeries(start, period, _maxima(times, ends, gpus, edges), times[-1], stale, latest)


def _samples_of(samples: pd.DataFrame, service: str) -> tuple[Floats, Floats]:
    if samples.empty:
        return np.empty(0), np.empty(0)
    times = samples["time"].to_numpy("datetime64[us]").astype(np.int64) / 1e6
    gpus = samples["gpus"].to_numpy(np.float64)
    wanted = (samples["service"] == service).to_numpy() & (gpus >= 0)
    times, gpus = times[wanted], gpus[wanted]
    order = np.argsort(times, kind="stable")
    latest = order[np.diff(times[order], append=np.inf) > 0]
    return times[latest], gpus[latest]


def _period(recent: Floats, usual: float, step_seconds: float) -> float:
    on_the_clock = usual % step_seconds == 0 and not np.any(recent % usual)
    return usual if on_the_clock and usual <= LONGEST_PERIOD else step_seconds


def _maxima(times: Floats, ends: Floats, gpus: Floats, edges: Floats) -> Floats:
    before = np.searchsorted(times, edges, side="right") - 1
    maxima = np.where((before >= 0) & (ends[before] > edges), gpus[before], np.nan)
    np.fmax.at(maxima, np.searchsorted(edges, times, side="right") - 1, gpus)
    return maxima[:-1]
