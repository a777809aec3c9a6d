"""Opening and locking the database, on SQLite or PostgreSQL."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from filelock import FileLock
from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError

from gpuplan.config.settings import Settings
from gpuplan.model.errors import GpuplanError
from gpuplan.storage import losses, postgres, shared_state, sqlite
from gpuplan.storage.postgres import Lock, advisory_lock
from gpuplan.storage.state_folder import writable_folder

MIGRATIONS = Path(__file__).with_name("migrations")


@contextmanager
def open_database(settings: Settings) -> Iterator[Engine]:
    """Open the database, and turn its errors into messages that say what to do.

    It is created on first use, backed up before it is migrated, and refused if it is newer or was lost. On
    PostgreSQL, the state folder also takes up the switch and the heartbeats of other machines.
    """
    url, path = settings.database.url, writable_folder(settings.state_dir) / losses.FILE
    engine = postgres.engine_for(url) if url else sqlite.engine_for(path)
    place, backend = url or str(path), postgres if url else sqlite
    try:
        with _locked(engine, settings.state_dir / "migration.lock", Lock.MIGRATION):
            if not url:
                if not path.exists():
                    losses.require_unused(settings)
                    _create_file(path)
                sqlite.guard(engine, path)
            with engine.connect() as connection:
                current = MigrationContext.configure(connection).get_current_revision()
            newest_first = ScriptDirectory(MIGRATIONS).walk_revisions()
            known = [script.revision for script in newest_first]
            if current is not None and current not in known:
                raise GpuplanError(
                    f"{place}: has schema {current}, and this gpuplan knows only up to {known[0]}. "
                    "Upgrade gpuplan, or restore the backup that was made before the migration."
                )
            if current != known[0]:
                if current is None:
                    losses.require_unused(settings)
                else:
                    backend.back_up(engine, current)
                migrate(engine)
                if current is None:
                    losses.mark_new(engine)
            losses.note_in_use(settings, engine)
        if url:
            shared_state.exchange(engine, settings.state_dir)
        yield engine
    except DBAPIError as error:
        raise backend.explain(place, error) from error
    finally:
        engine.dispose()


def writing(engine: Engine) -> AbstractContextManager[Connection]:
    """A transaction that waits for other writers first, so that what it reads stays true until it ends."""
    return engine.execution_options(writing=True).begin()


def writer_lock(engine: Engine, state_dir: Path) -> AbstractContextManager[object]:
    """The lock that lets one process at a time change the cluster."""
    return _locked(engine, state_dir / "writer.lock", Lock.WRITER)


@contextmanager
def registry_lock(settings: Settings, wait: bool = True) -> Iterator[None]:
    """The lock for moving a model's alias, so that a retrain under way cannot overwrite a rollback.

    Without `wait`, it raises a `TimeoutError` if it is taken.
    """
    with ExitStack() as held:
        held.enter_context(FileLock(writable_folder(settings.state_dir) / "retrain.lock", blocking=wait))
        if url := settings.database.url:
            engine = held.enter_context(postgres.connected(url))
            held.enter_context(advisory_lock(engine, Lock.REGISTRY, wait))
        yield


def migrate(engine: Engine) -> None:
    """Run every pending migration, in one transaction."""
    with writing(engine) as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        command.upgrade(config, "head")


def _create_file(path: Path) -> None:
    """Build it under another name, so that a file without tables always means a loss."""
    with TemporaryDirectory(dir=path.parent) as scratch:
        engine = sqlite.engine_for(draft := Path(scratch, path.name))
        try:
            migrate(engine)
        finally:
            engine.dispose()
        draft.replace(path)


@contextmanager
def _locked(engine: Engine, file: Path, lock: Lock) -> Iterator[None]:
    """Hold a file lock and, on PostgreSQL, an advisory lock.

    PostgreSQL's lock reaches other machines. The file's also holds while the database restarts.
    """
    is_postgres = engine.dialect.name == "postgresql"
    with FileLock(file), advisory_lock(engine, lock) if is_postgres else nullcontext():
        yield
