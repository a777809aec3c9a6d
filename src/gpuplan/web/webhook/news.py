"""What the webhook has to report, and its memory of what it has reported already."""

from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import NamedTuple

from pydantic import BaseModel
from sqlalchemy import func, select

from gpuplan.config.settings import Settings
from gpuplan.config.web import Topic
from gpuplan.controller.configuration import FALLBACK
from gpuplan.controller.directives.approval import AWAITS_APPROVAL
from gpuplan.controller.status.overview import OBSERVED, ended_job, read_basic_status, status_of
from gpuplan.controller.status.source import NotStartedError, StatusSource, open_source
from gpuplan.controller.status.views import NO_WATCHDOG, JobView, Status
from gpuplan.model.errors import GpuplanError
from gpuplan.model.units import MINUTE, Instant, iso
from gpuplan.model.wording import NEVER, printable
from gpuplan.storage.schema import audit

# A fault is reported once it has lasted this long, which a restart or a replica's start does not.
ALERT_AFTER = 2 * MINUTE
SERVICE_ALERT_AFTER = 5 * MINUTE
# It is over once it has been gone this long, so one that comes and goes is reported once.
OVER_AFTER = 5 * MINUTE
# A stop that has no outcome by then never will: its writer has died.
UNCONFIRMED_AFTER = 10 * MINUTE
LONGEST_NAME, LONGEST_TEXT = 80, 600


class Kind(StrEnum):
    """What an event reports."""

    STOPPED = "stopped"
    """gpuplan has stopped a job, and the text says why. Shadow mode's decisions are not reported."""
    UNCONFIRMED = "unconfirmed"
    """gpuplan set out to stop a job, and ten minutes later has recorded no outcome."""
    BACKED_OFF = "backed_off"
    """A job was told to start, and did not."""
    NEEDS_APPROVAL = "needs_approval"
    """A job waits for `gpuplan approve`."""
    NEVER = "never"
    """A job can never fit, or depends on one that cannot."""
    BLOCKED = "blocked"
    """A job has no expected start for another reason, such as an operator's hold or nodes that are down."""
    PROJECTED_OVER = "projected_over"
    """A team is projected to exceed its budget."""
    SPENT = "spent"
    """A team has spent its budget."""
    PLANNER_SILENT = "planner_silent"
    """The planner has no fresh heartbeat. The text says whether jobs still start."""
    CYCLES_FAILING = "cycles_failing"
    """Every cycle fails. The text says whether jobs still start."""
    DATABASE_DOWN = "database_down"
    """The database cannot be read."""
    CONFIGURATION_BROKEN = "configuration_broken"
    """The last good configuration stands in for the file."""
    WATCHDOG_MISSING = "watchdog_missing"
    """gpuplan may hold real jobs, and no watchdog runs."""
    BELOW_FLOOR = "below_floor"
    """An applied service has fewer GPUs than it must hold."""
    DEMAND_UNKNOWN = "demand_unknown"
    """A service's demand cannot be read."""

    @property
    def topic(self) -> Topic:
        return next((topic for topic, kinds in _KINDS.items() if self in kinds), "alert")


_KINDS: dict[Topic, tuple[Kind, ...]] = {
    "stopped": (Kind.STOPPED, Kind.UNCONFIRMED),
    "cannot_start": (Kind.BACKED_OFF, Kind.NEEDS_APPROVAL, Kind.NEVER, Kind.BLOCKED),
    "budget": (Kind.PROJECTED_OVER, Kind.SPENT),
}


class Event(BaseModel):
    """One thing to report."""

    topic: Topic
    kind: Kind
    """What happened."""
    time: str
    """When it happened or began, in UTC."""
    text: str
    """The event in words. Unlike a message's text, it is not escaped."""
    subject: str | None = None
    """Its job, team or service, if it has one."""
    team: str | None = None
    """The team that owns the job or the budget."""
    user: str | None = None
    """The user who owns the job."""
    resolved: bool = False
    """Whether it marks the end of an alert."""


class _Fault(NamedTuple):
    kind: Kind
    text: str
    when_over: str
    service: str | None = None


class _Alert(BaseModel):
    fault: _Fault
    first_seen: Instant
    last_seen: Instant
    is_reported: bool = False


