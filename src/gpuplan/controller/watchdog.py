"""The watchdog, which hands the cluster back while the planner is silent.

The planner's heartbeat is a file in the state folder, and with PostgreSQL it is in the database too. A
watchdog on another machine that cannot reach the database hears nothing, and releases when its time is up.
"""

import time
from collections.abc import Iterator
from contextlib import suppress

from sqlalchemy import Engine

from gpuplan.config.settings import Settings
from gpuplan.controller.audit_spool import share_spooled
from gpuplan.controller.configuration import Configuration
from gpuplan.controller.handover import hand_back
from gpuplan.integrations.interface import ReleaseResult
from gpuplan.model.errors import GpuplanError
from gpuplan.model.units import MINUTE
from gpuplan.storage import shared_state, state_folder
from gpuplan.storage.shared_state import SharedState, with_database
from gpuplan.storage.state_folder import position

POLL_SECONDS = 10.0


def watch(configuration: Configuration) -> Iterator[ReleaseResult | None]:
    """Look at the heartbeat for ever, and release while the planner is silent and not paused.

    It releases repeatedly, since new jobs still arrive held, and stops as soon as the planner is back. After
    each look it yields the result, or None if it had no reason to release.
    """
    heard = time.time()
    while True:
        settings = configuration.load()
        state_dir, timeout = settings.state_dir, settings.schedule.watchdog_minutes * MINUTE
        shared = _hear_from_others(settings)
        beats = [
            state_folder.last_beat(state_dir, "planner"),
            shared.beats.get("planner") if shared else None,
        ]
        heard = max([heard, *filter(None, beats)])
        is_silent, switch = time.time() - heard > timeout, shared.position if shared else position(state_dir)
        is_due = switch == "released" or (is_silent and switch == "running")
        yield hand_back(settings, "watchdog") if is_due else None
        with suppress(GpuplanError, OSError):  # A full disk is just when it is needed.
            state_folder.beat(state_folder.writable_folder(state_dir), "watchdog")
        if shared:
            share_spooled(settings)
        time.sleep(min(POLL_SECONDS, timeout / 3))


def _hear_from_others(settings: Settings) -> SharedState | None:
    """Exchange the switch and the heartbeats with a shared database, if there is one and it answers."""

    def exchange(engine: Engine) -> SharedState:
        shared_state.beat(engine, settings, "watchdog")
        return shared_state.exchange(engine, settings.state_dir)

    with suppress(GpuplanError):
        if settings.database.url:
            return with_database(settings.database.url, exchange)
    return None
