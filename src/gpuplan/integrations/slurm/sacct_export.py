"""Reading a user's export of sacct, in text or JSON, as the job table."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from gpuplan.config.node_pools import NodePools
from gpuplan.config.settings import Settings
from gpuplan.ingest.description import summary_of, warning_about
from gpuplan.ingest.export import BadRow, Export, ReadOptions
from gpuplan.ingest.jobs import JOB_COLUMNS, job_table
from gpuplan.ingest.sheets.content import MOST_BYTES, normalized
from gpuplan.ingest.sheets.sheet import Sheet, letters_of
from gpuplan.ingest.sheets.text_formats import OPENING
from gpuplan.integrations.slurm import sacct_records, sacct_text
from gpuplan.integrations.slurm.notation import MOST_TASKS_OF_AN_ARRAY, NoZoneError, tasks_in
from gpuplan.integrations.slurm.notes import split_notes
from gpuplan.integrations.slurm.sacct_records import Accounting, SacctRecord
from gpuplan.integrations.slurm.sacct_text import SacctFault, SacctHeader, SacctRow, SacctRows
from gpuplan.model.errors import InputError
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.units import Instant

ADVICE = (
    "Export the history with:\n\n  SLURM_TIME_FORMAT=%s sacct --allusers --allocations --duplicates "
    f"--parsable2 --starttime=now-90days \\\n    --format={sacct_records.COLUMNS} > sacct.txt"
)

LEAST_BYTES = 64 * 2**20
HEAD_CHARACTERS = 2**20

# A table holds a job in a tenth of the memory that its objects take.
JOBS_AT_ONCE = 20_000


def is_sacct_text(text: str) -> bool:
    """Whether sacct printed it. squeue, sinfo and scontrol count, so that they are refused with advice."""
    return bool(sacct_text.header_of(text) or sacct_text.other_command(text))


def is_sacct_sheet(sheet: Sheet) -> bool:
    return sacct_text.are_sacct_columns(list(map(letters_of, sheet.cells.columns)))


def is_slurm_json(document: Any) -> bool:
    if not isinstance(document, dict):
        return False
    meta, jobs = document.get("meta"), document.get("jobs")
    if isinstance(meta, dict) and not {"Slurm", "slurm"}.isdisjoint(meta):
        return True
    return isinstance(jobs, list) and any(isinstance(job, dict) and "tres" in job for job in jobs[:1])


def text_export(path: Path, text: str, settings: Settings, options: ReadOptions) -> Export:
    if (header := sacct_text.header_of(text)) is None:
        raise _no_history(path, sacct_text.other_command(text) or "another command")
    return _lines_export(path, header, sacct_text.lines_of(text), settings, options)


def streamed_export(path: Path, settings: Settings, options: ReadOptions) -> Export | None:
    """Read a large file a line at a time: with all of sacct's fields, a million rows are a gigabyte.

    Returns None unless it is a large file of sacct's text in UTF-8. The rest are read, or refused, whole.
    """
    try:
        if not LEAST_BYTES <= path.stat().st_size <= MOST_BYTES:
            return None
        with path.open(encoding="utf-8-sig") as file:
            head = file.read(HEAD_CHARACTERS)
            if "\0" in head or OPENING.match(head) or (header := sacct_text.header_of(head)) is None:
                return None
            file.seek(0)
            return _lines_export(path, header, (normalized(path, line) for line in file), settings, options)
    except (OSError, UnicodeError):
        return None


def sheet_export(sheet: Sheet, settings: Settings) -> Export:
    columns = list(map(letters_of, sheet.cells.columns))
    numbered = sheet.cells.itertuples()
    rows = (SacctRow(line, dict(zip(columns, cells, strict=True))) for line, *cells in numbered)
    return _rows_export(sheet.path, columns, rows, settings, sheet.options)


def json_export(path: Path, document: Any, settings: Settings) -> Export:
    jobs = document.get("jobs")
    if not isinstance(jobs, list):
        raise _no_history(path, "sinfo or scontrol")
    if any(isinstance(job, dict) and "job_state" in job for job in jobs):
        raise _no_history(path, "squeue or scontrol")
    return _export("sacct JSON", "job", sacct_records.read_json(document), settings, has_comments=True)


def _lines_export(
    path: Path, header: SacctHeader, lines: Iterable[str], settings: Settings, options: ReadOptions
) -> Export:
    lines = islice(lines, header.line - 1, None)
    rows = (sacct_text.aligned_rows if header.is_aligned else sacct_text.rows_in)(lines, header.line)
    return _rows_export(path, header.columns, rows, settings, options)


def _rows_export(
    path: Path, columns: Collection[str], rows: SacctRows, settings: Settings, options: ReadOptions
) -> Export:
    if lacking := _lacking(columns):
        raise InputError(f"{path}: is sacct's output, but lacks {', '.join(lacking)}. {ADVICE}")
    notes: list[str] = []
    try:
        rows = sacct_text.respelled(path, sacct_text.tidied(rows), options, notes)
        accounting = sacct_records.read_rows(rows, options.time_zone)
    except NoZoneError as error:
        raise InputError(
            f"{path}: its times, such as {error}, name no zone. Give the zone in which sacct ran, as in "
            "--time-zone Europe/Berlin, or export with SLURM_TIME_FORMAT=%s."
        ) from None
    cut = [fault for fault in accounting.faults if fault.reason.endswith(sacct_text.CUT_SHORT)]
    if len(cut) > len(accounting.records):
        raise InputError(
            f"{path}: sacct cut its ids or GPUs to fit a column, as on line {cut[0].row}. {ADVICE}"
        )
    if options.time_zone and not notes:
        notes.append(f"Times with no zone are in {options.time_zone}.")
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
        "AllocTRES": not has.isdisjoint(sacct_text.GPU_COLUMNS),
    }
    return [column for column, is_met in needs.items() if not is_met]


def _export(
    form: str, place: str, accounting: Accounting, settings: Settings, has_comments: bool, *notes: str
) -> Export:
    builder = _JobTableBuilder(accounting, settings)
    accounting.records.clear()
    table, understood = builder.table(), [*notes, *summary_of(builder.warnings)]
    if (table["outcome"] == "running").any():
        exported = datetime.fromtimestamp(builder.exported, UTC)
        understood.append(f"Running jobs are as of {exported:%Y-%m-%d %H:%M} UTC, the file's latest time.")
    if builder.arrays:
        tasks = f"each of their first {MOST_TASKS_OF_AN_ARRAY:,} tasks"
        understood.append(f"Waiting arrays, with a job for {tasks}: {builder.arrays:,}.")
    if builder.unpooled:
        understood.append(f"Jobs that ran on nodes in no pool, and are kept with none: {builder.unpooled:,}.")
    if len(builder.clusters) > 1:
        names = ", ".join(builder.clusters[:10])
        understood.append(f"The clusters {names} make one history. sacct --clusters exports just one.")
    return Export(
        "jobs",
        form,
        table,
        stated=tuple(column for column in JOB_COLUMNS if has_comments or column != "priority"),
        understood=tuple(understood),
        withdrawn=builder.withdrawn,
        left_out=+builder.left_out,
        bad_rows=tuple(BadRow(f"{place} {row}", reason) for row, reason in sorted(builder.faults)),
    )


def _no_history(path: Path, command: str) -> InputError:
    return InputError(f"{path}: is the output of {command}, which shows only the present. {ADVICE}")


class _JobTableBuilder:
    """Turns the accounting into the job table, with a reason for each record that is left out.

    `withdrawn` has the id and the submission of each job that ended before it ran.
    """

    def __init__(self, accounting: Accounting, settings: Settings) -> None:
        self._settings, self._node_pools = settings, NodePools(settings, "slurm")
        self.exported = max(map(_last_moment, accounting.records), default=0.0)
        self.clusters = sorted({record.cluster for record in accounting.records if record.gpus})
        self.left_out = Counter({"job steps": accounting.steps, "repeats": accounting.repeats})
        self.faults = list(accounting.faults)
        self.withdrawn: list[tuple[str, Instant]] = []
        self.warnings: list[str] = []
        self.unpooled = self.arrays = 0
        self._tables: list[pd.DataFrame] = []
        self._ran: list[Attempt] = []
        self._waiting: list[JobSpec] = []
        self._first_cluster: dict[tuple[str, Instant | None], str] = {}
        for record, number in sacct_records.attempts(accounting.records):
            try:
                self._add(record, number)
            except ValueError as error:
                self.faults.append(SacctFault(record.row, str(error)))
            if len(self._ran) + len(self._waiting) >= JOBS_AT_ONCE:
                self._flush()
        self._flush()

    def table(self) -> pd.DataFrame:
        return pd.concat(self._tables).sort_values("submitted", kind="stable", ignore_index=True)

    def _add(self, record: SacctRecord, number: int) -> None:
        if record.gpus and (warning := warning_about(record.id, split_notes(record.comment)[0])):
            self.warnings.append(warning)
        if not record.gpus:
            self.left_out["jobs without GPUs"] += 1
        elif not record.counts_in(self._node_pools):
            self.left_out[f"jobs on {record.unit.sharing}, which no pool has as its gpu_resource"] += 1
        elif not record.submitted:
            raise ValueError("has no Submit time")
        elif record.started:
            self._add_run(self._with_unique_id(record), number)
        elif record.outcome == "completed":
            raise ValueError("completed, but has no Start time")
        elif record.outcome:
            self.left_out["jobs cancelled before they ran"] += 1
            self.withdrawn += [(task, record.submitted) for task in tasks_in(record.id)]
        elif number:
            self.left_out["waits of jobs that have already run"] += 1
        else:
            job = sacct_records.job_spec_of(self._with_unique_id(record), self._node_pools, self._settings)
            self._waiting += [replace(job, id=task) for task in tasks_in(job.id)]
            self.arrays += "[" in job.id

    def _add_run(self, record: SacctRecord, number: int) -> None:
        if record.outcome and not record.ended:
            raise ValueError("has ended, but has no End time")
        attempt = sacct_records.attempt_of(record, number, self._node_pools, self._settings)
        if not record.outcome:  # A file may join several exports, so a job's own age is the best guide.
            seen = self.exported if record.elapsed is None else attempt.started + record.elapsed
            attempt = replace(attempt, ended=seen)
        self._ran.append(attempt)
        self.unpooled += bool(self._node_pools.pools and attempt.nodes and not attempt.job.pools)

    def _with_unique_id(self, record: SacctRecord) -> SacctRecord:
        """The history knows a job by its id and its submission, which two clusters' jobs may share."""
        if len(self.clusters) > 1:
            first = self._first_cluster.setdefault((record.id, record.submitted), record.cluster)
            if first != record.cluster:
                return record._replace(id=f"{record.cluster}/{record.id}")
        return record

    def _flush(self) -> None:
        self._tables.append(job_table(self._ran, self._waiting, self.exported))
        self._ran, self._waiting = [], []


def _last_moment(record: SacctRecord) -> Instant:
    """The export was made no earlier than this."""
    running_until = record.started and record.started + (record.elapsed or 0)
    return record.ended or running_until or record.submitted or 0.0
