"""sacct's rows as records, and its records as jobs and attempts, for both imports and the live cluster."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import tzinfo
from itertools import product
from sys import intern
from typing import Any, NamedTuple

from gpuplan.config.node_pools import NodePools
from gpuplan.config.settings import Settings
from gpuplan.ingest.description import described
from gpuplan.ingest.jobs import LONGEST_SECONDS, MOST_GPUS, RAW_ID, UNFINISHED
from gpuplan.integrations.slurm import notation, sacct_text
from gpuplan.integrations.slurm.notes import split_notes
from gpuplan.integrations.slurm.sacct_text import SacctFault, SacctRows
from gpuplan.model.gpu_units import WHOLE, GpuUnit, name_with
from gpuplan.model.jobs import Attempt, JobSpec, Outcome
from gpuplan.model.units import MINUTE, Instant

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
    "JobID,JobIDRaw,JobName,User,Account,Partition,Submit,Start,End,Timelimit,NodeList,AllocTRES,ReqTRES,"
    "Comment,State"
)
# A requeue resets a job's submit time. Ids are reused too, but not so soon after the last job's end.
REQUEUE_SECONDS = 10 * MINUTE


class SacctRecord(NamedTuple):
    """One attempt or wait of a job in the accounting. `gpus`, `cpus` and `memory_gb` are totals.

    `units` has its GPUs by unit, or else its shards or MPS, which `gpus` then counts.
    `raw_id` is the plain number of an array's task or a component that has run, and otherwise empty.
    """

    id: str
    cluster: str
    submitted: Instant | None
    started: Instant | None
    ended: Instant | None
    elapsed: float | None
    outcome: Outcome | None
    gpus: int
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
    row: int
    raw_id: str = ""
    units: tuple[notation.Gres, ...] = ()

    @property
    def unit(self) -> GpuUnit:
        return self.units[0].unit if self.units else WHOLE

    def counts_in(self, node_pools: NodePools) -> bool:
        """Whether it has GPUs. Shards count only where a pool says what share of a GPU they are."""
        if not self.unit.sharing:
            return bool(self.gpus)
        machines = notation.expand_hostlist(self.hostlist) or [""]
        return bool(node_pools.pools_of(machines, self.gpu_type, self.unit))


@dataclass(slots=True)
class Accounting:
    """All that sacct printed. Every row is a record, a fault, a step of a job, or a repeat of a record."""

    records: list[SacctRecord] = field(default_factory=list)
    faults: list[SacctFault] = field(default_factory=list)
    steps: int = 0
    repeats: int = 0


def read_text(lines: Iterable[str], zone: tzinfo | None = None) -> Accounting:
    """From `sacct --parsable2`, with any delimiter and any columns that include JobID and State."""
    return read_rows(sacct_text.rows_in(lines), zone)


def read_rows(rows: SacctRows, zone: tzinfo | None) -> Accounting:
    return _collected(row if isinstance(row, SacctFault) else _record_or_fault(*row, zone) for row in rows)


def read_json(document: Mapping[str, Any]) -> Accounting:
    return _collected(_json_records(document["jobs"]))


def attempts(records: Iterable[SacctRecord]) -> Iterator[tuple[SacctRecord, int]]:
    """Each record with its attempt's number, and its job's first submission."""
    latest: dict[tuple[str, str], tuple[SacctRecord, int]] = {}
    for record in sorted(records, key=lambda r: (r.submitted or r.started or 0, r.started or math.inf)):
        before, number = latest.get((record.cluster, record.id), (None, 0))
        if before and before.submitted != record.submitted:
            is_requeued = before.ended and (record.submitted or 0) <= before.ended + REQUEUE_SECONDS
            before = before if is_requeued else None
        attempt = (record._replace(submitted=before.submitted), number + 1) if before else (record, 0)
        latest[record.cluster, record.id] = attempt
        yield attempt


def job_spec_of(record: SacctRecord, node_pools: NodePools, settings: Settings) -> JobSpec:
    assert record.submitted
    nodes = notation.expand_hostlist(record.hostlist)
    count, said = len(nodes) or 1, {"user": record.user, "name": record.name, RAW_ID: record.raw_id}
    job = JobSpec(
        id=record.id,
        submitted=record.submitted,
        gpus=record.gpus,
        limit_seconds=None if record.limit_seconds == notation.NO_LIMIT_SECONDS else record.limit_seconds,
        gpus_per_node=record.gpus // count if count > 1 and not record.gpus % count else None,
        pools=node_pools.pools_for(nodes[: record.gpus], record.gpu_type, record.unit)
        if nodes or record.unit != WHOLE
        else (),
        description={key: text for key, text in said.items() if text},
        queue=record.partition,
        cpus=record.cpus / count,
        memory_gb=record.memory_gb / count,
        manager="slurm",
        managed=settings.queue(record.partition) is not None,
    )
    return described(job, record.account, split_notes(record.comment)[0], settings)[0]


def attempt_of(record: SacctRecord, number: int, node_pools: NodePools, settings: Settings) -> Attempt:
    """The attempt in a record. Of a job that ran partly in the pools, only that part counts."""
    assert record.started
    job = job_spec_of(record, node_pools, settings)
    held, pooled = Counter[str](), Counter[str]()
    for unit, count, gpu_type in record.units:
        for machine, gpus in notation.spread(count, notation.expand_hostlist(record.hostlist)).items():
            node = node_pools.node(machine, gpus, gpu_type, unit)
            held[name := node.name if node else name_with(machine, unit)] += gpus
            pooled[name] += gpus if node else 0
    started = max(record.started, job.submitted)
    note, outcome = split_notes(record.comment)[1].pin, record.outcome
    if note and note.notice_ends is not None and outcome in ("completed", "failed"):
        outcome = "preempted"  # It exited on gpuplan's notice.
    return Attempt(
        job, started, dict(+pooled or +held), number, record.ended and max(record.ended, started), outcome
    )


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


def _record_of(row: int, cells: Mapping[str, str], zone: tzinfo | None) -> SacctRecord | None:
    """Read one row. Returns None for a step of a job, and raises `ValueError` if it is unreadable."""
    cell = cells.get
    job = cells["jobidraw"] if "jobid" not in cells and "jobidraw" in cells else cells["jobid"]
    if not sacct_text.JOB_ID.fullmatch(job):
        raise ValueError(f"{job[:60]!r} is not a job id")
    if "." in job.partition("[")[0]:
        return None
    state = _state(cells["state"])
    units = next(filter(None, (notation.units_in(cell(name, "")) for name in sacct_text.GPU_COLUMNS)), ())
    if units[1:]:
        units = tuple(gres for gres in units if gres.unit.sharing == units[0].unit.sharing)
    gpus, gpu_type = sum(gres.gpus for gres in units), units[0].gpu_type if units else None
    if gpus > MOST_GPUS:
        raise ValueError(f"has over {MOST_GPUS:,} GPUs")
    elapsed = _elapsed(cells)
    submitted, started, ended = _times(cells, elapsed, zone)
    if not _has_run(cells, state, started == ended):
        started = None
    elif started and ended and ended < started:
        raise ValueError("ends before it starts; export it with SLURM_TIME_FORMAT=%s")
    notation.expand_hostlist(cell("nodelist", ""))
    limit = notation.seconds_in(cell("timelimit") or cell("timelimitraw", ""))
    return SacctRecord(
        job,
        intern(cell("cluster", "")),
        submitted,
        started,
        ended if OUTCOMES[state] else None,
        elapsed,
        OUTCOMES[state],
        gpus,
        gpu_type,
        *notation.cpus_and_memory_gb(cell("alloctres") or cell("reqtres", "")),
        limit if limit and limit <= LONGEST_SECONDS else None,
        # A million records repeat a few of these.
        intern(cell("nodelist", "")),
        intern(cell("partition", "")),
        intern(cell("account", "")),
        intern(cell("user", "")),
        intern(cell("jobname", "")),
        cell("comment", ""),
        row,
        raw if started and (raw := cell("jobidraw", "")).isdecimal() and raw != job else "",
        units,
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


def _has_run(cells: Mapping[str, str], state: str, took_no_time: bool) -> bool:
    """A job that is cancelled while it waits may be given a start, but never nodes."""
    if state == "PENDING" or cells.get("nodelist") in ("None assigned", "None"):
        return False
    if not took_no_time:
        return True
    given = cells.get("nodelist") or cells.get("alloctres")
    return state != "CANCELLED" if given is None else given not in notation.UNSET


def _elapsed(cells: Mapping[str, str]) -> float | None:
    raw = cells.get("elapsedraw", "")
    seconds = float(raw) if raw.isdecimal() else notation.seconds_in(cells.get("elapsed", ""))
    if seconds and seconds > LONGEST_SECONDS:
        raise ValueError("has run for over ten years")
    return seconds


def _times(cells: Mapping[str, str], elapsed: float | None, zone: tzinfo | None) -> Times:
    """Where clocks went back, a local time has two readings. The row's other times tell which is meant."""
    texts = [cells.get(column, "") for column in sacct_text.TIME_COLUMNS]
    times: Times = tuple([notation.instant_in(text, zone) for text in texts])
    if zone and _misfit(times, elapsed):
        readings = ([notation.instant_in(text, zone, fold) for fold in (0, 1)] for text in texts)
        times = min(product(*readings), key=lambda reading: _misfit(reading, elapsed))
    submitted, started, ended = times
    if elapsed is not None and started and "end" not in cells:
        ended = started + elapsed
    if elapsed is not None and ended and "start" not in cells:
        started = ended - elapsed
    return submitted, started, ended


