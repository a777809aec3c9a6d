"""The record of the cycles that have failed in a row. It is a file, since the database may be the cause."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from gpuplan.model.units import Instant
from gpuplan.storage.state_folder import read_record, write_record

FAILURES = "failures.json"


class Failures(BaseModel):
    """How many cycles have failed since when, and the last one's error."""

    version: Literal[1] = 1
    count: int
    since: Instant
    error: str


def read_failures(state_dir: Path) -> Failures | None:
    return read_record(state_dir / FAILURES, Failures)


def note_failure(state_dir: Path, error: str, now: Instant) -> None:
    earlier = read_failures(state_dir)
    count, since = (earlier.count + 1, earlier.since) if earlier else (1, now)
    with suppress(OSError):  # The heartbeat then shows it, by growing old.
        write_record(state_dir / FAILURES, Failures(count=count, since=since, error=error))


def forget_failures(state_dir: Path) -> None:
    with suppress(OSError):
        (state_dir / FAILURES).unlink()
