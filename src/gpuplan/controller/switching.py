"""An operator's pause, resume or release: setting the switch, and making sure that the planner obeys it.

With SQLite, the switch is a file in the planner's state folder, and no other folder reaches it. With
PostgreSQL it is in the database too, and binds every machine. If that cannot be reached, a pause or release
on the planner's machine binds that machine, and is passed on later unless the switch has been set since.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpuplan.config.settings import Settings
from gpuplan.controller.audit_spool import share_spooled
from gpuplan.controller.handover import hand_back, switch_to
from gpuplan.integrations.interface import ReleaseResult
from gpuplan.model.errors import GpuplanError
from gpuplan.storage.presence import Place, is_planner_present, last_place
from gpuplan.storage.shared_state import exchange, with_database
from gpuplan.storage.state_folder import Position, has_applied, note_pending


@dataclass(frozen=True, slots=True)
class Switched:
    """What became of it. `failure` says why the planner may not obey, and `note` how it will learn of it."""

    released: ReleaseResult
    failure: str | None = None
    note: str | None = None


def switch_planner(settings: Settings, position: Position) -> Switched:
    """Set the switch of the planner, wherever it runs. A release frees the cluster even if that fails."""
    if position == "running" and settings.database.url:
        return _resume_shared(settings, settings.database.url)
    failure, note, is_shared = _set_here(settings, position), None, False
    try:
        if url := settings.database.url:
            is_shared, note = _share(settings, url, position)
        else:
            note = _require_planners_folder(settings)
    except GpuplanError as error:
        failure = f"The planner could not be reached. {error}"
    released = hand_back(settings, "operator") if position == "released" else ReleaseResult()
    if not is_shared:
        return Switched(released, failure, note)
    share_spooled(settings)
    return Switched(released, note=note)


def _resume_shared(settings: Settings, url: str) -> Switched:
    """The database comes first, since a resume that fails must leave nothing that could take effect later."""
    try:
        is_shared, note = _share(settings, url, "running")
    except GpuplanError as error:
        return Switched(ReleaseResult(), f"The planner could not be reached. {error}")
    failure = _set_here(settings, "running", is_pending=not is_shared)
    if is_shared:
        share_spooled(settings)
    return Switched(ReleaseResult(), None if is_shared else failure, note)


def _set_here(settings: Settings, position: Position, is_pending: bool = True) -> str | None:
    """Set the folder's own switch. Returns the reason if that fails."""
    with suppress(OSError):  # A stop is passed on without it too, and the switch says what is wrong.
        if is_pending and settings.database.url:
            note_pending(settings.state_dir, position)
    try:
        switch_to(settings.state_dir, position)
    except GpuplanError as error:
        return str(error)
    return None


def _share(settings: Settings, url: str, position: Position) -> tuple[bool, str | None]:
    """Set the switch in the database, which each writer reads before it acts. Returns whether that binds."""
    state_dir = settings.state_dir
    try:
        shared = with_database(url, lambda engine: exchange(engine, state_dir, position))
    except GpuplanError as error:
        # Workers never see this folder, and may still reach the database.
        if not (_is_planned_here(state_dir) and settings.prefect.schedules):
            raise
        return False, (
            f"{error}\nThe switch is set in {state_dir}. Flows on other machines obey it once the planner "
            "or the watchdog here has reached the database."
        )
    if shared.beats.keys() & {"planner", "loop"}:
        return True, "The switch is set in the database, for the event loop and for flows on every machine."
    # The address may be wrong, or the planner of release 0.1, which reads only its own folder.
    if _is_planned_here(state_dir):
        return False, None
    raise GpuplanError(f"None of this release has used {url} yet. One that does will obey this.")


def _is_planned_here(state_dir: Path) -> bool:
    """Whether a planner runs with this folder, or the last one did on this machine."""
    return is_planner_present(state_dir) or last_place(state_dir) == Place.here(state_dir)


def _require_planners_folder(settings: Settings) -> str | None:
    """With no shared database, only the planner's own state folder reaches it."""
    state_dir = settings.state_dir
    if is_planner_present(state_dir):
        return None
    place, here = last_place(state_dir), Place.here(state_dir)
    # The simulated cluster lies in the folder itself.
    if not settings.managers or (place == here and not _has_only_shadowed(settings)):
        return f"No planner is running with {state_dir}. This holds when one starts there."
    if place == here:
        raise GpuplanError(f"None has applied with {state_dir}, and no database is shared with one.")
    if place:
        raise GpuplanError(f"It last ran at {place}, and shares no database with this machine.")
    raise GpuplanError(f"None has ever run with {state_dir}, and no database is shared with one.")


def _has_only_shadowed(settings: Settings) -> bool:
    """If something is to be applied and never was from here, the real planner may be elsewhere."""
    applies = settings.applied_queues or any(service.apply for service in settings.services)
    return bool(applies) and not has_applied(settings.state_dir)
