"""The locks that let one process at a time change the cluster, or the schema."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from filelock import FileLock
from sqlalchemy import Engine

from gpuplan.storage.postgres import Lock, advisory_lock


def writer_lock(engine: Engine, state_dir: Path) -> AbstractContextManager[object]:
    return _locked(engine, state_dir / "writer.lock", Lock.WRITER)


def migration_lock(engine: Engine, state_dir: Path) -> AbstractContextManager[object]:
    return _locked(engine, state_dir / "migration.lock", Lock.MIGRATION)


@contextmanager
def _locked(engine: Engine, file: Path, lock: Lock) -> Iterator[None]:
    """PostgreSQL's lock reaches other machines. The file's also holds while the database restarts."""
    with (
        FileLock(file),
        advisory_lock(engine, lock) if engine.dialect.name == "postgresql" else nullcontext(),
    ):
        yield
