"""sacct's text and JSON, as one record for each attempt."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import tzinfo
from typing import Any, NamedTuple

from gpuplan.domain.units import MINUTE, Instant
from gpuplan.domain.workloads import Outcome
from gpuplan.history.slurm.notation import (
    UNSET,
    cpus_and_memory_gb,
    gpus_in,
    instant_in,
    job_id,
    number_in,
    seconds_in,
    words_in,
)
from gpuplan.history.slurm.rows import Fault, rows_in

OUTCOMES: dict[str, Outcome | None] = {
    "COMPLETED": "completed",
    "CANCELLED": "cancelled",
    "REVOKED": "cancelled",
    **dict.fromkeys(("TIMEOUT", "DEADLINE"), "timeout"),
    **dict.fromkeys(("FAILED", "OUT_OF_MEMORY", "BOOT_FAIL"), "failed"),
    **dict.fromkeys(("PREEMPTED", "REQUEUED", "NODE_FAIL", "RESIZING"), "preempted"),
    **dict.fromkeys(("PENDING", "RUNNING", "SUSPENDED")),
}


class Record(NamedTuple):
    """`gpus`, `cpus` and `memory_gb` are totals. `gpus` is None if the export has no column for them."""

    id: str
    cluster: str
    submitted: Instant | None
    started: Instant | None
    ended: Instant | None
    outcome: Outcome | None
    gpus: int | None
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


@dataclass(slots=True)
class Accounting:
    """Every row is a record, a fault, a step of a job, or a repeat of a record."""

    records: list[Record] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    steps: int = 0
    repeats: int = 0


def read_text(lines: Iterable[str], zone: tzinfo | None = None) -> Accounting:
    """From `sacct --parsable2`, with any delimiter and any columns that include JobID and State."""
    return _collected(row if isinstance(row, Fault) else _tried(*row, zone) for row in rows_in(lines))


def read_json(document: Mapping[str, Any]) -> Accounting:
    return _collected(_json_records(document["jobs"]))


def attempts(records: Iterable[Record]) -> Iterator[tuple[Record, int]]:
    """Each record with its attempt's number, and its job's first submission, which a requeue resets."""
    latest: dict[tuple[str, str], tuple[Record, int]] = {}
    for record in sorted(records, key=lambda r: (r.submitted or r.started or 0, r.ended or float("inf"))):
        before, number = latest.get((record.cluster, record.id), (None, 0))
        # Ids are reused, but not within a moment of the last job's end.
        if before and before.ended and (record.submitted or 0) <= before.ended + 10 * MINUTE:
            latest[record.cluster, record.id] = record._replace(submitted=before.submitted), number + 1
        else:
            latest[record.cluster, record.id] = record, 0
        yield latest[record.cluster, record.id]


def _collected(read: Iterable[Record | Fault | None]) -> Accounting:
    accounting, seen = Accounting(), dict[tuple[object, ...], int]()
    for item in read:
        if item is None:
            accounting.steps += 1
        elif isinstance(item, Fault):
            accounting.faults.append(item)
        elif (index := seen.get(key := item[:4])) is None:
            seen[key] = len(accounting.records)
            accounting.records.append(item)
        else:
            accounting.repeats += 1
            if item.outcome:
                accounting.records[index] = item
    return accounting


def _tried(row: int, cells: Mapping[str, str], zone: tzinfo | None) -> Record | Fault | None:
    try:
        return _record(cells, zone)
    except KeyError as error:
        return Fault(row, f"has no {error.args[0]}; add that column to sacct's --format")
    except ValueError as error:
        return Fault(row, str(error))


def _record(cells: Mapping[str, str], zone: tzinfo | None) -> Record | None:
    cell = cells.get
    job = cell("jobidraw") if "jobid" not in cells and "jobidraw" in cells else cells["jobid"]
    if not job or not job[0].isdecimal():
        raise ValueError(f"{str(job)[:60]!r} is not a job id")
    if "." in job:
        return None
    if (state := cells["state"].partition(" ")[0].rstrip("+")) not in OUTCOMES:
        raise ValueError(f"{state[:60]!r} is not a job's state")
    tres = cell("alloctres") or cell("reqtres", "")
    gpus, gpu_type = gpus_in(tres) if gpus_in(tres)[0] else gpus_in(cell("allocgres", ""))
    has_gpu_column = "alloctres" in cells or "reqtres" in cells or "allocgres" in cells
    started, ended = instant_in(cell("start", ""), zone), instant_in(cell("end", ""), zone)
    # A job that is cancelled while it waits may be given a start, but never nodes.
    has_run = state != "PENDING" and cell("nodelist") not in UNSET
    if has_run and started and ended and ended < started:
        raise ValueError("ends before it starts; export it with SLURM_TIME_FORMAT=%s")
    return Record(
        job,
        cell("cluster", ""),
        instant_in(cell("submit", ""), zone),
        started if has_run else None,
        ended if OUTCOMES[state] else None,
        OUTCOMES[state],
        gpus if has_gpu_column else None,
        gpu_type,
        *cpus_and_memory_gb(tres),
        seconds_in(cell("timelimit") or cell("timelimitraw", "")),
        cell("nodelist", ""),
        cell("partition", ""),
        cell("account", ""),
        cell("user", ""),
        cell("jobname", ""),
        cell("comment", ""),
    )


def _json_records(jobs: Iterable[Any]) -> Iterator[Record | Fault | None]:
    for row, job in enumerate(jobs, start=1):
        try:
            yield _tried(row, _as_cells(job), None)
        except (KeyError, TypeError, ValueError, IndexError) as error:
            yield Fault(row, f"is not a job as sacct writes one ({error!r})")


def _as_cells(job: Mapping[str, Any]) -> dict[str, str]:
    array, het, time = job["array"], job["het"], job["time"]
    task = f"[{array['task']}]" if array.get("task") else number_in(array["task_id"])
    tres = job["tres"]["allocated"] or job["tres"]["requested"]
    states = words_in(job["state"]["current"])  # A requeued attempt may be PENDING and REQUEUED at once.
    cells = {
        "jobid": job_id(job["job_id"], array["job_id"], task, het["job_id"], number_in(het["job_offset"])),
        "state": "REQUEUED" if "REQUEUED" in states else states[0],
        "alloctres": ",".join(f"{t['type']}/{t['name'] or ''}".rstrip("/") + f"={t['count']}" for t in tres),
        "submit": number_in(time["submission"]),
        "start": number_in(time["start"]),
        "end": number_in(time["end"]),
        "timelimit": number_in(time["limit"]),
        "nodelist": job["nodes"],
        "jobname": job["name"],
        "comment": job["comment"]["job"],
    } | {key: job[key] for key in ("cluster", "partition", "account", "user")}
    return {key: str(value or "") for key, value in cells.items()}