def _misfit(times: Times, elapsed: float | None) -> int:
    submitted, started, ended = times
    if not started:
        return 0
    is_disordered = started < (submitted or 0) or (ended or started) < started
    return 2 * is_disordered + bool(ended and elapsed is not None and abs(ended - started - elapsed) > MINUTE)


def _collected(read: Iterable[SacctRecord | SacctFault | None]) -> Accounting:
    """Of a record's repeats, the one that knows most is kept."""
    accounting, records = Accounting(), dict[tuple[object, ...], SacctRecord]()
    for item in read:
        if item is None:
            accounting.steps += 1
        elif isinstance(item, SacctFault):
            accounting.faults.append(item)
        elif (seen := records.setdefault(item[:4], item)) is not item:
            accounting.repeats += 1
            records[item[:4]] = max(item, seen, key=lambda r: (r.outcome is not None, r.elapsed or 0))
    accounting.records = list(records.values())
    return accounting


def _record_or_fault(
    row: int, cells: Mapping[str, str], zone: tzinfo | None
) -> SacctRecord | SacctFault | None:
    try:
        return _record_of(row, cells, zone)
    except KeyError as error:
        return SacctFault(row, f"has no {error.args[0]}; add that column to sacct's --format")
    except (ValueError, OverflowError) as error:
        return SacctFault(row, str(error))


def _json_records(jobs: Iterable[Any]) -> Iterator[SacctRecord | SacctFault | None]:
    for row, job in enumerate(jobs, start=1):
        try:
            yield _record_or_fault(row, _as_cells(job), None)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            yield SacctFault(row, f"is not a job as sacct writes one ({error!r})")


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
