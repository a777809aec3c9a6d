"""What makes a job table valid. Each check's error is the fix that the user reads."""

from typing import Any, get_args

import pandas as pd
from pandera.errors import SchemaErrors
from pandera.pandas import Check, Column, DataFrameSchema

from gpuplan.domain.workloads import JobKind, ManagerName, Outcome
from gpuplan.history.jobs import LONGEST_SECONDS, MOST_GPUS, UNFINISHED
from gpuplan.history.sheet import Sheet


def _whole(least: int) -> Check:
    def is_whole(values: "pd.Series[float]") -> "pd.Series[bool]":
        return values.between(least, MOST_GPUS) & (values % 1 == 0)

    return Check(is_whole, error=f"must be a whole number from {least} to {MOST_GPUS:,}")


def _one_of(*words: str) -> Check:
    return Check.isin(words, error=f"must be one of {', '.join(words)}")


_RECENT = Check(lambda times: times.dt.year.between(1970, 2200), error="must lie between 1970 and 2200")
_SECONDS = Check.in_range(0, LONGEST_SECONDS, error="must be from 0 to ten years")
_POSITIVE = Check.gt(0, error="must be above 0")
_NOT_NEGATIVE = Check.ge(0, error="must be 0 or more")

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
    }
)


def check_jobs(sheet: Sheet, jobs: pd.DataFrame) -> None:
    _check_columns(sheet, jobs, JOBS)
    waiting = jobs["outcome"] == "waiting"
    sheet.reject(
        "run_seconds", jobs["run_seconds"].isna() & ~waiting, "needs a value unless outcome is waiting"
    )
    sheet.reject("run_seconds", (jobs["run_seconds"] > 0) & waiting, "must be empty for a waiting job")
    sheet.reject("started", jobs["started"].notna() & waiting, "must be empty for a waiting job")
    sheet.reject("started", jobs["started"] < jobs["submitted"], "must not be before submitted")
    sheet.reject("max_gpus", jobs["max_gpus"] < jobs["gpus"], "must be at least gpus")
    _check_repeats(sheet, jobs, ["id", "attempt"], "remove one, or number the runs in a column named attempt")


def _check_columns(sheet: Sheet, table: pd.DataFrame, schema: DataFrameSchema) -> None:
    try:
        schema.validate(table, lazy=True)
    except SchemaErrors as errors:
        for (column, check), cases in errors.failure_cases.groupby(["column", "check"]):
            fix = "needs a value" if check == "not_nullable" else str(check)
            sheet.reject(str(column), pd.Series(True, index=cases["index"].astype("int64")), fix)


def _check_repeats(sheet: Sheet, table: pd.DataFrame, key: list[str], fix: str) -> None:
    """Rows that agree in everything are one fact, told twice. Rows that share only the key are a fault."""
    rivals = table[table.duplicated(key, keep=False)].dropna(subset=key).drop_duplicates()
    first_lines: dict[Any, int] = {}
    for line, *identity in rivals[key].itertuples():
        if (first := first_lines.setdefault(tuple(identity), line)) != line:
            sheet.faults.setdefault((line, key[0]), f"is also on line {first}, with other values; {fix}")
