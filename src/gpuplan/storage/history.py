"""The stored history of jobs and demand. Real and synthetic rows are never read together."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import pandas as pd
import sqlalchemy as sa

from gpuplan.config.services import ServiceSettings
from gpuplan.ingest.demand import MEASURES, RATES, gpus_for_each, ordered, usable
from gpuplan.ingest.jobs import JOB_COLUMNS, TIME_COLUMNS, to_instants, to_times
from gpuplan.model.units import Instant
from gpuplan.storage import schema
from gpuplan.storage.bulk import documents, plain, read_frame, write_rows
from gpuplan.storage.database import writing
from gpuplan.storage.schema import Upsert, insert_into

Origin: TypeAlias = Literal["real", "synthetic"]

_JOBS = schema.jobs.c
# Constants are written into the upserts' text, since a parameter is bound again for every row.
_WAITING, _RUNNING, _EMPTY = (sa.literal_column(f"'{text}'", sa.Text) for text in ("waiting", "running", ""))
_NO_RUN = sa.literal_column("-1", sa.Double)
_WAS_UNFINISHED = (_JOBS.outcome == _WAITING) | (_JOBS.outcome == _RUNNING)
_RAN_UNTIL = sa.func.coalesce(_JOBS.started, _JOBS.submitted) + _JOBS.run_seconds


class Changes(NamedTuple):
    """How many rows a write added, and how many it updated."""

    new: int
    updated: int


@dataclass(frozen=True, slots=True)
class History:
    """The jobs and demand of one origin.

    Each `add` stores the whole table or none of it, and returns how many of its rows were new.

    Demand that was imported as rates or replicas counts only if `services` turn it into GPUs.
    """

    engine: sa.Engine
    origin: Origin
    services: Sequence[ServiceSettings] = ()

    def add_jobs(self, jobs: pd.DataFrame, stated: Collection[str] = JOB_COLUMNS) -> int:
        return self._add(jobs, job_rows, partial(merge_jobs, stated=stated))

    def add_unrecorded_jobs(self, jobs: pd.DataFrame) -> int:
        """Store a guess at how jobs ended. It never replaces a record."""
        return self._add(jobs, job_rows, partial(merge_jobs, stated=JOB_COLUMNS, is_estimate=True))

    def add_demand(self, samples: pd.DataFrame) -> int:
        return self._add(samples, demand_rows, merge_demand)

    def jobs(self, since: Instant | None = None) -> pd.DataFrame:
        """The job table, in order of submission."""
        return self._job_table(self._read(schema.jobs, "submitted", since))

    def ended_jobs(self, since: Instant, ended_since: Instant) -> pd.DataFrame:
        """The rows of `jobs(since)` whose attempts ended at `ended_since` or later."""
        ended = ended_since <= _RAN_UNTIL
        return self._job_table(self._read(schema.jobs, "submitted", since, ended, ~_WAS_UNFINISHED))

    def jobs_run_since(self, since: Instant) -> pd.DataFrame:
        """The rows of `jobs()` whose attempts, ended or not, are known to have run at `since` or later."""
        return self._job_table(self._read(schema.jobs, "submitted", None, since <= _RAN_UNTIL))

    @staticmethod
    def _job_table(rows: pd.DataFrame) -> pd.DataFrame:
        described = pd.DataFrame([description or {} for description in rows.pop("description")])
        times = {column: to_times(rows[column]) for column in TIME_COLUMNS}
        return rows.assign(**times)[list(JOB_COLUMNS)].astype(JOB_COLUMNS).join(described)

    def demand(self, since: Instant | None = None) -> pd.DataFrame:
        """The demand table, in time order."""
        return usable(self.demand_as_stored(since), self.services)

    def demand_as_stored(self, since: Instant | None = None) -> pd.DataFrame:
        rows = self._read(schema.demand, "time", since)
        return ordered(rows.assign(time=to_times(rows["time"])))

    def _is_usable_demand(self) -> sa.ColumnElement[bool]:
        """The SQL condition for a stored sample that `demand` returns."""
        stored = schema.demand.c
        converts = {
            measure: stored[measure].is_not(None) & stored.service.in_(gpus_for_each(measure, self.services))
            for measure in MEASURES[1:]
        }
        converts["replicas"] &= sa.and_(*(stored[rate].is_(None) for rate in RATES))
        return sa.or_(stored.gpus.is_not(None), *converts.values())

    def job_count(self) -> int:
        """How many jobs are stored. Each attempt counts."""
        with self.engine.connect() as connection:
            return count_rows(connection, self.origin, schema.jobs)

    def last_demand(self) -> dict[str, Instant]:
        """The time of each service's newest sample."""
        columns = schema.demand.c
        query = sa.select(columns.service, sa.func.max(columns.time)).where(columns.origin == self.origin)
        query = query.where(self._is_usable_demand()).group_by(columns.service)
        with self.engine.connect() as connection:
            return dict(connection.execute(query).all())

    def last_attempt(self, job_id: str) -> sa.Row[Any] | None:
        """The last attempt of the latest job with that id."""
        query = sa.select(schema.jobs).filter_by(origin=self.origin, id=job_id)
        with self.engine.connect() as connection:
            return connection.execute(query.order_by(_JOBS.submitted.desc(), _JOBS.attempt.desc())).first()

    def attempts(self, job_id: str, submitted: Instant) -> Sequence[sa.Row[Any]]:
        """One job's stored attempts, in order."""
        query = sa.select(schema.jobs).filter_by(origin=self.origin, submitted=submitted, id=job_id)
        with self.engine.connect() as connection:
            return connection.execute(query.order_by(_JOBS.attempt)).all()

    def latest_ids(self, most: int) -> list[str]:
        query = sa.select(_JOBS.id).filter_by(origin=self.origin).order_by(_JOBS.submitted.desc()).limit(most)
        with self.engine.connect() as connection:
            return list(connection.scalars(query))

    def has_jobs(self) -> bool:
        return self._has_rows(schema.jobs)

    def has_demand(self) -> bool:
        return self._has_rows(schema.demand, self._is_usable_demand())

    def has_utilization(self) -> bool:
        return self._has_rows(schema.utilization)

    def _has_rows(self, table: sa.Table, *conditions: sa.ColumnElement[bool]) -> bool:
        query = sa.select(sa.exists().where(table.c.origin == self.origin, *conditions))
        with self.engine.connect() as connection:
            return bool(connection.scalar(query))

    def _add(
        self,
        table: pd.DataFrame,
        as_stored: Callable[[pd.DataFrame], pd.DataFrame],
        merge: Callable[[sa.Connection, str, pd.DataFrame], Changes],
    ) -> int:
        if table.empty:
            return 0
        with writing(self.engine) as connection:
            return merge(connection, self.origin, as_stored(table)).new

    def _read(
        self, table: sa.Table, time: str, since: Instant | None, *conditions: sa.ColumnElement[bool]
    ) -> pd.DataFrame:
        query = (
            sa.select(table).where(table.c.origin == self.origin, *conditions).order_by(*table.primary_key)
        )
        if since is not None:
            query = query.where(table.c[time] >= since)
        with self.engine.connect() as connection:
            return read_frame(connection, query).drop(columns=["origin", "import_id"])


