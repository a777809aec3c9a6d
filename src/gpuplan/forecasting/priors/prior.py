"""What to expect of a job before any history."""

from dataclasses import dataclass

from gpuplan.domain.survival import KNOT_SECONDS
from gpuplan.domain.units import HOUR
from gpuplan.domain.workloads import JobKind, Submission
from gpuplan.forecasting.priors.batch_inference import batch_inference_seconds
from gpuplan.forecasting.priors.description import Description
from gpuplan.forecasting.priors.quantization import quantization_seconds
from gpuplan.forecasting.priors.training import training_seconds

START_UP_SECONDS = 30.0
ARITHMETIC_SPREAD = 1.0
# Users ask for a few times what they need, and a very long limit is usually just the queue's default.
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
    """From arithmetic if it can be, or else from the time limit, or else from nothing."""
    for kind, seconds in working_seconds(description, job.gpus).items():
        if seconds and seconds < KNOT_SECONDS[-1] and job.kind in (kind, None):
            return Prior(START_UP_SECONDS + seconds, ARITHMETIC_SPREAD, arithmetic=kind)
    if job.limit_seconds and job.limit_seconds > 0:
        return Prior(min(SHARE_OF_LIMIT_USED * job.limit_seconds, LONGEST_GUESS), spread=2.0)
    return Prior(HOUR, spread=2.5)


def working_seconds(job: Description, gpus: int) -> dict[JobKind, float | None]:
    """By each kind's formula, without start-up. None where the job says too little for it."""
    return {
        "quantization": quantization_seconds(job),
        "batch_inference": batch_inference_seconds(job, gpus),
        "training": training_seconds(job, gpus),
    }
