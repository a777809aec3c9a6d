"""From three quantiles to all: each level lies so many half-widths from the median, by lead."""

import numpy as np
from scipy.special import stdtrit

from gpuplan.domain.forecasts import QUANTILE_LEVELS
from gpuplan.domain.units import HOUR, Floats, Ints

ANCHORS = (0.1, 0.5, 0.9)
LEAD_EDGES = np.array([1, 3, 12, 48]) * HOUR
NARROWEST = 0.3
LARGEST_MULTIPLE = 5
# A level's own evidence weighs as much as the prior once this many periods should have passed it.
PRIOR_EXCEEDANCES = 5

_LEVELS = np.array(QUANTILE_LEVELS)
# Student's t with four degrees of freedom: surges are far commoner than a normal curve allows.
PRIOR: Floats = np.tile(stdtrit(4, _LEVELS) / stdtrit(4, ANCHORS[-1]), (len(LEAD_EDGES) + 1, 1))
PRIOR_ANCHORS = np.array([-1.4, 0, 1.4])


def all_levels(anchors: Floats, lead: Floats, tails: Floats) -> Floats:
    median, below, above = _half_widths(anchors)
    multiples = tails[np.searchsorted(LEAD_EDGES, lead)]
    return median[:, None] + multiples * np.where(multiples < 0, below[:, None], above[:, None])


def fit_tails(anchors: Floats, lead: Floats, outcomes: Floats, periods: Ints) -> Floats:
    """`anchors` must come from models that never saw these outcomes. `periods` tells repeated ones apart."""
    median, below, above = _half_widths(anchors)
    multiples = (outcomes - median) / np.where(outcomes < median, below, above)
    # One change of regime would otherwise stretch the tails for weeks, on top of the spread that it raised.
    multiples = np.clip(multiples, -LARGEST_MULTIPLE, LARGEST_MULTIPLE)
    band = np.searchsorted(LEAD_EDGES, lead)
    tails = PRIOR.copy()
    for row in np.unique(band):
        exceedances = len(np.unique(periods[band == row])) * np.minimum(_LEVELS, 1 - _LEVELS)
        trust = exceedances / (exceedances + PRIOR_EXCEEDANCES)
        tails[row] += trust * (np.quantile(multiples[band == row], _LEVELS) - PRIOR[row])
    return np.sort(tails, axis=1)


def _half_widths(anchors: Floats) -> tuple[Floats, Floats, Floats]:
    low, median, high = anchors.T
    return median, np.maximum(median - low, NARROWEST), np.maximum(high - median, NARROWEST)
