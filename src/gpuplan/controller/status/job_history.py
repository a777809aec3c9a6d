"""What a job's page shows beyond `gpuplan explain`: its run-time forecast, and each of its attempts."""

from dataclasses import dataclass

from gpuplan.controller.status.source import StatusSource
from gpuplan.controller.status.views import JobView
from gpuplan.ingest.jobs import UNFINISHED
from gpuplan.model.units import Instant


@dataclass(frozen=True, slots=True)
class AttemptView:
    """One run of a job. `ended` is None while it runs, or if its end is not on record."""

    started: Instant
    ended: Instant | None
    gpus: int
    outcome: str


def read_run_time(source: StatusSource, job: JobView) -> tuple[int, ...] | None:
    """The P10, median and P90 of a live job's run time, in seconds, if the last cycle planned it."""
    return None if job.state == "ended" else source.state.context.run_times.get(job.id)


def read_attempts(source: StatusSource, job: JobView) -> list[AttemptView]:
    """The job's attempts, in order. Only the last cycle knows of the one that runs."""
    attempts = []
    for row in source.history.attempts(job.id, job.submitted):
        if row.started is None:
            continue
        if row.outcome not in UNFINISHED:
            attempts.append(
                AttemptView(row.started, row.started + (row.run_seconds or 0), row.gpus, row.outcome)
            )
        elif job.state == "ended":
            attempts.append(AttemptView(row.started, None, row.gpus, "unknown"))
    if job.state != "ended" and job.started is not None:
        attempts.append(AttemptView(job.started, None, job.gpus, job.state))
    return attempts
