"""How far from its arithmetic a job may run."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gpuplan.forecasting.estimating.work import Work
from gpuplan.forecasting.priors.prior import ARITHMETIC_SPREAD

LEVELS = (0.1, 0.5, 0.9)
# Published timings exist for these, and `benchmarks/run_time_priors.py` counts those within the factor.
MEASURED_METHODS = ("full", "lora", "qlora", "gptq", "awq")
MEASURED_FACTOR = 2.0
# For the rest, the 90th percentile of the planner's own log-logistic prior.
UNMEASURED_FACTOR = 9 ** (ARITHMETIC_SPREAD * math.sqrt(3) / math.pi)


class Range(NamedTuple):
    p10: float
    p50: float
    p90: float

    def times(self, factor: float) -> "Range":
        return Range(*(factor * value for value in self))


@dataclass(frozen=True, slots=True)
class Experience:
    """The history behind a correction. `team` is None if the peers are every team's."""

    origin: Literal["real", "synthetic"]
    peers: int
    team: str | None
    model: str | None


@dataclass(frozen=True, slots=True)
class Correction:
    """Factors on the arithmetic. One serves every size and type, so that noise cannot reorder them."""

    factors: Range
    experience: Experience | None = None


def without_history(work: Work) -> Correction:
    factor = MEASURED_FACTOR if work.method in MEASURED_METHODS else UNMEASURED_FACTOR
    return Correction(Range(1 / factor, 1.0, factor))
