"""The small files in the state folder: the operator's switch, the heartbeats, and what gpuplan has acted on.

They are files so that `pause`, `release` and the watchdog work while the database is down. With PostgreSQL,
`shared_state` keeps them in agreement with those of other machines.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Literal, NamedTuple, Self, TypeAlias, TypeVar, get_args
from uuid import uuid4

from pydantic import BaseModel, ValidationError

from gpuplan.config.cluster import QueueSettings
from gpuplan.config.settings import Settings
from gpuplan.model.errors import GpuplanError
from gpuplan.model.units import Instant

# In shadow mode gpuplan decides, but changes nothing.
OperatingMode: TypeAlias = Literal["apply", "shadow"]
# The operator's switch, as `gpuplan resume`, `pause` and `release` set it.
Position: TypeAlias = Literal["running", "paused", "released"]
# The planner beats when it has seen the cluster. The loop and the flow runner beat unless they hang.
HeartbeatSource: TypeAlias = Literal["planner", "watchdog", "loop", "flows"]
RecordT = TypeVar("RecordT", bound=BaseModel)

APPLIED = "applied.json"
SWITCH = "switch.json"
# A full disk still takes empty files. An empty switch is paused, or released if this one lies beside it.
RELEASED = "switch.released"
# The shared switch, as this folder last saw it.
SHARED_SWITCH = "switch.shared.json"
# An empty file, like switch.pending.paused.ID, for a command that the shared database has yet to hear of.
PENDING = "switch.pending"
SHARED_BEATS = "heartbeats.shared.json"


class _Switch(BaseModel):
    version: Literal[1] = 1
    position: Position


class Applied(BaseModel):
    """The queues and services that gpuplan has acted on."""

    version: Literal[1] = 1
    queues: set[str] = set()
    services: set[str] = set()

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(queues=settings.applied_queues, services={s.name for s in settings.services if s.apply})

    def joined(self, other: "Applied") -> "Applied":
        return Applied(queues=self.queues | other.queues, services=self.services | other.services)


class SharedSwitch(BaseModel):
    """The switch in a shared database, and when it was set, by that database's clock."""

    version: Literal[1] = 1
    position: Position
    time: Instant


class PendingCommand(NamedTuple):
    """A pause, resume or release that was given here at `time`, by this machine's clock."""

    time: Instant
    position: Position
    file: Path

    def forget(self) -> None:
        with suppress(OSError):
            self.file.unlink()


class _SharedBeats(BaseModel):
    version: Literal[1] = 1
    beats: Mapping[HeartbeatSource, Instant]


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


def read_record(path: Path, kind: type[RecordT]) -> RecordT | None:
    """A small JSON file's content, or None if it is missing or damaged."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except (OSError, ValueError):
        return None


def write_record(path: Path, record: BaseModel | None) -> None:
    """Replace a file in one step, with the record as JSON or with an empty one."""
    draft = path.with_name(f"{path.name}.{uuid4().hex}.draft")
    try:
        draft.write_bytes(record.model_dump_json().encode() if record else b"")
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def position(state_dir: Path) -> Position:
    """The operator's switch. One that cannot be read counts as paused, since somebody set it."""
    try:
        content = (state_dir / SWITCH).read_bytes()
        if not content and (state_dir / RELEASED).exists():
            return "released"
        return _Switch.model_validate_json(content).position
    except FileNotFoundError:
        return "running"
    except (OSError, ValidationError):
        return "paused"


def set_position(state_dir: Path, position: Position) -> None:
    """Set the operator's switch, on a full disk too."""
    switch, released = state_dir / SWITCH, state_dir / RELEASED
    try:
        state_dir.mkdir(parents=True, exist_ok=True)
        if position != "released":
            released.unlink(missing_ok=True)
        with suppress(OSError):
            return write_record(switch, _Switch(position=position))
        if position == "running":
            return switch.unlink(missing_ok=True)
        if position == "released":
            released.touch()
        write_record(switch, None)
    except OSError as error:
        raise GpuplanError(
            f"{switch}: cannot be written ({error.strerror}). Check the disk's space and permissions."
        ) from None


def switched_at(state_dir: Path) -> Instant:
    """When the switch was last set, or 0."""
    try:
        return (state_dir / SWITCH).stat().st_mtime
    except OSError:
        return 0.0


