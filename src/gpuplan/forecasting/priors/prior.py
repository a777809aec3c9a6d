"""What to expect of a job before any history."""

from dataclasses import dataclass

from gpuplan.domain.units import HOUR
from gpuplan.domain.workloads import JobKind, Submission
from gpuplan.forecasting.priors.description import Description

# Users ask for a few times what they need.
SHARE_OF_LIMIT_USED = 0.3
LONGEST_GUESS = 12 * HOUR


@dataclass(frozen=True, slots=True)
class Prior:
    """`spread` is the standard deviation of the natural log of the run time.

    `arithmetic` names the kind whose formula gave the median, if the job said enough for one.
    """

    median_seconds: float
    spread: float
    arithmetic: JobKind | None = None


def prior_of(job: Submission, description: Description) -> Prior:
    if job.limit_seconds:
        return Prior(min(SHARE_OF_LIMIT_USED * job.limit_seconds, LONGEST_GUESS), spread=2.0)
    return Prior(HOUR, spread=2.5)
