"""From a sheet to the job table."""

from dataclasses import replace
from typing import Any

import pandas as pd

from gpuplan.domain.units import MINUTE
from gpuplan.history import values
from gpuplan.history.export import Export
from gpuplan.history.jobs import JOB_COLUMNS, TIME, UNFINISHED, to_instants
from gpuplan.history.schemas import check_jobs
from gpuplan.history.series.clock import join_date
from gpuplan.history.sheet import Sheet, letters_of
from gpuplan.history.tables.job_columns import OUTCOMES, name_columns
from gpuplan.history.tables.job_ids import derived_ids
from gpuplan.history.tables.traces import recognise_trace

JOB_DEFAULTS = {"attempt": 0, "outcome": "completed", "priority": 1.0, "team": ""}
DESCRIBING_NUMBERS = (
    "params_b", "tokens", "seq_len", "batch_per_gpu", "lora_rank", "bits", "tokens_in", "tokens_out",
)  # fmt: skip


def jobs_export(sheet: Sheet, what: str = "a job table") -> Export:
    """In order of submission. Jobs submitted together keep the file's order."""
    what = recognise_trace(sheet) or what
    name_columns(sheet)
    _join_dates(sheet)
    runs = _runs(sheet)
    columns = dict.fromkeys(column for column in (*JOB_COLUMNS, *sheet.cells.columns) if column != "ended")
    jobs = pd.DataFrame({name: runs[name] if name in runs else _column(sheet, name) for name in columns})
    jobs = jobs.fillna(JOB_DEFAULTS)
    jobs = sheet.leave_out(jobs, jobs["gpus"] == 0, "jobs without GPUs")
    if "id" not in sheet.cells:
        jobs["id"] = derived_ids(sheet, jobs)
    never_ran = ~(jobs["run_seconds"] > 0) if "started" in sheet.cells else jobs["run_seconds"].isna()
    unstarted = never_ran & jobs["started"].isna() & jobs["submitted"].notna()
    unstarted &= (jobs["outcome"] == "cancelled") & ~jobs.index.isin({line for line, _ in sheet.faults})
    withdrawn = jobs[unstarted].dropna(subset="id")
    jobs = sheet.leave_out(jobs, unstarted, "jobs cancelled before they started")
    check_jobs(sheet, jobs)
    jobs = sheet.good(jobs)
    jobs = sheet.leave_out(jobs, jobs.duplicated(["id", "attempt"]), "repeated rows")
    jobs["run_seconds"] = jobs["run_seconds"].mask(jobs["outcome"] == "waiting")
    table = jobs.astype(JOB_COLUMNS).sort_values("submitted", kind="stable", ignore_index=True)
    export = sheet.export("jobs", what, table, [column for column in columns if column in sheet.cells])
    return replace(
        export, withdrawn=list(zip(withdrawn["id"], to_instants(withdrawn["submitted"]), strict=True))
    )


def _join_dates(sheet: Sheet) -> None:
    """`Start Time` may hold only the time of day, beside `Start Date` or `Date`. So may `Time`."""
    columns = {letters_of(column): column for column in sheet.cells.columns}
    joined = set()
    for column in {"submitted", "started", "ended"} & set(sheet.cells):
        own = letters_of(sheet.heading(column)).replace("time", "date")
        dates = columns.get(own, columns.get("date"))
        if dates and dates != column and join_date(sheet, column, dates):
            joined.add(dates)
    first = "submitted" if "submitted" in sheet.cells else "started"
    is_date = letters_of(sheet.heading(first)).endswith("date")
    if is_date and "time" in sheet.cells and join_date(sheet, "time", first):
        sheet.cells[first] = sheet.cells.pop("time")
    sheet.cells = sheet.cells.drop(columns=list(joined))


def _settle_run_time(
    sheet: Sheet, seconds: "pd.Series[float]", spans: "pd.Series[float]"
) -> "pd.Series[float]":
    """To PBS and LSF, a job's walltime is what it asked for."""
    heading, excess = sheet.heading("run_seconds"), (seconds - spans).dropna()
    if not (excess > MINUTE + 0.1 * spans[excess.index]).mean() > 0.5:
        return seconds
    if "run_seconds" in sheet.hints.columns or not letters_of(heading).startswith("wall"):
        sheet.note(f"{heading!r} is mostly longer than from start to end. Check that it is the run time.")
        return seconds
    sheet.note(f"{heading!r} is mostly longer than from start to end, so it is a limit and no run time.")
    if "limit_seconds" not in sheet.cells:
        sheet.rename("run_seconds", "limit_seconds")
    return spans


def _runs(sheet: Sheet) -> dict[str, "pd.Series[Any]"]:
    """The columns that tell when a job ran, each filled in from the others."""
    if "submitted" in sheet.cells:
        submitted = values.times(sheet, "submitted")
        started = values.times(sheet, "started", not_before=submitted)
    else:
        submitted = started = values.times(sheet, "started")
        sheet.note("It has no times of submission, so each job counts as submitted when it started.")
    ended = values.times(sheet, "ended", not_before=started.fillna(submitted))
    sheet.reject("ended", ended < started, "must not be before started")
    spans = (ended - started).dt.total_seconds()
    spans = spans.mask(spans < 0)
    seconds = _settle_run_time(sheet, values.durations(sheet, "run_seconds", spans), spans).fillna(spans)
    outcome = values.keywords(sheet, "outcome").str.replace(r"_by_.*|\+$", "", regex=True).replace(OUTCOMES)
    if {"started", "ended"} <= set(sheet.cells):
        unended = outcome.isna() & ended.isna()
        outcome = outcome.mask(unended & started.notna(), "running")
        outcome = outcome.mask(unended & started.isna() & ~(seconds > 0), "waiting")
    if (ageless := (outcome == "running") & seconds.isna()).any():
        latest = pd.concat([submitted, started, ended[~outcome.isin(UNFINISHED)]]).max()
        seconds = seconds.mask(ageless, (latest - started.fillna(submitted)).dt.total_seconds())
        sheet.note("A job that is still running has run until the file's last time.")
    return {"submitted": submitted, "started": started, "run_seconds": seconds, "outcome": outcome}


def _column(sheet: Sheet, column: str) -> "pd.Series[Any]":
    dtype = JOB_COLUMNS.get(column, "float64" if column in DESCRIBING_NUMBERS else None)
    if dtype is None:
        return values.description(sheet, column)
    if column not in sheet.cells:
        return pd.Series(index=sheet.cells.index, dtype="float64" if dtype.lower() == "int64" else dtype)
    if column in ("kind", "manager"):
        return values.keywords(sheet, column)
    if column == "limit_seconds":
        return values.durations(sheet, column)
    if dtype == "str":
        return values.names(sheet, column)
    if dtype == "boolean":
        return values.truths(sheet, column)
    return values.times(sheet, column) if dtype == TIME else values.numbers(sheet, column)
