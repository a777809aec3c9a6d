"""Recognising a job table and its columns by their usual names."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from enum import StrEnum, auto
from typing import Any

from gpuplan.ingest.jobs import JOB_COLUMNS, RAW_ID
from gpuplan.ingest.sheets.sheet import Sheet, column_name, letters_of
from gpuplan.ingest.sheets.values import SPELLINGS, missing
from gpuplan.model.errors import InputError

# Best first, as letters alone: `submit_time`, `SubmitTime` and `Submit time (UTC)` are all `submittime`.
USUAL_NAMES = {
    "id": "id jobid jobnumber jobno job jobuuid runid taskid workloadid uuid",
    "submitted": "submitted submit submittime submittedtime submissiontime submittedat submittedon "
    "submitdate submission submissiondate submitts submittimestamp timesubmit queuedat queued "
    "arrival arrivaltime qtime",
    "wait": "wait waittime waited waiting waitingtime waitduration queuewait queuewaittime queuedelay "
    "queueingdelay queuingdelay queueingtime queuingtime queueduration timeinqueue pendtime pendingtime "
    "queuetime queuedtime",
    "started": "started start starttime startedat startdate startts starttimestamp timestart begin "
    "begintime stime",
    "ended": "ended end endtime endedat enddate endts endtimestamp timeend finish finished finishtime "
    "finishedat completedat completiontime stoptime",
    "gpus": "gpus numgpus numgpu gpunum gpucount ngpus ngpu numberofgpus noofgpus totalgpus allocgpus "
    "gpusallocated allocatedgpus gpusrequested requestedgpus reqgpus gpurequest resourcelistngpus gpu",
    "nodes": "nodes numnodes nodenum nodecount nnodes numberofnodes noofnodes totalnodes allocnodes "
    "nodesallocated allocatednodes nodesalloc nodesused nodesrequested requestednodes reqnodes nodesreq "
    "nodect resourcelistnodect resourcelistnodes resourcelistselect nexechost numhosts workernum",
    "gpus_per_node": "gpuspernode gpupernode ngpuspernode numgpuspernode gpusnode gpusperhost gpusperworker",
    "run_seconds": "runseconds run runtime duration elapsed elapsedtime runningtime runduration jobduration "
    "executiontime exectime resourcesusedwalltime wallclock walltime",
    "limit_seconds": "limitseconds limit timelimit walltimelimit requestedtime maxruntime "
    "resourcelistwalltime",
    "outcome": "outcome state status jobstate jobstatus finalstatus",
    "team": "team teamname vc virtualcluster account group tenant department",
    "user": "user username userid owner submitter",
    "queue": "queue queuename partition",
}
# Any log has these, so they count only in what is a job table on other grounds.
ANY_TIME = "createdat created creationtime creationtimestamp timestamp datetime time date"
OF_A_LOG = ("requestid", "prompttokens")  # Requests have ids, arrivals and durations too.
UNITS = "|".join(word for words in SPELLINGS.values() for word in words)
TIMED = ("submitted", "wait", "started", "ended", "run_seconds", "limit_seconds")
# Under these headings, a table may instead have the names of nodes, a yes or no, or a moment.
NOT_MEANT = {
    "nodes": r"\[?[A-Za-z].*|(?:[0-9]+\.){3}.*",
    "wait": r"[^0-9]+|.*[0-9][-/.][0-9]+[-/.][0-9].*|1[0-9]{9}.*",
}
GPU_TIME = "gputime gpuhours gpuminutes gpuseconds gpusecs"
DESCRIBING_NUMBERS = (
    "params_b", "tokens", "seq_len", "batch_per_gpu", "lora_rank", "bits", "tokens_in", "tokens_out",
)  # fmt: skip
# The further columns that forecasts and reports know.
DESCRIBING = (
    *DESCRIBING_NUMBERS, "active_params_b", "variant", "base_bits", "padding_free", "precision",
    "fused_kernels", "gradient_checkpointing", "sharding", "gpu_type", "algorithm", "calibration",
    "concurrency", "replica_gpus", "cache_bits", "optimizer_bits",
    "user", "name", "project", "account", "namespace", "model", RAW_ID,
)  # fmt: skip


class JobInput(StrEnum):
    """The columns that fill in or check the job table's, and are not kept."""

    wait = auto()
    """How long it waited to start. `-1` is unknown, and so is an unreadable wait unless `--column` names the
    column. `--column wait_minutes=THEIRS` gives its unit too."""
    ended = auto()
    """When it ended. Beside `started` or `wait`, a job with no end and no `outcome` has not ended yet."""
    nodes = auto()
    """How many nodes it had, or PBS's `2:ncpus=8:ngpus=4`. Without `gpus`, its size is this times
    `gpus_per_node`, or times the 4 of `--column gpus_per_node=4`, or else whole nodes of the
    configuration."""


