"""The record of when gpuplan was in control, and of what each service held and lent meanwhile."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import NamedTuple

import pandas as pd
from sqlalchemy import Connection, Engine, select

from gpuplan.config.settings import Settings
from gpuplan.ingest.jobs import UNFINISHED
from gpuplan.model.units import MINUTE, Instant
from gpuplan.storage.bulk import read_frame
from gpuplan.storage.database import writing
from gpuplan.storage.history import Origin
from gpuplan.storage.schema import audit, control_spans, jobs, upsert

# In place of a service's name, for the spans of the installation as a whole.
INSTALLATION = ""
SPAN_COLUMNS = [column.name for column in control_spans.c if column.name != "origin"]


@dataclass(frozen=True, slots=True)
class Loan:
    """A service's GPUs at one instant, in its pool's units.

    It has `freed` what it holds less than its `peak`, and has `lent` the part of that which jobs needed. Both
    are 0 unless gpuplan's decisions are `applied` to it. Of the GPUs `held`, those `placed` have nodes.
    """

    applied: bool
    peak: int = 0
    held: int = 0
    placed: int = 0
    freed: int = 0
    lent: int = 0


class RecordedRun(NamedTuple):
    """An attempt that has ended, as the history has it."""

    id: str
    submitted: Instant
    started: Instant
    ended: Instant
    outcome: str


class Intervention(NamedTuple):
    """An operator's `hold` or `approve` of a job or a Slurm array, or an `undo` of any directive."""

    time: Instant
    action: str
    subject: str


def longest_silence(settings: Settings) -> float:
    """If two cycles are further apart than this, gpuplan was not running between them."""
    return max(1.5 * min(settings.replan_seconds, settings.step_seconds), 5 * MINUTE)


def note_control(
    engine: Engine,
    settings: Settings,
    origin: Origin,
    now: Instant,
    loans: Mapping[str, Loan],
    lent_gpu_seconds: Mapping[str, float],
) -> None:
    """Store the time since the last cycle: the holdings that this one found, and what was lent meanwhile."""
    with writing(engine) as connection:
        for service, loan in loans.items():
            key = {"origin": origin, "service": service}
            _note(connection, settings, key, now, loan, lent_gpu_seconds.get(service, 0))


def read_control(engine: Engine, origin: Origin, since: Instant = 0) -> pd.DataFrame:
    """The spans that end after `since`, with `SPAN_COLUMNS`. Each service's are in time order."""
    query = select(*control_spans.c[*SPAN_COLUMNS]).filter_by(origin=origin)
    query = query.where(control_spans.c.until > since).order_by(*control_spans.primary_key)
    with engine.connect() as connection:
        return read_frame(connection, query)


def read_runs(engine: Engine, origin: Origin, submitted: Instant, ended: Instant) -> list[RecordedRun]:
    """The attempts that were submitted and that ended after these times."""
    end = jobs.c.started + jobs.c.run_seconds
    query = select(jobs.c.id, jobs.c.submitted, jobs.c.started, end, jobs.c.outcome).filter_by(origin=origin)
    query = query.where(jobs.c.submitted > submitted, end > ended, jobs.c.outcome.not_in(UNFINISHED))
    with engine.connect() as connection:
        return [RecordedRun(*row) for row in connection.execute(query)]


def read_interventions(engine: Engine) -> list[Intervention]:
    query = select(*audit.c[*Intervention._fields]).filter_by(cause="operator")
    query = query.where(audit.c.action.in_(("hold", "approve", "undo")))
    with engine.connect() as connection:
        return [Intervention(*row) for row in connection.execute(query)]


def _note(
    connection: Connection, settings: Settings, key: dict[str, str], now: Instant, loan: Loan, lent: float
) -> None:
    latest = select(control_spans).filter_by(**key).order_by(control_spans.c.since.desc()).limit(1)
    last, state = connection.execute(latest).first(), asdict(loan)
    if last and now < last.until:
        return
    del state["lent"]
    since, so_far = now, 0.0
    # The time across a silence, a pause or a resumption belongs to no span.
    if last and last.applied == loan.applied and now - last.until <= longest_silence(settings):
        is_same = all(getattr(last, name) == value for name, value in state.items())
        is_extended = is_same and last.since >= settings.step_start(now)
        since, so_far = (last.since, last.lent_gpu_seconds) if is_extended else (last.until, 0.0)
        so_far += lent
    span = {"since": since, "until": now, "lent_gpu_seconds": so_far}
    connection.execute(upsert(connection, control_spans), key | state | span)
