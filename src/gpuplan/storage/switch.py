"""The operator's switch and the heartbeats. They are files, so that they work while the database is down."""

import os
from pathlib import Path
from typing import Literal, TypeAlias

from pydantic import BaseModel, ValidationError

from gpuplan.domain.units import Instant
from gpuplan.storage.folder import writable_folder

Position: TypeAlias = Literal["running", "paused", "released"]
Pulse: TypeAlias = Literal["planner", "watchdog"]


class _Switch(BaseModel):
    version: Literal[1] = 1
    position: Position


def position(state_dir: Path) -> Position:
    """A switch that cannot be read counts as paused: it was set for some reason."""
    try:
        return _Switch.model_validate_json((state_dir / "switch.json").read_bytes()).position
    except FileNotFoundError:
        return "running"
    except (OSError, ValidationError):
        return "paused"


def set_position(state_dir: Path, position: Position) -> None:
    draft = writable_folder(state_dir) / f"switch.{os.getpid()}.draft"
    draft.write_text(_Switch(position=position).model_dump_json())
    draft.replace(state_dir / "switch.json")


def beat(state_dir: Path, pulse: Pulse) -> None:
    (state_dir / f"{pulse}.heartbeat").touch()


def last_beat(state_dir: Path, pulse: Pulse) -> Instant | None:
    try:
        return (state_dir / f"{pulse}.heartbeat").stat().st_mtime
    except OSError:
        return None
