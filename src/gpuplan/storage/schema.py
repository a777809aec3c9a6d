"""The tables. A change here needs a migration, and must work on SQLite and PostgreSQL alike.

Times are seconds since the Unix epoch.
"""

from typing import Any, TypeAlias

from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Integer, LargeBinary, MetaData, Table, Text
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.engine import Connection, Dialect, Engine
from sqlalchemy.types import TypeDecorator, TypeEngine

from gpuplan.ingest.jobs import JOB_COLUMNS, TIME
from gpuplan.model.errors import GpuplanError

DOCUMENT_VERSION = 1
Upsert: TypeAlias = postgresql.Insert | sqlite.Insert

_SQL_TYPES: dict[str, type[TypeEngine[Any]]] = {
    "str": Text,
    "int64": BigInteger,
    "Int64": BigInteger,
    "float64": Double,
    "boolean": Boolean,
    TIME: Double,
}

metadata = MetaData(
    naming_convention={"pk": "pk_%(table_name)s", "ix": "ix_%(table_name)s_%(column_0_name)s"}
)


class Document(TypeDecorator[Any]):
    """JSON, stored with the version of its format."""

    impl = JSON(none_as_null=True)
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> Any:
        return None if value is None else {"version": DOCUMENT_VERSION, "data": value}

    def process_result_value(self, value: Any, dialect: Dialect) -> Any:
        if value is None:
            return None
        if value["version"] > DOCUMENT_VERSION:
            raise GpuplanError("The database holds a record from a newer gpuplan. Upgrade gpuplan.")
        return value["data"]


jobs = Table(
    "jobs",
    metadata,
    Column("origin", Text, primary_key=True),
    Column("submitted", Double, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("attempt", Integer, primary_key=True),
    *(
        Column(name, _SQL_TYPES[dtype], nullable=name not in ("gpus", "outcome", "priority"))
        for name, dtype in JOB_COLUMNS.items()
        if name not in ("submitted", "id", "attempt")
    ),
    Column("description", Document),
    Column("import_id", Integer),
)
"""Each attempt of each job. Cluster managers reuse ids, so `submitted` is part of the key.

`origin`, here and below, is `real` or `synthetic`. `import_id` is the last import that gave the row, and is
empty once gpuplan has recorded the row from the cluster.

In release 0.1, a job's description could have a key that is now a column. The upgrade moves a duration under
`checkpoint_interval_seconds` or `restart_seconds` to its column. Any other value of those keys, or of
`held_spans`, `suspended_seconds` or `ended_by_resize`, stays in `description` with `described_` before its
key.
"""

demand = Table(
    "demand",
    metadata,
    Column("origin", Text, primary_key=True),
    Column("time", Double, primary_key=True),
    Column("service", Text, primary_key=True),
    *(Column(name, Double) for name in ("gpus", "requests_per_second", "tokens_per_second", "replicas")),
    Column("import_id", Integer),
)
"""Samples of each service's demand. A row has one measure or more, and becomes GPUs when it is read."""

utilization = Table(
    "utilization",
    metadata,
    Column("origin", Text, primary_key=True),
    Column("time", Double, primary_key=True),
    *(Column(name, Text, primary_key=True) for name in ("node", "gpu", "mig", "namespace", "pod", "job")),
    *(Column(name, Double) for name in ("busy", "tensor", "memory_gb", "cpu", "step_seconds")),
    Column("samples", Integer, nullable=False),
    Column("grain", Integer, nullable=False),
    Column("import_id", Integer),
    sqlite_with_rowid=False,
)
"""Samples of how busy each GPU was. A row is the mean of `samples` readings over `grain` seconds.

Samples are kept as they were read for 7 days, as five-minute means until 35 days, and then as hourly means.
"""

imports = Table(
    "imports",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("time", Double, nullable=False),
    *(Column(name, Text, nullable=False) for name in ("actor", "source", "kind")),
    *(Column(name, Double) for name in ("since", "until")),
    *(Column(name, Integer, nullable=False) for name in ("rows", "new", "updated")),
    Column("undone", Double),
    Column("merging", Document),
    Column("covered", Document),  # See `ingest.coverage`.
)
"""Each imported file. `merging` says how its rows were stored, for as long as it can be undone."""

import_rows = Table(
    "import_rows",
    metadata,
    Column("import_id", Integer, primary_key=True, autoincrement=False),
    Column("role", Text, primary_key=True),
    Column("part", Integer, primary_key=True, autoincrement=False),
    Column("parquet", LargeBinary, nullable=False),
)
"""Copies of the rows that an import gave and replaced, which are kept for 90 days to undo it."""

holdings = Table(
    "holdings",
    metadata,
    Column("time", Double, primary_key=True),
    Column("service", Text, primary_key=True),
    Column("gpus", Integer, nullable=False),
    Column("floor", Integer, nullable=False),
)
"""The GPUs that each service held in each step, and the floor that its forecast asked for."""

control_spans = Table(
    "control_spans",
    metadata,
    Column("origin", Text, primary_key=True),
    Column("service", Text, primary_key=True),
    Column("since", Double, primary_key=True),
    Column("until", Double, nullable=False),
    Column("applied", Boolean, nullable=False),
    *(Column(name, Integer, nullable=False) for name in ("peak", "held", "placed", "freed")),
    Column("lent_gpu_seconds", Double, nullable=False),
)
"""The record of lending. A row is a stretch of time in which only a service's lent GPUs changed."""

latest = Table(
    "latest",
    metadata,
    Column("name", Text, primary_key=True),
    Column("content", Document, nullable=False),
)
"""Documents of which only the newest is kept, such as the last cycle and the hashes of teams' tokens."""

audit = Table(
    "audit",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("time", Double, nullable=False, index=True),
    Column("mode", Text, nullable=False),
    Column("cause", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("subject", Text, nullable=False, index=True),
    Column("nodes", Document, nullable=False),
    Column("applied", Double),
    Column("error", Text),
    Column("decided_by", Text),
    Column("reason", Text),
    Column("actor", Text),
)
"""The audit log, which is kept for 400 days.

`applied` stays empty in shadow mode, on an `error`, and if the writer died after storing its intent.
"""

directives = Table(
    "directives",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("content", Document, nullable=False),
    Column("given", Double, nullable=False),
    *(Column(name, Text, nullable=False) for name in ("actor", "note", "team")),
    *(Column(name, Double) for name in ("missing_since", "undone", "lapsed")),
)
"""What operators have told the planner. One has `lapsed` once its job has been missing for a week."""


def insert_into(database: Engine | Connection, table: Table) -> Upsert:
    """An INSERT in this database's dialect, which can take an ON CONFLICT clause."""
    return postgresql.insert(table) if database.dialect.name == "postgresql" else sqlite.insert(table)


def upsert(database: Engine | Connection, table: Table) -> Upsert:
    """An INSERT that replaces the row with the same key."""
    insert = insert_into(database, table)
    given = {column.name: insert.excluded[column.name] for column in table.c if not column.primary_key}
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=given)


def put_document(connection: Connection, name: str, content: Any) -> None:
    """Store a document in `latest`, in place of the last one of that name."""
    connection.execute(upsert(connection, latest), {"name": name, "content": content})
