"""One row of sacct, read as a record. What is unreadable raises `ValueError`."""

from collections.abc import Mapping
from datetime import tzinfo
from itertools import product
from sys import intern
from typing import NamedTuple

from gpuplan.domain.units import MINUTE, Instant
from gpuplan.domain.workloads import Outcome
from gpuplan.history.jobs import LONGEST_SECONDS, MOST_GPUS
from gpuplan.history.slurm.notation import (
    UNSET,
    cpus_and_memory_gb,
    gpus_in,
    hosts_in,
    instant_in,
    seconds_in,
)
from gpuplan.history.slurm.rows import JOB_ID

OUTCOMES: dict[str, Outcome | None] = {
    "COMPLETED": "completed",
    "CANCELLED": "cancelled",
    "REVOKED": "cancelled",
    **dict.fromkeys(("TIMEOUT", "DEADLINE"), "timeout"),
    **dict.fromkeys(("FAILED", "OUT_OF_MEMORY", "BOOT_FAIL", "LAUNCH_FAILED"), "failed"),
    **dict.fromkeys(("PREEMPTED", "REQUEUED", "NODE_FAIL", "RESIZING"), "preempted"),
    **dict.fromkeys(("PENDING", "RUNNING", "SUSPENDED", "COMPLETING", "CONFIGURING")),
}
GPU_COLUMNS = ("alloctres", "reqtres", "allocgres", "reqgres")
TIME_COLUMNS = ("submit", "start", "end")
COLUMNS_READ = (
    *("jobid", "jobidraw", "cluster", "state", "elapsed", "elapsedraw", "timelimit", "timelimitraw"),
    *("nodelist", "partition", "account", "user", "jobname", "comment", *GPU_COLUMNS, *TIME_COLUMNS),
)

Times = tuple[Instant | None, ...]


class Record(NamedTuple):
    """`gpus`, `cpus` and `memory_gb` are totals."""

    id: str
    cluster: str
    submitted: Instant | None
    started: Instant | None
    ended: Instant | None
    elapsed: float | None
    outcome: Outcome | None
    gpus: int
    gpu_type: str | None
    cpus: float
    memory_gb: float
    limit_seconds: float | None
    hostlist: str
    partition: str
    account: str
    user: str
    name: str
    comment: str
    row: int


def record_of(row: int, cells: Mapping[str, str], zone: tzinfo | None) -> Record | None:
    """None for a step of a job."""
    cell = cells.get
    job = cells["jobidraw"] if "jobid" not in cells and "jobidraw" in cells else cells["jobid"]
    if not JOB_ID.fullmatch(job):
        raise ValueError(f"{job[:60]!r} is not a job id")
    if "." in job.partition("[")[0]:
        return None
    state = _state(cells["state"])
    gpus, gpu_type = next(filter(any, (gpus_in(cell(name, "")) for name in GPU_COLUMNS)), (0, None))
    if gpus > MOST_GPUS:
        raise ValueError(f"has over {MOST_GPUS:,} GPUs")
    elapsed = _elapsed(cells)
    submitted, started, ended = _times(cells, elapsed, zone)
    if not _has_run(cells, state, started == ended):
        started = None
    elif started and ended and ended < started:
        raise ValueError("ends before it starts; export it with SLURM_TIME_FORMAT=%s")
    hosts_in(cell("nodelist", ""))
    limit = seconds_in(cell("timelimit") or cell("timelimitraw", ""))
    return Record(
        job,
        intern(cell("cluster", "")),
        submitted,
        started,
        ended if OUTCOMES[state] else None,
        elapsed,
        OUTCOMES[state],
        gpus,
        gpu_type,
        *cpus_and_memory_gb(cell("alloctres") or cell("reqtres", "")),
        limit if limit and limit <= LONGEST_SECONDS else None,
        # A million records repeat a few of these.
        intern(cell("nodelist", "")),
        intern(cell("partition", "")),
        intern(cell("account", "")),
        intern(cell("user", "")),
        intern(cell("jobname", "")),
        cell("comment", ""),
        row,
    )


def _state(text: str) -> str:
    """`CANCELLED by 0` is a state, and so is `OUT_OF_ME+`, which was cut to fit its column."""
    word = text.partition(" ")[0].upper()
    if word in OUTCOMES:
        return word
    meant = [state for state in OUTCOMES if word.endswith("+") and state.startswith(word[:-1])]
    if len(meant) != 1:
        raise ValueError(f"{text[:60]!r} is not a job's state")
    return meant[0]


def _has_run(cells: Mapping[str, str], state: str, took_no_time: bool) -> bool:
    """A job that is cancelled while it waits may be given a start, but never nodes."""
    if state == "PENDING" or cells.get("nodelist") in ("None assigned", "None"):
        return False
    if not took_no_time:
        return True
    given = cells.get("nodelist") or cells.get("alloctres")
    return state != "CANCELLED" if given is None else given not in UNSET


def _elapsed(cells: Mapping[str, str]) -> float | None:
    raw = cells.get("elapsedraw", "")
    seconds = float(raw) if raw.isdecimal() else seconds_in(cells.get("elapsed", ""))
    if seconds and seconds > LONGEST_SECONDS:
        raise ValueError("has run for over ten years")
    return seconds


def _times(cells: Mapping[str, str], elapsed: float | None, zone: tzinfo | None) -> Times:
    """Where clocks went back, a local time has two readings. The row's other times tell which is meant."""
    texts = [cells.get(column, "") for column in TIME_COLUMNS]
    times: Times = tuple([instant_in(text, zone) for text in texts])
    if zone and _misfit(times, elapsed):
        readings = product(*((instant_in(text, zone), instant_in(text, zone, fold=1)) for text in texts))
        times = min(readings, key=lambda reading: _misfit(reading, elapsed))
    submitted, started, ended = times
    if elapsed is not None and started and "end" not in cells:
        ended = started + elapsed
    if elapsed is not None and ended and "start" not in cells:
        started = ended - elapsed
    return submitted, started, ended


def _misfit(times: Times, elapsed: float | None) -> int:
    submitted, started, ended = times
    if not started:
        return 0
    is_disordered = started < (submitted or 0) or (ended or started) < started
    return 2 * is_disordered + bool(ended and elapsed is not None and abs(ended - started - elapsed) > MINUTE)
