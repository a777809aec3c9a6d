"""What the booster's scores mean: each shifts the log odds that a job outlasts one bin of its run time.

Scoring the odds at each time, and not the hazard, keeps an error in an early bin out of all the later ones.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import convolve1d

from gpuplan.forecast.run_time.baseline import BIN_ENDS, BINS, CELLS
from gpuplan.model.units import Floats

# The booster is asked only where the baseline gives each outcome at least this chance.
LEAST_DOUBT = 0.05
# No correction takes a hazard below this share of the baseline's, so the curve always falls.
LEAST_SHARE = 0.1

# Scores are drawn a little toward their neighbours, since each step between them distorts a hazard.
_TO_CELLS = np.array(
    [np.interp(np.arange(CELLS), BIN_ENDS, row) for row in convolve1d(np.eye(BINS), [0.1, 0.8, 0.1])]
)


def in_doubt(hazards: Floats) -> NDArray[np.bool_]:
    """For each job and bin, whether the job may well end by the bin's end, and may well outlast it."""
    outlasting = np.exp(-hazards.cumsum(axis=1)[:, BIN_ENDS])
    return np.asarray(np.abs(outlasting - 0.5) < 0.5 - LEAST_DOUBT)


def log_odds(cumulative_hazards: Floats) -> Floats:
    """Of outlasting the time by which the hazards add up to this."""
    return np.asarray(-cumulative_hazards - np.log(-np.expm1(-cumulative_hazards)))


def corrected(hazards: Floats, scores: Floats, asked: NDArray[np.bool_], shares: Floats) -> Floats:
    """The hazards of a mixture of each job's baseline curve and, for its share, the booster's curve.

    So a long run keeps at least `1 - share` of its chance, however sure the booster is of a short one. Beyond
    the bins that were `asked` about, the nearest score holds, which leaves the far tail's hazard as it was.
    """
    first, last = asked.argmax(axis=1), BINS - 1 - asked[:, ::-1].argmax(axis=1)
    nearest = np.minimum(np.maximum(np.arange(BINS), first[:, None]), last[:, None])
    odds = np.exp(scores[np.arange(len(scores))[:, None], nearest] @ _TO_CELLS)
    outlasting = np.exp(-hazards.cumsum(axis=1))
    gain = np.log1p(shares[:, None] * (odds / (1 + outlasting * (odds - 1)) - 1))
    gain[:, 1:] = gain[:, 1:] - gain[:, :-1]
    return np.asarray(np.maximum(hazards - gain, LEAST_SHARE * hazards))
