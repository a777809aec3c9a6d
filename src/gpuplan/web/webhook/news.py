"""What the webhook has to report, and its memory of what it has reported already."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pydantic import BaseModel
from sqlalchemy import func, select

from gpuplan.config.settings import Settings
from gpuplan.config.web import Topic
from gpuplan.controller.configuration import FALLBACK
from gpuplan.controller.directives.approval import AWAITS_APPROVAL
from gpuplan.controller.status.overview import OBSERVED, ended_job, read_basic_status, status_of
from gpuplan.controller.status.source import NotStartedError, StatusSource, open_source
from gpuplan.controller.status.views import JobView, Status
from gpuplan.model.errors import GpuplanError
from gpuplan.model.units import MINUTE, Instant, iso
from gpuplan.model.wording import NEVER, gpu_count, printable
from gpuplan.storage.schema import audit

# A fault is reported once it has lasted this long, which a restart or a replica's start does not.
ALERT_AFTER = 2 * MINUTE
SERVICE_ALERT_AFTER = 5 * MINUTE
# It is over once it has been gone this long, so one that comes and goes is reported once.
OVER_AFTER = 5 * MINUTE
# A stop that has no outcome by then never will: its writer has died.
UNCONFIRMED_AFTER = 10 * MINUTE
LONGEST_NAME, LONGEST_TEXT = 80, 600
OBSTACLES = ("backed_off", "needs_approval", "never", "blocked")


class Event(BaseModel):
    """One thing to report. `subject` is its job, team or service, if it has one."""

    topic: Topic
    kind: str
    time: str
    text: str
    subject: str | None = None
    team: str | None = None
    user: str | None = None
    resolved: bool = False


class _Fault(NamedTuple):
    kind: str
    text: str
    when_over: str
    service: str | None = None


class _Alert(BaseModel):
    fault: _Fault
    first_seen: Instant
    last_seen: Instant
    is_reported: bool = False


class Memory(BaseModel):
    """What has been reported: the audit log up to an entry, and the conditions that still last."""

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
            kind, verb = ("stopped", "was") if stop.applied else ("unconfirmed", "may have been")
            said = f"{verb} stopped. {stop.reason or ''}".rstrip()
            job = _job_at(source, live, stop.subject, stop.time)
            events.append(_about_job("stopped", kind, stop.time, stop.subject, job, said))
        self.audit_id = newest
        return events

    def _jobs_that_cannot_start(self, status: Status) -> list[Event]:
        """Each job is reported once for each cause, though one that fails to start runs between its tries."""
        events, remembered = [], set()
        for job in status.jobs:
            for kind in OBSTACLES:
                if (key := f"{kind} {job.submitted} {job.id}") in self.jobs:
                    remembered.add(key)
                elif kind == _obstacle(job):
                    remembered.add(key)
                    said = f"cannot start. {job.reason}"
                    events.append(_about_job("cannot_start", kind, status.time, job.id, job, said))
        self.jobs = remembered
        return events

    def _budgets(self, status: Status) -> Iterator[Event]:
        for budget in status.budgets:
            key = budget.month, budget.team, budget.state, budget.budget
            if (text := budget.warning()) and key not in self.budgets:
                self.budgets = {key, *(known for known in self.budgets if known[0] == budget.month)}
                yield _event("budget", budget.state, status.time, text, subject=budget.team, team=budget.team)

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
                yield _event("alert", fault.kind, alert.first_seen, fault.text, subject=fault.service)
        for key, alert in list(self.alerts.items()):
            fault = alert.fault
            if key in present or (outage and fault.service):  # A service is known only from the database.
                continue
            if not alert.is_reported:
                del self.alerts[key]
            elif now - alert.last_seen >= OVER_AFTER:
                del self.alerts[key]
                yield _event("alert", fault.kind, now, fault.when_over, subject=fault.service, resolved=True)


def _job_at(source: StatusSource, live: Mapping[str, JobView], job_id: str, time: Instant) -> JobView | None:
    """The job that had this id then. It may have left the queue since, and another may have its id."""
    if (job := live.get(job_id)) and job.submitted <= time:
        return job
    job = ended_job(source, job_id)
    return job if job and job.submitted <= time else None


def _obstacle(job: JobView) -> str | None:
    """Which of the `OBSTACLES` keeps it from starting. A job that only waits its turn has a start time."""
    if job.state == "backed_off":
        return "backed_off"
    if job.state != "waiting" or job.start or not job.reason or job.reason == OBSERVED:
        return None
    if job.reason.startswith(AWAITS_APPROVAL):
        return "needs_approval"
    return "never" if NEVER in job.reason else "blocked"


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
        yield _Fault("database_down", f"The database cannot be read. {outage}", "The database answers again.")
    effect = _without_cycles(settings, status)
    if failing := status.failing:
        text = f"Every cycle has failed since {iso(round(failing.since))}, so {effect}. {failing.error}"
        yield _Fault("cycles_failing", text, "Cycles no longer fail.")
    elif not status.planner.alive:
        text = f"The planner is silent, so {effect}. See the output of `gpuplan up`."
        yield _Fault("planner_silent", text, "The planner is no longer silent.")
    if status.configuration_error:
        text = f"{FALLBACK} {' '.join(status.configuration_error.splitlines())}"
        yield _Fault("configuration_broken", text, "The configuration can be used again.")
    if status.mode in ("apply", "paused") and not (status.watchdog.alive or status.synthetic):
        text = "No watchdog would release held jobs if the planner died. Run `gpuplan watchdog`."
        yield _Fault("watchdog_missing", text, "A watchdog runs again, or is no longer needed.")
    for service in status.services:
        name = service.name
        if service.is_below_floor and service.control != "shadow":
            has = f"its replicas have {service.placed_gpus:,} of {gpu_count(service.now.floor)}"
            text = f"Service {name} is below its floor: {has}."
            yield _Fault("below_floor", text, f"Service {name} is no longer below its floor.", name)
        if not service.demand_known:
            text = f"The demand of service {name} cannot be read, so it lends nothing."
            yield _Fault("demand_unknown", text, f"The demand of service {name} can be read again.", name)


def _about_job(topic: Topic, kind: str, time: Instant, job_id: str, job: JobView | None, said: str) -> Event:
    known = {"": job.name, "team ": job.team, "user ": job.user} if job else {}
    details = [f"{label}{_short(value, LONGEST_NAME)}" for label, value in known.items() if value]
    if job and job.unlisted:
        details.append(f"with {job.unlisted:,} more tasks")
    text = f"Job {job_id} ({', '.join(details)}) {said}" if details else f"Job {job_id} {said}"
    return _event(topic, kind, time, text, subject=job_id, team=job and job.team, user=job and job.user)


def _event(topic: Topic, kind: str, time: Instant, text: str, **about: object) -> Event:
    given = {"topic": topic, "kind": kind, "time": iso(round(time)), "text": text, **about}
    return Event.model_validate({name: _short(x) if isinstance(x, str) else x for name, x in given.items()})


def _short(text: str, most: int = LONGEST_TEXT) -> str:
    return printable(text if len(text) <= most else f"{text[:most]}…")
