"""The public traces, whose headers say less than their makers do."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpuplan.history.export import Hints
from gpuplan.history.sheet import Sheet
from gpuplan.history.tables.cells import cell_text
from gpuplan.history.tables.grid import Row, sheet_of

PHILLY = {"timestamp", "duration", "num_gpus", "gpu_time", "cluster"}
ITP = {"job_id", "submission_time", "duration", "num_gpu"}
PHILLY_LOG = {"jobid", "attempts", "submitted_time"}
LOG_HEADER = ["id", "attempt", "submitted", "started", "ended", "gpus", "outcome", "team", "user", "ran_on"]


def recognise_trace(sheet: Sheet) -> str | None:
    """The trace's name, having told the sheet what the trace means."""
    columns = set(sheet.cells)
    if columns not in (PHILLY, ITP):
        return None
    sheet.hints = replace(sheet.hints, duration_unit=sheet.hints.duration_unit or "seconds")
    if columns == ITP:
        return "the ITP trace"
    sheet.rename("cluster", "team")
    sheet.cells = sheet.cells.drop(columns="gpu_time")  # It is the size times the run time.
    return "the Philly trace"


def is_philly_log(document: Any) -> bool:
    first = document[0] if isinstance(document, list) and document else None
    return isinstance(first, dict) and set(first) >= PHILLY_LOG


def read_philly_log(path: Path, jobs: list[Any], hints: Hints) -> Sheet:
    """Philly's own cluster_job_log, with a row for each attempt."""
    sheet = sheet_of(path, _attempts(jobs), place="attempt")
    sheet.format, sheet.hints = "JSON", hints
    unrecorded = (sheet.cells["outcome"] == "unrecorded") & (sheet.cells["id"] != "")
    sheet.cells = sheet.leave_out(sheet.cells, unrecorded, "jobs and attempts with no recorded run")
    sheet.note("Every attempt but a job's last counts as failed.")
    return sheet


def _attempts(jobs: list[Any]) -> Iterator[Row]:
    yield 0, LOG_HEADER
    rows = (row for job in jobs for row in _rows_of(job if isinstance(job, dict) else {}))
    yield from enumerate(rows, 1)


def _rows_of(job: dict[str, Any]) -> Iterator[list[str]]:
    attempts = _objects(job.get("attempts")) or [{}]
    for number, attempt in enumerate(attempts):
        start, end = (cell_text(attempt.get(key)).replace("None", "") for key in ("start_time", "end_time"))
        nodes = {
            cell_text(n.get("ip")): len(cell_text(n.get("gpus")).split())
            for n in _objects(attempt.get("detail"))
        }
        is_last = number == len(attempts) - 1
        if start and end:
            outcome = job.get("status") if is_last else "failed"
        else:
            outcome = "running" if start and is_last else "unrecorded"
        ran_on = " ".join(f"{node}={gpus}" for node, gpus in nodes.items())
        run = (job.get("jobid"), number, job.get("submitted_time"), start, end, sum(nodes.values()), outcome)
        yield [cell_text(cell) for cell in (*run, job.get("vc"), job.get("user"), ran_on)]


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
