"""An installation's own tables as a case: the period to replay, and what was under way when it began."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.domain.errors import InputError
from gpuplan.domain.units import DAY, WEEK, Instant, iso
from gpuplan.history.jobs import TIME, to_instants
from gpuplan.replay.case import Case
from gpuplan.replay.tidying import counted, tidy

LONGEST_DEFAULT = 4 * WEEK
# Any further beyond the jobs, and empty days would make the cluster look idle.
LONGEST_OVERHANG = DAY


def case_of_history(
    settings: Settings,
    jobs: pd.DataFrame,
    demand: pd.DataFrame,
    start: Instant | None = None,
    end: Instant | None = None,
) -> Case:
    """By default the later half of the history, four weeks at most. The rest is there to learn from."""
    demand = demand[demand["service"].isin([service.name for service in settings.services])]
    start, end = _period(settings, jobs, demand, start, end)
    learned = max(start - to_instants(jobs["submitted"]).min(), 0) / DAY
    period = f"Replayed from {iso(start)} to {iso(end)}, with {learned:.1f} days before it to learn from."
    if end - start < DAY:
        period += " Under a day is too little to judge a cluster by."
    case = _carry_over(tidy(Case(settings, start, end, jobs, demand, (period,))))
    return _keep_unknown_peaks(replace(case, notes=(*case.notes, *_demand_gaps(case))))


def without_starts(jobs: pd.DataFrame) -> pd.DataFrame:
    """For a synthetic history, whose starts are no evidence of how faithful the simulator is."""
    return jobs.assign(started=pd.Series(pd.NaT, jobs.index, TIME))


def _period(
    settings: Settings, jobs: pd.DataFrame, demand: pd.DataFrame, start: Instant | None, end: Instant | None
) -> tuple[Instant, Instant]:
    submitted, sampled = to_instants(jobs["submitted"]), to_instants(demand["time"])
    first, last = float(submitted.min()), float(submitted.max())
    recorded = f"The history's jobs were submitted from {iso(first)} to {iso(last)}."
    if start is not None and start > last:
        raise InputError(f"--from is after the last job. {recorded}")
    if end is not None and end <= first:
        raise InputError(f"--until is not after the first job. {recorded}")
    if start is not None and end is not None and end <= start:
        raise InputError("--until must be after --from.")
    if start is not None and start < first - LONGEST_OVERHANG:
        raise InputError(
            f"--from is over a day before the first job. {recorded} Give a later time, or leave it out."
        )
    if end is not None and end > last + LONGEST_OVERHANG:
        raise InputError(
            f"--until is over a day after the last job. {recorded} Give an earlier time, or leave it out."
        )
    history_ends = settings.step_start(last) + settings.step_seconds
    # Prefer the days that have both jobs and demand.
    both_from, both_until = max(first, sampled.min()), min(last, sampled.max())
    if len(sampled) and max(both_from, start or both_from) < min(both_until, end or both_until):
        first, last = both_from, both_until
    if end is None:
        end = settings.step_start(last) + settings.step_seconds
    if start is None:
        busy_until = min(end, history_ends)
        middle = (first + min(busy_until, last)) / 2
        start = settings.step_start(max(middle, busy_until - LONGEST_DEFAULT))
    return float(start), float(end)


def _carry_over(case: Case) -> Case:
    earlier = case.runs[to_instants(case.runs["submitted"]) < case.start]
    started = to_instants(earlier["started"])
    unfinished = started + earlier["run_seconds"] > case.start
    if unfinished.any():
        running = int((started[unfinished] <= case.start).sum())
        note = (
            f"It begins as the cluster really stood, with {counted(running)} running and "
            f"{unfinished.sum() - running:,} waiting. Their work counts, and their waits do not."
        )
    elif started.isna().any():
        note = "It begins with no job running, as the history has no start times. Early waits are too short."
    else:
        return case
    return replace(case, carried=frozenset(earlier["id"][unfinished]), notes=(*case.notes, note))


def _demand_gaps(case: Case) -> Iterator[str]:
    for name, times in to_instants(case.demand["time"]).groupby(case.demand["service"]):
        if case.start < times.min() < case.end:
            yield f"The demand for {name} begins at {iso(times.min())}. Until then it counts as none."
        if case.start <= times.max() < case.end - DAY:
            yield f"The demand for {name} ends at {iso(times.max())}. Its last sample holds from then on."


def _keep_unknown_peaks(case: Case) -> Case:
    """Nothing may be lent by a service whose demand in the period is unknown, or lending would look free."""
    times = to_instants(case.demand["time"])
    known = set(case.demand["service"][times.between(case.start - DAY, case.end, "left")])
    services = case.settings.services
    kept = tuple(s if s.name in known else s.model_copy(update={"min_gpus": s.max_gpus}) for s in services)
    notes = [
        f"No demand is imported for {s.name} in this period, so it keeps its peak of {s.max_gpus} GPUs."
        for s in services
        if s.name not in known
    ]
    return replace(
        case,
        settings=case.settings.model_copy(update={"services": kept}),
        demand=case.demand[case.demand["service"].isin(known)],
        notes=(*case.notes, *notes),
    )
