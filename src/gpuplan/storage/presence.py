"""Whether a planner runs with a state folder, and where it last did."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from gpuplan.storage.state_folder import own_beat, read_record, writable_folder, write_record

LOCK = "planner.lock"
PLACE = "planner.json"


class Place(BaseModel):
    """A state folder on a machine."""

    version: Literal[1] = 1
    host: str
    state_dir: str

    @classmethod
    def here(cls, state_dir: Path) -> Self:
        return cls(host=socket.gethostname(), state_dir=str(state_dir))

    def __str__(self) -> str:
        return f"{self.host}:{self.state_dir}"


@contextmanager
def planner_present(state_dir: Path) -> Iterator[None]:
    """Show that a planner runs with this folder, until the block ends or the process dies."""
    lock = os.open(writable_folder(state_dir) / LOCK, os.O_RDONLY | os.O_CREAT, 0o644)
    try:
        fcntl.flock(lock, fcntl.LOCK_SH)  # Shared, since `up` and its event loop both hold it.
        with suppress(OSError):
            write_record(state_dir / PLACE, Place.here(state_dir))
        yield
    finally:
        os.close(lock)


def is_planner_present(state_dir: Path) -> bool:
    try:
        with (state_dir / LOCK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def last_place(state_dir: Path) -> Place | None:
    """Where a planner last ran with this folder, if one ever has. For a copy, that is the original."""
    # Release 0.1 left only a heartbeat, and so does a replan without the event loop.
    implied = None if own_beat(state_dir, "planner") is None else Place.here(state_dir)
    return read_record(state_dir / PLACE, Place) or implied
