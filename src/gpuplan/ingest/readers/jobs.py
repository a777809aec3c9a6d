"""Reading a sheet as the job table, and validating it.

A job table has one row for each attempt of a job. It needs a time, a size and a run time, such as
`submitted`, `gpus` and `run_seconds`. Jobs without GPUs, jobs cancelled before they started and repeated rows
are left out. If joined exports have one attempt as waiting, running and ended, its last state counts.
"""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import Any, get_args

import pandas as pd
from pandera.errors import SchemaErrors
from pandera.pandas import Check, Column, DataFrameSchema

from gpuplan.config.cluster import NodeGroup
from gpuplan.ingest.export import Correction, Export
from gpuplan.ingest.jobs import JOB_COLUMNS, LONGEST_SECONDS, MOST_GPUS, TIME, UNFINISHED, to_instants
from gpuplan.ingest.readers import job_columns
from gpuplan.ingest.readers.job_columns import DESCRIBING_NUMBERS, INPUTS, JOB_NAMES, usual_name
from gpuplan.ingest.readers.job_runs import read_runs
from gpuplan.ingest.readers.job_sizes import read_sizes
from gpuplan.ingest.readers.mapping import confirm
from gpuplan.ingest.readers.repeats import pasted_twice
from gpuplan.ingest.readers.traces import recognise_trace
from gpuplan.ingest.sheets import values
from gpuplan.ingest.sheets.sheet import Sheet, column_name, letters_of
from gpuplan.ingest.sheets.times import join_date, parse_times
from gpuplan.model.jobs import JobKind, ManagerName, Outcome

JOB_DEFAULTS = {"attempt": 0, "outcome": "completed", "priority": 1.0, "team": ""}

_RECENT = Check(lambda times: times.dt.year.between(1970, 2200), error="must lie between 1970 and 2200")
_SECONDS = Check.in_range(0, LONGEST_SECONDS, error="must be from 0 to ten years")
_POSITIVE = Check.gt(0, error="must be above 0")
_NOT_NEGATIVE = Check.ge(0, error="must be 0 or more")


def jobs_export(sheet: Sheet, what: str = "a job table", nodes: Sequence[NodeGroup] = ()) -> Export:
    """Read the jobs in order of submission. Those submitted together keep the file's order.

    The configured `nodes` turn a size in nodes into GPUs.
    """
    what = recognise_trace(sheet) or what
    job_columns.name_columns(sheet)
    _join_dates(sheet)
    _confirm_mappings(sheet, what)
    read = read_runs(sheet)
    read |= read_sizes(sheet, read["run_seconds"], nodes)
    columns = dict.fromkeys(column for column in (*JOB_COLUMNS, *sheet.cells.columns) if column not in INPUTS)
    jobs = pd.DataFrame({name: read[name] if name in read else _column(sheet, name) for name in columns})
    jobs = jobs.fillna(JOB_DEFAULTS)
    jobs = sheet.leave_out(jobs, jobs["gpus"] == 0, "jobs without GPUs")
    if "id" not in sheet.cells:
        jobs = _without_overlap(sheet, jobs)
        jobs["id"] = _derived_ids(sheet, jobs)
    jobs = sheet.leave_out(jobs, _are_outdated(sheet, jobs), "earlier states of a job")
    has_starts = {"started", "wait"} & set(sheet.cells)
    never_ran = ~(jobs["run_seconds"] > 0) if has_starts else jobs["run_seconds"].isna()
    unstarted = never_ran & jobs["started"].isna() & jobs["submitted"].notna()
    unstarted &= (jobs["outcome"] == "cancelled") & ~jobs.index.isin({line for line, _ in sheet.faults})
    cancelled = jobs[unstarted].dropna(subset="id")
    withdrawn = list(zip(cancelled["id"], to_instants(cancelled["submitted"]), strict=True))
    jobs = sheet.leave_out(jobs, unstarted, "jobs cancelled before they started")
    _check_jobs(sheet, jobs)
    jobs = sheet.good(jobs)
    jobs = sheet.leave_out(jobs, jobs.duplicated(["id", "attempt"]), "repeated rows")
    jobs["run_seconds"] = jobs["run_seconds"].mask(jobs["outcome"] == "waiting")
    table = jobs.astype(JOB_COLUMNS).sort_values("submitted", kind="stable", ignore_index=True)
    derived = [column for column in ("started", "gpus", "gpus_per_node") if table[column].notna().any()]
    stated = [column for column in columns if column in sheet.cells or column in derived]
    return replace(sheet.export("jobs", what, table, stated), withdrawn=withdrawn)


