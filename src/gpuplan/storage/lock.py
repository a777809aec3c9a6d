"""The lock that lets one writer at a time change the cluster."""

from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock
from sqlalchemy import Engine


def writer_lock(engine: Engine, state_dir: Path) -> AbstractContextManager[object]:
    return FileLock(state_dir / "writer.lock")
