"""Adding jobs and demand to what is stored, within the caller's transaction."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd
from sqlalchemy import ColumnElement, Connection, Table, Text, bindparam, case, cast, func, or_, select

from gpuplan.domain.units import Instant
from gpuplan.history.demand import MEASURES
from gpuplan.history.jobs import JOB_COLUMNS, TIME_COLUMNS, UNFINISHED, to_instants
from gpuplan.storage import schema
from gpuplan.storage.upserts import Upsert, insert_into

ROWS_AT_ONCE = 20_000
_JOBS = schema.jobs.c
_WAS_UNFINISHED = or_(*(_JOBS.outcome == outcome for outcome in UNFINISHED))


class Changes(NamedTuple):
    new: int
    updated: int


def merge_jobs(
    connection: Connection,
    origin: str,
    jobs: pd.DataFrame,
    stated: Collection[str],
    is_estimate: bool = False,
) -> Changes:
    """A job that is stored already is updated, unless the table knows less of its run.

    Columns that are not `stated` hold only defaults, which never replace what is known.
    An estimate never replaces a job that has ended.
    """
    insert = insert_into(connection, schema.jobs)
    given = insert.excluded
    has_run_longer = func.coalesce(given.run_seconds, -1) >= func.coalesce(_JOBS.run_seconds, -1)
    has_ended = (given.outcome != "waiting") & (given.outcome != "running")
    knows_more = has_ended | (_WAS_UNFINISHED & has_run_longer)
    known = {
        "priority": _JOBS.priority,
        "outcome": case((_WAS_UNFINISHED, given.outcome), else_=_JOBS.outcome),
    }
    kept = {column: value for column, value in known.items() if column not in stated}
    upsert = _updating(insert, knows_more & _WAS_UNFINISHED if is_estimate else knows_more, **kept)
    return _run(connection, origin, upsert, map(_job_rows, _slices(jobs)))


def merge_demand(connection: Connection, origin: str, samples: pd.DataFrame) -> Changes:
    rows = samples.reindex(columns=["service", *MEASURES]).assign(time=to_instants(samples["time"]))
    upsert = _updating(insert_into(connection, schema.demand))
    return _run(connection, origin, upsert, map(_records, _slices(rows)))


def withdraw(connection: Connection, origin: str, jobs: Sequence[tuple[str, Instant]]) -> int:
    """Forget those of the jobs that are stored as waiting, and return how many there were."""
    if not jobs:
        return 0
    same = (_JOBS.id == bindparam("job")) & (_JOBS.submitted == bindparam("time"))
    delete = schema.jobs.delete().where(_JOBS.origin == origin, same, _JOBS.outcome == "waiting")
    return connection.execute(delete, [{"job": job, "time": time} for job, time in jobs]).rowcount


def count_rows(connection: Connection, origin: str, table: Table) -> int:
    return connection.execute(select(func.count()).where(table.c.origin == origin)).scalar_one()


def _run(
    connection: Connection, origin: str, upsert: Upsert, batches: Iterable[list[dict[str, Any]]]
) -> Changes:
    table = schema.metadata.tables[upsert.table.name]
    counted = upsert.values(origin=origin).execution_options(preserve_rowcount=True)
    before = count_rows(connection, origin, table)
    written = sum(connection.execute(counted, batch).rowcount for batch in batches)
    new = count_rows(connection, origin, table) - before
    return Changes(new, written - new)


def _updating(insert: Upsert, where: ColumnElement[bool] | None = None, **kept: ColumnElement[Any]) -> Upsert:
    """On meeting a stored row, fill in what is given and keep what is not. An equal row is not written."""
    columns = insert.table.c
    given = {c: insert.excluded[c.name] for c in columns if not c.primary_key}
    stated = {c: func.nullif(value, "") if c.name == "team" else value for c, value in given.items()}
    merged = {c.name: func.coalesce(value, c) for c, value in stated.items()} | kept
    differs = or_(
        *(_comparable(value).is_distinct_from(_comparable(columns[name])) for name, value in merged.items())
    )
    key = [c for c in columns if c.primary_key]
    return insert.on_conflict_do_update(
        index_elements=key, set_=merged, where=differs if where is None else where & differs
    )


def _comparable(value: ColumnElement[Any]) -> ColumnElement[Any]:
    """PostgreSQL cannot compare JSON."""
    return cast(value, Text) if isinstance(value.type, schema.Document) else value


def _job_rows(jobs: pd.DataFrame) -> list[dict[str, Any]]:
    times = {column: to_instants(jobs[column]) for column in TIME_COLUMNS}
    rows = _records(jobs[list(JOB_COLUMNS)].assign(**times))
    described = jobs[jobs.columns.difference(list(JOB_COLUMNS))]
    for row, description in zip(rows, _records(described), strict=True):
        row["description"] = {key: value for key, value in description.items() if value is not None} or None
    return rows


def _slices(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """As Python's objects, rows take many times the memory that they take in a table."""
    return (table.iloc[first : first + ROWS_AT_ONCE] for first in range(0, len(table), ROWS_AT_ONCE))


def _records(table: pd.DataFrame) -> list[dict[str, Any]]:
    rows, names = table.astype(object).where(table.notna(), None).to_numpy().tolist(), list(table.columns)
    return [dict(zip(names, row, strict=True)) for row in rows]
