"""The trained demand model: how it is stored, and how it forecasts a service's next week."""

import hashlib
import json
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from gpuplan.config.services import ServiceSettings
from gpuplan.forecast.boosting import lightgbm, raw_scores, read_booster
from gpuplan.forecast.demand.baseline import (
    FEATURES,
    BaselineForecast,
    DemandHistory,
    announced,
    period_starts,
)
from gpuplan.forecast.demand.series import DemandSeries, ServiceSamples
from gpuplan.model.errors import GpuplanError
from gpuplan.model.forecasts import QUANTILE_LEVELS, DemandForecast
from gpuplan.model.units import DAY, HOUR, WEEK, Floats, Instant, Ints, iso

# The learned range weighs at most as much as the prior's until it rests on this many days of a service.
PRIOR_DAYS = 14

FORMAT_VERSION = 2
MANIFEST = "demand.json"

LEAST_DAYS_SEEN = 5

ANCHORS = (0.1, 0.5, 0.9)
LEAD_EDGES = np.array([1, 3, 12, 48]) * HOUR
NARROWEST = 0.3
LARGEST_MULTIPLE = 5
# A level's own evidence weighs as much as the prior once this many periods should have passed it.
PRIOR_EXCEEDANCES = 5

_LEVELS = np.array(QUANTILE_LEVELS)
_MEDIAN = QUANTILE_LEVELS.index(0.5)
# Student's t with four degrees of freedom: surges are far commoner than a normal curve allows.
PRIOR: Floats = np.tile(stdtrit(4, _LEVELS) / stdtrit(4, ANCHORS[-1]), (len(LEAD_EDGES) + 1, 1))
PRIOR_ERRORS: Floats = 1.4 * PRIOR[0]
BOOSTER_FILES = tuple(f"demand-p{level * 100:.0f}.txt" for level in ANCHORS)


@dataclass(frozen=True, slots=True, eq=False)
class ServiceFit:
    """What was learned of one service, and from how many days.

    For each band of leads, `weights` has the share of the forecast that is learned. The rest is the prior's.
    """

    tails: Floats
    days: int
    weights: Floats

    def __post_init__(self) -> None:
        if self.tails.shape != PRIOR.shape or not np.all(np.diff(self.tails) >= 0) or self.days < 0:
            raise ValueError("its tails are not quantiles")
        if self.weights.shape != (len(PRIOR),) or not np.all((self.weights >= 0) & (self.weights <= 1)):
            raise ValueError("its weights are not shares")

    @classmethod
    def read(cls, stored: Mapping[str, Any], version: int) -> "ServiceFit":
        days = int(stored["days"])
        weights = [days / (abs(days) + PRIOR_DAYS)] * len(PRIOR) if version == 1 else stored["weights"]
        return cls(np.array(stored["tails"], np.float64), days, np.array(weights, np.float64))


