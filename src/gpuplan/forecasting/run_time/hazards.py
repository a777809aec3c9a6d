"""Curves as hazards: cell `k` holds minus the log of the chance of getting from knot `k - 1` to knot `k`."""

import numpy as np

from gpuplan.domain.survival import KNOT_SECONDS, KNOTS_PER_DOUBLING
from gpuplan.domain.units import Floats, Ints

CELLS = len(KNOT_SECONDS)

# The booster scales the hazard of each bin. A bin is one doubling, but for the first and the last.
BIN_STARTS = np.array([0, *range(4 * KNOTS_PER_DOUBLING + 1, 21 * KNOTS_PER_DOUBLING, KNOTS_PER_DOUBLING)])
BINS = len(BIN_STARTS)
BIN_OF_CELL = np.searchsorted(BIN_STARTS, np.arange(CELLS), side="right") - 1

# Between these no run time is impossible, and no curve underflows to zero.
LEAST_HAZARD, MOST_HAZARD = 1e-7, 5.0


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
    return np.add.reduceat(cells, BIN_STARTS, axis=-1)


def chances(hazards: Floats, limit_seconds: Floats) -> Floats:
    """The chance of outlasting each knot, for jobs that are stopped at their limits."""
    return np.asarray(np.exp(-hazards.cumsum(axis=1)) * (limit_seconds[:, None] >= KNOT_SECONDS))
