"""What a viewer may read: everything, or for a team's token only what is that team's.

A team's views are built from lists of allowed fields, so a field that is added to a view stays hidden from
teams until it is listed here.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import TypeVar

from gpuplan.config.settings import Settings
from gpuplan.controller.budgets import budget_warnings
from gpuplan.controller.configuration import FALLBACK
from gpuplan.controller.status import views
from gpuplan.controller.status.overview import LiveJobs, UnknownJobError, audit_entries, nearest_ids, read_job
from gpuplan.controller.status.source import NotStartedError, StatusSource, read_plan
from gpuplan.controller.status.team_wording import WITHHELD, for_team
from gpuplan.model.errors import GpuplanError
from gpuplan.model.jobs import JobSpec
from gpuplan.model.units import Instant
from gpuplan.storage.audit import read_audit_where
from gpuplan.storage.ownership import TeamJobs

ViewT = TypeVar("ViewT", bound=views.View)

# The fields that a team reads as they are. Text that may name others is not among them.
_ALLOWED: dict[type[views.View], str] = {
    views.Status: "time mode synthetic planner watchdog cycle solve gap decided_by gpus",
    views.FailingCycles: "count since",
    views.QueueView: "name mode control",
    views.ServiceView: "name control gpus placed_gpus max_gpus highest_forecast saturated demand_known "
    "now peak",
    views.JobView: "id state control name user team queue gpus nodes submitted started start end outcome "
    "unlisted priority kind",
    views.DirectiveView: "id kind subject team text actor given start end",
    views.BackoffView: "until failures",
    views.JobDetail: "time cycle",
    views.AuditEntry: "time mode cause action subject nodes applied decided_by actor",
    views.PlanView: "cycle mode step_seconds nodes",
    views.PlannedRunView: "id start end nodes stopped",
}
_JOB_ACTIONS = {"start", "stop", "withdraw", "rank", "leave", "hold", "priority", "approve", "undo"}
_SERVICE_ACTIONS = {"scale", "announce", "undo"}


@dataclass(frozen=True, slots=True)
class Viewer:
    """Whoever reads the API or a page. An operator reads everything.

    A team's token reads that team's jobs, services and budget, with the plan, the directives and the audit
    log as far as they are about those. It also reads every drain, the mode, the nodes, and whether the
    planner is well. Its estimates learn only from the team's own jobs.

    Another team's job looks like one that never existed, and no reason names another job, team or service.
    Warnings, the text of errors, operators' notes, the overview page and `/metrics` are withheld. Start times
    still depend on the whole queue, so a team can tell that the cluster is busy, but not with whose work.
    """

    team: str | None = None

    def status(self, whole: views.Status, settings: Settings) -> views.Status:
        """The status, cut down to the team's jobs, queues and services."""
        if self.team is None:
            return whole
        jobs = self.jobs(whole.jobs)
        queues, services = {job.queue for job in jobs}, self._services(settings)
        budgets = [budget for budget in whole.budgets if budget.team == self.team]
        return _cut(
            whole,
            team=self.team,
            configuration_error=whole.configuration_error and WITHHELD,
            failing=whole.failing and _cut(whole.failing, error=WITHHELD),
            queues=[_cut(queue) for queue in whole.queues if queue.name in queues],
            services=[_cut(service) for service in whole.services if service.name in services],
            jobs=jobs,
            waiting_jobs=sum(job.waiting_tasks for job in jobs),
            waiting_gpus=sum(job.waiting_tasks * job.gpus for job in jobs),
            # A drain concerns everyone. An operator's note may name anyone.
            directives=[
                _cut(d, note="") for d in whole.directives if d.team == self.team or d.kind == "drain"
            ],
            budgets=budgets,
            warnings=[*_warnings(whole), *budget_warnings(budgets)],
        )

    def error_text(self, error: GpuplanError) -> str:
        """What the viewer is told of a fault of the installation, whose message may name anything."""
        return str(error) if self.team is None or isinstance(error, NotStartedError) else WITHHELD

    def jobs(self, every: list[views.JobView]) -> list[views.JobView]:
        return every if self.team is None else [_job(job) for job in every if job.team == self.team]

    def read_job(self, source: StatusSource, job_id: str) -> views.JobDetail:
        """One job. Another team's raises the same `UnknownJobError` as one that does not exist."""
        if self.team is None:
            return read_job(source, job_id)
        with suppress(UnknownJobError):
            if (detail := read_job(source, job_id)).job.team == self.team:
                own = TeamJobs(source.history, _live(source), self.team, job_id)
                entries = (e for e in detail.audit if e.action in _JOB_ACTIONS and own.owned(job_id, e.time))
                return _cut(detail, job=_job(detail.job), audit=list(map(_entry, entries)))
        live = LiveJobs(source.state, source.mode, source.settings).all() if source.states else []
        hint = nearest_ids(job_id, self.jobs(live), [])
        raise UnknownJobError(f"No job of team {self.team} has the id {job_id!r}. {hint}")

    def read_plan(self, source: StatusSource) -> views.PlanView:
        whole = read_plan(source)
        if self.team is None:
            return whole
        own = {job.id for job in _live(source) if job.team == self.team}
        services = self._services(source.settings)
        return _cut(
            whole,
            jobs=[_cut(run) for run in whole.jobs if run.id in own],
            unplaced=[job_id for job_id in whole.unplaced if job_id in own],
            services={name: steps for name, steps in whole.services.items() if name in services},
        )

    def read_audit(
        self, source: StatusSource, since: Instant, subject: str | None, most: int
    ) -> list[views.AuditEntry]:
        """The newest entries, in time order. A team gets those about its jobs and services."""
        if self.team is None:
            return audit_entries(source, since, subject, most)
        if not audit_entries(source, since, subject, 1):  # This also turns away what no database can hold.
            return []
        jobs = TeamJobs(source.history, _live(source), self.team, subject)
        services = self._services(source.settings)

        def is_own(time: Instant, action: str, about: str) -> bool:
            if action in _SERVICE_ACTIONS and about in services:
                return True
            return action in _JOB_ACTIONS and jobs.owned(about, time)

        records = read_audit_where(source.engine, since, subject, most, is_own)
        return [_entry(views.AuditEntry(**asdict(record))) for record in records]

    def _services(self, settings: Settings) -> set[str]:
        return {service.name for service in settings.services if service.team == self.team}


