"""The stored utilization samples, which are folded into coarser means as they age."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sqlalchemy import ColumnElement, Connection, Engine, func, select

from gpuplan.config.settings import Settings
from gpuplan.ingest.jobs import to_instants, to_times
from gpuplan.ingest.utilization import KEY, MEASURES, UTILIZATION_COLUMNS
from gpuplan.model.units import DAY, HOUR, MINUTE, Instant
from gpuplan.storage.bulk import read_frame, write_rows
from gpuplan.storage.database import open_database, writing
from gpuplan.storage.history import Changes, Origin, updating
from gpuplan.storage.schema import insert_into, utilization

# Beyond each age, one mean is kept for each of so many seconds.
GRAINS = {35 * DAY: HOUR, 7 * DAY: 5 * MINUTE}
# Each transaction is short, so that the planner never waits long to write.
FOLDED_AT_ONCE = HOUR
_STORED = utilization.c


@dataclass(frozen=True, slots=True)
class Utilization:
    """The utilization samples of one origin."""

    engine: Engine
    origin: Origin

    def add(self, table: pd.DataFrame) -> int:
        """Store all of it or none, and return how many rows were new. A stored row gains any new measure."""
        if table.empty:
            return 0
        with writing(self.engine) as connection:
            return merge_samples(connection, self.origin, sample_rows(table)).new

    def read(self, since: Instant | None = None, until: Instant | None = None) -> pd.DataFrame:
        """The utilization table in time order, both ends included."""
        with self.engine.connect() as connection:
            rows = _frame(connection, list(UTILIZATION_COLUMNS), _between(self.origin, since, until))
        return rows.assign(time=to_times(rows["time"])).astype(UTILIZATION_COLUMNS)

    def job_means(self, since: Instant) -> pd.DataFrame:
        """Each `job`'s mean `busy` and `step_seconds`, without reading its samples out."""
        means = (func.avg(_STORED[name]) for name in ("busy", "step_seconds"))
        query = select(_STORED.job, *means).where(_between(self.origin, since, None), _STORED.job != "")
        with self.engine.connect() as connection:
            rows = connection.execute(query.group_by(_STORED.job)).all()
        types = {"job": "str", "busy": "float64", "step_seconds": "float64"}
        return pd.DataFrame(rows, columns=list(types)).astype(types)

    def fold(self, now: Instant) -> int:
        """Replace old samples with their means, and return how many rows that saved."""
        saved = 0
        for age, grain in GRAINS.items():
            since, until = None, (now - age) // FOLDED_AT_ONCE * FOLDED_AT_ONCE
            while (first := self._first_finer(grain, since, until)) is not None:
                since = math.ceil(first / FOLDED_AT_ONCE) * FOLDED_AT_ONCE
                saved += self._fold_until(since, grain)
        return saved

    def _first_finer(self, grain: float, since: Instant | None, until: Instant) -> Instant | None:
        query = select(_STORED.time).where(_between(self.origin, since, until), _STORED.grain < grain)
        with self.engine.connect() as connection:
            first: Instant | None = connection.scalar(query.order_by(_STORED.time).limit(1))
        return first

    def _fold_until(self, end: Instant, grain: float) -> int:
        span = _between(self.origin, None, end) & (_STORED.time > end - FOLDED_AT_ONCE)
        with writing(self.engine) as connection:
            rows = _frame(connection, [*UTILIZATION_COLUMNS, "samples", "import_id"], span)
            means = _means(rows, grain)
            connection.execute(utilization.delete().where(span))
            _write(connection, self.origin, means)
        return len(rows) - len(means)


def sample_rows(table: pd.DataFrame) -> pd.DataFrame:
    """A utilization table as it is stored."""
    rows = table[list(UTILIZATION_COLUMNS)].assign(time=to_instants(table["time"]), samples=1, grain=0)
    return rows.drop_duplicates(KEY).sort_values("time", kind="stable")


def merge_samples(connection: Connection, origin: Origin, rows: pd.DataFrame) -> Changes:
    """Add `sample_rows` within the caller's transaction."""
    if rows.empty:
        return Changes(0, 0)
    count = select(func.count()).where(_between(origin, rows["time"].min(), rows["time"].max()))
    before = connection.execute(count).scalar_one()
    written = _write(connection, origin, rows)
    new = connection.execute(count).scalar_one() - before
    return Changes(new, written - new)


def _between(origin: Origin, since: Instant | None, until: Instant | None) -> ColumnElement[bool]:
    first, last = -math.inf if since is None else since, math.inf if until is None else until
    return (_STORED.origin == origin) & _STORED.time.between(float(first), float(last))


def _write(connection: Connection, origin: Origin, rows: pd.DataFrame) -> int:
    """A sample never changes a mean that has its key."""
    upsert = updating(insert_into(connection, utilization), _STORED.grain == 0)
    return write_rows(connection, upsert.values(origin=origin), rows)


def _frame(connection: Connection, columns: list[str], where: ColumnElement[bool]) -> pd.DataFrame:
    query = select(*(_STORED[name] for name in columns)).where(where).order_by(*utilization.primary_key)
    return read_frame(connection, query).astype(dict.fromkeys(MEASURES, "float64"))


def _means(rows: pd.DataFrame, grain: float) -> pd.DataFrame:
    """Average the samples over each `grain` seconds.

    A mean takes the time of its last sample, so that it stays within its job's run. It never mixes the
    samples of an import with others, so that the import can still be undone.
    """
    buckets = rows.assign(bucket=np.ceil(rows["time"] / grain))
    groups = buckets.groupby(["bucket", *KEY[1:], "import_id"], dropna=False).ngroup()
    sums = rows[MEASURES].mul(rows["samples"], axis=0).groupby(groups).sum(min_count=1)
    counts = rows[MEASURES].notna().mul(rows["samples"], axis=0).groupby(groups).sum()
    last = rows[[*KEY, "import_id"]].groupby(groups).last()
    return last.join(sums / counts).assign(samples=rows["samples"].groupby(groups).sum(), grain=int(grain))


def prune_samples(settings: Settings, now: Instant) -> int:
    """Fold the old real samples into means. Synthetic samples are few, and stay as they are."""
    with open_database(settings) as engine:
        return Utilization(engine, "real").fold(now)
