"""The audit log: everything that gpuplan did to the cluster, tried to do, or in shadow mode would have."""

import os
import pwd
import socket
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice

from sqlalchemy import ColumnElement, Connection, Engine, select

from gpuplan.config.settings import Settings
from gpuplan.model.jobs import GpusByNode
from gpuplan.model.snapshot import Action, ScaleService, Solver, StartJob, StopJob, WithdrawJob
from gpuplan.model.units import DAY, Instant
from gpuplan.model.wording import printable
from gpuplan.storage.database import open_database, writing
from gpuplan.storage.schema import audit
from gpuplan.storage.state_folder import OperatingMode

AUDIT_KEPT = 400 * DAY
_RECORD_COLUMNS = [column for column in audit.c if column.name != "id"]
_NEWEST_FIRST = audit.c.time.desc(), audit.c.id.desc()


@dataclass(frozen=True, slots=True)
class AuditRecord:
    """One line of the audit log.

    `action` is start, stop, withdraw, scale, rank, leave or hold, and `subject` is the job or service. An
    operator's action is the name of their command, and `actor` is who ran it. `cause` is the event that woke
    the cycle, `reason` is why the cycle chose this action, and `applied` is when it took effect.
    """

    time: Instant
    mode: OperatingMode
    cause: str
    action: str
    subject: str = ""
    nodes: GpusByNode = field(default_factory=dict)
    applied: Instant | None = None
    error: str | None = None
    decided_by: Solver | None = None
    reason: str | None = None
    actor: str | None = None


def actor() -> str:
    """Who runs this command, like `ops@head`, or `dana as root@head` through sudo or with GPUPLAN_ACTOR."""
    try:
        login = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # A container's user often has no name.
        login = f"user {os.getuid()}"
    person = os.environ.get("GPUPLAN_ACTOR") or os.environ.get("SUDO_USER")
    return printable(f"{f'{person} as ' if person else ''}{login}@{socket.gethostname()}")


def operator_record(
    time: Instant, action: str, subject: str = "", reason: str | None = None, by: str | None = None
) -> AuditRecord:
    """The record of an operator's command that has taken effect. By default, `by` is whoever runs it."""
    return AuditRecord(
        time, "apply", "operator", action, subject, applied=time, reason=reason, actor=by or actor()
    )


def audit_record(action: Action, time: Instant, mode: OperatingMode, cause: str) -> AuditRecord:
    decided_by, reason = (action.reason.by, action.reason.text) if action.reason else (None, None)
    record = partial(AuditRecord, time, mode, cause, decided_by=decided_by, reason=reason)
    match action:
        case StartJob(job_id, nodes):
            return record("start", job_id, dict(nodes))
        case StopJob(job_id):
            return record("stop", job_id)
        case WithdrawJob(job_id):
            return record("withdraw", job_id)
        case ScaleService(service, nodes):
            return record("scale", service, dict(nodes))


def add_audit_records(connection: Connection, records: Iterable[AuditRecord]) -> list[int]:
    """Store the records, and return their ids."""
    insert = audit.insert().returning(audit.c.id)
    return [connection.execute(insert, asdict(record)).scalar_one() for record in records]


def read_audit(
    engine: Engine, since: Instant = 0, subject: str | None = None, most: int | None = None
) -> list[AuditRecord]:
    """The audit records, in time order. With `most`, only the newest."""
    query = select(*_RECORD_COLUMNS).where(_about(subject, since))
    with engine.connect() as connection:
        rows = connection.execute(query.order_by(*_NEWEST_FIRST).limit(most)).all()
    return [AuditRecord(**row._asdict()) for row in reversed(rows)]


def read_audit_where(
    engine: Engine,
    since: Instant,
    subject: str | None,
    most: int,
    is_wanted: Callable[[Instant, str, str], bool],
) -> list[AuditRecord]:
    """The newest records that pass a test of their `time`, `action` and `subject`, in time order."""
    heads = select(audit.c.id, audit.c.time, audit.c.action, audit.c.subject).where(_about(subject, since))
    with engine.connect() as connection:
        with connection.execute(heads.order_by(*_NEWEST_FIRST).execution_options(yield_per=1000)) as rows:
            ids = list(islice((row.id for row in rows if is_wanted(row.time, row.action, row.subject)), most))
        wanted = select(*_RECORD_COLUMNS).where(audit.c.id.in_(ids)).order_by(audit.c.time, audit.c.id)
        return [AuditRecord(**row._asdict()) for row in connection.execute(wanted)]


def _about(subject: str | None, since: Instant) -> ColumnElement[bool]:
    is_recent = audit.c.time >= since
    return is_recent if subject is None else is_recent & (audit.c.subject == subject)


def prune_audit(settings: Settings, now: Instant) -> int:
    with open_database(settings) as engine, writing(engine) as connection:
        return connection.execute(audit.delete().where(audit.c.time < now - AUDIT_KEPT)).rowcount
