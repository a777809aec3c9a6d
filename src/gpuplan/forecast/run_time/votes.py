"""Votes on a job's run time, each by the peers that resemble the job in one way.

A bare history names no user or program, but the way in which a job arrives gives them away: a sweep comes in
a burst, a pipeline follows an ending, and a nightly job keeps its hour. The booster learns which votes count.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuplan.forecast.run_time.baseline import BIN_OF_CELL, BINS, cell
from gpuplan.forecast.run_time.history_index import ENDINGS, FAR_APART, LAGS, PeerEvidence, Peers
from gpuplan.model.units import DAY, HOUR, MINUTE, Floats

# The booster reads single precision, and these arrays are the largest of a forecast.
_Singles: TypeAlias = NDArray[np.float32]

# How fast a peer's weight falls as its rhythm differs from the job's, at each of `RHYTHM_LAGS`.
_BY_RHYTHM = {
    "size_peers__same_gap": (1.0, 0.0, 0.0, 0.0, 0.0),
    "size_peers__same_rhythm": (0.3, 0.3, 0.3, 0.3, 0.3),
    "size_peers__same_rate": (0.0, 0.0, 0.67, 0.67, 0.67),
    "size_peers__closest_rhythm": (0.4, 0.4, 0.4, 0.4, 0.4),
    "size_peers__same_place_in_burst": (1.33, 1.33, 1.33, 0.0, 0.0),
}
# Each vote is a column of the booster, and is named as the others are.
VOTES = (
    *_BY_RHYTHM,
    "size_peers__same_time_of_day",
    "size_peers__nearest",
    "size_peers__chained",
    "size_peers__just_ended",
    "size_peers__running",
    "size_peers__old",
    "last_runs__vote",
    "team_peers__same_rhythm",
    "team_peers__nearest",
)
# A vote that always goes to the closest peers, however far off they are, weighs as much as this many.
CLOSEST_WORTH = 4

_SLOPES = -np.array(list(_BY_RHYTHM.values()), np.float32)
_BY_ENDING = np.append(np.zeros(len(LAGS)), 0.7 ** np.arange(ENDINGS))
_UP_TO = np.triu(np.ones((BINS, BINS), np.float32))


def votes(evidence: PeerEvidence, outlasting: Floats) -> _Singles:
    """By how much the share of the voters that outlasted each bin exceeds the baseline's chance of it.

    Indexed by vote, job and bin. The baseline counts as one more voter, so a few peers move a vote little.
    """
    size = _tally(evidence.size_and_endings, _size_weights(evidence))
    team = _tally(evidence.team, _team_weights(evidence))
    ended, bounds = np.concatenate([size, team], axis=1, dtype=np.float32)
    # Past its last bin, a lower bound is taken to go on as the baseline says.
    chance = np.maximum(outlasting, 1e-20).astype(np.float32)
    so_far = _cumulative(ended + bounds)
    bounds[:, :, 1:] /= chance[:, :-1]
    total, gone = so_far[:, :, -1:], so_far - chance * _cumulative(bounds)
    return np.asarray((total * (1 - chance) - gone) / (total + 1))


def nearest_seen(peers: Peers) -> Floats:
    """The seconds between the job's submission and that of the nearest peer that has started."""
    return np.asarray(np.where(peers.seconds > 0, peers.apart, FAR_APART).min(axis=1, keepdims=True))


def _size_weights(evidence: PeerEvidence) -> _Singles:
    """The weight of each peer in each of `VOTES` but the team's."""
    peers = evidence.size_and_endings
    apart, seconds, ago = np.array([peers.apart, peers.seconds, peers.ago], np.float32)
    weights = np.empty((len(VOTES) - 2, *apart.shape), np.float32)
    weights[:5] = _likeness(_SLOPES, peers, evidence)
    weights[1:3] *= 2
    weights[4] /= np.sqrt(1 + apart / (10 * MINUTE))
    weights[5] = (apart > DAY / 2) * np.exp(np.abs(apart - DAY * np.rint(apart / DAY)) / -HOUR)
    further = np.abs(apart - nearest_seen(peers).astype(np.float32))
    weights[6] = np.exp(np.maximum(further / (-10 * MINUTE), -30))
    # A pipeline submits a job one run time after the last.
    weights[7] = peers.exact / (0.5 + np.abs(apart - seconds) / (4 * MINUTE))
    weights[8] = 15 * MINUTE / (5 * MINUTE + ago)
    weights[9], weights[10], weights[11] = ~peers.exact, apart > DAY, _BY_ENDING
    weights[9:11] /= 2
    weights *= (seconds > 0).astype(np.float32)
    weights[3:5] *= CLOSEST_WORTH / (weights[3:5].sum(axis=2, keepdims=True) + 1e-30)
    return weights


def _team_weights(evidence: PeerEvidence) -> Floats:
    peers = evidence.team
    weights = [2 * _likeness(_SLOPES[1:2], peers, evidence)[0], 30 * MINUTE / (30 * MINUTE + peers.apart)]
    return np.asarray(np.array(weights) * (peers.seconds > 0))


def _likeness(slopes: _Singles, peers: Peers, evidence: PeerEvidence) -> _Singles:
    """For each row of `slopes`, 1 for a peer with the job's own rhythm, and less for the others."""
    unlike = np.abs(peers.rhythm - evidence.rhythm)
    return np.asarray(np.exp(slopes @ unlike.reshape(len(unlike), -1))).reshape(-1, *peers.apart.shape)


def _tally(peers: Peers, weights: NDArray[np.floating]) -> Floats:
    """For each vote, job and bin, the weight that ended there, and then the weight last seen there."""
    kinds, count, _ = weights.shape
    size = kinds * count * BINS
    last_bins = BIN_OF_CELL[cell(peers.seconds)]
    places = np.arange(0, size, BINS).reshape(kinds, count, 1) + (last_bins + size * ~peers.exact)
    tally = np.bincount(places.ravel(), weights.ravel(), 2 * size)
    return np.asarray(tally, np.float64).reshape(2, kinds, count, BINS)


def _cumulative(by_bin: _Singles) -> _Singles:
    """As `cumsum` over the bins, which is several times slower on so short an axis."""
    return np.asarray(by_bin.reshape(-1, BINS) @ _UP_TO).reshape(by_bin.shape)
