"""The job table: one row for each attempt, or for each job that has not started."""

from collections.abc import Iterable, Iterator
from dataclasses import fields
from typing import Any, Final

import numpy as np
import pandas as pd

from gpuplan.model.held_spans import tidied
from gpuplan.model.jobs import Attempt, HeldSpan, JobSpec
from gpuplan.model.units import DAY, Instant

TIME: Final = "datetime64[us, UTC]"


class JobColumns:
    """The job table's columns, each with its type. Every further column describes the job."""

    id = "str"
    """The job's name. A table with no ids names each job after its submission, size, team and user."""
    attempt = "int64"
    """The run's number, from 0, for a job that was requeued. The default is 0."""
    submitted = TIME
    """When it entered the queue. Without this column, it is `started` less any `wait`."""
    started = TIME
    """When it started. If no other column tells, it counts as having started when it was submitted."""
    gpus = "int64"
    """How many GPUs it had. Jobs with none are left out."""
    run_seconds = "float64"
    """How long it ran, or a running job's age. The default is the time from `started` to `ended`."""
    outcome = "str"
    """How the attempt ended, or `waiting` or `running`. The default is `completed`."""
    kind = "str"
    """`training`, `batch_inference` or `quantization`."""
    priority = "float64"
    """The worth of one of its GPU-hours, above 0. The default is 1."""
    team = "str"
    """Who it belongs to. An `account` that is read as the team is also kept as the job's account."""
    limit_seconds = "float64"
    """Its time limit."""
    max_gpus = "Int64"
    """The size up to which the planner may double it. By default its size is fixed."""
    gpus_per_node = "Int64"
    """Its GPUs on each node. By default it takes one node, or whole nodes."""
    pool = "str"
    """The pool of nodes that it needs. By default any will do."""
    ran_on = "str"
    """Its GPUs by node, as in `n1=8 n2=8`, or `n1 n2` for equal shares."""
    manager = "str"
    """`slurm` or `kubernetes`. Where both are configured, it stays in that one's pools, by default
    Slurm's."""
    queue = "str"
    """The queue or partition that it was sent to."""
    gpu_memory_gb = "float64"
    """The memory that it needs in each GPU."""
    cpus = "float64"
    """The CPUs that it needs on each node."""
    memory_gb = "float64"
    """The memory that it needs on each node."""
    earliest = TIME
    """The earliest time at which it may start."""
    deadline = TIME
    """When it should have ended."""
    after = "str"
    """The ids of the jobs that must end first, with spaces between."""
    checkpointable = "boolean"
    """Whether it may be stopped and resumed. The default is `false`."""
    checkpoint_interval_seconds = "float64"
    """The time between its checkpoints. A stop loses this much work and the restart time, but never more than
    the attempt has run. The default is its queue's, or else `planning.lost_work_minutes`."""
    restart_seconds = "float64"
    """How long it takes to resume from a checkpoint. The default is its queue's, or else 0."""
    held_spans = "str"
    """What it held when, if that changed. In `n1=8@0-600 n2=8@30-`, it held n1's GPUs for its first 600
    seconds, and n2's from its 30th second to its end."""
    suspended_seconds = "float64"
    """The part of `run_seconds` for which it was suspended."""
    ended_by_resize = "boolean"
    """Whether the attempt ended only because the job changed its size."""


JOB_COLUMNS: dict[str, str] = {name: dtype for name, dtype in vars(JobColumns).items() if name[0] != "_"}
TIME_COLUMNS = tuple(column for column, dtype in JOB_COLUMNS.items() if dtype == TIME)
_SPEC_COLUMNS = tuple(field.name for field in fields(JobSpec) if field.name in JOB_COLUMNS)
# It describes a task or a component of Slurm's, such as 14_3, with the number that its prolog sees.
RAW_ID = "raw_id"
UNFINISHED = ("waiting", "running")
MOST_GPUS = 1_000_000
LONGEST_SECONDS = 3650 * DAY
YEAR_2200: Instant = 7_258_118_400
_SPAN = r"([^\s=]*)=([0-9]{1,7})@([0-9]{1,10})-([0-9]{0,10})"


