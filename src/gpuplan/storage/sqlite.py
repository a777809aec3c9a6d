"""The database as a SQLite file in the state folder."""

import sqlite3
from contextlib import closing
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, create_engine, event
from sqlalchemy.exc import DBAPIError

from gpuplan.model.errors import GpuplanError
from gpuplan.storage.losses import how_to_restore, lost_file

BUSY_SECONDS = 120


def engine_for(path: Path) -> Engine:
    engine = create_engine(URL.create("sqlite", database=str(path)), connect_args={"timeout": BUSY_SECONDS})

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        # Left to begin transactions itself, the driver would keep schema changes out of them.
        connection.isolation_level = None
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA foreign_keys = ON")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        is_writing = connection.get_execution_options().get("writing")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if is_writing else "BEGIN")

    return engine


def guard(engine: Engine, path: Path) -> None:
    """Refuse each use of a file that has been emptied or deleted, which SQLite would take for a new one."""

    @event.listens_for(engine, "do_connect")
    @event.listens_for(engine, "checkout")
    def check(*_: object) -> None:
        if not (path.exists() and path.stat().st_size):
            raise lost_file(path.parent)


def back_up(engine: Engine, revision: str) -> None:
    """Before migrating from schema N, gpuplan copies the file to `gpuplan.schema-N.db`.

    To go back, stop gpuplan and restore that copy as `gpuplan.db`.
    """
    path = Path(str(engine.url.database))
    backup = path.with_name(f"gpuplan.schema-{revision}.db")
    with closing(sqlite3.connect(path)) as source, closing(sqlite3.connect(backup)) as target:
        source.backup(target)


def explain(place: str, error: DBAPIError) -> GpuplanError:
    return GpuplanError(
        f"{place}: {error.orig}. Check the disk's space and permissions; if the file is damaged, "
        f"{how_to_restore(Path(place).parent)}."
    )
