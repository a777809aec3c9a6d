"""The one way in for a user's job table or demand table."""

import difflib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.domain.errors import InputError
from gpuplan.history import values
from gpuplan.history.delimited import content_of, read_delimited
from gpuplan.history.demand import DEMAND_COLUMNS
from gpuplan.history.jobs import JOB_COLUMNS, TIME
from gpuplan.history.sample_files import is_samples, reply_samples, sheet_samples
from gpuplan.history.schemas import check_demand, check_jobs
from gpuplan.history.sheet import Sheet

REQUIRED_OF_JOBS = ("id", "submitted", "gpus", "run_seconds")
DEMAND_UNITS = ("gpus", "requests", "tokens")
JOB_DEFAULTS = {"attempt": 0, "outcome": "completed", "priority": 1.0, "team": ""}
DESCRIBING_NUMBERS = (
    "params_b", "tokens", "seq_len", "batch_per_gpu", "lora_rank", "bits", "tokens_in", "tokens_out",
)  # fmt: skip


class Export(NamedTuple):
    """`header` is the file's own columns. The table's others hold defaults."""

    kind: Literal["jobs", "demand", "utilization"]
    table: pd.DataFrame
    header: tuple[str, ...]


def read_jobs(path: Path) -> pd.DataFrame:
    """The job table, in order of submission; jobs submitted together keep the file's order."""
    return _jobs(_open(path))


def read_demand(path: Path, services: Sequence[ServiceSettings] = ()) -> pd.DataFrame:
    """The demand table, in order of time. `services` turn requests or tokens a second into GPUs."""
    return _demand(_open(path), services)


def read_table(path: Path, services: Sequence[ServiceSettings] = (), zone: str | None = None) -> Export:
    """`zone` is that of nvidia-smi's times."""
    content = content_of(Path(path))
    if content.lstrip().startswith(b"{"):
        return Export("utilization", reply_samples(path, content), ())
    sheet = _open(path, content)
    if is_samples(sheet):
        return Export("utilization", sheet_samples(sheet, zone), tuple(sheet.cells.columns))
    like_jobs = sum(column in sheet.cells for column in ("id", "submitted", "run_seconds")) / 3
    like_demand = sum(column in sheet.cells for column in ("time", "service")) / 2
    if not like_jobs and not like_demand:
        raise InputError(
            f"{path}: is neither a job table, whose header has {', '.join(REQUIRED_OF_JOBS)}, nor a demand "
            f"table, whose header has {', '.join(DEMAND_COLUMNS)}. {_found(sheet)} Rename its columns. "
            "Utilization samples need time and busy, or nvidia-smi's own header."
        )
    if like_jobs >= like_demand:
        return Export("jobs", _jobs(sheet), tuple(sheet.cells.columns))
    return Export("demand", _demand(sheet, services), tuple(sheet.cells.columns))


def _open(path: Path, content: bytes | None = None) -> Sheet:
    return read_delimited(Path(path), {*REQUIRED_OF_JOBS, *DEMAND_COLUMNS, "timestamp"}, content)


def _jobs(sheet: Sheet) -> pd.DataFrame:
    _require(sheet, REQUIRED_OF_JOBS, "job")
    columns = dict.fromkeys([*JOB_COLUMNS, *sheet.cells])
    jobs = pd.DataFrame({column: _job_column(sheet, column) for column in columns}).fillna(JOB_DEFAULTS)
    check_jobs(sheet, jobs)
    sheet.raise_faults()
    jobs["run_seconds"] = jobs["run_seconds"].mask(jobs["outcome"] == "waiting")
    jobs = jobs.drop_duplicates(["id", "attempt"]).astype(JOB_COLUMNS)
    return jobs.sort_values("submitted", kind="stable", ignore_index=True)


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


def _demand(sheet: Sheet, services: Sequence[ServiceSettings]) -> pd.DataFrame:
    unit = next((unit for unit in DEMAND_UNITS if unit in sheet.cells), "gpus")
    _require(sheet, ("time", "service", unit), "demand")
    demand = pd.DataFrame(
        {
            "time": values.times(sheet, "time"),
            "service": values.names(sheet, "service"),
            unit: values.numbers(sheet, unit),
        }
    )
    check_demand(sheet, demand, unit)
    if unit != "gpus":
        demand["gpus"] = demand.pop(unit) * _gpus_for_each(sheet, unit, services)
    sheet.raise_faults()
    demand = demand.drop_duplicates(["time", "service"]).astype(DEMAND_COLUMNS)
    return demand.sort_values("time", kind="stable", ignore_index=True)


def _gpus_for_each(sheet: Sheet, unit: str, services: Sequence[ServiceSettings]) -> "pd.Series[float]":
    setting = f"replica_{unit}_per_second"
    known = {s.name: s.replica_gpus / capacity for s in services if (capacity := getattr(s, setting))}
    gpus = sheet.text("service").map(known).astype("float64")
    sheet.reject("service", gpus.isna(), f"is given in {unit}; set its {setting} in the settings")
    return gpus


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
