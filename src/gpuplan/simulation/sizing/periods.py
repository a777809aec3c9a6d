"""Cutting a case into periods, each of which is replayed on its own."""

from dataclasses import replace
from itertools import pairwise

import pandas as pd

from gpuplan.ingest.jobs import to_instants, to_times
from gpuplan.model.errors import InputError
from gpuplan.model.units import Instant, iso
from gpuplan.simulation.case import Case
from gpuplan.simulation.sizing.backlog import with_unlimited_gpus


def split(case: Case, count: int) -> list[Case]:
    """Cut a case into periods of equal length, to within a step.

    Each later period takes over the jobs that were really running or waiting at its start. Their work counts,
    and their waits do not. The forecasters learn from all that comes before the period.
    """
    if count == 1:
        return [case]
    length = (case.end - case.start) / count
    if length < case.settings.step_seconds:
        raise InputError(f"--periods: {count} would each be shorter than a step. Give fewer.")
    cuts = [case.settings.step_start(case.start + length * number) for number in range(1, count)]
    started = _start_instants(case)
    periods = [_period(case, start, end, started) for start, end in pairwise([case.start, *cuts, case.end])]
    if empty := next((period for period in periods if period.judged.empty), None):
        raise InputError(
            f"--periods: no job that ran was submitted from {iso(empty.start)} to {iso(empty.end)}. "
            "Give fewer periods, or another --from or --until."
        )
    return periods


def _start_instants(case: Case) -> "pd.Series[float]":
    """By id. A job with no recorded start is taken to have begun as soon as its limits allowed."""
    recorded = to_instants(case.arrivals.set_index("id")["started"])
    if recorded.notna().all():
        return recorded
    return recorded.fillna(
        {attempt.job.id: attempt.started for attempt in with_unlimited_gpus(case).attempts}
    )


def _period(case: Case, start: Instant, end: Instant, started: "pd.Series[float]") -> Case:
    """It takes over those of the case's jobs that were running or waiting at its start."""
    earlier = case.arrivals[to_instants(case.arrivals["submitted"]) < start]
    ends = started[earlier["id"]].to_numpy() + earlier["run_seconds"]
    carried = frozenset(earlier["id"][ends > start])
    ids = case.jobs["id"]
    starts = case.jobs["started"].fillna(to_times(ids.map(started).where(ids.isin(carried))))
    return replace(case, start=start, end=end, jobs=case.jobs.assign(started=starts), carried=carried)
