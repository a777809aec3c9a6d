"""Opening the database: created on first use, backed up before it is migrated, refused if it is newer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError

from gpuplan.config.settings import Settings
from gpuplan.domain.errors import GpuplanError
from gpuplan.storage import postgres, sqlite
from gpuplan.storage.folder import writable_folder
from gpuplan.storage.lock import migration_lock

MIGRATIONS = Path(__file__).with_name("migrations")


@contextmanager
def open_database(settings: Settings) -> Iterator[Engine]:
    url, path = settings.database.url, writable_folder(settings.state_dir) / "gpuplan.db"
    engine = postgres.engine_for(url) if url else sqlite.engine_for(path)
    place, backend = url or str(path), postgres if url else sqlite
    try:
        with migration_lock(engine, settings.state_dir):
            current, known = _revision(engine), _known_revisions()
            if current is not None and current not in known:
                raise GpuplanError(
                    f"{place}: has schema {current}, and this gpuplan knows only up to {known[0]}. "
                    "Upgrade gpuplan, or restore the backup that was made before the migration."
                )
            if current != known[0]:
                if current is not None:
                    backend.back_up(engine, current)
                migrate(engine)
        yield engine
    except DBAPIError as error:
        raise backend.explain(place, error) from error
    finally:
        engine.dispose()


def writing(engine: Engine) -> AbstractContextManager[Connection]:
    """A transaction that waits for other writers first, so that what it reads stays true until it ends."""
    return engine.execution_options(writing=True).begin()


def migrate(engine: Engine) -> None:
    """Run every pending migration, in one transaction."""
    with writing(engine) as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        command.upgrade(config, "head")


def _revision(engine: Engine) -> str | None:
    with engine.connect() as connection:
        return MigrationContext.configure(connection).get_current_revision()


def _known_revisions() -> list[str]:
    """Newest first."""
    return [script.revision for script in ScriptDirectory(MIGRATIONS).walk_revisions()]