def carry_over(old_dir: Path, new_dir: Path) -> None:
    """Take a pause or a release, and what was applied, to a new state folder. It never resumes that one."""
    if position(new_dir) == "running" != position(old_dir) and switched_at(old_dir) > switched_at(new_dir):
        set_position(new_dir, position(old_dir))
    if has_applied(old_dir):
        write_record(writable_folder(new_dir) / APPLIED, applied(old_dir).joined(applied(new_dir)))


def keep_shared(
    state_dir: Path, switch: SharedSwitch, known: Applied, beats: Mapping[HeartbeatSource, Instant]
) -> None:
    """Make the folder a copy of what a shared database holds."""
    if position(state_dir) != switch.position:
        set_position(state_dir, switch.position)
    if seen_switch(state_dir) != switch:
        write_record(writable_folder(state_dir) / SHARED_SWITCH, switch)
    if applied(state_dir) != known:
        write_record(state_dir / APPLIED, known)
    # The loop's heartbeat goes with its failures, which stay in its own folder.
    others = dict(beats)
    others.pop("loop", None)
    write_record(state_dir / SHARED_BEATS, _SharedBeats(beats=others))


def seen_switch(state_dir: Path) -> SharedSwitch | None:
    return read_record(state_dir / SHARED_SWITCH, SharedSwitch)


def note_pending(state_dir: Path, position: Position) -> None:
    """Keep a command for the shared database, in place of any earlier one.

    Each has a name of its own, so that whoever has passed one on cannot delete a newer one.
    """
    earlier = pending_commands(state_dir)
    state_dir.mkdir(parents=True, exist_ok=True)
    (state_dir / f"{PENDING}.{position}.{uuid4().hex}").touch()
    for command in earlier:
        command.forget()


def pending_commands(state_dir: Path) -> list[PendingCommand]:
    """The oldest first."""
    found = []
    for position in get_args(Position):
        for file in state_dir.glob(f"{PENDING}.{position}.*"):
            with suppress(OSError):
                found.append(PendingCommand(file.stat().st_mtime, position, file))
    return sorted(found)


def has_shared(state_dir: Path) -> bool:
    return (state_dir / SHARED_BEATS).exists()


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
    """The latest heartbeat on any machine, as of when this folder last had news of the others."""
    shared = read_record(state_dir / SHARED_BEATS, _SharedBeats)
    beats = [own_beat(state_dir, source), shared.beats.get(source) if shared else None]
    return max(filter(None, beats), default=None)


def own_beat(state_dir: Path, source: HeartbeatSource) -> Instant | None:
    """The latest heartbeat of a process that has this folder."""
    try:
        return (state_dir / f"{source}.heartbeat").stat().st_mtime
    except OSError:
        return None


def note_applied(settings: Settings) -> None:
    """Record the queues and services that gpuplan applies to.

    `release` then still frees one that has since been switched off.
    """
    known = applied(settings.state_dir)
    if (both := known.joined(Applied.of(settings))) != known:
        write_record(settings.state_dir / APPLIED, both)


def forget_applied(state_dir: Path) -> None:
    """The file stays, as the sign that a planner has applied with this folder."""
    if not has_applied(state_dir):
        return None
    with suppress(OSError):
        return write_record(state_dir / APPLIED, Applied())
    return write_record(state_dir / APPLIED, None)  # A full disk still takes an empty file.


def has_applied(state_dir: Path) -> bool:
    return (state_dir / APPLIED).exists()


def as_ever_applied(settings: Settings) -> Settings:
    """The settings, with `apply` on for each queue and service that gpuplan has acted on."""
    known = applied(settings.state_dir)
    names = known.queues | settings.applied_queues
    services = (
        s.model_copy(update={"apply": s.apply or s.name in known.services}) for s in settings.services
    )
    queues = (
        (settings.queue(name) or QueueSettings(name=name)).model_copy(update={"apply": True})
        for name in sorted(names)
    )
    return settings.model_copy(update={"queues": tuple(queues), "services": tuple(services)})


def applied(state_dir: Path) -> Applied:
    return read_record(state_dir / APPLIED, Applied) or Applied()
