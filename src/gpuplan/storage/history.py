"""The stored history of jobs and demand. Real and synthetic rows are never read together."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import pandas as pd
from sqlalchemy import ColumnElement, Engine, Table, and_, case, exists, func, or_, select

from gpuplan.config.services import ServiceSettings
from gpuplan.domain.units import Instant
from gpuplan.history.demand import MEASURES, RATES, gpus_for_each, ordered, usable
from gpuplan.history.jobs import JOB_COLUMNS, TIME_COLUMNS, UNFINISHED, to_instants, to_times
from gpuplan.storage import schema
from gpuplan.storage.database import writing
from gpuplan.storage.upserts import Upsert, insert_into

Origin: TypeAlias = Literal["real", "synthetic"]

ROWS_AT_ONCE = 20_000
_WAS_UNFINISHED = or_(*(schema.jobs.c.outcome == outcome for outcome in UNFINISHED))


@dataclass(frozen=True, slots=True)
class History:
    """Each `add` stores the whole table or none of it, and returns how many of its rows were new.

    Demand that was imported as rates or replicas counts only if `services` turn it into GPUs.
    """

    engine: Engine
    origin: Origin
    services: Sequence[ServiceSettings] = ()

    def add_jobs(self, jobs: pd.DataFrame, stated: Collection[str] = JOB_COLUMNS) -> int:
        """A job that is stored already is updated, unless the table knows less of its run.

        Columns that are not `stated` hold only defaults, which never replace what is known.
        """
        insert, stored = insert_into(self.engine, schema.jobs), schema.jobs.c
        given = insert.excluded
        has_run_longer = func.coalesce(given.run_seconds, -1) >= func.coalesce(stored.run_seconds, -1)
        has_ended = (given.outcome != "waiting") & (given.outcome != "running")
        known = {
            "priority": stored.priority,
            "outcome": case((_WAS_UNFINISHED, given.outcome), else_=stored.outcome),
        }
        kept = {column: value for column, value in known.items() if column not in stated}
        upsert = _updating(insert, where=has_ended | (_WAS_UNFINISHED & has_run_longer), **kept)
        return self._store(upsert, _job_rows(jobs))

    def add_unrecorded_jobs(self, jobs: pd.DataFrame) -> int:
        """A guess at how jobs ended, which never replaces a record."""
        upsert = _updating(insert_into(self.engine, schema.jobs), where=_WAS_UNFINISHED)
        return self._store(upsert, _job_rows(jobs))

    def add_demand(self, samples: pd.DataFrame) -> int:
        rows = samples.reindex(columns=["service", *MEASURES]).assign(time=to_instants(samples["time"]))
        return self._store(_updating(insert_into(self.engine, schema.demand)), rows)

    def jobs(self, since: Instant | None = None) -> pd.DataFrame:
        """The job table, in order of submission."""
        rows = self._read(schema.jobs, "submitted", since)
        described = pd.DataFrame([description or {} for description in rows.pop("description")])
        times = {column: to_times(rows[column]) for column in TIME_COLUMNS}
        return rows.assign(**times)[list(JOB_COLUMNS)].astype(JOB_COLUMNS).join(described)

    def demand(self, since: Instant | None = None) -> pd.DataFrame:
        """The demand table, in time order."""
        return usable(self.demand_as_stored(since), self.services)

    def demand_as_stored(self, since: Instant | None = None) -> pd.DataFrame:
        rows = self._read(schema.demand, "time", since)
        return ordered(rows.assign(time=to_times(rows["time"])))

    def is_usable_demand(self) -> ColumnElement[bool]:
        """Of a stored sample: whether `demand` returns it."""
        stored = schema.demand.c
        converts = {
            measure: stored[measure].is_not(None) & stored.service.in_(gpus_for_each(measure, self.services))
            for measure in MEASURES[1:]
        }
        converts["replicas"] &= and_(*(stored[rate].is_(None) for rate in RATES))
        return or_(stored.gpus.is_not(None), *converts.values())

    def has_jobs(self) -> bool:
        return self._has_rows(schema.jobs)

    def has_demand(self) -> bool:
        return self._has_rows(schema.demand, self.is_usable_demand())

    def has_utilization(self) -> bool:
        return self._has_rows(schema.utilization)

    def _has_rows(self, table: Table, *conditions: ColumnElement[bool]) -> bool:
        with self.engine.connect() as connection:
            return bool(connection.scalar(select(exists().where(table.c.origin == self.origin, *conditions))))

    def _store(self, upsert: Upsert, rows: pd.DataFrame) -> int:
        if rows.empty:
            return 0
        count = select(func.count()).where(upsert.table.c.origin == self.origin)
        with writing(self.engine) as connection:
            before = connection.execute(count).scalar_one()
            for batch in _batches(rows.assign(origin=self.origin)):
                connection.execute(upsert, batch)
            return connection.execute(count).scalar_one() - before

    def _read(self, table: Table, time: str, since: Instant | None) -> pd.DataFrame:
        query = select(table).where(table.c.origin == self.origin).order_by(*table.primary_key)
        if since is not None:
            query = query.where(table.c[time] >= since)
        with self.engine.connect() as connection:
            rows = connection.execute(query).all()
        return pd.DataFrame(rows, columns=table.c.keys()).drop(columns="origin")


def _updating(insert: Upsert, where: ColumnElement[bool] | None = None, **kept: ColumnElement[Any]) -> Upsert:
    """On meeting a stored row, fill in what is given and keep what is not."""
    columns = insert.table.c
    given = {c: insert.excluded[c.name] for c in columns if not c.primary_key}
    stated = {c: func.nullif(value, "") if c.name == "team" else value for c, value in given.items()}
    merged = {c.name: func.coalesce(value, c) for c, value in stated.items()}
    key = [c for c in columns if c.primary_key]
    return insert.on_conflict_do_update(index_elements=key, set_=merged | kept, where=where)


def _job_rows(jobs: pd.DataFrame) -> pd.DataFrame:
    times = {column: to_instants(jobs[column]) for column in TIME_COLUMNS}
    rows = jobs[list(JOB_COLUMNS)].assign(**times, description=None)
    described = jobs.drop(columns=list(JOB_COLUMNS))
    if not described.empty:
        records = (record for batch in _batches(described) for record in batch)
        stated = [{k: v for k, v in record.items() if v is not None} or None for record in records]
        rows["description"] = pd.Series(stated, index=rows.index, dtype=object)
    return rows


def _batches(rows: pd.DataFrame) -> Iterator[list[dict[Any, Any]]]:
    for first in range(0, len(rows), ROWS_AT_ONCE):
        batch = rows.iloc[first : first + ROWS_AT_ONCE].astype(object)
        yield batch.where(batch.notna(), None).to_dict("records")
