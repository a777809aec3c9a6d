"""sacct's cells as a table of records, read by column, for both imports and the live cluster."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import tzinfo
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gpuplan.ingest.jobs import LONGEST_SECONDS, MOST_GPUS, UNFINISHED, YEAR_2200
from gpuplan.ingest.sheets.content import LONGEST_CELL
from gpuplan.ingest.sheets.distinct import Faults, codes_of, good_rows, read_distinct, read_numbers, reject
from gpuplan.integrations.slurm import notation, sacct_text
from gpuplan.integrations.slurm.sacct_mending import JOB_ID
from gpuplan.integrations.slurm.sacct_text import COLUMNS_READ, GPU_FIELDS, TIME_FIELDS
from gpuplan.model.jobs import Outcome
from gpuplan.model.units import HOUR, MINUTE, Instant

OUTCOMES: dict[str, Outcome | None] = {
    "COMPLETED": "completed",
    "CANCELLED": "cancelled",
    "REVOKED": "cancelled",
    **dict.fromkeys(("TIMEOUT", "DEADLINE"), "timeout"),
    **dict.fromkeys(("FAILED", "OUT_OF_MEMORY", "BOOT_FAIL", "LAUNCH_FAILED"), "failed"),
    **dict.fromkeys(("PREEMPTED", "REQUEUED", "NODE_FAIL", "RESIZING"), "preempted"),
    **dict.fromkeys(("PENDING", "RUNNING", "SUSPENDED", "COMPLETING", "CONFIGURING")),
}

Times = tuple[Instant | None, ...]
StoredRow = dict[str, Any]

COLUMNS = (
    "JobID,JobIDRaw,JobName,User,Account,Partition,Submit,Start,End,Suspended,Timelimit,NodeList,AllocTRES,"
    "ReqTRES,Comment,State"
)
# A requeue resets a job's submit time. Ids are reused too, but not so soon after the last job's end.
REQUEUE_SECONDS = 10 * MINUTE

_TEXTS = ("cluster", "nodelist", "partition", "account", "user", "jobname", "comment")
_LOCAL_TIME = r"\d{4}-\d\d-\d\d[T ]\d\d:[0-5]\d:[0-5]\d"
_OF_GPUS = r"(?:gpu|shard|mps)(?:[:=(]|$)|^[^=]*$"


@dataclass(frozen=True, slots=True)
class Accounting:
    """All that sacct printed. Every row is a record, a fault, a step of a job, or a repeat of a record.

    A record is one attempt or wait of a job. Rows are numbered by their line, or their place in a JSON list.
    Besides the cells in `_TEXTS`, `records` has these columns, where NaN is unknown:

    - `id`, and `raw_id`, which is the plain number of an array's task or a component that has run.
    - `state` and `outcome`.
    - `submitted`, `started`, `ended`, and the seconds `elapsed`, `suspended` and `limit_seconds`.
    - The totals `gpus`, `cpus` and `memory_gb`, and `gres`, which `notation.counted_units` reads.
    """

    records: pd.DataFrame
    faults: Faults
    steps: int
    repeats: int


def read_text(lines: Iterable[str], zone: tzinfo | None = None) -> Accounting:
    """From `sacct --parsable2`, with any delimiter and any columns that include JobID and State."""
    text, faults = "\n".join(lines), Faults()
    if (header := sacct_text.header_of(text)) is None:
        return read_cells(pd.DataFrame(), {1: "is not sacct's header"} if text.strip() else {}, zone)
    cells, steps = sacct_text.cells_in(Path("sacct"), [text], header, faults)
    return read_cells(cells, faults, zone, steps)


def read_json(document: Mapping[str, Any]) -> Accounting:
    rows, faults = {}, Faults()
    for row, job in enumerate(document["jobs"], start=1):
        try:
            rows[row] = _as_cells(job)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            faults[row] = f"is not a job as sacct writes one ({error!r})"
    return read_cells(pd.DataFrame(list(rows.values()), list(rows), dtype="str"), faults, None)


def read_cells(cells: pd.DataFrame, faults: Faults, zone: tzinfo | None, steps: int = 0) -> Accounting:
    """Read a table of text. Its bad rows and its steps add to the `faults` and `steps` already known."""
    ids = cells.get("jobid", cells.get("jobidraw", pd.Series(dtype="str")))
    for row in ids.index[~sacct_text.matches(pa.array(ids, pa.large_string()), JOB_ID.pattern)].tolist():
        faults.setdefault(row, f"{ids[row][:60]!r} is not a job id")
    is_good = ~cells.index.isin(list(faults))
    is_step = is_good & ids.str.match(r"[^\[.]*\.")
    records = good_rows(_records_of(cells.assign(id=ids)[is_good & ~is_step], faults, zone), faults)
    distinct = _without_repeats(records)
    return Accounting(distinct, faults, steps + int(is_step.sum()), len(records) - len(distinct))


def attempts(records: pd.DataFrame) -> pd.DataFrame:
    """The records in order of time, each with its `attempt` number and its job's first submission."""
    submitted, started, ended = (records[name].to_numpy() for name in ("submitted", "started", "ended"))
    since = records["submitted"].fillna(records["started"]).fillna(0)
    # Within `order`, a job's records are together, and `firsts` points at its first.
    in_time = np.lexsort((np.nan_to_num(started, nan=np.inf), since))
    jobs = codes_of(records["id"], records["cluster"])
    order = in_time[np.argsort(jobs[in_time], kind="stable")]
    this, last, asked = order[1:], order[:-1], np.nan_to_num(submitted)
    is_requeued = (asked[this] == asked[last]) | (asked[this] <= ended[last] + REQUEUE_SECONDS)
    goes_on, places = np.r_[False, is_requeued & (jobs[this] == jobs[last])], np.arange(len(order))
    firsts = np.maximum.accumulate(np.where(goes_on, 0, places))
    back = np.argsort(order)
    numbered = records.assign(attempt=(places - firsts)[back], submitted=submitted[order[firsts]][back])
    # What follows a resize is submitted then, but may keep the job's first start, and its age since.
    early = np.nan_to_num(submitted - started).clip(min=0)
    numbered = numbered.assign(started=started + early, elapsed=(records["elapsed"] - early).clip(lower=0))
    return numbered.take(in_time)


