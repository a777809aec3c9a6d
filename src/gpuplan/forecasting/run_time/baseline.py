"""A curve from the prior and the peers alone, which needs no trained model.

Each circle of peers updates the curve of the wider circle, as a Kaplan-Meier estimate in which that curve
counts as a few more jobs. A peer that still runs, or was cut short, counts only for as long as it was seen.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuplan.domain.survival import KNOT_SECONDS
from gpuplan.domain.units import MINUTE, Floats
from gpuplan.forecasting.priors import Prior
from gpuplan.forecasting.run_time.hazards import CELLS, position
from gpuplan.forecasting.run_time.ledger import FAR_APART, LAGS, SIBLINGS_EACH_WAY, Evidence, Peers

# How many peers the wider circle's curve is worth, in the team's, the size's and the siblings' circle.
WORTH = (3.0, 3.0, 0.7)


@dataclass(frozen=True, slots=True)
class Tally:
    """A circle's weight of peers that reached each cell, and that ended in it."""

    reached: Floats
    ended: Floats


@dataclass(frozen=True, slots=True)
class Baseline:
    hazards: Floats
    team: Tally
    size: Tally
    siblings: Tally


def _blur(width: float) -> Floats:
    """Row `k` spreads an ending in cell `k` over its neighbours, since no two runs take quite as long."""
    # Student's t is sharp yet allows outliers. The taper keeps a mass of short jobs out of the far tail.
    distance = np.abs(np.arange(CELLS) - np.arange(CELLS)[:, None])
    weights = (1 + (distance / width) ** 2 / 2) ** -1.5 * np.exp(-distance / 16)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


_WIDE, _MEDIUM, _NARROW = _blur(2.2), _blur(1.0), _blur(0.35)
_LOG_KNOTS = np.log(KNOT_SECONDS)
_BY_LAG = 0.7 * np.array(LAGS) ** -0.1
_BY_RANK = np.tile(np.arange(1, SIBLINGS_EACH_WAY + 1), 2) ** -0.5


def baseline(priors: Sequence[Prior], evidence: Evidence) -> Baseline:
    tallies = (
        _tally(evidence.team, _relevance(evidence.team), _WIDE),
        _tally(evidence.size, _relevance(evidence.size), _MEDIUM),
        _tally(evidence.siblings, _BY_RANK * _closeness(evidence.siblings), _NARROW),
    )
    ending = _prior_ending(priors)
    for tally, worth in zip(tallies, WORTH, strict=True):
        ending = _updated(ending, worth, tally)
    return Baseline(-np.log1p(-ending), *tallies)


def _prior_ending(priors: Sequence[Prior]) -> Floats:
    """The chance of ending in each cell once there. A log-logistic's heavy tails forgive a bad guess."""
    median, spread = np.array([(prior.median_seconds, prior.spread) for prior in priors]).T[:, :, None]
    outlasting = 1 / (1 + np.exp((_LOG_KNOTS - np.log(median)) * (np.pi / np.sqrt(3) / spread)))
    return np.asarray(1 - outlasting / _shifted(outlasting))


def _updated(ending: Floats, worth: float, tally: Tally) -> Floats:
    reached = worth * _shifted((1 - ending).cumprod(axis=1))
    return np.minimum((tally.ended + reached * ending) / (tally.reached + reached), 0.99)


def _shifted(outlasting: Floats) -> Floats:
    """From the chance of outlasting each cell to the chance of reaching it."""
    return np.concatenate([np.ones((len(outlasting), 1)), outlasting[:, :-1]], axis=1)


def _relevance(peers: Peers) -> Floats:
    """Jobs of one burst repeat each other, so they count for less, unless the burst is the job's own."""
    gaps = np.abs(np.diff(peers.apart, axis=1, prepend=-FAR_APART))
    return np.asarray(_BY_LAG * (0.4 + 0.6 * gaps / (gaps + MINUTE) + 4 * _closeness(peers)))


def _closeness(peers: Peers) -> Floats:
    return 1 / np.sqrt(1 + peers.apart / MINUTE)


def _tally(peers: Peers, weights: Floats, blur: Floats) -> Tally:
    count, where = len(weights), position(peers.seconds)
    # Lower bounds go in a second histogram, at the last cell that they lived through.
    cells = np.where(peers.exact, np.ceil(where), np.floor(where) + CELLS).astype(np.int64)
    cells += 2 * CELLS * np.arange(count)[:, None]
    seen = np.bincount(cells.ravel(), (weights * (peers.seconds > 0)).ravel(), 2 * CELLS * count)
    exact, bounds = seen.reshape(count, 2, CELLS).swapaxes(0, 1)
    ended = exact @ blur
    return Tally((ended + bounds)[:, ::-1].cumsum(axis=1)[:, ::-1], ended)
