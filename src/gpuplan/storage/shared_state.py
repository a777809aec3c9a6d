"""The switch, the heartbeats and what was applied, shared between machines through PostgreSQL.

The database has what is in force, and each state folder has a copy, from which `pause`, `release` and the
watchdog go on working while the database is down. Every time is stored by the database's clock, so the
machines' clocks need not agree. With SQLite there is only the folder.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine, extract, func, select

from gpuplan.config.settings import Settings
from gpuplan.model.errors import GpuplanError, OutageError
from gpuplan.model.units import Instant
from gpuplan.storage import postgres, state_folder
from gpuplan.storage.presence import last_place
from gpuplan.storage.schema import latest, put_document
from gpuplan.storage.state_folder import Applied, HeartbeatSource, PendingCommand, Position, SharedSwitch

SWITCH, APPLIED = "switch", "applied"
BEATS: dict[HeartbeatSource, str] = {
    "planner": "planner heartbeat",
    "watchdog": "watchdog heartbeat",
    "loop": "loop heartbeat",
}
# How long an emergency stop waits for a database that hangs.
ANSWER_SECONDS = 10.0
# Beyond two polls. It covers a cycle that is under way.
LOOP_SILENCE = 30.0
NEVER_SET = SharedSwitch(position="running", time=0)

ResultT = TypeVar("ResultT")


@dataclass(frozen=True, slots=True)
class SharedState:
    """The switch in force, and each process's last heartbeat on any machine, by this machine's clock."""

    position: Position
    beats: Mapping[HeartbeatSource, Instant]


def exchange(engine: Engine, state_dir: Path, command: Position | None = None) -> SharedState:
    """Bring the database and the folder into agreement, and set the switch to `command` if one is given.

    The result holds even if the folder cannot be written to.
    """
    with _transaction(engine) as connection:
        now = _now(connection)
        skew = time.time() - now
        names = [SWITCH, APPLIED, *BEATS.values()]
        stored = {row.name: row.content for row in connection.execute(_documents(*names))}
        beats = {source: stored[name] + skew for source, name in BEATS.items() if name in stored}
        before = SharedSwitch.model_validate(stored[SWITCH]) if SWITCH in stored else None
        pending = state_folder.pending_commands(state_dir)
        if command:
            given: SharedSwitch | None = SharedSwitch(position=command, time=now)
        else:
            given = _undelivered(state_dir, pending[-1] if pending else None, before, now)
        if not (given or before or "planner" in beats):  # Nothing has used the database yet.
            return SharedState(state_folder.position(state_dir), beats)
        switch = given or before or NEVER_SET
        if given:
            put_document(connection, SWITCH, given.model_dump())
        else:  # Before the folder sees the switch that overrules them.
            _forget(pending)
        applied = Applied.model_validate(stored.get(APPLIED, {}))
        if before and (before.position, switch.position) == ("released", "running"):
            known = Applied()
        elif APPLIED in stored and state_folder.has_shared(state_dir):
            known = applied
        else:
            known = applied.joined(state_folder.applied(state_dir))
        if known != applied:
            put_document(connection, APPLIED, known.model_dump(mode="json"))
        with suppress(GpuplanError, OSError):
            state_folder.keep_shared(state_dir, switch, known, beats)
    _forget(pending)
    return SharedState(switch.position, beats)


def _forget(pending: list[PendingCommand]) -> None:
    for command in pending:
        command.forget()


def _undelivered(
    state_dir: Path, pending: PendingCommand | None, shared: SharedSwitch | None, now: Instant
) -> SharedSwitch | None:
    """What was set in this folder and is to replace the database's switch, if anything.

    A pending command does, if nobody has set that switch since the folder last saw it. Otherwise only a
    pause or a release can, and only if it is the newer: a resume is never guessed from clocks. One that is
    not pending was set by release 0.1, or the database was restored from a backup.

    An operator's own folder has no say: its command failed, and must not take effect days later.
    """
    if last_place(state_dir) is None and state_folder.own_beat(state_dir, "watchdog") is None:
        return None
    seen, skew = state_folder.seen_switch(state_dir), time.time() - now
    if pending and (seen == shared or shared is None):
        return SharedSwitch(position=pending.position, time=now)
    if pending:
        own = SharedSwitch(position=pending.position, time=pending.time - skew)
    elif seen and seen.position == state_folder.position(state_dir):
        own = seen
    else:
        set_at = state_folder.switched_at(state_dir) - skew
        own = SharedSwitch(position=state_folder.position(state_dir), time=set_at)
    return own if own.position != "running" and (shared is None or own.time > shared.time) else None


def switch_in_force(engine: Engine, settings: Settings) -> Position:
    """The operator's switch, whichever machine it was set from."""
    if not settings.database.url:
        return state_folder.position(settings.state_dir)
    return exchange(engine, settings.state_dir).position


def beat(engine: Engine, settings: Settings, source: HeartbeatSource) -> None:
    """Record a heartbeat for every machine to see."""
    if settings.database.url:
        with engine.begin() as connection:
            put_document(connection, BEATS[source], _now(connection))


def is_loop_beating(engine: Engine, settings: Settings) -> bool:
    """Whether an event loop on any machine has just polled."""
    if not settings.database.url:
        return False
    with engine.connect() as connection:
        last = connection.execute(_documents(BEATS["loop"])).first()
        silence = LOOP_SILENCE + 2 * settings.schedule.poll_seconds
        return last is not None and bool(_now(connection) - last.content <= silence)


def note_applied(engine: Engine, settings: Settings) -> None:
    """Record the queues and services that gpuplan applies to, so that `release` frees them from anywhere."""
    if settings.database.url:
        with _transaction(engine) as connection:
            stored = connection.execute(_documents(APPLIED)).first()
            known = Applied.model_validate(stored.content if stored else {})
            if (both := known.joined(Applied.of(settings))) != known:
                put_document(connection, APPLIED, both.model_dump(mode="json"))
    state_folder.note_applied(settings)


def with_database(url: str, work: Callable[[Engine], ResultT]) -> ResultT:
    """Use the database as it is, with no migration. A thread does it, so that it cannot hold up a release."""
    outcome: SimpleQueue[ResultT | Exception] = SimpleQueue()

    def run() -> None:
        try:
            with postgres.connected(url) as engine:
                outcome.put(work(engine))
        except Exception as error:
            outcome.put(error)

    Thread(target=run, daemon=True).start()
    try:
        result = outcome.get(timeout=ANSWER_SECONDS)
    except Empty:
        raise OutageError(f"{url}: gave no answer in {ANSWER_SECONDS:g} s. Check PostgreSQL.") from None
    if isinstance(result, Exception):
        raise result if isinstance(result, GpuplanError) else GpuplanError(f"{url}: {result!r}")
    return result


@contextmanager
def _transaction(engine: Engine) -> Iterator[Connection]:
    """It has a lock of its own, since a pause must not wait for an import, nor for a process that hangs."""
    with engine.begin() as connection:
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '30s'")
        connection.execute(select(func.pg_advisory_xact_lock(postgres.Lock.SHARED_STATE.value)))
        yield connection


def _now(connection: Connection) -> Instant:
    return float(connection.execute(select(extract("epoch", func.clock_timestamp()))).scalar_one())


def _documents(*names: str) -> Any:
    return select(latest).where(latest.c.name.in_(names))
