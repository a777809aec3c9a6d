"""The status of the installation and of each job, as `gpuplan status` and `explain` show them."""

import re
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from difflib import get_close_matches

from gpuplan.config.settings import Settings
from gpuplan.controller.budgets import budget_warnings, read_budgets
from gpuplan.controller.configuration import FALLBACK
from gpuplan.controller.status import views
from gpuplan.controller.status.directives import directives_in_force
from gpuplan.controller.status.source import (
    NotStartedError,
    StatusSource,
    open_source,
    planned_runs,
    service_steps,
    steps_as_times,
    time_of,
)
from gpuplan.ingest.jobs import UNFINISHED
from gpuplan.model.errors import InputError
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import MINUTE, Instant, iso
from gpuplan.reports.usage.gpu_shares import GpuShares
from gpuplan.storage import state_folder
from gpuplan.storage.audit import read_audit
from gpuplan.storage.cycles import StoredCycle
from gpuplan.storage.failures import read_failures
from gpuplan.storage.state_folder import OperatingMode, operating_modes

RANKED = "gpuplan sets its priority, and Slurm starts it."
OBSERVED = "gpuplan only observes it: its cluster manager decides when it starts."
WOULD_START = "gpuplan would start it now, but in shadow mode it changes nothing."

# One failed cycle may be a passing fault.
FAILURES_REPORTED = 2
MOST_ENTRIES = 200
IDS_SEARCHED = 2000
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


class UnknownJobError(InputError):
    """No job has this id. The message names the nearest ids."""


def read_status(settings: Settings, now: Instant, configuration_error: str | None = None) -> views.Status:
    """The whole installation at a glance. Before the first cycle, a warning says that it has no plan."""
    try:
        with open_source(settings, now) as source:
            return status_of(source, configuration_error)
    except NotStartedError:
        return _not_started(read_basic_status(settings, now, configuration_error))


def status_of(source: StatusSource, configuration_error: str | None = None) -> views.Status:
    status = read_basic_status(source.settings, source.now, configuration_error)
    status = status.model_copy(update={"directives": directives_in_force(source.engine, source.now)})
    return _with_plan(status, source) if source.states else _not_started(status)


def read_basic_status(settings: Settings, now: Instant, configuration_error: str | None) -> views.Status:
    """The part of the status that needs no database: the mode, the heartbeats and the planner's faults."""
    position, failures = state_folder.position(settings.state_dir), read_failures(settings.state_dir)
    failing, warnings = None, []
    loop = _heartbeat(settings, "loop", time.time())
    # A dead loop's last failures must not hide that it is dead.
    if failures and failures.count >= FAILURES_REPORTED and (loop.alive or loop.last_beat is None):
        failing = views.FailingCycles(count=failures.count, since=failures.since, error=failures.error)
        since = iso(round(failures.since))
        warnings.append(f"The last {failures.count:,} cycles have failed, since {since}. {failures.error}")
    if configuration_error:
        warnings.append(f"{FALLBACK} {' '.join(configuration_error.splitlines())}")
    applied = settings.applied_queues if position == "running" else set()
    return views.Status(
        time=now,
        mode=operating_modes(settings)[0] if position == "running" else position,
        synthetic=not settings.managers,
        planner=_heartbeat(settings, "planner", now),
        watchdog=_heartbeat(settings, "watchdog", now),
        configuration_error=configuration_error,
        failing=failing,
        queues=[
            views.QueueView(name=q.name, mode="apply" if q.name in applied else "shadow", control=q.control)
            for q in (settings.queues if settings.managers else ())
        ],
        warnings=warnings,
    )


def read_job(source: StatusSource, job_id: str) -> views.JobDetail:
    """One job, live or ended, with what gpuplan did about it."""
    live = LiveJobs(source.state, source.mode, source.settings) if source.states else None
    job = (live.find(job_id) if live else None) or ended_job(source, job_id)
    if job is None:
        hint = nearest_ids(job_id, live.all() if live else [], source.history.latest_ids(IDS_SEARCHED))
        raise UnknownJobError(f"No job has the id {job_id!r}. {hint}")
    # Ids are reused, so entries from before its submission are another job's.
    entries = audit_entries(source, job.submitted, job_id, MOST_ENTRIES)
    cycle = source.state.context.snapshot.time if source.states else None
    own = [entry for entry in entries if entry.action != "scale"]
    return views.JobDetail(time=source.now, cycle=cycle, job=job, audit=own)


def audit_entries(
    source: StatusSource, since: Instant, subject: str | None, most: int
) -> list[views.AuditEntry]:
    if subject and _UNSTORABLE.search(subject):
        return []
    return [views.AuditEntry(**asdict(entry)) for entry in read_audit(source.engine, since, subject, most)]


