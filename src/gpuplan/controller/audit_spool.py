"""The spool: a file in which audit records wait until a process that reaches the database stores them."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock
from sqlalchemy import Engine

from gpuplan.config.settings import Settings
from gpuplan.model.errors import GpuplanError
from gpuplan.storage.audit import AuditRecord, add_audit_records
from gpuplan.storage.database import writing
from gpuplan.storage.shared_state import with_database

SPOOL = "audit.jsonl"
SPOOL_VERSION = 1
# A loop that hangs while it holds the spool's lock must not hold up a release.
SPOOL_WAIT_SECONDS = 5


def share_spooled(settings: Settings) -> None:
    """Move the spool into a shared database, since no event loop may have this folder. It never fails."""
    if settings.database.url and (settings.state_dir / SPOOL).exists():
        with suppress(GpuplanError):
            with_database(settings.database.url, lambda engine: store_spooled(engine, settings.state_dir))


def store_spooled(engine: Engine, state_dir: Path) -> None:
    """Move the spool's records into the database."""
    spool = state_dir / SPOOL
    if spool.exists():
        with _spool_lock(state_dir):
            records = filter(None, map(_parse_record, spool.read_text().splitlines()))
            with writing(engine) as connection:
                add_audit_records(connection, records)
            spool.unlink()


def add_to_spool(state_dir: Path, records: Iterable[AuditRecord]) -> None:
    if lines := list(map(_line_of, records)):
        with _spool_lock(state_dir), (state_dir / SPOOL).open("a") as spool:
            spool.write("".join(f"\n{line}" for line in lines))


def _line_of(record: AuditRecord) -> str:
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