@dataclass(frozen=True, slots=True, eq=False)
class DemandModel:
    """A booster for each of `ANCHORS`, shared by all services, and the tails of each service that it saw.

    For any other service it answers from the profile alone, with wide tails.
    """

    boosters: tuple[lightgbm.Booster, ...] = ()
    services: Mapping[str, ServiceFit] = field(default_factory=dict)
    trained_with: Mapping[str, float | str] = field(default_factory=dict)

    def quantiles(self, service: str, baseline: BaselineForecast) -> Floats:
        """GPUs wanted: a row for each of the baseline's periods, and a column for each level."""
        errors = np.tile(PRIOR_ERRORS, (len(baseline.lead), 1))
        if learned := self.services.get(service):
            weights = learned.weights[lead_band(baseline.lead)]
            if (used := weights > 0).any():
                rows = baseline.features[used]
                anchors = [raw_scores(booster, rows[:, : booster.num_feature()]) for booster in self.boosters]
                boosted = all_levels(np.column_stack(anchors), baseline.lead[used], learned.tails)
                errors[used] = blended(boosted, weights[used], learned.days)
        return np.maximum(baseline.centre[:, None] + errors * baseline.spread[:, None], 0) ** 2

    def parameters(self) -> dict[str, float | str]:
        trees = sum(booster.num_trees() for booster in self.boosters)
        return {**self.trained_with, "services": len(self.services), "trees": trees}

    def importance(self) -> dict[str, float]:
        """Each feature's share of the gain."""
        gains = np.zeros(len(FEATURES))
        for booster in self.boosters:
            gains[: booster.num_feature()] += booster.feature_importance("gain")
        return dict(zip(FEATURES, (gains / (gains.sum() or 1)).tolist(), strict=True))

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        texts = [booster.model_to_string().encode() for booster in self.boosters]
        for name, text in zip(BOOSTER_FILES, texts, strict=False):
            (folder / name).write_bytes(text)
        manifest = {
            "version": FORMAT_VERSION,
            "booster_sha256": [hashlib.sha256(text).hexdigest() for text in texts],
            "services": {
                name: {
                    "tails": learned.tails.tolist(),
                    "days": learned.days,
                    "weights": learned.weights.tolist(),
                }
                for name, learned in self.services.items()
            },
            "trained_with": dict(self.trained_with),
        }
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "DemandModel":
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest["version"] not in range(1, FORMAT_VERSION + 1):
                raise GpuplanError(
                    f"{folder}: the demand model has format {manifest['version']}, and this gpuplan reads "
                    f"up to {FORMAT_VERSION}. Upgrade gpuplan, or run `gpuplan retrain`."
                )
            services = {
                name: ServiceFit.read(stored, manifest["version"])
                for name, stored in manifest["services"].items()
            }
            files = zip(BOOSTER_FILES, manifest["booster_sha256"], strict=True) if services else ()
            boosters = tuple(read_booster(folder / name, digest) for name, digest in files)
            return cls(boosters, services, dict(manifest["trained_with"]))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise GpuplanError(
                f"{folder}: the demand model is missing or damaged ({error}). Run `gpuplan retrain`."
            ) from None


class DemandForecaster:
    """Forecasts one service at any time, from those of `samples` that were known by then.

    Without a model the profile answers alone. The forecast is the service's `max_gpus`, with a warning, if it
    has under a week of history, if its samples have stopped, or at a time of day that was never recorded.
    """

    def __init__(
        self, model: DemandModel | None, samples: pd.DataFrame, service: ServiceSettings, step_seconds: float
    ) -> None:
        self._model, self._samples = model or DemandModel(), ServiceSamples(samples, service.name)
        self._service, self._step_seconds = service, step_seconds
        self._latest: dict[Hashable, Floats] = {}

    def forecast(self, now: Instant) -> DemandForecast:
        """A week of demand, from the step that `now` is in."""
        service, step_seconds = self._service, self._step_seconds
        steps = now - now % step_seconds + np.arange(math.ceil(WEEK / step_seconds)) * step_seconds
        series = self._samples.series(now, step_seconds)
        if series is None or not _covers_a_week(series):
            return _peak(service, steps, step_seconds, "has less than a week of demand history")
        if series.stale:
            since = iso(series.last_sample)
            return _peak(service, steps, step_seconds, f"has had no demand sample since {since}")
        ahead = series.position(steps).astype(np.int64) - len(series.gpus)
        factor, added = announced(service.events, steps, step_seconds)
        quantiles = self._by_period(series, now)[np.maximum(ahead, 0)] * factor[:, None] + added[:, None]
        # A sample that is taken less often than every step may already tell the first steps.
        quantiles[ahead < 0] = series.at(steps[ahead < 0])[:, None]
        unseen = np.isnan(quantiles)
        warning = f"{service.name} has no demand history at some times of day, and keeps its peak then."
        quantiles = np.where(unseen, service.max_gpus, quantiles.round(6))
        return DemandForecast(float(steps[0]), step_seconds, quantiles, warning if unseen.any() else None)

    def _by_period(self, series: DemandSeries, now: Instant) -> Floats:
        """The quantiles of the coming periods. They are kept, since a period may last several steps."""
        events_over = sum(event.end.timestamp() <= now for event in self._service.events)
        inputs = (
            series.start,
            series.period,
            series.gpus.tobytes(),
            series.latest.tobytes(),
            period_starts(series, now)[-1],
            events_over,
        )
        if inputs not in self._latest:
            baseline = DemandHistory(series, self._service, now).coming()
            self._latest = {inputs: self._model.quantiles(self._service.name, baseline)}
        return self._latest[inputs]