class LiveJobs:
    """The jobs that run or wait, as the last cycle left them.

    The snapshot is from before the cycle's actions, which have happened since only in apply mode.
    """

    def __init__(self, state: StoredCycle, mode: OperatingMode, settings: Settings) -> None:
        self._context, self._mode, self._ranked = state.context, mode, settings.ranked_queues
        self._runs = {run.id: run for run in planned_runs(state)}
        self._explanation = state.plan.explanation
        self._in_times = steps_as_times(state.context)

    def all(self) -> list[views.JobView]:
        """Those that run, soonest end first; then those that wait, soonest start first."""
        snapshot = self._context.snapshot
        jobs = [*map(self._running, snapshot.running), *map(self._waiting, snapshot.waiting)]
        return sorted(jobs, key=_display_order)

    def find(self, job_id: str) -> views.JobView | None:
        snapshot = self._context.snapshot
        jobs = [self._running(attempt) for attempt in snapshot.running if attempt.job.id == job_id]
        jobs += [self._waiting(job) for job in snapshot.waiting if job.id == job_id]
        return min(jobs, key=_display_order, default=None)

    def _running(self, attempt: Attempt) -> views.JobView:
        job, is_applied = attempt.job, self._mode == "apply"
        run = self._runs.get(job.id)
        was_stopped = run is None or run.start > self._context.step_start
        if is_applied and (was_stopped or job.id in self._context.snapshot.stuck):
            return self._waiting(job)
        reason = self._context.snapshot.stuck.get(job.id)
        if was_stopped:
            run, reason = None, "gpuplan would stop it now, but in shadow mode it changes nothing."
        elif run and run.stopped:
            reason = f"The plan stops it at {iso(run.end)}."
        where = {"gpus": attempt.gpus, "nodes": attempt.nodes, "started": attempt.started}
        return self._view(job, "running", **where, end=run and run.end, reason=reason)

    def _waiting(self, job: JobSpec) -> views.JobView:
        now, run = self._context.snapshot.time, self._runs.get(job.id)
        backoff = self._context.scheduler_state.backoffs.get(job.id)
        if backoff and backoff.until > now:
            reason = f"It did not start, and is tried again from {iso(round(backoff.until))}."
            return self._view(job, "backed_off", start=self._start(job), reason=f"{reason} {backoff.reason}")
        if reason := self._context.snapshot.unplanned.get(job.id, ""):
            return self._view(job, "waiting", reason=reason)
        end = run and run.end
        if not job.managed and job.queue in self._ranked:
            reason = f"{RANKED} {self._in_times(self._explanation.reasons.get(job.id, ''))}".strip()
            return self._view(job, "waiting", start=self._start(job), end=end, reason=reason)
        if not job.managed:
            return self._view(job, "waiting", start=self._start(job), end=end, reason=OBSERVED)
        if run is None or run.start > self._context.step_start:
            reason = self._in_times(self._explanation.reasons.get(job.id, ""))
            return self._view(job, "waiting", start=self._start(job), end=end, reason=reason or None)
        if self._mode == "shadow":
            start = views.StartRange(earliest=now, expected=now, latest=now)
            return self._view(job, "waiting", start=start, end=end, reason=WOULD_START)
        gpus = sum(run.nodes.values())
        return self._view(job, "starting", gpus=gpus, nodes=run.nodes, started=now, end=end)

    def _start(self, job: JobSpec) -> views.StartRange | None:
        estimate = self._context.scheduler_state.start_estimates.get(job.id)
        step = self._explanation.starts.get(job.id)
        if estimate is None or step is None:
            return None
        earliest = max(estimate.earliest, job.ready, self._context.snapshot.time)
        expected = max(time_of(self._context, step), earliest)
        return views.StartRange(earliest=earliest, expected=expected, latest=max(estimate.latest, expected))

    def _view(self, job: JobSpec, state: views.JobState, **known: object) -> views.JobView:
        backoff = self._context.scheduler_state.backoffs.get(job.id)
        control = self._mode if job.managed else "ranked" if job.queue in self._ranked else "observed"
        shown = views.BackoffView(**asdict(backoff)) if backoff else None
        unlisted = self._context.snapshot.unlisted.get(job.id, 0)
        return _job_view(job, state, control=control, backoff=shown, unlisted=unlisted, **known)


def _not_started(status: views.Status) -> views.Status:
    return status.model_copy(update={"warnings": [*status.warnings, str(NotStartedError())]})


def _heartbeat(settings: Settings, name: state_folder.HeartbeatSource, now: Instant) -> views.Heartbeat:
    beat = state_folder.last_beat(settings.state_dir, name)
    timeout = settings.schedule.watchdog_minutes * MINUTE
    return views.Heartbeat(last_beat=beat, alive=beat is not None and now - beat <= timeout)


