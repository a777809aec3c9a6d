"""Pausing, resuming and handing the cluster back. None of it needs the database."""

import json
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock
from sqlalchemy import Engine

from gpuplan.clusters.protocol import Released
from gpuplan.clusters.real import RealCluster
from gpuplan.config.settings import Settings
from gpuplan.storage import switch
from gpuplan.storage.applied import as_ever_applied, forget_applied
from gpuplan.storage.audit import Entry, add_entries
from gpuplan.storage.database import writing
from gpuplan.storage.switch import Position

SPOOL = "audit.jsonl"
SPOOL_VERSION = 1
_VERBS: dict[Position, str] = {"running": "resume", "paused": "pause", "released": "release"}


def switch_to(state_dir: Path, position: Position) -> None:
    if position == "running" and switch.position(state_dir) == "released":
        forget_applied(state_dir)
    switch.set_position(state_dir, position)
    now = time.time()
    _spool(state_dir, [Entry(now, "apply", "operator", _VERBS[position], applied=now)])


def hand_back(settings: Settings, cause: str) -> Released:
    """Failures are left out of the log, since this is repeated for as long as they last."""
    released, now = RealCluster(as_ever_applied(settings)).release(), time.time()
    with suppress(OSError):  # A full disk must not hide what was done.
        _spool(
            settings.state_dir,
            (Entry(now, "apply", cause, "release", what, applied=now) for what in released.done),
        )
    return released


def store_spooled(engine: Engine, state_dir: Path) -> None:
    """Move what was logged without the database into it."""
    spool = state_dir / SPOOL
    if spool.exists():
        with _spool_lock(state_dir):
            with writing(engine) as connection:
                add_entries(connection, filter(None, map(_entry, spool.read_text().splitlines())))
            spool.unlink()


def _spool(state_dir: Path, entries: Iterable[Entry]) -> None:
    if lines := [json.dumps({"version": SPOOL_VERSION, "entry": asdict(entry)}) for entry in entries]:
        with _spool_lock(state_dir), (state_dir / SPOOL).open("a") as spool:
            spool.write("".join(f"\n{line}" for line in lines))


def _spool_lock(state_dir: Path) -> FileLock:
    """Open to all who can reach the folder, since an operator may be root while the planner is not."""
    return FileLock(state_dir / "audit.lock", mode=0o666)


def _entry(line: str) -> Entry | None:
    """None for a line that a crash cut short."""
    try:
        return Entry(**json.loads(line)["entry"])
    except (ValueError, KeyError, TypeError):
        return None