INPUTS = tuple(column.value for column in JobInput)
JOB_NAMES = (*JOB_COLUMNS, *INPUTS, *DESCRIBING, "gpu_time")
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


def is_jobs(sheet: Sheet) -> bool:
    found = _matches(sheet)
    timed = "run_seconds" in found or "ended" in found
    named = letters_of(found.get("id", "")).startswith("job")
    if not named and "gpus" not in found and any(letters_of(c) in OF_A_LOG for c in sheet.cells.columns):
        return False
    if "submitted" in found:
        return timed or "id" in found or "gpus" in found
    sized = "gpus" in found or ("nodes" in found and "started" in found)
    return timed and (named or (sized and ("id" in found or "service" not in sheet.cells)))


def name_columns(sheet: Sheet) -> None:
    """Give the columns gpuplan's names, and refuse a sheet that lacks one that is needed."""
    found = _matches(sheet)
    for other in NOT_MEANT.keys() & set(sheet.cells) - found.keys():
        sheet.rename(other, f"site_{other}")
    for ours, theirs in found.items():
        if ours != theirs:
            sheet.rename(theirs, ours)
    if letters_of(sheet.heading("team")) == "account" and "account" not in sheet.cells:
        sheet.cells["account"] = sheet.cells["team"]  # It is also the job's project.
    if "submitted" not in sheet.cells and (column := _first(sheet.cells, ANY_TIME, timed=True)):
        sheet.rename(column, "submitted")
    if absent := lacking(sheet):
        options = " ".join(f"--column {column}={_likeliest(sheet, column)}" for column in absent)
        raise InputError(
            f"{sheet.path}: the header lacks {', '.join(absent)}. A job table needs submitted, gpus or "
            f"nodes, and run_seconds or both started and ended. {sheet.list_headings()} "
            f"Say which is which, like {options}."
        )


def lacking(sheet: Sheet) -> list[str]:
    """The columns that a job table needs, and that the sheet's neither are nor give."""
    has = set(_matches(sheet)) | ({"submitted"} if _first(sheet.cells, ANY_TIME, timed=True) else set())
    has_start = "started" in has or {"submitted", "wait"} <= has or {"ended", "run_seconds"} <= has
    # Nodes stand for whole nodes only if no column may say otherwise.
    is_whole = "nodes" in has and (mapped_name(sheet, "nodes") or not _may_count_gpus(sheet))
    has_each = "gpus_per_node" in has or "gpus_per_node" in sheet.options.columns
    needs = {
        "submitted": "submitted" in has or has_start,
        "gpus": "gpus" in has or is_whole or ("nodes" in has and has_each),
        "run_seconds": "run_seconds" in has or (has_start and "ended" in has),
    }
    return [column for column, met in needs.items() if not met]


def mapped_name(sheet: Sheet, column: str) -> str | None:
    """The name under which `--column` gave this column, if it did."""
    heading = column_name(sheet.heading(column)) if column in sheet.cells else None
    return next((o for o, theirs in sheet.options.columns.items() if column_name(theirs) == heading), None)


def usual_name(heading: str) -> str | None:
    """The column that a heading is read as, where no other has a better claim."""
    found = (ours for ours, names in USUAL_NAMES.items() if _first([heading], names, ours in TIMED))
    return next(found, heading if heading in JOB_NAMES else None)


def gpu_time_column(sheet: Sheet) -> str | None:
    return _first(sheet.cells, GPU_TIME, timed=True)


def _may_count_gpus(sheet: Sheet) -> bool:
    unknown = (column for column in sheet.cells.columns if not usual_name(column))
    of_another_thing = re.compile("type|model|name|mem|util|time|hour|sec|min|power|energy")
    return any(re.search("gpu|gres|tres|accel", c) and not of_another_thing.search(c) for c in unknown)


def _matches(sheet: Sheet) -> dict[str, str]:
    """The sheet's column for each of gpuplan's. A column that the user has named goes first."""
    told = [column for column in sheet.options.columns if column in sheet.cells]
    found = {
        ours: ours
        if ours in sheet.cells
        else _first(told, names, ours in TIMED) or _first(sheet.cells, names, ours in TIMED)
        for ours, names in USUAL_NAMES.items()
    }
    for ours, form in NOT_MEANT.items():
        if (column := found[ours]) and column not in told:
            text = sheet.text(column).head(1000)
            found[ours] = None if text[~missing(text)].str.fullmatch(form).mean() > 0.5 else column
    return {ours: theirs for ours, theirs in found.items() if theirs}


def _first(headings: Iterable[Any], names: str, timed: bool) -> str | None:
    suffix = f"(?:in)?(?:{UNITS}|utc|gmt|local|epoch|unix|hh?mm|h{{0,2}}mmss)?" if timed else ""
    columns: dict[str, str] = {letters_of(column): column for column in reversed(list(headings))}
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