class Reported(BaseModel):
    """What has been reported: the audit log up to an entry, and the conditions that still last.

    A job that cannot start is reported once for each kind, and a budget once for each kind, month and amount.
    An alert is reported once its fault has lasted two minutes, or five for a service, and again when the
    fault has been gone for five minutes.
    """

    audit_id: int | None = None
    jobs: set[str] = set()
    budgets: set[tuple[str, str, str, float]] = set()
    alerts: dict[str, _Alert] = {}

    def news(self, settings: Settings, now: Instant, configuration_error: str | None) -> list[Event]:
        """All that is new since the last call. It is then remembered as reported."""
        events, outage = list[Event](), None
        try:
            with open_source(settings, now) as source:
                status = status_of(source, configuration_error)
                events += self._stops(source, {job.id: job for job in status.jobs})
        except Exception as error:  # Even a stored cycle that cannot be read must not silence the alerts.
            status = read_basic_status(settings, now, configuration_error)
            if isinstance(error, NotStartedError):
                self.audit_id = 0
            else:
                outage = str(error) if isinstance(error, GpuplanError) else repr(error)
        else:
            events += [*self._jobs_that_cannot_start(status), *self._budgets(status)]
        return [*self._alerts(settings, status, outage), *events]

    def _stops(self, source: StatusSource, live: Mapping[str, JobView]) -> list[Event]:
        with source.engine.connect() as connection:
            newest = connection.scalar(select(func.max(audit.c.id))) or 0
            # The first look reports nothing of the past.
            since = newest if self.audit_id is None else self.audit_id
            query = select(audit).filter_by(action="stop", mode="apply", error=None)
            stops = connection.execute(
                query.where(audit.c.id.between(since + 1, newest)).order_by(audit.c.id)
            ).all()
        events = []
        for stop in stops:
            if stop.applied is None and source.now - stop.time < UNCONFIRMED_AFTER:
                newest = stop.id - 1  # An action is stored before it is tried.
                break
            kind, verb = (Kind.STOPPED, "was") if stop.applied else (Kind.UNCONFIRMED, "may have been")
            said = f"{verb} stopped. {stop.reason or ''}".rstrip()
            job = _job_at(source, live, stop.subject, stop.time)
            events.append(_about_job(kind, stop.time, stop.subject, job, said))
        self.audit_id = newest
        return events

    def _jobs_that_cannot_start(self, status: Status) -> list[Event]:
        """Each job is reported once for each cause, though one that fails to start runs between its tries."""
        events, remembered = [], set()
        for job in status.jobs:
            for kind in _KINDS["cannot_start"]:
                if (key := f"{kind} {job.submitted} {job.id}") in self.jobs:
                    remembered.add(key)
                elif kind == _obstacle(job):
                    remembered.add(key)
                    said = f"cannot start. {job.reason}"
                    events.append(_about_job(kind, status.time, job.id, job, said))
        self.jobs = remembered
        return events

    def _budgets(self, status: Status) -> Iterator[Event]:
        for budget in status.budgets:
            key = budget.month, budget.team, budget.state, budget.budget
            if (text := budget.warning()) and key not in self.budgets:
                self.budgets = {key, *(known for known in self.budgets if known[0] == budget.month)}
                yield _event(Kind(budget.state), status.time, text, subject=budget.team, team=budget.team)

    def _alerts(self, settings: Settings, status: Status, outage: str | None) -> Iterator[Event]:
        now = status.time
        present = {f"{fault.kind} {fault.service}": fault for fault in _faults(settings, status, outage)}
        for key, fault in present.items():
            alert = self.alerts.setdefault(key, _Alert(fault=fault, first_seen=now, last_seen=now))
            if not alert.is_reported and now - alert.last_seen > OVER_AFTER:  # Nobody looked meanwhile.
                alert.first_seen = now
            alert.last_seen, delay = now, SERVICE_ALERT_AFTER if fault.service else ALERT_AFTER
            if not alert.is_reported and now - alert.first_seen >= delay:
                alert.is_reported = True
                yield _event(fault.kind, alert.first_seen, fault.text, subject=fault.service)
        for key, alert in list(self.alerts.items()):
            fault = alert.fault
            if key in present or (outage and fault.service):  # A service is known only from the database.
                continue
            if not alert.is_reported:
                del self.alerts[key]
            elif now - alert.last_seen >= OVER_AFTER:
                del self.alerts[key]
                yield _event(fault.kind, now, fault.when_over, subject=fault.service, resolved=True)