def to_instants(times: "pd.Series[Any]") -> "pd.Series[float]":
    seconds = (times.to_numpy("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")
    return pd.Series(seconds, times.index, name=times.name, copy=False)


def to_times(instants: "pd.Series[Any]") -> "pd.Series[Any]":
    microseconds = (instants.astype("float64") * 1e6).round()
    return pd.to_datetime(microseconds, unit="us", utc=True).dt.as_unit("us")


def ready_instants(jobs: pd.DataFrame) -> "pd.Series[float]":
    """When each job's wait began: at its submission, or at its earliest start if that is later."""
    return to_instants(jobs[["submitted", "earliest"]].max(axis="columns"))


def start_instants(jobs: pd.DataFrame) -> "pd.Series[float]":
    """When each attempt started, or NaN for a job that waits."""
    return to_instants(jobs["started"].fillna(jobs["submitted"])).mask(jobs["outcome"] == "waiting")


def held_spans(jobs: pd.DataFrame) -> pd.DataFrame:
    """The `node`, `gpus`, `since` and `until` of each span, under its row's index, in seconds from the start.

    A row whose text is not all spans has none.
    """
    texts = jobs["held_spans"].dropna()
    words = texts[texts.str.fullmatch(f"{_SPAN}( {_SPAN})*")].str.split().explode().astype("str")
    spans = words.str.extract(_SPAN).set_axis(["node", "gpus", "since", "until"], axis=1)
    return spans.replace({"until": {"": "inf"}}).astype({"gpus": "int64", "since": float, "until": float})


def as_of(jobs: pd.DataFrame, now: Instant) -> pd.DataFrame:
    """The table as it stood at `now`: later jobs are absent, and later starts and ends have not happened."""
    known = jobs[to_instants(jobs["submitted"]) <= now].copy()
    age = now - start_instants(known)
    running, waiting = known["run_seconds"] > age, age < 0
    known.loc[running, "outcome"] = "running"
    known["run_seconds"] = known["run_seconds"].mask(running, age).mask(waiting)
    known.loc[waiting, "outcome"] = "waiting"
    known["started"] = known["started"].mask(waiting)
    return known[~(waiting & (known["attempt"] > 0))]


def job_table(attempts: Iterable[Attempt], waiting: Iterable[JobSpec], now: Instant) -> pd.DataFrame:
    """Build the table from attempts and waiting jobs. An attempt with no end has run until `now`."""
    rows = [_attempt_row(attempt, now) for attempt in attempts]
    rows += [_job_row(job) | {"attempt": 0, "outcome": "waiting"} for job in waiting]
    known = {name: _column([row.get(name) for row in rows], dtype) for name, dtype in JOB_COLUMNS.items()}
    described = sorted({name for row in rows for name in row}.difference(JOB_COLUMNS))
    return pd.DataFrame(
        known | {name: [row.get(name, np.nan) for row in rows] for name in described}, copy=False
    )


def _column(values: list[Any], dtype: Any) -> Any:
    if dtype == TIME:
        microseconds = (np.array(values, np.float64) * 1e6).round()
        return pd.DatetimeIndex(microseconds.astype("datetime64[us]"), tz="UTC").array
    return pd.array(values, dtype=dtype)


def job_specs(jobs: pd.DataFrame) -> Iterator[JobSpec]:
    """What was known of each row's job when it was submitted."""
    described = [column for column in jobs.columns if column not in JOB_COLUMNS]
    table = jobs.assign(**{column: to_instants(jobs[column]) for column in TIME_COLUMNS})
    columns = table.columns.tolist()
    for cells in table.to_numpy(object, na_value=None).tolist():  # type: ignore[arg-type]
        row = dict(zip(columns, cells, strict=True))
        given = {name: row[name] for name in _SPEC_COLUMNS if row[name] is not None}
        given["after"] = tuple(given.get("after", "").split())
        yield JobSpec(
            **given,
            pools=(row["pool"],) if row["pool"] else (),
            description={column: row[column] for column in described if row[column] is not None},
        )


def ended_attempts(jobs: pd.DataFrame) -> list[Attempt]:
    """The attempts of rows that have all ended, without their nodes."""
    rows = zip(
        job_specs(jobs),
        start_instants(jobs),
        jobs["run_seconds"],
        jobs["attempt"],
        jobs["outcome"],
        strict=True,
    )
    return [
        Attempt(job, start, {}, number, start + seconds, outcome)
        for job, start, seconds, number, outcome in rows
    ]


def _job_row(job: JobSpec) -> dict[str, object]:
    shared = {name: getattr(job, name) for name in _SPEC_COLUMNS}
    unset = {name: None for name in ("queue", "gpu_memory_gb", "cpus", "memory_gb") if not shared[name]}
    pool = job.pools[0] if len(job.pools) == 1 else None
    return {**job.description, **shared, **unset, "pool": pool, "after": " ".join(job.after) or None}


def _attempt_row(attempt: Attempt, now: Instant) -> dict[str, object]:
    return _job_row(attempt.job) | {
        "attempt": attempt.number,
        "started": attempt.started,
        "gpus": attempt.gpus,
        "ran_on": " ".join(f"{node}={gpus}" for node, gpus in attempt.nodes.items()) or None,
        "run_seconds": (now if attempt.ended is None else attempt.ended) - attempt.started,
        "outcome": attempt.outcome or "running",
        "held_spans": _spans_text(attempt),
        "suspended_seconds": attempt.suspended_seconds or None,
        "ended_by_resize": attempt.ended_by_resize or None,
    }


def _spans_text(attempt: Attempt) -> str | None:
    """None if `ran_on` says as much. It does not for nodes that may lie in several pools."""

    def offset(time: Instant | None) -> str:
        return "" if time is None else f"{time - attempt.started:.0f}"

    if not attempt.held_spans and len(attempt.nodes) < 2:
        return None
    steady = [HeldSpan(node, n, attempt.started, attempt.ended) for node, n in sorted(attempt.nodes.items())]
    spans = tidied(attempt) or steady
    if spans == steady and (len(steady) < 2 or len(attempt.job.pools) < 2):
        return None
    return " ".join(f"{s.node}={s.gpus}@{offset(s.since)}-{offset(s.until)}" for s in spans)
