"""Training the demand model on how the baseline missed, at earlier moments of the history."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.forecast.boosting import REPEATABLE, lightgbm
from gpuplan.forecast.demand.baseline import FEATURES, DemandHistory
from gpuplan.forecast.demand.model import (
    ANCHORS,
    DemandModel,
    ServiceFit,
    all_levels,
    blended,
    fit_tails,
    lead_band,
)
from gpuplan.forecast.demand.series import known_series
from gpuplan.model.forecasts import QUANTILE_LEVELS
from gpuplan.model.units import DAY, HOUR, WEEK, Floats, Instant, Ints, iso

BOOSTING = {"learning_rate": 0.25, "num_leaves": 6, "min_data_in_leaf": 100, "max_bin": 31}
MOST_ROUNDS, PATIENCE = 20, 3
WARM_UP = 3 * DAY
# A finer series has more origins to learn from, up to the second of these.
HOURS_OF_ORIGINS, ORIGINS_IN_ALL = 240, 800
FEWEST_ORIGINS_EACH = 200
NEAR_LEADS, FAR_LEADS = 3, 9
FEWEST_EXAMPLES = 200
LARGEST_ERROR = 8
# Origins are forecast from together, in batches over which the history grows by this factor.
BATCH_GROWTH = 1.4
# For each band of leads, the days of examples after which the boosters may weigh as much as the prior.
# Near forecasts miss independently many times a day, so they are learned sooner.
DAYS_TO_TRUST = np.array([2, 4, 14, 14, 14])
TRIAL_DAYS = 14
SHARES_TRIED = np.array([0, 0.5, 1])


@dataclass(frozen=True, slots=True, eq=False)
class Examples:
    """Past forecasts of one service. `errors` are in spreads, and `periods` are those that were forecast."""

    features: Floats
    lead: Floats
    errors: Floats
    periods: Ints
    days: Ints
    centre: Floats
    spread: Floats


def train(
    samples: pd.DataFrame, services: Sequence[ServiceSettings], now: Instant, step_seconds: float
) -> DemandModel:
    examples = {}
    for service in services:
        series = known_series(samples, service.name, now, step_seconds)
        if series and len(series.gpus) * series.period > WARM_UP + DAY:
            in_all = min(ORIGINS_IN_ALL, round(HOURS_OF_ORIGINS * HOUR / series.period))
            origins = max(in_all // len(services), FEWEST_ORIGINS_EACH)
            found = _examples(DemandHistory(series, service, now), origins)
            if np.bincount(found.days % 2, minlength=2).min() >= FEWEST_EXAMPLES / 2:
                examples[service.name] = found
    sizes = [len(found.errors) for found in examples.values()]
    trained_with: dict[str, float | str] = {
        **BOOSTING,
        "until": iso(now),
        "step_seconds": step_seconds,
        "examples": sum(sizes),
    }
    if not examples:
        return DemandModel(trained_with=trained_with)
    boosters, unseen = zip(*(_boost(list(examples.values()), level) for level in ANCHORS), strict=True)
    anchors = np.split(np.column_stack(unseen), np.cumsum(sizes)[:-1])
    learned = {name: _fit(found, own) for (name, found), own in zip(examples.items(), anchors, strict=True)}
    return DemandModel(boosters, learned, trained_with)


def _fit(found: Examples, anchors: Floats) -> ServiceFit:
    """A service's tails, and for each band of leads the weight that did best on its latest days.

    `anchors` come from boosters that never saw the day. Where they lose to the prior, the weight is 0.
    """
    tails, days = fit_tails(anchors, found.lead, found.errors, found.periods), len(np.unique(found.days))
    weights = np.outer(SHARES_TRIED, days / (days + DAYS_TO_TRUST))
    recent = found.days > found.days.max() - TRIAL_DAYS
    lead, centre, spread = found.lead[recent], found.centre[recent, None], found.spread[recent, None]
    band, boosted = lead_band(lead), all_levels(anchors[recent], lead, tails)
    errors = np.array([blended(boosted, tried[band], days) for tried in weights])
    forecasts = np.maximum(centre + spread * errors, 0) ** 2
    short, levels = (centre + spread * found.errors[recent, None]) ** 2 - forecasts, np.array(QUANTILE_LEVELS)
    pinball = np.maximum(levels * short, (levels - 1) * short).sum(axis=2)
    best = np.argmin([np.bincount(band, losses, len(DAYS_TO_TRUST)) for losses in pinball], axis=0)
    return ServiceFit(tails, days, weights[best, np.arange(len(best))])


def _examples(past: DemandHistory, origins: int) -> Examples:
    """From each origin, the next few periods and some far ones, spread evenly over the lead's logarithm."""
    random = np.random.default_rng(0)
    candidates = np.arange(round(WARM_UP / past.period), len(past.roots))
    chosen = random.permutation(candidates)[:origins]
    far = np.exp(random.uniform(np.log(NEAR_LEADS), np.log(WEEK / past.period), (len(chosen), FAR_LEADS)))
    leads = np.hstack([np.tile(np.arange(NEAR_LEADS), (len(chosen), 1)), np.sort(far).astype(np.int64)])
    wanted = (np.diff(leads, prepend=-1) > 0) & (chosen[:, None] + leads < len(past.roots))
    every_known, every_ahead = chosen[wanted.nonzero()[0]], leads[wanted]
    batches = np.log(every_known) // np.log(BATCH_GROWTH)
    rows = []
    for batch in np.unique(batches):
        known, ahead = every_known[batches == batch], every_ahead[batches == batch]
        baseline = past.baseline(known, ahead)
        errors = (past.roots[known + ahead] - baseline.centre) / baseline.spread
        columns = known + ahead, baseline.lead, errors, baseline.centre, baseline.spread, baseline.features
        rows.append(np.column_stack(columns))
    table = np.concatenate(rows)
    table = table[~np.isnan(table[:, 2])]
    periods = table[:, 0].astype(np.int64)
    errors = np.clip(table[:, 2], -LARGEST_ERROR, LARGEST_ERROR)
    return Examples(table[:, 5:], table[:, 1], errors, periods, past.calendar.day[periods], *table[:, 3:5].T)


def _boost(examples: Sequence[Examples], level: float) -> tuple[lightgbm.Booster, Floats]:
    """The booster, with as many trees as help on unseen days, and its forecasts of each day when unseen."""
    features = np.concatenate([found.features for found in examples])
    # Examples of one day share its surprises, so a day goes into one fold whole.
    folds = np.concatenate([found.days % 2 for found in examples])
    parameters = {**BOOSTING, **REPEATABLE, "objective": "quantile", "alpha": level}
    errors = np.concatenate([found.errors for found in examples])
    data = lightgbm.Dataset(features, errors, feature_name=list(FEATURES), params=parameters)
    splits = [(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in (0, 1)]
    stop = lightgbm.early_stopping(PATIENCE, verbose=False)
    trial: dict[str, Any] = lightgbm.cv(
        parameters, data, MOST_ROUNDS, splits, callbacks=[stop], return_cvbooster=True
    )
    rounds = int(np.argmin(trial["valid quantile-mean"])) + 1
    unseen = np.empty(len(errors))
    for booster, (_, held_out) in zip(trial["cvbooster"].boosters, splits, strict=True):
        unseen[held_out] = booster.predict(features[held_out], num_iteration=rounds, num_threads=1)
    return lightgbm.train(parameters, data, rounds), unseen
