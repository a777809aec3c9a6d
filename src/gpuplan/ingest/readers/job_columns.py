"""Recognising a job table and its columns, by their usual names or as one of the public traces."""

import re
from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches
from itertools import chain
from pathlib import Path
from typing import Any

from gpuplan.ingest.export import ReadOptions
from gpuplan.ingest.sheets.sheet import Sheet, cell_text, letters_of, sheet_of
from gpuplan.ingest.sheets.values import SPELLINGS
from gpuplan.model.errors import InputError

# Best first, as letters alone: `submit_time`, `SubmitTime` and `Submit time (UTC)` are all `submittime`.
USUAL_NAMES = {
    "id": "id jobid jobnumber jobno job jobuuid runid taskid workloadid uuid",
    "submitted": "submitted submit submittime submittedtime submissiontime submittedat submittedon "
    "submitdate submission submissiondate submitts submittimestamp timesubmit queuedat queued "
    "arrival arrivaltime",
    "started": "started start starttime startedat startdate startts starttimestamp timestart begin begintime",
    "ended": "ended end endtime endedat enddate endts endtimestamp timeend finish finished finishtime "
    "finishedat completedat completiontime stoptime",
    "gpus": "gpus numgpus numgpu gpunum gpucount ngpus ngpu numberofgpus noofgpus totalgpus allocgpus "
    "gpusallocated allocatedgpus gpusrequested requestedgpus reqgpus gpurequest gpu",
    "run_seconds": "runseconds run runtime duration elapsed elapsedtime runningtime runduration jobduration "
    "executiontime exectime wallclock walltime",
    "limit_seconds": "limitseconds limit timelimit walltimelimit requestedtime maxruntime",
    "outcome": "outcome state status jobstate jobstatus finalstatus",
    "team": "team teamname vc virtualcluster account group tenant department",
    "user": "user username userid owner submitter",
    "queue": "queue queuename partition",
}
# Any log has these, so they count only in what is a job table on other grounds.
ANY_TIME = "createdat created creationtime creationtimestamp timestamp datetime time date"
OF_A_LOG = ("requestid", "prompttokens")  # Requests have ids, arrivals and durations too.
UNITS = "|".join(word for words in SPELLINGS.values() for word in words)
TIMED = ("submitted", "started", "ended", "run_seconds", "limit_seconds")
JOB_HEADINGS = {name for names in USUAL_NAMES.values() for name in names.split()}

OUTCOME_WORDS = {
    "completed": "complete pass passed succeeded success successful finished done ok cd",
    "failed": "fail failure error errored crashed node_fail boot_fail out_of_memory oom oomkilled f nf",
    "cancelled": "canceled killed aborted stopped deleted ca",
    "timeout": "timed_out timedout time_out deadline deadline_exceeded deadlineexceeded to",
    "preempted": "evicted requeued pr",
    "running": "active in_progress completing r cg",
    "waiting": "pending queued submitted held pd",
}
OUTCOMES = {word: outcome for outcome, words in OUTCOME_WORDS.items() for word in words.split()}

PHILLY = {"timestamp", "duration", "num_gpus", "gpu_time", "cluster"}
ITP = {"job_id", "submission_time", "duration", "num_gpu"}
PHILLY_LOG = {"jobid", "attempts", "submitted_time"}
LOG_HEADER = ["id", "attempt", "submitted", "started", "ended", "gpus", "outcome", "team", "user", "ran_on"]


def is_jobs(sheet: Sheet) -> bool:
    found = _matches(sheet)
    timed = "run_seconds" in found or "ended" in found
    named = letters_of(found.get("id", "")).startswith("job")
    if not named and "gpus" not in found and any(letters_of(c) in OF_A_LOG for c in sheet.cells.columns):
        return False
    if "submitted" in found:
        return timed or "id" in found or "gpus" in found
    return timed and (named or ("gpus" in found and ("id" in found or "service" not in sheet.cells)))


def name_columns(sheet: Sheet) -> None:
    """Give the columns gpuplan's names, and refuse a sheet that lacks one that is needed."""
    for ours, theirs in _matches(sheet).items():
        if ours != theirs:
            sheet.rename(theirs, ours)
    if "submitted" not in sheet.cells and (column := _first(sheet, ANY_TIME, timed=True)):
        sheet.rename(column, "submitted")
    present = set(sheet.cells)
    needs = {
        "submitted": bool({"submitted", "started"} & present),
        "gpus": "gpus" in present,
        "run_seconds": "run_seconds" in present or {"started", "ended"} <= present,
    }
    if absent := [column for column, met in needs.items() if not met]:
        options = " ".join(f"--column {column}={_likeliest(sheet, column)}" for column in absent)
        raise InputError(
            f"{sheet.path}: the header lacks {', '.join(absent)}. A job table needs submitted, gpus, and "
            f"run_seconds or both started and ended. {sheet.list_headings()} "
            f"Say which is which, like {options}."
        )


def _matches(sheet: Sheet) -> dict[str, str]:
    """The sheet's column for each of gpuplan's. A column that the user has named keeps that name."""
    found = {
        ours: ours if ours in sheet.cells else _first(sheet, names, ours in TIMED)
        for ours, names in USUAL_NAMES.items()
    }
    return {ours: theirs for ours, theirs in found.items() if theirs}


def _first(sheet: Sheet, names: str, timed: bool) -> str | None:
    suffix = f"(?:in)?(?:{UNITS}|utc|gmt|local|epoch|unix|hh?mm|h{{0,2}}mmss)?" if timed else ""
    columns = {letters_of(column): column for column in reversed(sheet.cells.columns)}
    matching = (
        column
        for name in names.split()
        for letters, column in columns.items()
        # `runs` counts runs; `run_s` is seconds.
        if letters == name or (re.fullmatch(name + suffix, letters) and not column.isalpha())
        or (len(name) > 5 and re.fullmatch(name + suffix, letters))
    )  # fmt: skip
    return next(matching, None)


def _likeliest(sheet: Sheet, ours: str) -> str:
    spare = {letters_of(column): column for column in sheet.cells.columns if column not in USUAL_NAMES}
    near = (match for name in USUAL_NAMES[ours].split() for match in get_close_matches(name, spare, 1, 0.7))
    return spare.get(next(near, "?"), "THEIRS")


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
    sheet.format, sheet.options = "JSON", options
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
