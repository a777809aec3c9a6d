"""From a sheet to the job table."""

import difflib
from collections.abc import Collection

import pandas as pd

from gpuplan.domain.errors import InputError
from gpuplan.history import values
from gpuplan.history.export import Export
from gpuplan.history.jobs import JOB_COLUMNS, TIME
from gpuplan.history.schemas import check_jobs
from gpuplan.history.sheet import Sheet

REQUIRED_OF_JOBS = ("id", "submitted", "gpus", "run_seconds")
JOB_DEFAULTS = {"attempt": 0, "outcome": "completed", "priority": 1.0, "team": ""}
DESCRIBING_NUMBERS = (
    "params_b", "tokens", "seq_len", "batch_per_gpu", "lora_rank", "bits", "tokens_in", "tokens_out",
)  # fmt: skip


def jobs_export(sheet: Sheet) -> Export:
    _require(sheet, REQUIRED_OF_JOBS, "job")
    columns = dict.fromkeys([*JOB_COLUMNS, *sheet.cells])
    jobs = pd.DataFrame({column: _job_column(sheet, column) for column in columns}).fillna(JOB_DEFAULTS)
    check_jobs(sheet, jobs)
    jobs = sheet.good(jobs)
    jobs["run_seconds"] = jobs["run_seconds"].mask(jobs["outcome"] == "waiting")
    jobs = jobs.drop_duplicates(["id", "attempt"]).astype(JOB_COLUMNS)
    return sheet.export(
        "jobs", "a job table", jobs.sort_values("submitted", kind="stable", ignore_index=True), sheet.cells
    )


def _job_column(sheet: Sheet, column: str) -> pd.Series:
    dtype = JOB_COLUMNS.get(column, "float64" if column in DESCRIBING_NUMBERS else None)
    if dtype is None:
        return values.description(sheet, column)
    if column in ("kind", "outcome", "manager"):
        return values.keywords(sheet, column)
    if dtype == "str":
        return values.names(sheet, column)
    if dtype == "boolean":
        return values.truths(sheet, column)
    return values.times(sheet, column) if dtype == TIME else values.numbers(sheet, column)


def _require(sheet: Sheet, required: Collection[str], table: str) -> None:
    absent = [column for column in required if column not in sheet.cells]
    if not absent:
        return
    spare = [column for column in sheet.cells.columns if column not in required]
    nearest = difflib.get_close_matches(absent[0], spare, n=1)
    fix = f"Is '{nearest[0]}' meant as '{absent[0]}'? Rename it." if nearest else "Add or rename columns."
    raise InputError(
        f"{sheet.path}: the header lacks {', '.join(absent)}; a {table} table needs {', '.join(required)}. "
        f"{_found(sheet)} {fix}"
    )


def _found(sheet: Sheet) -> str:
    return f"It has {', '.join(repr(column[:30]) for column in sheet.cells.columns[:12])}."
