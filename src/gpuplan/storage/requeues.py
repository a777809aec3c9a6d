"""Joining up a requeued Slurm job whose attempts came from different exports.

A requeue resets the job's submit time, so an export that lacks the earlier attempts shows a new job.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from sqlalchemy import Connection, delete, func, insert, select

from gpuplan.history.jobs import UNFINISHED
from gpuplan.history.slurm.accounting import REQUEUE_SECONDS
from gpuplan.storage.schema import jobs

Stored = dict[str, Any]


def rejoin_requeues(connection: Connection, origin: str) -> None:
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
