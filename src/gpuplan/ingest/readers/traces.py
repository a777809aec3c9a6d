"""The public Philly and ITP traces, which are recognised by their headers.

Philly needs `--time-zone`, and ITP needs `--origin`. The Helios and Acme traces are plain job tables, whose
waits are read with `--column wait=queue`.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from gpuplan.ingest.export import ReadOptions
from gpuplan.ingest.sheets.sheet import Sheet, cell_text, sheet_of

PHILLY = {"timestamp", "duration", "num_gpus", "gpu_time", "cluster"}
ITP = {"job_id", "submission_time", "duration", "num_gpu"}
PHILLY_LOG = {"jobid", "attempts", "submitted_time"}
LOG_HEADER = ["id", "attempt", "submitted", "started", "ended", "gpus", "outcome", "team", "user", "ran_on"]


def recognise_trace(sheet: Sheet) -> str | None:
    """Name the public trace that the sheet is, if any, and fill in what its header does not say."""
    columns = set(sheet.cells)
    if columns not in (PHILLY, ITP):
        return None
    sheet.options = replace(sheet.options, duration_unit=sheet.options.duration_unit or "seconds")
    if columns == ITP:
        return "the ITP trace"
    sheet.rename("cluster", "team")
    sheet.cells = sheet.cells.drop(columns="gpu_time")  # It is the size times the run time.
    return "the Philly trace"


def is_philly_log(document: Any) -> bool:
    first = document[0] if isinstance(document, list) and document else None
    return isinstance(first, dict) and set(first) >= PHILLY_LOG


def read_philly_log(path: Path, jobs: list[Any], options: ReadOptions) -> Sheet:
    """Philly's own cluster_job_log, with a row for each attempt."""
    rows = (row for job in jobs for row in _rows_of(job if isinstance(job, dict) else {}))
    sheet = sheet_of(path, enumerate(chain([LOG_HEADER], rows)), place="attempt")
    sheet.format, sheet.options = "JSON", replace(options, columns={})
    unrecorded = (sheet.cells["outcome"] == "unrecorded") & (sheet.cells["id"] != "")
    sheet.cells = sheet.leave_out(sheet.cells, unrecorded, "jobs and attempts with no recorded run")
    sheet.note("Every attempt but a job's last counts as failed.")
    return sheet


def _rows_of(job: dict[str, Any]) -> Iterator[list[str]]:
    attempts = _objects(job.get("attempts")) or [{}]
    for number, attempt in enumerate(attempts):
        start, end = (cell_text(attempt.get(key)).replace("None", "") for key in ("start_time", "end_time"))
        details = _objects(attempt.get("detail"))
        nodes = {cell_text(node.get("ip")): len(cell_text(node.get("gpus")).split()) for node in details}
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