def forecast(
    model: DemandModel | None,
    samples: pd.DataFrame,
    service: ServiceSettings,
    now: Instant,
    step_seconds: float,
) -> DemandForecast:
    """A week of demand for one service, made afresh from the latest samples."""
    return DemandForecaster(model, samples, service, step_seconds).forecast(now)


def _covers_a_week(series: DemandSeries) -> bool:
    """Whether there is enough history. Until a week has passed, the busiest day may not have been seen."""
    seen = int(np.count_nonzero(~np.isnan(series.gpus))) * series.period
    return len(series.gpus) * series.period >= WEEK and seen >= LEAST_DAYS_SEEN * DAY


def _peak(service: ServiceSettings, steps: Floats, step_seconds: float, reason: str) -> DemandForecast:
    gpus = np.full(len(steps), float(service.max_gpus))
    warning = f"{service.name} {reason}, so it keeps its peak of {service.max_gpus} GPUs."
    return DemandForecast.certain(float(steps[0]), step_seconds, gpus, warning)


def blended(boosted: Floats, weights: Floats, days: int) -> Floats:
    """Each row's errors, moved from the prior's toward the boosters' by its weight.

    A few days show where the median lies, but not how large a surge can be, so the range moves more slowly.
    """
    change = boosted - PRIOR_ERRORS
    shift, of_range = change[:, _MEDIAN, None], np.minimum(weights, days / (days + PRIOR_DAYS))
    return np.asarray(PRIOR_ERRORS + weights[:, None] * shift + of_range[:, None] * (change - shift))


def lead_band(lead: Floats) -> Ints:
    return np.searchsorted(LEAD_EDGES, lead)


def all_levels(anchors: Floats, lead: Floats, tails: Floats) -> Floats:
    """From three quantiles to all of them: each level lies so many half-widths from the median, by lead."""
    median, below, above = _half_widths(anchors)
    multiples = tails[lead_band(lead)]
    return median[:, None] + multiples * np.where(multiples < 0, below[:, None], above[:, None])


def fit_tails(anchors: Floats, lead: Floats, outcomes: Floats, periods: Ints) -> Floats:
    """For each band of leads, how many half-widths from the median each quantile lies.

    `anchors` must come from models that never saw these outcomes. `periods` tells repeated outcomes apart.
    """
    median, below, above = _half_widths(anchors)
    multiples = (outcomes - median) / np.where(outcomes < median, below, above)
    # One change of regime would otherwise stretch the tails for weeks, on top of the spread that it raised.
    multiples = np.clip(multiples, -LARGEST_MULTIPLE, LARGEST_MULTIPLE)
    band = lead_band(lead)
    tails = PRIOR.copy()
    for row in np.unique(band):
        exceedances = len(np.unique(periods[band == row])) * np.minimum(_LEVELS, 1 - _LEVELS)
        trust = exceedances / (exceedances + PRIOR_EXCEEDANCES)
        tails[row] += trust * (np.quantile(multiples[band == row], _LEVELS) - PRIOR[row])
    return np.sort(tails, axis=1)


def _half_widths(anchors: Floats) -> tuple[Floats, Floats, Floats]:
    low, median, high = anchors.T
    return median, np.maximum(median - low, NARROWEST), np.maximum(high - median, NARROWEST)
