"""Reading a user's export of sacct, in text or JSON, as the job table.

Its text may be delimited, in fixed widths, or saved by a spreadsheet. A spreadsheet spells step `7.0` as `7`,
so export with `--allocations`, `Partition` or `User`. `sacct --json` is tested on the output of Slurm 21.08
to 24.11. sacct itself leaves out jobs that have been held since their submission.

Steps, jobs without GPUs and jobs cancelled before they ran are left out. Each task of an array is a job, and
so is each component of a heterogeneous job. A requeue or a resize begins another attempt of the same job.
Attempts from different exports are joined, but not across one that no export holds.
"""

from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.ingest.description import summary_of
from gpuplan.ingest.export import BadRow, Export, ReadOptions
from gpuplan.ingest.jobs import JOB_COLUMNS, to_instants
from gpuplan.ingest.sheets.distinct import Faults, codes_of, reject
from gpuplan.ingest.sheets.sheet import Sheet, letters_of
from gpuplan.integrations.slurm import sacct_records, sacct_text
from gpuplan.integrations.slurm.notation import MOST_TASKS_OF_AN_ARRAY, NoZoneError, tasks_in
from gpuplan.integrations.slurm.sacct_jobs import MOST_KEYS, SacctJobs
from gpuplan.integrations.slurm.sacct_records import Accounting
from gpuplan.integrations.slurm.sacct_text import TIME_FIELDS
from gpuplan.model.errors import InputError

ADVICE = (
    "Export the history with:\n\n  SLURM_TIME_FORMAT=%s sacct --allusers --allocations --duplicates "
    f"--parsable2 --starttime=now-90days \\\n    --format={sacct_records.COLUMNS} > sacct.txt"
)

MOST_TASKS = 2_000_000
"""Tasks of sacct's arrays that wait or were cancelled."""
CANCELLED = "jobs cancelled before they ran"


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


def text_export(
    path: Path, text: str, settings: Settings, options: ReadOptions, rest: Iterable[str] = ()
) -> Export:
    """Read sacct's text. The `rest` of it may come in pieces of whole lines, which are not kept."""
    if (header := sacct_text.header_of(text)) is None:
        raise _no_history(path, sacct_text.other_command(text) or "another command")
    _check_columns(path, header.columns)
    faults = Faults()
    sheet = Sheet(path, pd.DataFrame(), options)  # It alone holds the cells, so that they can be freed.
    sheet.cells, steps = sacct_text.cells_in(path, chain([text], rest), header, faults)
    return _cells_export(sheet, faults, settings, steps)


def sheet_export(sheet: Sheet, settings: Settings) -> Export:
    cells = pd.DataFrame({letters_of(str(name)): column for name, column in sheet.cells.items()})
    _check_columns(sheet.path, cells.columns)
    return _cells_export(Sheet(sheet.path, cells, sheet.options), {}, settings)


def json_export(path: Path, document: Any, settings: Settings) -> Export:
    jobs = document.get("jobs")
    if not isinstance(jobs, list):
        raise _no_history(path, "sinfo or scontrol")
    if any(isinstance(job, dict) and "job_state" in job for job in jobs):
        raise _no_history(path, "squeue or scontrol")
    return _export(path, "JSON", sacct_records.read_json(document), settings, has_comments=True)


def _check_columns(path: Path, columns: Iterable[str]) -> None:
    """Any two of a run's start, end and length give the third."""
    has = set(columns)
    has_length = not has.isdisjoint(("elapsed", "elapsedraw"))
    needs = {
        "State": "state" in has,
        "Submit": "submit" in has,
        "Start": "start" in has or (has_length and "end" in has),
        "End": "end" in has or has_length,
        "AllocTRES": not has.isdisjoint(sacct_text.GPU_FIELDS),
    }
    if lacking := [column for column, is_met in needs.items() if not is_met]:
        raise InputError(f"{path}: is sacct's output, but lacks {', '.join(lacking)}. {ADVICE}")


def _cells_export(sheet: Sheet, faults: Faults, settings: Settings, steps: int = 0) -> Export:
    path, zone, has_comments = sheet.path, sheet.options.time_zone, "comment" in sheet.cells
    sheet.cells = sacct_text.tidied(sheet.cells)
    cells = sacct_text.respelled(sheet, faults)
    if zone and any(times.str.contains(":").any() for _, times in cells.filter(TIME_FIELDS).items()):
        sheet.options.use("--time-zone")
    try:
        accounting = sacct_records.read_cells(cells, faults, zone, steps)
    except NoZoneError as error:
        raise InputError(
            f"{path}: its times, such as {error}, name no zone. Give the zone in which sacct ran, as in "
            "--time-zone Europe/Berlin, or export with SLURM_TIME_FORMAT=%s."
        ) from None
    sheet.cells = cells = pd.DataFrame()  # They take more memory than the jobs will.
    cut = [line for line, reason in faults.items() if reason.endswith(sacct_text.CUT_SHORT)]
    if len(cut) > len(accounting.records):
        raise InputError(f"{path}: sacct cut its ids or GPUs to fit a column, as on line {cut[0]}. {ADVICE}")
    notes = sheet.understood or ([f"Times with no zone are in {zone}."] if zone else [])
    return _export(path, "text", accounting, settings, has_comments, *notes)


