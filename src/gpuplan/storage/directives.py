"""Operators' directives in the database. Giving or undoing one also enters the audit log."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from typing import Annotated

from pydantic import Field, TypeAdapter
from sqlalchemy import Connection, Engine, func, select

from gpuplan.config.services import EventSettings
from gpuplan.config.settings import Settings
from gpuplan.model.directives import DemandEvent, Directive, Directives, Instruction
from gpuplan.model.units import Instant
from gpuplan.storage.audit import add_audit_records, operator_record
from gpuplan.storage.database import writing
from gpuplan.storage.schema import directives

_INSTRUCTION: TypeAdapter[Instruction] = TypeAdapter(Annotated[Instruction, Field(discriminator="kind")])
_REVISION = select(func.count() + func.count(directives.c.undone)).select_from(directives)


def read_revision(engine: Engine) -> int:
    """The number of times that a directive has been given or undone."""
    with engine.connect() as connection:
        return connection.execute(_REVISION).scalar_one()


def read_directives(engine: Engine) -> Directives:
    """The revision is read first, so a directive that is given meanwhile still calls for another cycle."""
    revision = read_revision(engine)
    with engine.connect() as connection:
        rows = connection.execute(select(directives).filter_by(undone=None, lapsed=None).order_by("id")).all()
    standing = (
        Directive(
            r.id, _INSTRUCTION.validate_python(r.content), r.given, r.actor, r.note, r.team, r.missing_since
        )
        for r in rows
    )
    return Directives(revision, tuple(standing))


def with_events(settings: Settings, given: Directives) -> Settings:
    """The settings, with each announced event among its service's own.

    Those that are over stay, so that no forecast learns from them.
    """
    announced = defaultdict[str, list[EventSettings]](list)
    for event in (each.instruction for each in given.standing):
        if isinstance(event, DemandEvent):
            start, end = (datetime.fromtimestamp(time, UTC) for time in (event.start, event.end))
            announced[event.service].append(
                EventSettings(start=start, end=end, factor=event.factor, gpus=event.gpus)
            )
    if not announced:
        return settings
    services = (s.model_copy(update={"events": (*s.events, *announced[s.name])}) for s in settings.services)
    return settings.model_copy(update={"services": tuple(services)})


def next_id(engine: Engine) -> int:
    with engine.connect() as connection:
        return (connection.scalar(select(func.max(directives.c.id))) or 0) + 1


def add_directive(engine: Engine, new: Directive, replaces: Collection[Directive] = ()) -> None:
    """Store it, and undo those that it replaces. The caller holds the writer's lock, so its id is free."""
    row = {name: getattr(new, name) for name in ("id", "given", "actor", "note", "team")}
    with writing(engine) as connection:
        for old in replaces:
            _undo(connection, old, new.given, new.actor, f"Directive {new.id} replaces it.")
        connection.execute(
            directives.insert(), row | {"content": _INSTRUCTION.dump_python(new.instruction, mode="json")}
        )
        _log(connection, new.instruction.kind, new, new.given, new.actor, new.note)


def undo_directive(engine: Engine, directive: Directive, now: Instant, actor: str, note: str) -> None:
    with writing(engine) as connection:
        _undo(connection, directive, now, actor, note)


def update_directives(engine: Engine, changes: Mapping[int, Mapping[str, Instant | None]]) -> None:
    """Set `missing_since` or `lapsed`, by id. Neither is an operator's doing, so neither is logged."""
    with writing(engine) as connection:
        for directive_id, values in changes.items():
            connection.execute(directives.update().filter_by(id=directive_id).values(**values))


def _undo(connection: Connection, directive: Directive, now: Instant, actor: str, note: str) -> None:
    connection.execute(directives.update().filter_by(id=directive.id).values(undone=now))
    _log(connection, "undo", directive, now, actor, note)


def _log(connection: Connection, action: str, about: Directive, now: Instant, actor: str, note: str) -> None:
    reason = (
        f"Directive {about.id}{' no longer holds' * (action == 'undo')}: {about.instruction} {note}".strip()
    )
    record = operator_record(now, action, about.instruction.subject, reason, by=actor)
    add_audit_records(connection, [record])