def _job_at(source: StatusSource, live: Mapping[str, JobView], job_id: str, time: Instant) -> JobView | None:
    """The job that had this id then. It may have left the queue since, and another may have its id."""
    if (job := live.get(job_id)) and job.submitted <= time:
        return job
    job = ended_job(source, job_id)
    return job if job and job.submitted <= time else None


def _obstacle(job: JobView) -> Kind | None:
    """Why it cannot start, if it cannot. A job that only waits its turn has a start time."""
    if job.state == "backed_off":
        return Kind.BACKED_OFF
    if job.state != "waiting" or job.start or not job.reason or job.reason == OBSERVED:
        return None
    if job.reason.startswith(AWAITS_APPROVAL):
        return Kind.NEEDS_APPROVAL
    return Kind.NEVER if NEVER in job.reason else Kind.BLOCKED


def _without_cycles(settings: Settings, status: Status) -> str:
    """What it means for jobs that no cycle succeeds."""
    holds_jobs = status.synthetic or bool(settings.held_queues)
    if holds_jobs and status.mode == "apply":
        return "gpuplan starts no job"
    if holds_jobs and status.mode == "paused":
        return "held jobs would not start even after `gpuplan resume`"
    stale = (
        "priorities and services are not adjusted" if status.mode == "apply" else "the plan is out of date"
    )
    return f"{stale}, but the cluster manager starts jobs as usual"


def _faults(settings: Settings, status: Status, outage: str | None) -> Iterator[_Fault]:
    if outage:
        yield _Fault(
            Kind.DATABASE_DOWN, f"The database cannot be read. {outage}", "The database answers again."
        )
    effect = _without_cycles(settings, status)
    if failing := status.failing:
        text = f"Every cycle has failed since {iso(round(failing.since))}, so {effect}. {failing.error}"
        yield _Fault(Kind.CYCLES_FAILING, text, "Cycles no longer fail.")
    elif not status.planner.alive:
        text = f"The planner is silent, so {effect}. See the output of `gpuplan up`."
        yield _Fault(Kind.PLANNER_SILENT, text, "The planner is no longer silent.")
    if status.configuration_error:
        text = f"{FALLBACK} {' '.join(status.configuration_error.splitlines())}"
        yield _Fault(Kind.CONFIGURATION_BROKEN, text, "The configuration can be used again.")
    if status.lacks_watchdog:
        yield _Fault(Kind.WATCHDOG_MISSING, NO_WATCHDOG, "A watchdog runs again, or is no longer needed.")
    for service in status.services:
        name = service.name
        if service.is_below_floor and service.control != "shadow":
            when_over = f"Service {name} is no longer below its floor."
            yield _Fault(Kind.BELOW_FLOOR, service.floor_warning, when_over, name)
        if not service.demand_known:
            text = f"The demand of service {name} cannot be read, so it lends nothing."
            yield _Fault(Kind.DEMAND_UNKNOWN, text, f"The demand of service {name} can be read again.", name)


def _about_job(kind: Kind, time: Instant, job_id: str, job: JobView | None, said: str) -> Event:
    known = {"": job.name, "team ": job.team, "user ": job.user} if job else {}
    details = [f"{label}{_short(value, LONGEST_NAME)}" for label, value in known.items() if value]
    if job and job.unlisted:
        details.append(f"with {job.unlisted:,} more tasks")
    text = f"Job {job_id} ({', '.join(details)}) {said}" if details else f"Job {job_id} {said}"
    return _event(kind, time, text, subject=job_id, team=job and job.team, user=job and job.user)


def _event(kind: Kind, time: Instant, text: str, **about: object) -> Event:
    given = {"topic": kind.topic, "kind": kind, "time": iso(round(time)), "text": text, **about}
    return Event.model_validate({name: _short(x) if isinstance(x, str) else x for name, x in given.items()})


def _short(text: str, most: int = LONGEST_TEXT) -> str:
    return printable(text if len(text) <= most else f"{text[:most]}…")
