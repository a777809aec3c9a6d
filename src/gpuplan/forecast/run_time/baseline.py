"""A run-time curve from the prior and the job's peers alone, which needs no trained model.

Each circle of peers updates the curve of the wider circle, as a Kaplan-Meier estimate in which that curve
counts as a few more jobs. A peer that still runs, or was cut short, counts only for as long as it was seen.

Curves are held as hazards: cell `k` is minus the log of the chance of getting from knot `k - 1` to knot `k`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gpuplan.forecast.priors.run_time import Prior
from gpuplan.forecast.run_time.history_index import FAR_APART, LAGS, SIBLINGS_EACH_WAY, PeerEvidence, Peers
from gpuplan.model.forecasts import KNOT_SECONDS, KNOTS_PER_DOUBLING
from gpuplan.model.units import MINUTE, Floats, Ints

# How many peers the wider circle's curve is worth, in the team's, the size's and the siblings' circle.
WORTH = (3.0, 3.0, 0.7)
_LOG_KNOTS = np.log(KNOT_SECONDS)
_BY_LAG = 0.7 * np.array(LAGS) ** -0.1
_BY_RANK = np.tile(np.arange(1, SIBLINGS_EACH_WAY + 1), 2) ** -0.5

CELLS = len(KNOT_SECONDS)

# The booster corrects the curve once in each bin. A bin is one doubling, but for the first and the last.
BIN_STARTS = np.array([0, *range(4 * KNOTS_PER_DOUBLING + 1, 21 * KNOTS_PER_DOUBLING, KNOTS_PER_DOUBLING)])
BINS = len(BIN_STARTS)
BIN_ENDS = np.append(BIN_STARTS[1:], CELLS) - 1
BIN_OF_CELL = np.searchsorted(BIN_STARTS, np.arange(CELLS), side="right") - 1
_CELL_IN_BIN = np.eye(BINS)[BIN_OF_CELL]

# Between these no run time is impossible, and no curve underflows to zero.
LEAST_HAZARD, MOST_HAZARD = 1e-7, 5.0


@dataclass(frozen=True, slots=True)
class RiskCounts:
    """A circle's weight of peers that reached each cell, and that ended in it."""

    reached: Floats
    ended: Floats


@dataclass(frozen=True, slots=True)
class BaselineHazards:
    """Some jobs' baseline curves, and the counts of each circle of peers that they came from."""

    hazards: Floats
    team: RiskCounts
    size: RiskCounts
    siblings: RiskCounts


def _blur(width: float) -> Floats:
    """Row `k` spreads an ending in cell `k` over its neighbours, since no two runs take quite as long."""
    # Student's t is sharp yet allows outliers. The taper keeps a mass of short jobs out of the far tail.
    distance = np.abs(np.arange(CELLS) - np.arange(CELLS)[:, None])
    weights = (1 + (distance / width) ** 2 / 2) ** -1.5 * np.exp(-distance / 16)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


_WIDE, _MEDIUM, _NARROW = _blur(2.2), _blur(1.0), _blur(0.35)


def baseline_hazards(priors: Sequence[Prior], evidence: PeerEvidence) -> BaselineHazards:
    tallies = (
        _tally(evidence.team, _relevance(evidence.team), _WIDE),
        _tally(evidence.size, _relevance(evidence.size), _MEDIUM),
        _tally(evidence.siblings, _BY_RANK * _closeness(evidence.siblings), _NARROW),
    )
    ending = np.array([_prior_ending(prior.median_seconds, prior.spread) for prior in priors])
    for tally, worth in zip(tallies, WORTH, strict=True):
        ending = _updated(ending, worth, tally)
    return BaselineHazards(-np.log1p(-ending), *tallies)


@lru_cache(maxsize=1 << 12)
def _prior_ending(median: float, spread: float) -> Floats:
    """The chance of ending in each cell once there. A log-logistic's heavy tails forgive a bad guess."""
    outlasting = 1 / (1 + np.exp((_LOG_KNOTS - np.log(median)) * (np.pi / np.sqrt(3) / spread)))
    return np.asarray(1 - outlasting / _shifted(outlasting))


def _updated(ending: Floats, worth: float, tally: RiskCounts) -> Floats:
    reached = worth * _shifted((1 - ending).cumprod(axis=1))
    return np.minimum((tally.ended + reached * ending) / (tally.reached + reached), 0.99)


def _shifted(outlasting: Floats) -> Floats:
    """From the chance of outlasting each cell to the chance of reaching it."""
    reaching = np.empty_like(outlasting)
    reaching[..., 0], reaching[..., 1:] = 1.0, outlasting[..., :-1]
    return reaching


def _relevance(peers: Peers) -> Floats:
    """Each peer's weight. Jobs of a burst repeat each other, so they count less, unless it is the job's."""
    gaps = peers.apart + FAR_APART
    gaps[:, 1:] = np.abs(peers.apart[:, 1:] - peers.apart[:, :-1])
    return np.asarray(_BY_LAG * (0.4 + 0.6 * gaps / (gaps + MINUTE) + 4 * _closeness(peers)))


def _closeness(peers: Peers) -> Floats:
    return 1 / np.sqrt(1 + peers.apart / MINUTE)


def _tally(peers: Peers, weights: Floats, blur: Floats) -> RiskCounts:
    count, where = len(weights), position(peers.seconds)
    # Lower bounds go in a second histogram, at the last cell that they lived through.
    cells = np.where(peers.exact, np.ceil(where), np.floor(where) + CELLS).astype(np.int64)
    cells += 2 * CELLS * np.arange(count)[:, None]
    seen = np.bincount(cells.ravel(), (weights * (peers.seconds > 0)).ravel(), 2 * CELLS * count)
    exact, bounds = seen.reshape(count, 2, CELLS).swapaxes(0, 1)
    ended = exact @ blur
    return RiskCounts((ended + bounds)[:, ::-1].cumsum(axis=1)[:, ::-1], ended)


def position(seconds: Floats) -> Floats:
    """Where a time lies among the knots: 2.5 is midway between knots 2 and 3, in cell 3."""
    return np.asarray(np.log2(np.minimum(np.maximum(seconds, 1.0), KNOT_SECONDS[-1])) * KNOTS_PER_DOUBLING)


def cell(seconds: Floats) -> Ints:
    return np.ceil(position(seconds)).astype(np.int64)


def bounded(hazards: Floats) -> Floats:
    return np.minimum(np.maximum(hazards, LEAST_HAZARD), MOST_HAZARD)


def share_lived(seconds: Floats) -> Floats:
    """How much of each cell lies before each time."""
    return np.clip(position(seconds)[:, None] - np.arange(-1, CELLS - 1), 0, 1) * (seconds > 0)[:, None]


def by_bin(cells: Floats) -> Floats:
    return np.asarray(cells @ _CELL_IN_BIN)


def chances(hazards: Floats, limit_seconds: Floats) -> Floats:
    """The chance of outlasting each knot, for jobs that are stopped at their limits."""
    return np.asarray(np.exp(-hazards.cumsum(axis=1)) * (limit_seconds[:, None] >= KNOT_SECONDS))
