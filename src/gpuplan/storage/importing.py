"""Storing what was read from the user's files."""

from collections.abc import Sequence

from sqlalchemy import Connection, Engine

from gpuplan.history.export import Export
from gpuplan.storage import schema
from gpuplan.storage.database import writing
from gpuplan.storage.merging import Changes, count_rows, merge_demand, merge_jobs, withdraw
from gpuplan.storage.requeues import rejoin_requeues
from gpuplan.storage.utilization import Utilization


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
    rejoin_requeues(connection, "real")
    return changes._replace(new=max(count_rows(connection, "real", schema.jobs) - before, 0))
