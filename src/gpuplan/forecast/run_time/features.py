"""The booster's inputs: a row for each job and each bin of its run time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuplan.forecast.priors.description import CHOICES, Description
from gpuplan.forecast.run_time.baseline import BIN_STARTS, BINS, BaselineHazards, RiskCounts, by_bin, position
from gpuplan.forecast.run_time.history_index import JobProfile, PeerEvidence, Peers
from gpuplan.model.forecasts import KNOTS_PER_DOUBLING
from gpuplan.model.units import Floats

# The code of each value of each categorical feature.
Codes: TypeAlias = Mapping[str, Mapping[str, int]]

DESCRIBED = tuple(field.name for field in fields(Description))
STATED = ("team", "kind", "gpus", *DESCRIBED)
CATEGORICAL = ("team", "kind", "gpu_type", *CHOICES)

# A column is named for its feature, and after "__" for the way in which it shows that feature.
DERIVED = (
    "bin",
    "baseline__before",
    "baseline__within",
    "prior",
    "limit_seconds",
    *(f"{circle}_peers__{way}" for circle in ("team", "size", "sibling") for way in ("reached", "excess")),
    "last_runs__latest",
    "last_runs__mean",
    "last_runs__spread",
    "last_runs__apart",
    "arrival_gap__previous",
    "arrival_gap__fourth",
)
COLUMNS = (*STATED, *DERIVED)

_BIN_MIDDLES = BIN_STARTS + (KNOTS_PER_DOUBLING / 2 - 1)


def stated(profile: JobProfile, name: str) -> str | float | None:
    value: str | float | None = getattr(profile.description if name in DESCRIBED else profile, name)
    return value


def features(
    profiles: Sequence[JobProfile], evidence: PeerEvidence, baseline: BaselineHazards, codes: Codes
) -> NDArray[np.float32]:
    """Indexed by job, bin and column. Times are given as the bin's distance from them."""
    within = by_bin(baseline.hazards)
    ending = -np.expm1(-baseline.hazards)
    prior, limit = np.array([(p.prior.median_seconds, p.limit_seconds or math.nan) for p in profiles]).T
    derived = (
        _BIN_MIDDLES,
        within.cumsum(axis=1) - within,
        within,
        _BIN_MIDDLES - position(prior)[:, None],
        _BIN_MIDDLES - position(limit)[:, None],
        *_against_baseline(baseline.team, ending),
        *_against_baseline(baseline.size, ending),
        *_against_baseline(baseline.siblings, ending),
        *_last_runs(evidence.endings),
        evidence.siblings.apart[:, :1],
        evidence.siblings.apart[:, 3:4],
    )
    table = np.empty((len(COLUMNS), len(profiles), BINS), dtype=np.float32)
    distinct: dict[JobProfile, int] = {}
    numbers = [distinct.setdefault(profile, len(distinct)) for profile in profiles]
    table[: len(STATED)] = np.array([_encoded(each, codes) for each in distinct], float).T[:, numbers, None]
    for column, values in enumerate(derived, start=len(STATED)):
        table[column] = values
    return table.transpose(1, 2, 0)


def _encoded(profile: JobProfile, codes: Codes) -> list[str | float | None]:
    values = ((name, stated(profile, name)) for name in STATED)
    return [codes[name].get(str(value)) if name in codes else value for name, value in values]


def _against_baseline(tally: RiskCounts, ending: Floats) -> tuple[Floats, Floats]:
    """How many peers reached each bin, and how many more ended in it than the baseline expects."""
    excess = (by_bin(tally.ended) + 0.1) / (by_bin(tally.reached * ending) + 0.1)
    return tally.reached[:, BIN_STARTS], excess


def _last_runs(endings: Peers) -> tuple[Floats, ...]:
    where, seen = position(endings.seconds), endings.exact
    mean = _mean(where, seen)
    return (
        _BIN_MIDDLES - _mean(where[:, :1], seen[:, :1]),
        _BIN_MIDDLES - _mean(where[:, :3], seen[:, :3]),
        _mean(np.abs(where - mean), seen),
        endings.apart[:, :1],
    )


def _mean(values: Floats, seen: NDArray[np.bool_]) -> Floats:
    count = seen.sum(axis=1, keepdims=True)
    return np.asarray((values * seen).sum(axis=1, keepdims=True) / np.where(count, count, math.nan))
