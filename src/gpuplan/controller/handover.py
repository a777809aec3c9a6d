"""Pausing, resuming and handing the cluster back, by an operator's command or by the watchdog.

None of it needs the database. On a full disk it still works, though its audit records are lost.
"""

import json
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock
from sqlalchemy import Engine

from gpuplan.config.settings import Settings
from gpuplan.integrations.interface import ReleaseResult
from gpuplan.integrations.real_cluster import RealCluster
from gpuplan.model.errors import GpuplanError
from gpuplan.storage import state_folder
from gpuplan.storage.audit import AuditRecord, add_audit_records, operator_record
from gpuplan.storage.database import writing
from gpuplan.storage.shared_state import with_database
from gpuplan.storage.state_folder import Position

# Audit records wait in this file until a process that reaches the database moves them there.
SPOOL = "audit.jsonl"
SPOOL_VERSION = 1
# A loop that hangs while it holds the spool's lock must not hold up a release.
SPOOL_WAIT_SECONDS = 5
_VERBS: dict[Position, str] = {"running": "resume", "paused": "pause", "released": "release"}


def switch_to(state_dir: Path, position: Position) -> None:
    """Pause, resume or release gpuplan, and record that an operator did."""
    was_released, now = state_folder.position(state_dir) == "released", time.time()
    state_folder.set_position(state_dir, position)
    with suppress(OSError):  # The switch is set, which a full disk must not hide.
        if position == "running" and was_released:
            state_folder.forget_applied(state_dir)
        _spool(state_dir, [operator_record(now, _VERBS[position])])


def hand_back(settings: Settings, cause: str) -> ReleaseResult:
    """Release every held job, and return the services to their peak.

    Failures are left out of the audit log, since this is repeated for as long as they last.
    """
    released, now = RealCluster(state_folder.as_ever_applied(settings)).release(), time.time()
    if cause == "operator":
        records = [operator_record(now, "release", what) for what in released.done]
    else:
        records = [AuditRecord(now, "apply", cause, "release", what, applied=now) for what in released.done]
    with suppress(OSError):  # A full disk must not hide what was done.
        _spool(settings.state_dir, records)
    return released


def share_spooled(settings: Settings) -> None:
    """Move the spool into a shared database, since no event loop may have this folder. It never fails."""
    if settings.database.url and (settings.state_dir / SPOOL).exists():
        with suppress(GpuplanError):
            with_database(settings.database.url, lambda engine: store_spooled(engine, settings.state_dir))


def store_spooled(engine: Engine, state_dir: Path) -> None:
    """Move what was logged without the database into it."""
    spool = state_dir / SPOOL
    if spool.exists():
        with _spool_lock(state_dir):
            records = filter(None, map(_parse_record, spool.read_text().splitlines()))
            with writing(engine) as connection:
                add_audit_records(connection, records)
            spool.unlink()


def _spool(state_dir: Path, records: Iterable[AuditRecord]) -> None:
    if lines := list(map(_spooled, records)):
        with _spool_lock(state_dir), (state_dir / SPOOL).open("a") as spool:
            spool.write("".join(f"\n{line}" for line in lines))


def _spooled(record: AuditRecord) -> str:
    """A line that a loop of release 0.1 can read too: its entry has no field that is empty or new."""
    entry = {name: value for name, value in asdict(record).items() if value is not None}
    return json.dumps({"version": SPOOL_VERSION, "actor": entry.pop("actor", None), "entry": entry})


def _spool_lock(state_dir: Path) -> FileLock:
    """Open to all who can reach the folder, since an operator may be root while the planner is not."""
    return FileLock(state_dir / "audit.lock", timeout=SPOOL_WAIT_SECONDS, mode=0o666)


def _parse_record(line: str) -> AuditRecord | None:
    """None for a line that a crash cut short."""
    try:
        spooled = json.loads(line)
        return AuditRecord(**spooled["entry"], actor=spooled.get("actor"))
    except (ValueError, KeyError, TypeError):
        return None