def _confirm_mappings(sheet: Sheet, what: str) -> None:
    # No table needs a wait or nodes, so a slip would lose them unnoticed. The new name must hold the old.
    usual = [
        column_name(theirs)
        for ours, theirs in sheet.options.columns.items()
        if (name := usual_name(column_name(theirs)))
        and (name not in ("wait", "nodes") or column_name(theirs) in ours)
    ]
    confirm(sheet, what, {*JOB_NAMES, job_columns.gpu_time_column(sheet) or ""}, usual)


def _without_overlap(sheet: Sheet, jobs: pd.DataFrame) -> pd.DataFrame:
    if (twice := pasted_twice(sheet.cells.loc[jobs.index], jobs["submitted"], may_be_sorted=True)).any():
        sheet.note(
            Correction(f"It repeats itself {sheet.in_rows(twice)}, as joined exports do. Each counts once.")
        )
    return sheet.leave_out(jobs, twice, "repeated rows")


def _are_outdated(sheet: Sheet, jobs: pd.DataFrame) -> "pd.Series[bool]":
    """Joined exports may have one attempt as waiting, as running and as ended. The last state counts."""
    stage = jobs["run_seconds"].where(jobs["outcome"] == "running", float("inf"))
    stage = stage.mask(jobs["outcome"] == "waiting", -1)[sheet.good(jobs).index]
    last = stage.groupby([jobs[column] for column in ("id", "attempt", "submitted")]).transform("max")
    return (stage < last).reindex(jobs.index, fill_value=False)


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


def _column(sheet: Sheet, column: str) -> "pd.Series[Any]":
    dtype = JOB_COLUMNS.get(column, "float64" if column in DESCRIBING_NUMBERS else None)
    if dtype is None:
        return values.description(sheet, column)
    if column not in sheet.cells:
        return pd.Series(index=sheet.cells.index, dtype="float64" if dtype.lower() == "int64" else dtype)
    if column in ("kind", "manager"):
        return values.keywords(sheet, column)
    if column in ("limit_seconds", "checkpoint_interval_seconds", "restart_seconds"):
        return values.durations(sheet, column)
    if dtype == "str":
        return values.names(sheet, column)
    if dtype == "boolean":
        return values.truths(sheet, column)
    return parse_times(sheet, column) if dtype == TIME else values.numbers(sheet, column)


def _derived_ids(sheet: Sheet, jobs: pd.DataFrame) -> "pd.Series[str]":
    """Ids for a table that has none. They are stored, so the recipe can never change.

    The same job gets the same id in every export. Rows that look alike, as a sweep's jobs do, are numbered.
    """
    facts = [to_instants(jobs["submitted"]), jobs["gpus"], jobs["team"], sheet.text("user")[jobs.index]]
    # Where a table can show a job that has not ended, its run time will differ in the next export.
    if not {"outcome", "ended"} & set(sheet.cells):
        facts.append(jobs["run_seconds"])
    rows = zip(*(fact.tolist() for fact in facts), strict=True)
    digests = [blake2b("\n".join(map(str, row)).encode(), digest_size=8).hexdigest() for row in rows]
    ids = pd.Series(digests, index=jobs.index, dtype="str")
    # Numbered as they started and ended, so that neither time nor the order of rows swaps two of them.
    stage = jobs["outcome"].map({"running": 1, "waiting": 2}).fillna(3 * jobs["run_seconds"].isna())
    order = jobs.assign(stage=stage).sort_values(["started", "stage", "run_seconds"], kind="stable").index
    twin = ids[order].groupby(ids[order]).cumcount()[ids.index]
    sheet.note("It has no ids, so each job is named after its time, size and owner.")
    if alike := int(sheet.cells.loc[jobs.index].duplicated().sum()):
        sheet.note(f"Rows that repeat another ({alike:,}) are kept as jobs of their own, submitted together.")
    return ids.mask(twin > 0, ids + "-" + twin.astype("str"))


