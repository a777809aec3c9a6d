"""The booster's inputs: a row for each job and each bin of its run time.

Besides the keys of a job's description, the model reads these features:

- `gpus`, `team` and `limit_seconds` are the job's size, its team and user, and its time limit.
- `team_peers` are the run times and ages of the team's jobs of this kind.
- `size_peers` are those of them that had this size.
- `sibling_peers` are those with the same user, name and limit that were submitted nearest in time.
- `last_runs` are the latest run times at this size, with their mean and their spread.
- `arrival_gap` is the time since the siblings before it were submitted, and the time of day.

A model's chart of importance uses these names. It also has `kind`; `prior` and `baseline`, which are computed
from the rest; and `bin`, which is the place on the curve.
"""

import math
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuplan.forecast.priors.description import CHOICES, LEARNED
from gpuplan.forecast.run_time.baseline import (
    BIN_STARTS,
    BINS,
    BaselineHazards,
    RiskCounts,
    by_bin,
    position,
)
from gpuplan.forecast.run_time.history_index import (
    FAR_APART,
    SIBLINGS_EACH_WAY,
    JobProfile,
    PeerEvidence,
    Peers,
)
from gpuplan.forecast.run_time.votes import VOTES, nearest_seen, votes
from gpuplan.model.forecasts import KNOTS_PER_DOUBLING
from gpuplan.model.units import DAY, Floats

# The code of each value of each categorical feature.
Codes: TypeAlias = Mapping[str, Mapping[str, int]]

_GIVEN = ("team", "kind", "gpus")
STATED = (*_GIVEN, *LEARNED)
USER = "team__user"
CATEGORICAL = ("team", "kind", "gpu_type", *CHOICES, USER)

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
    # A booster of format 1 reads only the columns above.
    USER,
    "baseline__median",
    "baseline__spread",
    "baseline__outlasting",
    *VOTES,
    "size_peers__mean_vote",
    "size_peers__mean_odds",
    "size_peers__apart",
    "last_runs__ago",
    "last_runs__fourth_ago",
    "last_runs__chained",
    "sibling_peers__previous",
    "sibling_peers__unfinished",
    "sibling_peers__waiting",
    "arrival_gap__second",
    "arrival_gap__eighth",
    "arrival_gap__sixteenth",
    "arrival_gap__team",
    "arrival_gap__time_of_day",
    "arrival_gap__since",
)
COLUMNS = (*STATED, *DERIVED)

# Peers that ran longer never shorten a forecast, so the trees cannot learn the reverse from one odd burst.
RISING = (*VOTES, "size_peers__mean_vote", "size_peers__mean_odds")
FALLING = (
    *(f"{circle}_peers__excess" for circle in ("team", "size", "sibling")),
    "last_runs__latest",
    "last_runs__mean",
    "sibling_peers__previous",
)

_OF_JOB, _OF_DESCRIPTION = attrgetter(*_GIVEN), attrgetter(*LEARNED)
_EARLIER = np.arange(2 * SIBLINGS_EACH_WAY) < SIBLINGS_EACH_WAY
_BIN_MIDDLES = BIN_STARTS + (KNOTS_PER_DOUBLING / 2 - 1)
_QUARTILES = -np.log([0.75, 0.5, 0.25])[:, None, None]


def stated(profile: JobProfile, name: str) -> str | float | None:
    if name == USER:
        return profile.user
    value: str | float | None = getattr(profile.description if name in LEARNED else profile, name)
    return value


