"""The stored history of jobs and demand. Real and synthetic rows are never read together."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

import pandas as pd
from sqlalchemy import ColumnElement, Connection, Engine, Table, and_, exists, or_, select

from gpuplan.config.services import ServiceSettings
from gpuplan.domain.units import Instant
from gpuplan.history.demand import MEASURES, RATES, gpus_for_each, ordered, usable
from gpuplan.history.jobs import JOB_COLUMNS, TIME_COLUMNS, to_times
from gpuplan.storage import schema
from gpuplan.storage.database import writing
from gpuplan.storage.merging import Changes, merge_demand, merge_jobs

Origin: TypeAlias = Literal["real", "synthetic"]


@dataclass(frozen=True, slots=True)
class History:
    """Each `add` stores the whole table or none of it, and returns how many of its rows were new.

    Demand that was imported as rates or replicas counts only if `services` turn it into GPUs.
    """

    engine: Engine
    origin: Origin
    services: Sequence[ServiceSettings] = ()

    def add_jobs(self, jobs: pd.DataFrame, stated: Collection[str] = JOB_COLUMNS) -> int:
        return self._add(jobs, partial(merge_jobs, stated=stated))

    def add_unrecorded_jobs(self, jobs: pd.DataFrame) -> int:
        """A guess at how jobs ended, which never replaces a record."""
        return self._add(jobs, partial(merge_jobs, stated=JOB_COLUMNS, is_estimate=True))

    def add_demand(self, samples: pd.DataFrame) -> int:
        return self._add(samples, merge_demand)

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

    def _add(self, table: pd.DataFrame, merge: Callable[[Connection, str, pd.DataFrame], Changes]) -> int:
        if table.empty:
            return 0
        with writing(self.engine) as connection:
            return merge(connection, self.origin, table).new

    def _read(self, table: Table, time: str, since: Instant | None) -> pd.DataFrame:
        query = select(table).where(table.c.origin == self.origin).order_by(*table.primary_key)
        if since is not None:
            query = query.where(table.c[time] >= since)
        with self.engine.connect() as connection:
            rows = connection.execute(query).all()
        return pd.DataFrame(rows, columns=table.c.keys()).drop(columns="origin")