def job_rows(jobs: pd.DataFrame) -> pd.DataFrame:
    """A job table as it is stored."""
    times = {column: to_instants(jobs[column]) for column in TIME_COLUMNS}
    described = jobs[jobs.columns.difference(list(JOB_COLUMNS))]
    return jobs[list(JOB_COLUMNS)].assign(**times, description=documents(described))


def demand_rows(samples: pd.DataFrame) -> pd.DataFrame:
    """A demand table as it is stored."""
    return samples.reindex(columns=["service", *MEASURES]).assign(time=to_instants(samples["time"]))


def merge_jobs(
    connection: sa.Connection,
    origin: str,
    rows: pd.DataFrame,
    stated: Collection[str],
    is_estimate: bool = False,
) -> Changes:
    """Add `job_rows` to the history, within the caller's transaction.

    A job that is stored already is updated, unless the table knows less of its run.

    Columns that are not `stated` hold only defaults, which never replace what is known. An estimate never
    replaces a job that has ended.
    """
    insert = insert_into(connection, schema.jobs)
    given = insert.excluded
    has_run_longer = sa.func.coalesce(given.run_seconds, _NO_RUN) >= sa.func.coalesce(
        _JOBS.run_seconds, _NO_RUN
    )
    has_ended = (given.outcome != _WAITING) & (given.outcome != _RUNNING)
    knows_more = has_ended | (_WAS_UNFINISHED & has_run_longer)
    known = {
        "priority": _JOBS.priority,
        "outcome": sa.case((_WAS_UNFINISHED, given.outcome), else_=_JOBS.outcome),
    }
    kept = {column: value for column, value in known.items() if column not in stated}
    upsert = updating(insert, knows_more & _WAS_UNFINISHED if is_estimate else knows_more, **kept)
    return _write(connection, origin, upsert, rows)


def merge_demand(connection: sa.Connection, origin: str, rows: pd.DataFrame) -> Changes:
    """Add `demand_rows` to the history, within the caller's transaction."""
    return _write(connection, origin, updating(insert_into(connection, schema.demand)), rows)


def count_rows(connection: sa.Connection, origin: str, table: sa.Table) -> int:
    return connection.execute(sa.select(sa.func.count()).where(table.c.origin == origin)).scalar_one()


def _write(connection: sa.Connection, origin: str, upsert: Upsert, rows: pd.DataFrame) -> Changes:
    table = schema.metadata.tables[upsert.table.name]
    before = count_rows(connection, origin, table)
    written = write_rows(connection, upsert.values(origin=origin), rows)
    new = count_rows(connection, origin, table) - before
    return Changes(new, written - new)


def updating(
    insert: Upsert, where: sa.ColumnElement[bool] | None = None, **kept: sa.ColumnElement[Any]
) -> Upsert:
    """On meeting a stored row, fill in what is given and keep what is not. An equal row is not written."""
    columns = insert.table.c
    given = {c: insert.excluded[c.name] for c in columns if not c.primary_key}
    stated = {c: sa.func.nullif(value, _EMPTY) if c.name == "team" else value for c, value in given.items()}
    merged = {c.name: sa.func.coalesce(value, c) for c, value in stated.items()} | kept
    merged["import_id"] = insert.excluded.import_id
    differs = sa.or_(*(plain(value).is_distinct_from(plain(columns[name])) for name, value in merged.items()))
    key = [c for c in columns if c.primary_key]
    return insert.on_conflict_do_update(
        index_elements=key, set_=merged, where=differs if where is None else where & differs
    )