def features(
    profiles: Sequence[JobProfile], evidence: PeerEvidence, baseline: BaselineHazards, codes: Codes
) -> NDArray[np.float32]:
    """The table of inputs, indexed by job, bin and column. A time is given as the bin's distance from it."""
    within = by_bin(baseline.hazards)
    ending = -np.expm1(-baseline.hazards)
    prior, limit = np.array([(p.prior.median_seconds, p.limit_seconds or math.nan) for p in profiles]).T
    so_far = within.cumsum(axis=1)
    early, median, late = (baseline.hazards.cumsum(axis=1) < _QUARTILES).sum(axis=2, keepdims=True)
    at_ends, users = np.exp(-so_far), codes.get(USER, {})
    derived = (
        _BIN_MIDDLES,
        so_far - within,
        within,
        _BIN_MIDDLES - position(prior)[:, None],
        _BIN_MIDDLES - position(limit)[:, None],
        *_against_baseline(baseline.team, ending),
        *_against_baseline(baseline.size, ending),
        *_against_baseline(baseline.siblings, ending),
        *_last_runs(evidence.endings),
        evidence.siblings.apart[:, :1],
        evidence.siblings.apart[:, 3:4],
        np.array([[users.get(profile.user, math.nan)] for profile in profiles]),
        median,
        late - early,
        at_ends,
        *_votes(evidence, at_ends),
        *_activity(evidence),
    )
    table = np.empty((len(COLUMNS), len(profiles), BINS), dtype=np.float32)
    distinct: dict[JobProfile, int] = {}
    numbers = [distinct.setdefault(profile, len(distinct)) for profile in profiles]
    table[: len(STATED)] = np.array([_encoded(each, codes) for each in distinct], float).T[:, numbers, None]
    for column, values in enumerate(derived, start=len(STATED)):
        table[column] = values
    return table.transpose(1, 2, 0)


def _encoded(profile: JobProfile, codes: Codes) -> list[str | float | None]:
    values = zip(STATED, (*_OF_JOB(profile), *_OF_DESCRIPTION(profile.description)), strict=True)
    return [codes[name].get(str(value)) if name in codes else value for name, value in values]


def _against_baseline(tally: RiskCounts, ending: Floats) -> tuple[Floats, Floats]:
    """How many peers reached each bin, and how many more ended in it than the baseline expects."""
    excess = (by_bin(tally.ended) + 0.1) / (by_bin(tally.reached * ending) + 0.1)
    return tally.reached[:, BIN_STARTS], excess


def _last_runs(endings: Peers) -> tuple[Floats, ...]:
    where, seen = position(endings.seconds), endings.exact
    counts = seen.cumsum(axis=1)
    counts = np.where(counts, counts, math.nan)
    means = (where * seen).cumsum(axis=1) / counts
    return (
        _BIN_MIDDLES - means[:, :1],
        _BIN_MIDDLES - means[:, 2:3],
        (np.abs(where - means[:, -1:]) * seen).sum(axis=1, keepdims=True) / counts[:, -1:],
        endings.apart[:, :1],
    )


def _votes(evidence: PeerEvidence, outlasting: Floats) -> tuple[NDArray[np.floating], ...]:
    """Each vote, their mean, and the factor by which that mean would change the baseline's odds."""
    each = votes(evidence, outlasting)
    mean = each.sum(axis=0) / len(each)
    voted, plain = np.minimum(np.maximum([outlasting + mean, outlasting], 0.01), 0.99)
    return *each, mean, voted * (1 - plain) / (plain * (1 - voted))


def _activity(evidence: PeerEvidence) -> tuple[Floats, ...]:
    """What the submitter was doing: following up a job that just ended, sending a burst, or starting anew."""
    endings, siblings = evidence.endings, evidence.siblings
    # Only earlier siblings count, since a job may be forecast before the rest of its array is heard of.
    seen = (siblings.apart < FAR_APART) & _EARLIER
    return (
        nearest_seen(evidence.size),
        endings.ago[:, :1],
        endings.ago[:, 3:4],
        # Near zero if a peer was submitted one run time before this job, as in a pipeline.
        np.abs(endings.apart - endings.seconds).min(axis=1, keepdims=True),
        _BIN_MIDDLES - np.where(siblings.seconds[:, :1] > 0, position(siblings.seconds[:, :1]), math.nan),
        (seen & ~siblings.exact).sum(axis=1, keepdims=True),
        (seen & (siblings.seconds == 0)).sum(axis=1, keepdims=True),
        siblings.apart[:, 1:2],
        siblings.apart[:, 7:8],
        siblings.apart[:, 15:16],
        evidence.team.apart.min(axis=1, keepdims=True),
        evidence.submitted % DAY,
        evidence.now - evidence.submitted,
    )