def _with_plan(status: views.Status, source: StatusSource) -> views.Status:
    context, solve = source.state.context, source.journal.last_solve()
    jobs = LiveJobs(source.state, source.mode, source.settings).all()
    services, budgets = _services(source), read_budgets(source.journal, source.settings, source.now)
    known = {
        "cycle": context.snapshot.time,
        "solve": solve and solve.proposal.time,
        "gap": solve and solve.gap,
        "decided_by": context.scheduler_state.plan.by,
        "gpus": sum(node.gpus for node in context.snapshot.nodes),
        "whole_gpus": round(sum(GpuShares(source.settings, context.snapshot.nodes).by_machine.values())),
        "services": services,
        "budgets": budgets,
        "jobs": jobs,
        "waiting_jobs": sum(job.waiting_tasks for job in jobs) + source.left_out.count,
        "waiting_gpus": sum(job.waiting_tasks * job.gpus for job in jobs) + source.left_out.gpus,
        "warnings": [
            *status.warnings,
            *_alarms(status),
            *(warning for service in services for warning in _shortages(service, context.snapshot)),
            *budget_warnings(budgets),
            *map(steps_as_times(context), context.warnings),
        ],
    }
    return status.model_copy(update=known)


def _alarms(status: views.Status) -> list[str]:
    alarms = []
    if not (status.planner.alive or status.failing):
        alarms.append("The planner is silent, so this may be out of date. Start it with `gpuplan up`.")
    if status.lacks_watchdog:
        alarms.append(views.NO_WATCHDOG)
    return alarms


def _shortages(service: views.ServiceView, snapshot: Snapshot) -> Iterator[str]:
    state = snapshot.services.get(service.name)
    if service.is_below_floor:
        why = f" {state.limited_by}." if state and state.limited_by else ""
        yield service.floor_warning + why
    elif state and not state.may_shrink:
        yield f"Service {service.name} lends nothing more: {state.limited_by}."
    if service.outgrows_max_gpus:
        yield (
            f"The forecast of service {service.name} reaches {service.highest_forecast:,.1f} GPUs, and its "
            f"max_gpus is {service.max_gpus:,}. Raise max_gpus, or that demand will not be met."
        )


def _services(source: StatusSource) -> list[views.ServiceView]:
    """On the simulated cluster, replicas have their nodes as soon as they are planned."""
    settings, context = source.settings, source.state.context
    states = context.snapshot.services
    most = {service.name: service.max_gpus for service in settings.services}
    applied = {service.name for service in settings.services if service.apply or not settings.managers}
    return [
        views.ServiceView(
            name=name,
            control=source.mode if name in applied else "shadow",
            gpus=sum(context.snapshot.holdings[name].values()),
            placed_gpus=states[name].placed_gpus if name in states else steps[0].gpus,
            max_gpus=most[name],
            highest_forecast=max(step.p50 for step in steps),
            saturated=name in context.snapshot.saturated,
            demand_known=name not in context.snapshot.metrics_stale,
            now=steps[0],
            peak=max(steps, key=lambda step: step.p90),
        )
        for name, steps in service_steps(source).items()
        if name in most
    ]


def _job_view(job: JobSpec, state: views.JobState, **known: object) -> views.JobView:
    described = {key: str(job.description[key]) for key in ("name", "user") if key in job.description}
    given = {k: getattr(job, k) for k in ("id", "kind", "team", "queue", "gpus", "submitted", "priority")}
    return views.JobView.model_validate({**given, **described, "state": state, **known})


def _display_order(job: views.JobView) -> tuple[bool, bool, float]:
    waits = job.started is None
    time = (job.start.expected if job.start else None) if waits else job.end
    return waits, time is None, time or job.submitted


def ended_job(source: StatusSource, job_id: str) -> views.JobView | None:
    """The latest job with this id in the history."""
    row = None if _UNSTORABLE.search(job_id) else source.history.last_attempt(job_id)
    if row is None:
        return None
    team, queue, description = row.team or "", row.queue or "", row.description or {}
    job = JobSpec(row.id, row.gpus, submitted=row.submitted, team=team, queue=queue, description=description)
    job = replace(job, kind=row.kind, priority=row.priority)
    if row.outcome in UNFINISHED:
        return _job_view(job, "ended", started=row.started, reason="It is gone, with no record of its end.")
    end = (row.started or row.submitted) + (row.run_seconds or 0)
    return _job_view(job, "ended", started=row.started, end=end, outcome=row.outcome)


def nearest_ids(wanted: str, live: list[views.JobView], ended: list[str]) -> str:
    """A hint for an id that is not known. People type a job's name, or its id without the prefix."""
    ids = list(dict.fromkeys([*(job.id for job in live), *ended]))
    named = [job.id for job in live if job.name == wanted]
    ending = sorted((known for known in ids if wanted and known.endswith(wanted)), key=len)
    found = list(dict.fromkeys([*named, *ending])) or get_close_matches(wanted, ids)
    nearest = ", ".join(map(repr, found[:3]))
    return f"The nearest: {nearest}." if nearest else "`gpuplan status` lists those that run or wait."
