"""What a sweep assumes beyond the recorded workload, and reading that from the command's flags."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

from gpuplan.ingest.jobs import job_specs
from gpuplan.model.errors import InputError
from gpuplan.model.units import DAY, HOUR, MINUTE
from gpuplan.simulation.case import Case
from gpuplan.simulation.flags import parse_duration
from gpuplan.simulation.incidents import YEAR, RandomFailures
from gpuplan.simulation.sizing.growth import Growth

MOST_GROWTH = 10
MOST_FAILURES_A_YEAR = 100
# The mean of the InfiniteHBD trace: see `read_failures`.
DEFAULT_REPAIR_HOURS = 133.0


@dataclass(frozen=True, slots=True)
class Checkpoints:
    """What a stop would cost a job that is made checkpointable: one interval's work, and a restart.

    Writing a checkpoint is taken to cost nothing. A job that is checkpointable already keeps its figures.
    """

    interval_minutes: float = 30.0
    restart_minutes: float = 5.0

    def applied_to(self, case: Case) -> Case:
        """The case with every job checkpointable."""
        jobs = case.jobs.copy()
        new = jobs["id"].isin(unstoppable(case))
        jobs.loc[new, "checkpointable"] = True
        jobs.loc[new, "checkpoint_interval_seconds"] = self.interval_minutes * MINUTE
        jobs.loc[new, "restart_seconds"] = self.restart_minutes * MINUTE
        return replace(case, jobs=jobs)


def unstoppable(case: Case) -> list[str]:
    """The jobs to replay that are not checkpointable, by their own word or their queue's."""
    return [job.id for job in job_specs(case.arrivals) if not case.settings.may_stop(job)]


@dataclass(frozen=True, slots=True)
class Assumptions:
    """Growth and failures hold for every policy. `checkpoints` is for the trials that ask what they add."""

    growth: Growth = Growth()  # noqa: RUF009 (It is frozen.)
    failures: RandomFailures | None = None
    checkpoints: Checkpoints | None = None


AS_RECORDED = Assumptions()


def read_growth(jobs: str | None, demand: str | None) -> Growth:
    return Growth(_multiple("--job-growth", jobs), _multiple("--demand-growth", demand))


def read_failures(rate: float | None, repair: str | None, seed: int | None) -> RandomFailures | None:
    """The failures that `--failure-rate`, `--repair-time` and `--seed` ask for.

    The default repair time comes from the InfiniteHBD trace (`stepfun-ai/InfiniteHBD-Trace`, Apache-2.0),
    which records 584 faults among 400 GPU servers over 348 days. Faults that overlap on one server count
    once, which leaves 582 outages. A node failed 1.56 times in a year of being up. A repair took 133 h on
    average and 20 h at the median. The mean is used, as it gives the true share of time spent down, 2.3%.
    """
    if rate is None:
        if repair is not None or seed is not None:
            flag = "--seed" if repair is None else "--repair-time"
            raise InputError(f"{flag}: no node fails without --failure-rate. Give that too, such as 1.6.")
        return None
    if not 0 <= rate <= MOST_FAILURES_A_YEAR:
        raise InputError(
            f"--failure-rate: give the failures of one node in a year, from 0 to {MOST_FAILURES_A_YEAR}."
        )
    hours = DEFAULT_REPAIR_HOURS if repair is None else _duration("--repair-time", repair, YEAR) / HOUR
    return RandomFailures(rate, hours, seed or 0) if rate else None


def read_checkpoints(wanted: bool, interval: str | None, restart: str | None) -> Checkpoints | None:
    given = {
        "interval_minutes": ("--checkpoint-interval", interval),
        "restart_minutes": ("--restart-time", restart),
    }
    minutes = {}
    for name, (flag, text) in given.items():
        if text is not None and not wanted:
            raise InputError(f"{flag}: has no effect with --no-checkpointing. Leave one of them out.")
        if text is not None:
            minutes[name] = _duration(flag, text, DAY) / MINUTE
    return Checkpoints(**minutes) if wanted else None


def _duration(flag: str, text: str, most: float) -> float:
    if (seconds := parse_duration(flag, text)) > most:
        raise InputError(f"{flag}: '{text}' is too long. Give at most {most / DAY:g}d.")
    return seconds


def _multiple(flag: str, text: str | None) -> float:
    """The unit is required, as a bare 2 could mean twice as much or 2% more."""
    if text is None:
        return 1.0
    written, multiple = text.strip().lower(), math.nan
    with suppress(ValueError):
        if written.endswith(("%", "x")):
            multiple = 1 + float(written[:-1]) / 100 if written.endswith("%") else float(written[:-1])
    if not 1 <= multiple <= MOST_GROWTH:
        raise InputError(
            f"{flag}: '{text}' is not a growth of 0% to {MOST_GROWTH - 1:.0%}, or 1x to {MOST_GROWTH}x. "
            "For half as much again, write 50% or 1.5x."
        )
    return round(multiple, 12)
