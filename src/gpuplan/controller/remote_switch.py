"""Setting the switch of a planner on another machine, through the PostgreSQL database that both use.

The command stores a request. The planner sets its own switch before its next cycle, and stores its answer.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from sqlalchemy.exc import DBAPIError

from gpuplan.config.settings import Settings
from gpuplan.controller.handover import switch_to
from gpuplan.installation import Installation
from gpuplan.model.errors import GpuplanError
from gpuplan.storage import postgres
from gpuplan.storage.journal import Journal
from gpuplan.storage.presence import Place
from gpuplan.storage.state_folder import Position, position, switched_at

PLANNER, REQUEST, ANSWER = "planner", "switch request", "switch answer"
# Beyond the time between polls. It covers a cycle that is under way.
ANSWER_SECONDS = 30.0


def answer_request(installation: Installation) -> None:
    """The planner's side: say where it runs, and carry out a request that it has not yet answered."""
    if not installation.settings.database.url:
        return
    journal, state_dir = installation.journal, installation.settings.state_dir
    if journal.get(PLANNER) != (place := Place.here(state_dir).model_dump()):
        journal.put(PLANNER, place)
    if request := _open_request(journal):
        journal.put(ANSWER, {"id": request["id"], "error": _carry_out(request, state_dir)})


def obey_request(installation: Installation) -> None:
    """A replan's side. It may run on any machine, so the request stays open for the event loop to answer."""
    if installation.settings.database.url and (request := _open_request(installation.journal)):
        _carry_out(request, installation.settings.state_dir)


def _open_request(journal: Journal) -> dict[str, Any] | None:
    request: dict[str, Any] | None = journal.get(REQUEST)
    return request if request and request["id"] != (journal.get(ANSWER) or {}).get("id") else None


def _carry_out(request: Mapping[str, Any], state_dir: Path) -> str | None:
    """Returns the reason if the switch is not as the request wants it."""
    if position(state_dir) == request["position"]:
        return None
    if switched_at(state_dir) > request["time"]:
        return "Its switch has been set on its own machine since. Run this again to override that."
    try:
        switch_to(state_dir, request["position"])
    except GpuplanError as error:
        return str(error)
    return None


def planner_place(settings: Settings) -> Place | None:
    """Where the last planner that used the database ran."""
    with _journal(settings) as journal:
        stored = journal.get(PLANNER)
    return Place.model_validate(stored) if stored else None


def send_request(settings: Settings, position: Position) -> str:
    """Ask the planner to set its switch, and return the request's id."""
    request = {"id": uuid4().hex, "position": position, "time": time.time()}
    with _journal(settings) as journal:
        journal.put(REQUEST, request)
    return str(request["id"])


def await_answer(settings: Settings, request_id: str, position: Position) -> None:
    """Return once the planner has set its switch. Raise a `GpuplanError` if it has not."""
    patience = ANSWER_SECONDS + settings.schedule.poll_seconds
    deadline = time.monotonic() + patience
    with _journal(settings) as journal:
        try:
            while (answer := journal.get(ANSWER) or {}).get("id") != request_id:
                if time.monotonic() > deadline:
                    later = "" if position == "running" else " If it is only down, it obeys when it is back."
                    raise GpuplanError(f"It did not answer through the database in {patience:.0f} s.{later}")
                time.sleep(0.2)
        finally:
            # A resume that lay in wait would undo a later pause on the planner's own machine.
            if position == "running" and (journal.get(REQUEST) or {}).get("id") == request_id:
                journal.put(REQUEST, {})
    if answer["error"]:
        raise GpuplanError(f"It answered: {answer['error']}")


@contextmanager
def _journal(settings: Settings) -> Iterator[Journal]:
    """The database as it is: a command from another machine must not migrate it under the planner."""
    assert settings.database.url
    engine = postgres.engine_for(settings.database.url)
    try:
        yield Journal(engine)
    except DBAPIError as error:
        raise postgres.explain(settings.database.url, error) from error
    finally:
        engine.dispose()
