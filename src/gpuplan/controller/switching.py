"""An operator's pause, resume or release: setting the switch, and making sure that the planner obeys it."""

from dataclasses import dataclass

from gpuplan.config.settings import Settings
from gpuplan.controller import remote_switch
from gpuplan.controller.handover import hand_back, switch_to
from gpuplan.integrations.interface import ReleaseResult
from gpuplan.model.errors import GpuplanError
from gpuplan.storage.presence import Place, is_planner_present, last_place
from gpuplan.storage.state_folder import Position, has_applied


@dataclass(frozen=True, slots=True)
class Switched:
    """What became of it. `failure` says why the planner may not obey, and `note` where it was found."""

    released: ReleaseResult
    failure: str | None = None
    note: str | None = None


def switch_planner(settings: Settings, position: Position) -> Switched:
    """Set the switch of the planner, wherever it runs. A release frees the cluster even if that fails."""
    failure = note = request = None
    try:
        switch_to(settings.state_dir, position)
    except GpuplanError as error:
        failure = str(error)
    if not is_planner_present(settings.state_dir):
        try:
            if _is_planners_folder(settings):
                note = f"No planner is running with {settings.state_dir}. This holds when one starts there."
            else:
                request = _ask(settings, position)
        except GpuplanError as error:
            failure = f"The planner could not be reached. {error}"
    # The cluster comes before the wait. A planner that obeys also frees what it held meanwhile.
    released = hand_back(settings, "operator") if position == "released" else ReleaseResult()
    if request:
        try:
            remote_switch.await_answer(settings, request, position)
            failure, note = None, f"The planner at {remote_switch.planner_place(settings)} has confirmed it."
        except GpuplanError as error:
            failure = f"The planner has not confirmed it. {error}"
    return Switched(released, failure, note)


def _is_planners_folder(settings: Settings) -> bool:
    """Whether the last planner ran with this state folder, on this machine."""
    place, here = last_place(settings.state_dir), Place.here(settings.state_dir)
    if not settings.database.url:
        # The simulated cluster lies in the folder itself.
        return not settings.managers or (place == here and not _has_only_shadowed(settings))
    try:
        return (remote_switch.planner_place(settings) or place) == here
    except GpuplanError:
        if place == here:
            return True
        raise


def _has_only_shadowed(settings: Settings) -> bool:
    """If something is to be applied and never was from here, the real planner may be elsewhere."""
    applies = settings.applied_queues or any(service.apply for service in settings.services)
    return bool(applies) and not has_applied(settings.state_dir)


def _ask(settings: Settings, position: Position) -> str:
    if settings.database.url:
        return remote_switch.send_request(settings, position)
    if (place := last_place(settings.state_dir)) == Place.here(settings.state_dir):
        raise GpuplanError(f"None has applied with {settings.state_dir}, and no database is shared with one.")
    if place:
        raise GpuplanError(f"It last ran at {place}, and shares no database with this machine.")
    raise GpuplanError(f"None has ever run with {settings.state_dir}, and no database is shared with one.")
