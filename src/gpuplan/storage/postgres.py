"""The database on a PostgreSQL server. The driver reads the password itself, from PGPASSWORD or ~/.pgpass."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum

from sqlalchemy import Connection, Engine, create_engine, event, func, inspect, make_url, select
from sqlalchemy.exc import DBAPIError, OperationalError

from gpuplan.model.errors import GpuplanError, OutageError

# A server that vanishes without closing its connections is noticed in about half a minute.
CONNECTION = {
    "application_name": "gpuplan",
    "connect_timeout": "5",
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
}
# Likewise, the server frees the locks of a machine that vanished.
SERVER_KEEPALIVES = (
    "SET tcp_keepalives_idle = 15; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3"
)
# A refused login comes with no error code.
REFUSED = re.compile(r"authentication failed|no password supplied|does not exist|pg_hba|invalid connection")

_ENCODER = json.JSONEncoder(allow_nan=False)
_lock_holder: ContextVar[Connection | None] = ContextVar("lock_holder", default=None)


class Lock(IntEnum):
    """The keys of the advisory locks. They begin with "gpu" in ASCII."""

    WRITER = 0x67707501
    MIGRATION = 0x67707502
    TRANSACTION = 0x67707503
    SHARED_STATE = 0x67707504
    REGISTRY = 0x67707505


def engine_for(url: str) -> Engine:
    address = make_url(url).set(drivername="postgresql+psycopg")
    try:
        engine = create_engine(
            address.set(query={**CONNECTION, **address.query}),
            pool_pre_ping=True,
            hide_parameters=True,
            json_serializer=strict_json,
        )
    except ImportError:
        raise GpuplanError("database.url needs a driver. Run: pip install 'psycopg[binary]'") from None

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        if connection.get_execution_options().get("writing"):
            if holder := _lock_holder.get():
                # A restart frees the lock. Whoever held it must then fail before storing an intent.
                holder.execute(select(1))
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({Lock.TRANSACTION.value})")

    return engine


@contextmanager
def connected(url: str) -> Iterator[Engine]:
    """The database as it is: neither created nor migrated. Its errors say what to do."""
    engine = engine_for(url)
    try:
        yield engine
    except DBAPIError as error:
        raise explain(url, error) from error
    finally:
        engine.dispose()


@contextmanager
def advisory_lock(engine: Engine, lock: Lock, wait: bool = True) -> Iterator[None]:
    """Hold an advisory lock until the block ends, on a connection of its own.

    Without `wait`, one that is taken raises a `TimeoutError`, as a file lock does.
    """
    with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as holder:
        token = _lock_holder.set(holder)
        try:
            holder.exec_driver_sql(SERVER_KEEPALIVES)
            if wait:
                holder.execute(select(func.pg_advisory_lock(lock.value)))
            elif not holder.scalar(select(func.pg_try_advisory_lock(lock.value))):
                raise TimeoutError(f"The {lock.name.lower()} lock is taken.")
            yield
            holder.execute(select(func.pg_advisory_unlock(lock.value)))
        except BaseException:
            holder.invalidate()  # Closing the connection frees the lock, whatever state it is in.
            raise
        finally:
            _lock_holder.reset(token)


def back_up(engine: Engine, revision: str) -> None:
    """Before migrating from schema N, gpuplan copies every table's rows to the schema `gpuplan_schema_N`.

    To go back, drop gpuplan's tables and let the older gpuplan create them. Then copy each table but
    `alembic_version`, as in `INSERT INTO jobs SELECT * FROM gpuplan_schema_N.jobs`, and run
    `SELECT setval('audit_id_seq', max(id)) FROM audit`.
    """
    quote = engine.dialect.identifier_preparer.quote
    backup = quote(f"gpuplan_schema_{revision}")
    with engine.execution_options(writing=True).begin() as connection:
        connection.exec_driver_sql(f"CREATE SCHEMA IF NOT EXISTS {backup}")
        for table in map(quote, inspect(connection).get_table_names()):
            connection.exec_driver_sql(f"DROP TABLE IF EXISTS {backup}.{table}")
            connection.exec_driver_sql(f"CREATE TABLE {backup}.{table} AS TABLE {table}")


def explain(place: str, error: DBAPIError) -> GpuplanError:
    """Turn the driver's error into one that says what to do. An `OutageError` may pass by itself."""
    reason = " ".join(str(error.orig).partition("\n")[0].split()).rstrip(".")
    if not isinstance(error, OperationalError):
        return GpuplanError(
            f"{place}: {reason}. Check that the user owns this database, and gpuplan alone uses it."
        )
    if REFUSED.search(reason):
        return GpuplanError(f"{place}: {reason}. Check database.url, and the password in PGPASSWORD.")
    return OutageError(f"{place}: {reason}. Check that PostgreSQL is running and can be reached.")


def strict_json(document: object) -> str:
    """JSON without Python's words for infinity and NaN, which PostgreSQL refuses. 1e999 reads as infinity."""
    try:
        return _ENCODER.encode(document)
    except ValueError:
        numbers, string_or_word = {"Infinity": "1e999", "NaN": "null"}, r'"(?:[^"\\]|\\.)*"|Infinity|NaN'
        return re.sub(string_or_word, lambda found: numbers.get(found[0], found[0]), json.dumps(document))
