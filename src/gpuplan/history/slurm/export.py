"""A user's export of sacct, as text or JSON."""

from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

from gpuplan.config.settings import Settings
from gpuplan.domain.errors import InputError
from gpuplan.history.description import summary_of
from gpuplan.history.export import BadRow, Export, Hints
from gpuplan.history.jobs import JOB_COLUMNS
from gpuplan.history.sheet import Sheet
from gpuplan.history.slurm.accounting import COLUMNS, Accounting, read_json, read_rows
from gpuplan.history.slurm.aligned import CUT_SHORT, aligned_rows
from gpuplan.history.slurm.header import Header, are_sacct_columns, header_of, lines_of, other_command
from gpuplan.history.slurm.notation import MOST_TASKS_OF_AN_ARRAY, NoZoneError
from gpuplan.history.slurm.records import GPU_COLUMNS
from gpuplan.history.slurm.rows import Fault, Row, column_name, rows_in
from gpuplan.history.slurm.spreadsheet import respelled, sheet_rows, tidied
from gpuplan.history.slurm.tabulating import Tabulation

ADVICE = (
    "Export the history with:\n\n  SLURM_TIME_FORMAT=%s sacct --allusers --allocations --duplicates "
    f"--parsable2 --starttime=now-90days \\\n    --format={COLUMNS} > sacct.txt"
)


def is_sacct_text(text: str) -> bool:
    """Also true of squeue, sinfo and scontrol, so that they are refused with advice."""
    return bool(header_of(text) or other_command(text))


def is_slurm_json(document: Any) -> bool:
    if not isinstance(document, dict):
        return False
    meta, jobs = document.get("meta"), document.get("jobs")
    if isinstance(meta, dict) and not {"Slurm", "slurm"}.isdisjoint(meta):
        return True
    return isinstance(jobs, list) and any(isinstance(job, dict) and "tres" in job for job in jobs[:1])


def text_export(path: Path, text: str, settings: Settings, hints: Hints) -> Export:
    if (header := header_of(text)) is None:
        raise _no_history(path, other_command(text) or "another command")
    return lines_export(path, header, lines_of(text), settings, hints)


def lines_export(
    path: Path, header: Header, lines: Iterable[str], settings: Settings, hints: Hints
) -> Export:
    lines = islice(lines, header.line - 1, None)
    rows = (aligned_rows if header.is_aligned else rows_in)(lines, header.line)
    return _rows_export(path, header.columns, rows, settings, hints)


def is_sacct_sheet(sheet: Sheet) -> bool:
    return are_sacct_columns(list(map(column_name, sheet.cells.columns)))


def sheet_export(sheet: Sheet, settings: Settings) -> Export:
    columns = list(map(column_name, sheet.cells.columns))
    return _rows_export(sheet.path, columns, sheet_rows(sheet), settings, sheet.hints)


def json_export(path: Path, document: Any, settings: Settings) -> Export:
    jobs = document.get("jobs")
    if not isinstance(jobs, list):
        raise _no_history(path, "sinfo or scontrol")
    if any(isinstance(job, dict) and "job_state" in job for job in jobs):
        raise _no_history(path, "squeue or scontrol")
    return _export("sacct JSON", "job", read_json(document), settings, has_comments=True)


def _rows_export(
    path: Path, columns: Collection[str], rows: Iterable[Row | Fault], settings: Settings, hints: Hints
) -> Export:
    if lacking := _lacking(columns):
        raise InputError(f"{path}: is sacct's output, but lacks {', '.join(lacking)}. {ADVICE}")
    notes: list[str] = []
    try:
        accounting = read_rows(respelled(path, tidied(rows), hints, notes), hints.time_zone)
    except NoZoneError as error:
        raise InputError(
            f"{path}: its times, such as {error}, name no zone. Give the zone in which sacct ran, as in "
            "--time-zone Europe/Berlin, or export with SLURM_TIME_FORMAT=%s."
        ) from None
    cut = [fault for fault in accounting.faults if fault.reason.endswith(CUT_SHORT)]
    if len(cut) > len(accounting.records):
        raise InputError(
            f"{path}: sacct cut its ids or GPUs to fit a column, as on line {cut[0].row}. {ADVICE}"
        )
    if hints.time_zone and not notes:
        notes.append(f"Times with no zone are in {hints.time_zone}.")
    return _export("sacct text", "line", accounting, settings, "comment" in columns, *notes)


def _lacking(columns: Collection[str]) -> list[str]:
    """Any two of a run's start, end and length give the third."""
    has = set(columns)
    has_length = not has.isdisjoint(("elapsed", "elapsedraw"))
    needs = {
        "State": "state" in has,
        "Submit": "submit" in has,
        "Start": "start" in has or (has_length and "end" in has),
        "End": "end" in has or has_length,
        "AllocTRES": not has.isdisjoint(GPU_COLUMNS),
    }
    return [column for column, is_met in needs.items() if not is_met]


def _export(
    form: str, place: str, accounting: Accounting, settings: Settings, has_comments: bool, *notes: str
) -> Export:
    made = Tabulation(accounting, settings)
    accounting.records.clear()
    table, understood = made.table(), [*notes, *summary_of(made.warnings)]
    if (table["outcome"] == "running").any():
        exported = datetime.fromtimestamp(made.exported, UTC)
        understood.append(f"Running jobs are as of {exported:%Y-%m-%d %H:%M} UTC, the file's latest time.")
    if made.arrays:
        tasks = f"each of their first {MOST_TASKS_OF_AN_ARRAY:,} tasks"
        understood.append(f"Waiting arrays, with a job for {tasks}: {made.arrays:,}.")
    if made.unpooled:
        understood.append(f"Jobs that ran on nodes in no pool, and are kept with none: {made.unpooled:,}.")
    if len(made.clusters) > 1:
        names = ", ".join(made.clusters[:10])
        understood.append(f"The clusters {names} make one history. sacct --clusters exports just one.")
    return Export(
        "jobs",
        form,
        table,
        stated=tuple(column for column in JOB_COLUMNS if has_comments or column != "priority"),
        understood=tuple(understood),
        withdrawn=made.withdrawn,
        left_out=+made.left_out,
        bad_rows=tuple(BadRow(f"{place} {row}", reason) for row, reason in sorted(made.faults)),
    )


def _no_history(path: Path, command: str) -> InputError:
    return InputError(f"{path}: is the output of {command}, which shows only the present. {ADVICE}")