def _cut(view: ViewT, **replaced: object) -> ViewT:
    """A view with only its allowed fields and these. Any other has its default."""
    return type(view)(**{name: getattr(view, name) for name in _ALLOWED[type(view)].split()}, **replaced)


def _job(job: views.JobView) -> views.JobView:
    backoff = job.backoff and _cut(job.backoff, reason=for_team(job.backoff.reason, job.id))
    return _cut(job, reason=for_team(job.reason, job.id), backoff=backoff)


def _entry(entry: views.AuditEntry) -> views.AuditEntry:
    return _cut(entry, reason=for_team(entry.reason, entry.subject), error=entry.error and WITHHELD)


def _live(source: StatusSource) -> list[JobSpec]:
    if not source.states:
        return []
    snapshot = source.state.context.snapshot
    return [*snapshot.waiting, *(attempt.job for attempt in snapshot.running)]


def _warnings(status: views.Status) -> Iterator[str]:
    """The operators' warnings name anything, so a team is only told whether the plan can be trusted."""
    if status.configuration_error:
        yield FALLBACK
    if status.failing:
        yield f"The last {status.failing.count:,} cycles have failed, so this may be out of date."
    elif status.cycle is None:
        yield "No cycle has run yet."
    elif not status.planner.alive:
        yield "The planner is silent, so this may be out of date."
