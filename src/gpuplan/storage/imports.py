"""Storing what was read from the user's files.

Joining up a requeued Slurm job whose attempts came from different exports.

A requeue resets the job's submit time, so an export that lacks the earlier attempts shows a new job.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from sqlalchemy import Connection, Engine, delete, func, insert, select

from gpuplan.ingest.export import Export
from gpuplan.ingest.jobs import UNFINISHED
from gpuplan.integrations.slurm.sacct_records import REQUEUE_SECONDS
from gpuplan.storage import schema
from gpuplan.storage.database import writing
from gpuplan.storage.history import Changes, count_rows, merge_demand, merge_jobs, withdraw
from gpuplan.storage.schema import jobs
from gpuplan.storage.utilization import Utilization

Stored = dict[str, Any]


def store_exports(engine: Engine, exports: Sequence[Export]) -> list[Changes]:
    """All in one transaction."""
    with writing(engine) as connection:
        return [_store(connection, export) for export in exports]


def _store(connection: Connection, export: Export) -> Changes:
    if export.kind == "utilization":
        return Changes(Utilization(connection.engine, "real").add_within(connection, export.table), 0)
    if export.kind == "demand":
        return merge_demand(connection, "real", export.table)
    withdraw(connection, "real", export.withdrawn)
    before = count_rows(connection, "real", schema.jobs)
    changes = merge_jobs(connection, "real", export.table, export.stated, export.is_estimate)
    if not export.table["manager"].eq("slurm").any():
        return changes
    _rejoin_requeues(connection, "real")
    return changes._replace(new=max(count_rows(connection, "real", schema.jobs) - before, 0))


def _rejoin_requeues(connection: Connection, origin: str) -> None:
    ours = (jobs.c.origin == origin) & (jobs.c.manager == "slurm")
    resubmitted = func.min(jobs.c.submitted) < func.max(jobs.c.submitted)
    split = select(jobs.c.id).where(ours).group_by(jobs.c.id).having(resubmitted)
    query = select(jobs).where(ours, jobs.c.id.in_(split)).order_by(jobs.c.id)
    stored = [dict(row) for row in connection.execute(query).mappings()]
    for _, group in groupby(stored, key=lambda row: row["id"]):
        rows = sorted(group, key=lambda row: (row["started"] or row["submitted"], row["submitted"]))
        if (joined := list(_joined(rows))) != rows:
            for row in rows:
                connection.execute(delete(jobs).where(*(key == row[key.name] for key in jobs.primary_key)))
            connection.execute(insert(jobs), joined)


def _joined(rows: Iterable[Stored]) -> Iterator[Stored]:
    """`rows` share an id, and are in order of their start."""
    submissions: set[float] = set()  # Those under which the job in hand is stored.
    last: Stored | None = None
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


def _is_requeue(row: Stored, last: Stored) -> bool:
    if last["started"] is None:
        return False
    since_its_end = row["submitted"] - last["started"] - (last["run_seconds"] or 0)
    return row["started"] == last["started"] or bool(abs(since_its_end) <= REQUEUE_SECONDS)


def _progress(row: Stored) -> tuple[bool, float]:
    return row["outcome"] not in UNFINISHED, row["run_seconds"] or 0
