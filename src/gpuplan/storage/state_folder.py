"""The small files in the state folder: the operator's switch, the heartbeats, and what gpuplan has acted on.

They are files so that `pause`, `release` and the watchdog work while the database is down.
"""

import os
from pathlib import Path
from tempfile import TemporaryFile
from typing import Literal, TypeAlias

from pydantic import BaseModel, ValidationError

from gpuplan.config.cluster import QueueSettings
from gpuplan.config.settings import Settings
from gpuplan.model.errors import GpuplanError
from gpuplan.model.units import Instant

# In shadow mode gpuplan decides, but changes nothing.
OperatingMode: TypeAlias = Literal["apply", "shadow"]
# The operator's switch, as `gpuplan resume`, `pause` and `release` set it.
Position: TypeAlias = Literal["running", "paused", "released"]
HeartbeatSource: TypeAlias = Literal["planner", "watchdog"]

APPLIED = "applied.json"


class _Switch(BaseModel):
    version: Literal[1] = 1
    position: Position


class _Applied(BaseModel):
    version: Literal[1] = 1
    queues: set[str] = set()
    services: set[str] = set()


def writable_folder(folder: Path) -> Path:
    """Create the folder if need be, check that it can be written to, and return it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise GpuplanError(
            f"{folder}: cannot hold gpuplan's state ({error.strerror}). Choose a writable folder."
        ) from None
    return folder


def position(state_dir: Path) -> Position:
    """The operator's switch. One that cannot be read counts as paused, since somebody set it."""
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


def operating_modes(settings: Settings) -> tuple[OperatingMode, ...]:
    """The modes in which each cycle runs. The first is the one that operators are shown.

    An installation that applies to only some queues or services runs in both. One that is paused or released
    only shadows.
    """
    switches = [queue.apply for queue in settings.queues] + [service.apply for service in settings.services]
    if position(settings.state_dir) != "running" or (settings.managers and not any(switches)):
        return ("shadow",)
    return ("apply", "shadow") if settings.managers and not all(switches) else ("apply",)


def beat(state_dir: Path, source: HeartbeatSource) -> None:
    """Record a heartbeat."""
    (state_dir / f"{source}.heartbeat").touch()


def last_beat(state_dir: Path, source: HeartbeatSource) -> Instant | None:
    try:
        return (state_dir / f"{source}.heartbeat").stat().st_mtime
    except OSError:
        return None


def note_applied(settings: Settings) -> None:
    """Record the queues and services that gpuplan applies to.

    `release` then still frees one that has since been switched off.
    """
    known = _applied(settings.state_dir)
    queues = known.queues | settings.applied_queues
    services = known.services | {service.name for service in settings.services if service.apply}
    if (queues, services) != (known.queues, known.services):
        draft = settings.state_dir / "applied.draft"
        draft.write_text(_Applied(queues=queues, services=services).model_dump_json())
        draft.replace(settings.state_dir / APPLIED)


def forget_applied(state_dir: Path) -> None:
    (state_dir / APPLIED).unlink(missing_ok=True)


def as_ever_applied(settings: Settings) -> Settings:
    """The settings, with `apply` on for each queue and service that gpuplan has acted on."""
    known = _applied(settings.state_dir)
    names = known.queues | settings.applied_queues
    services = (
        s.model_copy(update={"apply": s.apply or s.name in known.services}) for s in settings.services
    )
    queues = (QueueSettings(name=name, apply=True) for name in sorted(names))
    return settings.model_copy(update={"queues": tuple(queues), "services": tuple(services)})


def _applied(state_dir: Path) -> _Applied:
    try:
        return _Applied.model_validate_json((state_dir / APPLIED).read_bytes())
    except (OSError, ValueError):
        return _Applied()
