"""Telling a database that was lost from one that has yet to be made.

gpuplan refuses a database that is empty or missing if the state folder has been used with it, which
`database.json` records. A worker with an empty folder cannot know of the loss, and creates the tables again.
Every folder that knew the old database then refuses the new one. The error says how to restore the database,
and how to begin again with no history.
"""

from contextlib import suppress
from pathlib import Path
from typing import Literal
from uuid import uuid4

from pydantic import BaseModel
from sqlalchemy import Engine, select

from gpuplan.config.settings import Settings
from gpuplan.model.errors import GpuplanError
from gpuplan.storage.schema import latest
from gpuplan.storage.state_folder import read_record, write_record

FILE = "gpuplan.db"
IN_USE = "database.json"
IDENTITY = "identity"
# Files that are only written once there is a database.
TRACES = ("planner.heartbeat", "last-retrain", "gpuplan.db-wal", "gpuplan.schema-*.db")


class _InUse(BaseModel):
    """The database that the state folder has been used with. With no `url`, it is the SQLite file."""

    version: Literal[1] = 1
    url: str | None
    identity: str | None = None


def mark_new(engine: Engine) -> None:
    """Give a database that has just been created an identity, by which state folders know it again."""
    with engine.begin() as connection:
        connection.execute(latest.insert(), {"name": IDENTITY, "content": uuid4().hex})


def note_in_use(settings: Settings, engine: Engine) -> None:
    """Record the database, or refuse it if it was lost, and made anew by a machine that could not know."""
    url, path, identity = settings.database.url, settings.state_dir / IN_USE, None
    if url:
        with engine.connect() as connection:
            identity = connection.scalar(select(latest.c.content).filter_by(name=IDENTITY))
    record, known = _InUse(url=url, identity=identity), read_record(path, _InUse)
    if known and identity and known.url == url and known.identity != identity:
        raise GpuplanError(
            f"{url}: has been emptied and created again since this state folder last used it. Restore your "
            f"pg_dump of it. To go on with it as it is, delete {path}."
        )
    if known != record:
        with suppress(OSError):
            write_record(path, record)


def require_unused(settings: Settings) -> None:
    """For a database that is missing or empty: refuse to go on, unless it has never been used."""
    url, state_dir = settings.database.url, settings.state_dir
    if in_use := read_record(state_dir / IN_USE, _InUse):
        was_used = in_use.url == url
    else:  # Release 0.1 kept no such record.
        was_used = not url and any(any(state_dir.glob(trace)) for trace in TRACES)
    if url and was_used:
        raise GpuplanError(
            f"{url}: has lost its tables. Restore your pg_dump of it. To begin again with no history, "
            f"delete {state_dir / IN_USE}."
        )
    if not url and (was_used or (state_dir / FILE).exists()):
        raise lost_file(state_dir)


def lost_file(state_dir: Path) -> GpuplanError:
    state = "is empty" if (state_dir / FILE).exists() else "is missing, and this state folder has been used"
    return GpuplanError(
        f"{state_dir / FILE}: {state}. Stop gpuplan and {how_to_restore(state_dir)}. "
        "To begin again with no history, move the state folder away."
    )


def how_to_restore(state_dir: Path) -> str:
    advice = f"restore a backup of {FILE} from your copy of the state folder"
    if newest := max(state_dir.glob("gpuplan.schema-*.db"), default=None):
        return f"{advice}, or use {newest}, which is from before the last upgrade"
    return advice
