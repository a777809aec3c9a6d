"""Opening the database: created on first use, backed up before it is migrated, refused if it is newer."""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from filelock import FileLock
from sqlalchemy import URL, Connection, Engine, create_engine, event
from sqlalchemy.exc import DatabaseError

from gpuplan.config.settings import Settings
from gpuplan.domain.errors import GpuplanError
from gpuplan.storage.folder import writable_folder

MIGRATIONS = Path(__file__).with_name("migrations")
BUSY_SECONDS = 120


@contextmanager
def open_database(settings: Settings) -> Iterator[Engine]:
    state_dir = settings.state_dir
    path = writable_folder(state_dir) / "gpuplan.db"
    engine = _sqlite_engine(path)
    try:
        with FileLock(state_dir / "migration.lock"):
            _bring_up_to_date(engine, path)
        yield engine
    except DatabaseError as error:
        raise GpuplanError(
            f"{path}: {error.orig}. Check the disk's space and permissions; if the file is damaged, "
            "restore a backup."
        ) from error
    finally:
        engine.dispose()


def writing(engine: Engine) -> AbstractContextManager[Connection]:
    """A transaction that waits for other writers first. SQLite would fail one that read before it wrote."""
    return engine.execution_options(begin="BEGIN IMMEDIATE").begin()


def migrate(engine: Engine) -> None:
    """Run every pending migration, in one transaction."""
    with writing(engine) as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        command.upgrade(config, "head")


def _bring_up_to_date(engine: Engine, path: Path) -> None:
    known = [script.revision for script in ScriptDirectory(MIGRATIONS).walk_revisions()]
    with engine.connect() as connection:
        current = MigrationContext.configure(connection).get_current_revision()
    if current == known[0]:
        return
    if current is not None:
        if current not in known:
            raise GpuplanError(
                f"{path}: has schema {current}, and this gpuplan knows only up to {known[0]}. "
                "Upgrade gpuplan, or restore the backup that was made before the migration."
            )
        _back_up(path, path.with_name(f"gpuplan.schema-{current}.db"))
    migrate(engine)


def _back_up(path: Path, backup: Path) -> None:
    with closing(sqlite3.connect(path)) as source, closing(sqlite3.connect(backup)) as target:
        source.backup(target)


def _sqlite_engine(path: Path) -> Engine:
    engine = create_engine(URL.create("sqlite", database=str(path)), connect_args={"timeout": BUSY_SECONDS})

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        # Left to begin transactions itself, the driver would keep schema changes out of them.
        connection.isolation_level = None
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA foreign_keys = ON")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        connection.exec_driver_sql(connection.get_execution_options().get("begin", "BEGIN"))

    return engine
