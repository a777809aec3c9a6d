"""Storing what was read from the user's files."""

from collections.abc import Sequence
from itertools import groupby

from sqlalchemy import Connection, Engine, delete, func, insert, select

from gpuplan.ingest.export import Export
from gpuplan.integrations.slurm.sacct_records import join_requeues
from gpuplan.storage.database import writing
from gpuplan.storage.history import Changes, count_rows, merge_demand, merge_jobs, withdraw
from gpuplan.storage.schema import jobs
from gpuplan.storage.utilization import Utilization


def store_exports(engine: Engine, exports: Sequence[Export]) -> list[Changes]:
    """Store every export in one transaction, and return what each changed."""
    with writing(engine) as connection:
        return [_store(connection, export) for export in exports]


def _store(connection: Connection, export: Export) -> Changes:
    if export.kind == "utilization":
        return Changes(Utilization(connection.engine, "real").add_within(connection, export.table), 0)
    if export.kind == "demand":
        return merge_demand(connection, "real", export.table)
    withdraw(connection, "real", export.withdrawn)
    before = count_rows(connection, "real", jobs)
    changes = merge_jobs(connection, "real", export.table, export.stated, export.is_estimate)
    if not export.table["manager"].eq("slurm").any():
        return changes
    _rejoin_requeues(connection)
    return changes._replace(new=max(count_rows(connection, "real", jobs) - before, 0))


def _rejoin_requeues(connection: Connection) -> None:
    """Join up each requeued Slurm job whose attempts came from different exports.

    A requeue resets the job's submit time, so an export that lacks the earlier attempts shows a new job.
    """
    ours = (jobs.c.origin == "real") & (jobs.c.manager == "slurm")
    resubmitted = func.min(jobs.c.submitted) < func.max(jobs.c.submitted)
    split = select(jobs.c.id).where(ours).group_by(jobs.c.id).having(resubmitted)
    query = select(jobs).where(ours, jobs.c.id.in_(split)).order_by(jobs.c.id)
    stored = [dict(row) for row in connection.execute(query).mappings()]
    for _, group in groupby(stored, key=lambda row: row["id"]):
        rows = sorted(group, key=lambda row: (row["started"] or row["submitted"], row["submitted"]))
        if (joined := list(join_requeues(rows))) != rows:
            for row in rows:
                connection.execute(delete(jobs).where(*(key == row[key.name] for key in jobs.primary_key)))
            connection.execute(insert(jobs), joined)
