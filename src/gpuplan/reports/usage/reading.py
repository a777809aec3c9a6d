"""Reading a period's history from the database, for the report and for the month's running totals."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import get_args

import pandas as pd
from sqlalchemy import Engine

from gpuplan.config.settings import Settings
from gpuplan.ingest.jobs import UNFINISHED, job_table, start_instants, to_instants
from gpuplan.ingest.utilization import UTILIZATION_COLUMNS
from gpuplan.model.errors import InputError
from gpuplan.model.jobs import Attempt
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import DAY, WEEK, Instant, iso
from gpuplan.reports.usage.inputs import ReportData
from gpuplan.reports.usage.loans import lent_now
from gpuplan.reports.usage.months import month_bounds, month_of
from gpuplan.reports.usage.usage_table import LONGEST_SAMPLE
from gpuplan.simulation.synthetic.demand import synthetic_holdings
from gpuplan.storage.control import longest_silence, read_control, read_interventions
from gpuplan.storage.history import History, Origin
from gpuplan.storage.imports import covered_by_imports
from gpuplan.storage.journal import Journal
from gpuplan.storage.pod_memory import PodMemory
from gpuplan.storage.state_folder import OperatingMode
from gpuplan.storage.utilization import Utilization

PAST = 4 * WEEK


def read_history(
    settings: Settings, engine: Engine, first: Instant | None, last: Instant | None, zone: str, now: Instant
) -> ReportData:
    """All that the report needs. A period that is left open reaches as far as the history does."""
    origin, journal = _origin(settings, engine), Journal(engine)
    history = History(engine, origin, settings.services)
    jobs, demand, loans = history.jobs(), history.demand(), {}
    if _is_configured(settings, origin) and (cycle := last_cycle(journal)):
        mode, snapshot = cycle
        jobs = _with_unfinished(jobs, snapshot, journal)
        if now - snapshot.time <= longest_silence(settings):
            loans = lent_now(journal, settings, snapshot, mode)
    began = start_instants(jobs)
    samples = Utilization(engine, origin).read(None if first is None else first - PAST, last)
    sampled = (to_instants(table["time"]) for table in (demand, samples))
    control = read_control(engine, origin)
    times = pd.concat([began, began + jobs["run_seconds"], *sampled, control["since"], control["until"]])
    times = times.dropna().astype(float)
    if last is None:
        last = times.max() if len(times) and times.max() > (first or times.min()) else now
    end = float(min(last, now))
    start = first if first is not None else float(times.min() if times.min() < end else end - DAY)
    if start >= end:
        raise InputError(f"The period starts at {iso(start)}, not before {iso(end)}. Give an earlier start.")
    held = _holdings(settings, history, demand, 0)
    data = ReportData(settings, start, end, zone, jobs, demand, held, samples, origin == "synthetic")
    data = _with_coverage(data, engine)
    return replace(data, control=control, loans=loans, interventions=read_interventions(engine))


def read_month(
    settings: Settings, history: History, snapshot: Snapshot, now: Instant, with_past: bool = False
) -> ReportData:
    """The billing month so far, without utilization samples. Only a replay needs the past before it."""
    zone = settings.billing.time_zone
    start, _ = month_bounds(month_of(now, zone), zone)
    since = 0 if with_past else start - LONGEST_SAMPLE
    stored = history.jobs() if with_past else history.jobs_run_since(start)
    jobs = _with_unfinished(stored, snapshot, Journal(history.engine))
    demand, control = history.demand(since), read_control(history.engine, history.origin, since)
    held, samples = _holdings(settings, history, demand, since), pd.DataFrame(columns=[*UTILIZATION_COLUMNS])
    end, synthetic = max(now, start + 1), history.origin == "synthetic"
    samples = samples.astype(UTILIZATION_COLUMNS)
    data = ReportData(settings, start, end, zone, jobs, demand, held, samples, synthetic, control=control)
    data = _with_coverage(data, history.engine)
    return replace(data, interventions=read_interventions(history.engine)) if with_past else data


def last_cycle(journal: Journal) -> tuple[OperatingMode, Snapshot] | None:
    """The mode and the snapshot of the newest cycle. If it ran in both modes, the mode is apply."""
    cycles = [
        (mode, state.context.snapshot)
        for mode in get_args(OperatingMode)
        if (state := journal.last_cycle(mode))
    ]
    return max(cycles, key=lambda cycle: cycle[1].time, default=None)


def _origin(settings: Settings, engine: Engine) -> Origin:
    real, simulated = History(engine, "real", settings.services), History(engine, "synthetic")
    is_real = settings.managers or real.has_jobs() or real.has_demand() or real.has_utilization()
    return "synthetic" if not is_real and (simulated.has_jobs() or simulated.has_demand()) else "real"


def _is_configured(settings: Settings, origin: Origin) -> bool:
    """The journal is of the configured cluster, which is the simulated one beside an imported history."""
    return (origin == "real") == bool(settings.managers)


def _with_coverage(data: ReportData, engine: Engine) -> ReportData:
    marks = Journal(engine).get("marks") or {}
    return replace(data, imported=covered_by_imports(engine), accounting_until=marks.get("slurm"))


def _after_resizes(running: Iterable[Attempt], jobs: pd.DataFrame) -> Iterator[Attempt]:
    """Slurm shows a resized job as one run, but its accounting has ended an attempt at each resize."""
    resized = jobs[jobs["ended_by_resize"].fillna(False).astype(bool)]
    ends = start_instants(resized) + resized["run_seconds"]
    last = {
        job: (end, number)
        for end, job, number in sorted(zip(ends, resized["id"], resized["attempt"], strict=True))
    }
    for attempt in running:
        end, number = last.get(attempt.job.id, (-1, 0))
        yield replace(attempt, started=end, number=number + 1) if end >= attempt.started else attempt


def _with_unfinished(jobs: pd.DataFrame, latest: Snapshot, journal: Journal) -> pd.DataFrame:
    """Add the live jobs. They count up to the last observation, unless the history knows more of them."""
    pods = PodMemory(journal)
    live = pods.completed((a for a in latest.running if not a.terminating), latest.time)
    attempts = [*_after_resizes(live, jobs), *pods.interrupted(latest.waiting)]
    running = job_table(attempts, latest.waiting, latest.time)
    is_open = jobs["outcome"].isin(UNFINISHED)
    unfinished = pd.concat([running, jobs[is_open]]).sort_values("run_seconds", ascending=False)
    known = pd.concat([jobs[~is_open], unfinished]).drop_duplicates(["id", "submitted", "attempt"])
    return known.sort_values(["submitted", "id", "attempt"], ignore_index=True)


def _holdings(settings: Settings, history: History, demand: pd.DataFrame, since: Instant) -> pd.DataFrame:
    """On the simulated cluster they are synthetic, up to the first step that gpuplan watched."""
    holdings = Journal(history.engine).holdings(since if history.origin == "real" else 0)
    if not _is_configured(settings, history.origin):
        holdings = holdings.iloc[:0]
    if history.origin == "real" or (past := synthetic_holdings(settings, demand)).empty:
        return holdings
    if holdings.empty:
        return past
    return pd.concat([past[past["time"] < holdings["time"].min()], holdings], ignore_index=True)