def _whole(least: int) -> Check:
    def is_whole(values: "pd.Series[float]") -> "pd.Series[bool]":
        return values.between(least, MOST_GPUS) & (values % 1 == 0)

    return Check(is_whole, error=f"must be a whole number from {least} to {MOST_GPUS:,}")


def _one_of(*words: str) -> Check:
    return Check.isin(words, error=f"must be one of {', '.join(words)}")


# What makes a job table valid. Each check's error is the fix that the user reads.
JOBS = DataFrameSchema(
    {
        "id": Column(),
        "attempt": Column(checks=_whole(0)),
        "submitted": Column(checks=_RECENT),
        "started": Column(checks=_RECENT, nullable=True),
        "gpus": Column(checks=_whole(1)),
        "run_seconds": Column(checks=_SECONDS, nullable=True),
        "outcome": Column(checks=_one_of(*get_args(Outcome), *UNFINISHED)),
        "kind": Column(checks=_one_of(*get_args(JobKind)), nullable=True),
        "priority": Column(checks=_POSITIVE),
        "limit_seconds": Column(checks=[_POSITIVE, _SECONDS], nullable=True),
        "max_gpus": Column(checks=_whole(1), nullable=True),
        "gpus_per_node": Column(checks=_whole(1), nullable=True),
        "manager": Column(checks=_one_of(*get_args(ManagerName)), nullable=True),
        "gpu_memory_gb": Column(checks=_NOT_NEGATIVE, nullable=True),
        "cpus": Column(checks=_NOT_NEGATIVE, nullable=True),
        "memory_gb": Column(checks=_NOT_NEGATIVE, nullable=True),
        "earliest": Column(checks=_RECENT, nullable=True),
        "deadline": Column(checks=_RECENT, nullable=True),
        "checkpoint_interval_seconds": Column(checks=_SECONDS, nullable=True),
        "restart_seconds": Column(checks=_SECONDS, nullable=True),
    }
)


def _check_jobs(sheet: Sheet, jobs: pd.DataFrame) -> None:
    try:
        JOBS.validate(jobs, lazy=True)
    except SchemaErrors as errors:
        for (column, check), cases in errors.failure_cases.groupby(["column", "check"]):
            fix = "needs a value" if check == "not_nullable" else str(check)
            sheet.reject(str(column), pd.Series(True, index=cases["index"].astype("int64")), fix)
    waiting, seconds = jobs["outcome"] == "waiting", jobs["run_seconds"]
    sheet.reject("run_seconds", seconds.isna() & ~waiting, "needs a value unless outcome is waiting")
    sheet.reject("run_seconds", (seconds > 0) & waiting, "must be empty for a waiting job")
    sheet.reject("started", jobs["started"].notna() & waiting, "must be empty for a waiting job")
    sheet.reject("started", jobs["started"] < jobs["submitted"], "must not be before submitted")
    sheet.reject("max_gpus", jobs["max_gpus"] < jobs["gpus"], "must be at least gpus")
    # Rows that agree in everything are one fact, told twice. Rows that share only the key are a fault.
    key, fix = ["id", "attempt"], "remove one, or number the runs in a column named attempt"
    conflicts = jobs[jobs.duplicated(key, keep=False)].dropna(subset=key).drop_duplicates()
    first_lines: dict[Any, int] = {}
    for line, *identity in conflicts[key].itertuples():
        if (first := first_lines.setdefault(tuple(identity), line)) != line:
            fault = f"is also on {sheet.place} {first}, with other values; {fix}"
            sheet.faults.setdefault((line, "id"), fault)
