"""Votes on a job's run time, each by the peers that resemble the job in one way.

A bare history names no user or program, but the way in which a job arrives gives them away: a sweep comes in
a burst, a pipeline follows an ending, and a nightly job keeps its hour. The booster learns which votes count.
"""

import numpy as np

from gpuplan.forecast.run_time.baseline import BIN_OF_CELL, BINS, cell
from gpuplan.forecast.run_time.history_index import ENDINGS, FAR_APART, PeerEvidence, Peers
from gpuplan.model.units import DAY, HOUR, MINUTE, Floats

# Each is a column of the booster, and is named as the others are.
VOTES = (
    "size_peers__same_gap",
    "size_peers__same_rhythm",
    "size_peers__same_rate",
    "size_peers__closest_rhythm",
    "size_peers__same_place_in_burst",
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

_BY_ENDING = 0.7 ** np.arange(ENDINGS)
_UP_TO = np.triu(np.ones((BINS, BINS)))


def votes(evidence: PeerEvidence, outlasting: Floats) -> Floats:
    """By how much the share of the voters that outlasted each bin exceeds the baseline's chance of it.

    Indexed by vote, job and bin. The baseline counts as one more voter, so a few peers move a vote little.
    """
    size, team = evidence.size_and_endings, evidence.team
    tallies = _tally(size, _size_weights(evidence)), _tally(team, _team_weights(evidence))
    ended, bounds = np.concatenate(tallies, axis=1)
    # Past its last bin, a lower bound is taken to go on as the baseline says.
    reaching = np.concatenate([np.ones((len(outlasting), 1)), outlasting[:, :-1]], axis=1)
    so_far = _cumulative(ended + bounds)
    total, gone = so_far[:, :, -1:], so_far - outlasting * _cumulative(bounds / reaching)
    return np.asarray((total * (1 - outlasting) - gone) / (total + 1))


def nearest_seen(peers: Peers) -> Floats:
    """The seconds between the job's submission and that of the nearest peer that has started."""
    return np.asarray(np.where(peers.seconds > 0, peers.apart, FAR_APART).min(axis=1, keepdims=True))


def _size_weights(evidence: PeerEvidence) -> Floats:
    peers = evidence.size_and_endings
    unlike, apart, seen = np.abs(peers.rhythm - evidence.rhythm), peers.apart, peers.seconds > 0
    overall, latest = unlike.mean(axis=0), np.zeros(apart.shape)
    latest[:, -ENDINGS:] = _BY_ENDING
    off_the_hour = np.abs(apart - DAY * np.rint(apart / DAY))
    weights = [
        np.exp(-unlike[0]),
        2 * np.exp(-1.5 * overall),
        2 * np.exp(-2 * unlike[2:].mean(axis=0)),
        _closest(seen * np.exp(-2 * overall)),
        _closest(seen * np.exp(-4 * unlike[:3].mean(axis=0)) / np.sqrt(1 + apart / (10 * MINUTE))),
        (apart > DAY / 2) * np.exp(-off_the_hour / HOUR),
        np.exp(-np.clip((apart - nearest_seen(peers)) / (10 * MINUTE), 0, 30)),
        # A pipeline submits a job one run time after the last.
        peers.exact * 2 / (1 + np.abs(apart - peers.seconds) / (2 * MINUTE)),
        3 / (1 + peers.ago / (5 * MINUTE)),
        ~peers.exact / 2,
        (apart > DAY) / 2,
        latest,
    ]
    return np.asarray(np.array(weights) * seen)


def _team_weights(evidence: PeerEvidence) -> Floats:
    peers = evidence.team
    unlike = np.abs(peers.rhythm - evidence.rhythm).mean(axis=0)
    weights = [2 * np.exp(-1.5 * unlike), 1 / (1 + peers.apart / (30 * MINUTE))]
    return np.asarray(np.array(weights) * (peers.seconds > 0))


def _closest(weights: Floats) -> Floats:
    return np.asarray(CLOSEST_WORTH * weights / (weights.sum(axis=1, keepdims=True) + 1e-30))


def _tally(peers: Peers, weights: Floats) -> Floats:
    """For each vote, job and bin, the weight that ended there, and then the weight last seen there."""
    kinds, count, _ = weights.shape
    size = kinds * count * BINS
    places = np.arange(0, size, BINS).reshape(kinds, count, 1) + (
        BIN_OF_CELL[cell(peers.seconds)] + size * ~peers.exact
    )
    return np.bincount(places.ravel(), weights.ravel(), 2 * size).reshape(2, kinds, count, BINS)


def _cumulative(by_bin: Floats) -> Floats:
    """As `cumsum` over the bins, which is several times slower on so short an axis."""
    return np.asarray(by_bin.reshape(-1, BINS) @ _UP_TO).reshape(by_bin.shape)