def join_requeues(rows: Iterable[StoredRow]) -> Iterator[StoredRow]:
    """Join up the stored attempts of a requeued job that came from different exports.

    A requeue resets the job's submit time, so an export that lacks the earlier attempts shows a new job.
    `rows` share an id, and are in order of their start.
    """
    submissions: set[float] = set()  # Those under which the job in hand is stored.
    last: StoredRow | None = None
    for row in rows:
        if last and (row["submitted"] in submissions or _is_requeue(row, last)):
            submissions.add(row["submitted"])
            job = {"submitted": last["submitted"], "attempt": last["attempt"]}
            if row["started"] is None:  # The wait of a job that has already run is not kept.
                continue
            if row["started"] == last["started"]:
                last = max(last, row, key=_progress) | job
                continue
            row = row | job | {"attempt": max(last["attempt"] + 1, row["attempt"])}
        else:
            submissions = {row["submitted"]}
        if last:
            yield last
        last = row
    if last:
        yield last


def _records_of(cells: pd.DataFrame, faults: Faults, zone: tzinfo | None) -> pd.DataFrame:
    """A record for each row of a job, even a bad one."""
    has, empty = set(cells.columns), pd.Series("", cells.index, dtype="str")
    for name, column in cells.items():
        reject(faults, column.str.len() > LONGEST_CELL, f"its {name} has over {LONGEST_CELL:,} characters")
    cells = pd.DataFrame({name: cells.get(name, empty) for name in ("id", *COLUMNS_READ)}, copy=False)
    state = read_distinct(_state, [cells["state"]], faults, {"state": "str"})["state"]
    outcome = read_distinct(OUTCOMES.get, [state], faults, {"outcome": "str"})["outcome"]
    resources = _resources(cells, faults)
    reject(faults, resources["gpus"] > MOST_GPUS, f"has over {MOST_GPUS:,} GPUs")
    elapsed = _whole_numbers(cells["elapsedraw"])
    elapsed = elapsed.fillna(read_numbers(notation.seconds_in, cells["elapsed"][elapsed.isna()], faults))
    reject(faults, elapsed > LONGEST_SECONDS, "has run for over ten years")
    submitted, started, ended = _times(cells, elapsed, faults, zone)
    ended = ended if "end" in has else started + elapsed
    started = started if "start" in has else ended - elapsed
    started = started.where(_has_run(cells, has, state, started.fillna(0) == ended.fillna(0)) & (started > 0))
    reject(faults, ended < started, "ends before it starts; export it with SLURM_TIME_FORMAT=%s")
    # Elapsed leaves out the time suspended, so that tells it where it is not stated readably.
    suspended = read_numbers(notation.seconds_in, cells["suspended"], {})
    suspended = suspended.fillna((ended - started - elapsed).where(lambda rest: rest > MINUTE))
    limit = read_numbers(notation.seconds_in, _either(cells["timelimit"], cells["timelimitraw"]), faults)
    raw = cells["jobidraw"]
    return cells[["id", *_TEXTS]].assign(
        raw_id=raw.where(started.notna() & raw.str.isdecimal() & (raw != cells["id"]), ""),
        state=state,
        outcome=outcome,
        submitted=submitted,
        started=started,
        ended=ended.where(outcome.notna()),
        elapsed=elapsed,
        suspended=suspended.where(suspended.between(1, LONGEST_SECONDS)),
        limit_seconds=limit.where(limit.between(1, LONGEST_SECONDS) & (limit != notation.NO_LIMIT_SECONDS)),
        **resources,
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


def _has_run(
    cells: pd.DataFrame, has: set[str], state: "pd.Series[str]", took_no_time: "pd.Series[bool]"
) -> "pd.Series[bool]":
    """A job that is cancelled while it waits may be given a start, but never nodes."""
    given = _either(cells["nodelist"], cells["alloctres"])
    was_given = (~given.isin(notation.UNSET)).where(given.ne("") | ("alloctres" in has), state != "CANCELLED")
    has_waited = (state == "PENDING") | cells["nodelist"].isin(("None assigned", "None"))
    return ~has_waited & (~took_no_time | was_given)


def _resources(cells: pd.DataFrame, faults: Faults) -> dict[str, "pd.Series[Any]"]:
    """The GPUs of the first list that has any, and the CPUs and memory of the first list of TRES."""
    lists = _entries(_either(cells["alloctres"], cells["reqtres"]))
    gres, gpus = lists["gres"], read_numbers(_count_gpus, lists["gres"], faults)
    for name in GPU_FIELDS[1:]:
        if len(others := cells[name][(gpus == 0) & (cells[name] != "")]):
            others = _entries(others)["gres"]
            gres = gres.mask(gres.index.isin(others.index), others)
            gpus.update(read_numbers(_count_gpus, others, faults))
    cpus = read_numbers(notation.cpus_in, lists["cpu"].str[4:], faults)
    memory_gb = read_numbers(notation.gigabytes_in, lists["mem"].str[4:], faults)
    return {"gres": gres, "gpus": gpus, "cpus": cpus, "memory_gb": memory_gb}


def _entries(lists: "pd.Series[str]") -> pd.DataFrame:
    """Each list's entries of GPUs, of CPUs and of memory. They have far fewer values than whole lists do."""
    codes, distinct = pd.factorize(lists)
    split = pc.split_pattern(pa.chunked_array(pa.array(distinct, pa.large_string())).combine_chunks(), ",")
    entries, starts, parts = split.flatten().dictionary_encode(), split.offsets.to_numpy(), {}
    for name, pattern in {"gres": _OF_GPUS, "cpu": "^cpu=", "mem": "^mem="}.items():
        is_kept = pc.match_substring_regex(entries.dictionary, pattern).take(entries.indices)
        before = np.r_[0, np.cumsum(is_kept.to_numpy(zero_copy_only=False))]
        kept = pa.LargeListArray.from_arrays(before[starts], split.flatten().filter(is_kept))
        parts[name] = pd.array(pc.binary_join(kept, pa.scalar(",", pa.large_string())).take(codes), "str")
    return pd.DataFrame(parts, lists.index)


def _count_gpus(gres: str) -> int:
    return sum(unit.gpus for unit in notation.counted_units(gres))


def _either(first: "pd.Series[str]", second: "pd.Series[str]") -> "pd.Series[str]":
    return first.where(first != "", second)


def _whole_numbers(text: "pd.Series[str]") -> "pd.Series[float]":
    digits = pa.array(text, pa.large_string())
    numbers = pc.if_else(pc.ascii_is_decimal(digits), digits, None).cast(pa.float64())
    return pd.Series(numbers.to_numpy(zero_copy_only=False), text.index)


def _times(
    cells: pd.DataFrame, elapsed: "pd.Series[float]", faults: Faults, zone: tzinfo | None
) -> "list[pd.Series[float]]":
    """Each row's submission, start and end. A row with a time that is not plain is read by itself."""
    texts = cells[list(TIME_FIELDS)]
    times = pd.DataFrame({name: _plain_instants(texts[name], zone) for name in TIME_FIELDS})
    odd = good_rows(texts[(times.isna() & ~texts.isin(notation.UNSET)).any(axis="columns")], faults)
    rows = [elapsed[odd.index], *(odd[name] for name in TIME_FIELDS)]
    read = read_distinct(partial(_row_times, zone), rows, faults, dict.fromkeys(TIME_FIELDS, "float64"))
    times.loc[odd.index] = read
    return [times[name] for name in TIME_FIELDS]


def _plain_instants(text: "pd.Series[str]", zone: tzinfo | None) -> "pd.Series[float]":
    """Seconds since 1970, and local times in an hour that has one reading. Any other text is NaN."""

    def start_of(hour: str) -> Instant | None:
        ends = product(("00:00", "59:59"), (0, 1))
        first, again, *last = (notation.instant_in(f"{hour}:{clock}", zone, fold) for clock, fold in ends)
        return first if first and first == again and last == [first + HOUR - 1] * 2 else None

    instants = _whole_numbers(text)
    if zone and instants.isna().any():
        local = text[text.str.fullmatch(_LOCAL_TIME)]
        past = _whole_numbers(local.str[14:16]) * MINUTE + _whole_numbers(local.str[17:])
        instants = instants.fillna(read_numbers(start_of, local.str[:13], {}) + past)
    return instants.where((instants > 0) & (instants < YEAR_2200))


def _row_times(zone: tzinfo | None, elapsed: float, *texts: str) -> Times:
    """Where clocks went back, a local time has two readings. The row's other times tell which is meant."""
    readings = ([notation.instant_in(text, zone, fold) for fold in (0, 1)] for text in texts)
    return min(product(*readings), key=lambda reading: _misfit(reading, elapsed))


def _misfit(times: Times, elapsed: float) -> int:
    submitted, started, ended = times
    if not started:
        return 0
    is_disordered = started < (submitted or 0) or (ended or started) < started
    return 2 * is_disordered + bool(ended and abs(ended - started - elapsed) > MINUTE)


def _without_repeats(records: pd.DataFrame) -> pd.DataFrame:
    """Of a record's repeats, the one that knows most is kept, in the place of the first."""
    if records["id"].is_unique:
        return records
    same = codes_of(*(records[name] for name in ("id", "cluster", "submitted", "started")))
    order = np.lexsort((records["elapsed"].fillna(0), records["outcome"].notna(), same))
    return records.take(order[np.diff(same[order], append=-1) != 0])


def _as_cells(job: Mapping[str, Any]) -> dict[str, str]:
    array, het, time = job["array"], job["het"], job["time"]
    task = f"[{array['task']}]" if array.get("task") else notation.number_in(array["task_id"])
    tres = job["tres"]["allocated"] or job["tres"]["requested"]
    # A requeued attempt may be PENDING and REQUEUED at once.
    states = notation.words_in(job["state"]["current"])
    cells = {
        "jobid": notation.job_id(
            job["job_id"], array["job_id"], task, het["job_id"], notation.number_in(het["job_offset"])
        ),
        "jobidraw": job["job_id"],
        "state": "REQUEUED" if "REQUEUED" in states else states[0],
        "alloctres": ",".join(f"{t['type']}/{t['name'] or ''}".rstrip("/") + f"={t['count']}" for t in tres),
        "submit": notation.number_in(time["submission"]),
        "start": notation.number_in(time["start"]),
        "end": notation.number_in(time["end"]),
        "elapsedraw": notation.number_in(time.get("elapsed")),
        "suspended": f"0:{notation.number_in(time.get('suspended')) or 0}",
        "timelimit": notation.number_in(time["limit"]),
        "nodelist": job["nodes"],
        "jobname": job["name"],
        "comment": job["comment"]["job"],
    } | {key: job[key] for key in ("cluster", "partition", "account", "user")}
    return {key: str(value or "") for key, value in cells.items()}


def _is_requeue(row: StoredRow, last: StoredRow) -> bool:
    if last["started"] is None:
        return False
    since_its_end = row["submitted"] - last["started"] - (last["run_seconds"] or 0)
    return row["started"] == last["started"] or bool(abs(since_its_end) <= REQUEUE_SECONDS)


def _progress(row: StoredRow) -> tuple[bool, float]:
    return row["outcome"] not in UNFINISHED, row["run_seconds"] or 0