def _export(
    path: Path, form: str, accounting: Accounting, settings: Settings, has_comments: bool, *notes: str
) -> Export:
    records, faults = sacct_records.attempts(accounting.records), accounting.faults
    running_until = records["started"] + records["elapsed"].fillna(0) + records["suspended"].fillna(0)
    exported = records["ended"].fillna(running_until).fillna(records["submitted"]).max()
    clusters = sorted(records["cluster"][records["gpus"] > 0].unique())
    jobs = SacctJobs(path, settings, faults)
    reasons = _reasons_to_leave_out(records, jobs)
    never_ran = records["started"].isna() & (reasons.isna() | (reasons == CANCELLED))
    tasks = _tasks(path, records["id"][never_ran], faults)
    is_good = ~records.index.isin(list(faults))
    kept = records[is_good & reasons.isna()]
    table = jobs.table(_with_unique_ids(kept) if len(clusters) > 1 else kept, exported)
    understood = [*notes, *summary_of(jobs.warnings)]
    if (table["outcome"] == "running").any():
        time = datetime.fromtimestamp(exported, UTC)
        understood.append(f"Running jobs are as of {time:%Y-%m-%d %H:%M} UTC, the file's latest time.")
    arrays = f"Waiting arrays, with a job for each of their first {MOST_TASKS_OF_AN_ARRAY:,} tasks"
    counts = {
        arrays: table.index.isin(list(tasks)).sum(),
        "Jobs that ran on nodes in no pool, and are kept with none": jobs.unpooled,
        f"Keys of descriptions that are ignored, beyond the commonest {MOST_KEYS}": jobs.keys_left_out,
    }
    understood += [f"{what}: {count:,}." for what, count in counts.items() if count]
    if len(clusters) > 1:
        names = ", ".join(clusters[:10])
        understood.append(f"The clusters {names} make one history. sacct --clusters exports just one.")
    left_out = Counter({"job steps": accounting.steps, "repeats": accounting.repeats})
    left_out.update(reasons[is_good].dropna().tolist())
    cancelled = records.loc[is_good & (reasons == CANCELLED), ["id", "submitted"]]
    place = "job" if form == "JSON" else "line"
    return Export(
        "jobs",
        f"sacct {form}",
        _by_task(table.take(np.lexsort((table["started"].isna(), to_instants(table["submitted"])))), tasks),
        stated=tuple(column for column in JOB_COLUMNS if has_comments or column != "priority"),
        understood=tuple(understood),
        withdrawn=list(_by_task(cancelled, tasks).itertuples(index=False, name=None)),
        left_out=+left_out,
        bad_rows=tuple(BadRow(f"{place} {row}", reason) for row, reason in sorted(faults.items())),
    )


def _reasons_to_leave_out(records: pd.DataFrame, jobs: SacctJobs) -> "pd.Series[str]":
    """Why each record is no row of the table, if it is not. One that lacks a time is a fault."""
    reasons, outcome = jobs.reasons_not_to_count(records), records["outcome"]
    ran, waited = reasons.isna() & records["started"].notna(), reasons.isna() & records["started"].isna()
    reject(jobs.faults, reasons.isna() & records["submitted"].isna(), "has no Submit time")
    reject(jobs.faults, waited & (outcome == "completed"), "completed, but has no Start time")
    reject(jobs.faults, ran & outcome.notna() & records["ended"].isna(), "has ended, but has no End time")
    reasons = reasons.mask(waited & (records["attempt"] > 0), "waits of jobs that have already run")
    return reasons.mask(waited & outcome.notna(), CANCELLED)


def _tasks(path: Path, ids: "pd.Series[str]", faults: Faults) -> dict[int, list[str]]:
    """The ids of the tasks in each row that is a range of an array."""
    tasks, count = {}, 0
    for row in ids.index[ids.str.contains("_[", regex=False)].tolist():
        try:
            tasks[row] = tasks_in(ids[row])
            count += len(tasks[row])
        except ValueError as error:
            faults.setdefault(row, str(error))
        if count > MOST_TASKS:
            fault = f"as of job {ids[row][:60]}, its arrays that never ran have over {MOST_TASKS:,} tasks"
            raise InputError(f"{path}: {fault}. Split it into several files.")
    return tasks


def _by_task(jobs: pd.DataFrame, tasks: dict[int, list[str]]) -> pd.DataFrame:
    """A row for each task, in place of an array's range. A cluster's name stays before the id."""
    if (is_array := jobs.index.isin(list(tasks))).any():
        arrays = zip(
            jobs.index[is_array], jobs["id"][is_array].str.replace("[^/]*$", "", regex=True), strict=True
        )
        ids = [cluster + task for row, cluster in arrays for task in tasks[row]]
        jobs = jobs.loc[jobs.index.repeat([len(tasks.get(row, [row])) for row in jobs.index.tolist()])]
        jobs.loc[jobs.index.isin(list(tasks)), "id"] = ids
    return jobs.reset_index(drop=True)


def _with_unique_ids(records: pd.DataFrame) -> pd.DataFrame:
    """The history knows a job by its id and its submission, which two clusters' jobs may share."""
    ids, clusters = records["id"], records["cluster"]
    first = clusters.groupby(codes_of(ids, records["submitted"])).transform("first")
    return records.assign(id=ids.where(clusters == first, clusters + "/" + ids))


def _no_history(path: Path, command: str) -> InputError:
    return InputError(f"{path}: is the output of {command}, which shows only the present. {ADVICE}")
