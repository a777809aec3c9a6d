"""sacct's text and JSON, as one record for each attempt."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import tzinfo
from typing import Any

from gpuplan.domain.units import MINUTE
from gpuplan.history.slurm.notation import job_id, number_in, words_in
from gpuplan.history.slurm.records import Record, record_of
from gpuplan.history.slurm.rows import Fault, Row, rows_in

COLUMNS = (
    "JobID,JobName,User,Account,Partition,Submit,Start,End,Timelimit,NodeList,AllocTRES,ReqTRES,Comment,State"
)
# A requeue resets a job's submit time. Ids are reused too, but not so soon after the last job's end.
REQUEUE_SECONDS = 10 * MINUTE


@dataclass(slots=True)
class Accounting:
    """Every row is a record, a fault, a step of a job, or a repeat of a record."""

    records: list[Record] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    steps: int = 0
    repeats: int = 0


def read_text(lines: Iterable[str], zone: tzinfo | None = None) -> Accounting:
    """From `sacct --parsable2`, with any delimiter and any columns that include JobID and State."""
    return read_rows(rows_in(lines), zone)


def read_rows(rows: Iterable[Row | Fault], zone: tzinfo | None) -> Accounting:
    return _collected(row if isinstance(row, Fault) else _tried(*row, zone) for row in rows)


def read_json(document: Mapping[str, Any]) -> Accounting:
    return _collected(_json_records(document["jobs"]))


def attempts(records: Iterable[Record]) -> Iterator[tuple[Record, int]]:
    """Each record with its attempt's number, and its job's first submission."""
    latest: dict[tuple[str, str], tuple[Record, int]] = {}
    for record in sorted(records, key=lambda r: (r.submitted or r.started or 0, r.started or math.inf)):
        before, number = latest.get((record.cluster, record.id), (None, 0))
        if before and before.submitted != record.submitted:
            is_requeued = before.ended and (record.submitted or 0) <= before.ended + REQUEUE_SECONDS
            before = before if is_requeued else None
        attempt = (record._replace(submitted=before.submitted), number + 1) if before else (record, 0)
        latest[record.cluster, record.id] = attempt
        yield attempt


def _collected(read: Iterable[Record | Fault | None]) -> Accounting:
    """Of a record's repeats, the one that knows most is kept."""
    accounting, records = Accounting(), dict[tuple[object, ...], Record]()
    for item in read:
        if item is None:
            accounting.steps += 1
        elif isinstance(item, Fault):
            accounting.faults.append(item)
        elif (seen := records.setdefault(item[:4], item)) is not item:
            accounting.repeats += 1
            records[item[:4]] = max(item, seen, key=lambda r: (r.outcome is not None, r.elapsed or 0))
    accounting.records = list(records.values())
    return accounting


def _tried(row: int, cells: Mapping[str, str], zone: tzinfo | None) -> Record | Fault | None:
    try:
        return record_of(row, cells, zone)
    except KeyError as error:
        return Fault(row, f"has no {error.args[0]}; add that column to sacct's --format")
    except (ValueError, OverflowError) as error:
        return Fault(row, str(error))


def _json_records(jobs: Iterable[Any]) -> Iterator[Record | Fault | None]:
    for row, job in enumerate(jobs, start=1):
        try:
            yield _tried(row, _as_cells(job), None)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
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
        "elapsedraw": number_in(time.get("elapsed")),
        "timelimit": number_in(time["limit"]),
        "nodelist": job["nodes"],
        "jobname": job["name"],
        "comment": job["comment"]["job"],
    } | {key: job[key] for key in ("cluster", "partition", "account", "user")}
    return {key: str(value or "") for key, value in cells.items()}
