"""The status, as Prometheus metrics. No label holds a job's id, so the series stay few."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, get_args

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuplan.config.settings import Settings
from gpuplan.config.web import webhook_address
from gpuplan.controller.sampling import worsened_count
from gpuplan.controller.status.overview import read_basic_status, status_of
from gpuplan.controller.status.source import NotStartedError, open_source
from gpuplan.controller.status.views import InstallationMode, JobState, ServiceView, Status
from gpuplan.model.errors import GpuplanError
from gpuplan.model.units import Instant
from gpuplan.storage.cycles import CycleDigest, OtherJobs
from gpuplan.web.webhook.sender import read_outbox

PREFIX = "gpuplan_"


class Gauge(NamedTuple):
    """A metric's help text, and the names of its labels."""

    meaning: str
    labels: tuple[str, ...] = ()


_BY_STATE, _BY_SERVICE, _BY_TEAM = ("state",), ("service",), ("team", "unit")
# These need no database, so they are served while it is down.
HEALTH_GAUGES = {
    "database_up": Gauge("1 if the database can be read."),
    "planner_up": Gauge("1 if the planner's heartbeat is fresh."),
    "watchdog_up": Gauge("1 if the watchdog's heartbeat is fresh."),
    "configuration_valid": Gauge("0 while the last good configuration stands in for the file."),
    "failing_cycles": Gauge("Cycles that have failed in a row, from the second on."),
    "mode": Gauge("1 for the mode in force, and 0 for the others.", ("mode",)),
    "replan_interval_seconds": Gauge("The configured time between full solves."),
    "webhook_failures": Gauge("Failed tries of the webhook's next message, if there is a webhook."),
}
PLAN_GAUGES = {
    "solve_age_seconds": Gauge("Time since the last full solve that answered."),
    "solve_gap_ratio": Gauge("How far from the optimum that solve can be."),
    "cycle_age_seconds": Gauge("Time since the last cycle."),
    "warnings": Gauge("Warnings that `gpuplan status` shows."),
    "cluster_gpus": Gauge("GPUs on nodes that are up or drained."),
    "jobs": Gauge("Jobs in each state.", _BY_STATE),
    "job_gpus": Gauge("GPUs that the jobs in each state hold or ask for.", _BY_STATE),
    "longest_wait_seconds": Gauge("Age of the oldest job that waits."),
    "recurring_jobs_worsened": Gauge("Recurring jobs that are worse than their own past."),
    "service_gpus": Gauge("GPUs that it holds, with pending replicas that have room.", _BY_SERVICE),
    "service_placed_gpus": Gauge("GPUs of its replicas that have nodes.", _BY_SERVICE),
    "service_max_gpus": Gauge("The most GPUs that it may hold.", _BY_SERVICE),
    "service_floor_gpus": Gauge("The fewest GPUs that it must hold in this step.", _BY_SERVICE),
    "service_forecast_gpus": Gauge("Its median forecast for this step.", _BY_SERVICE),
    "service_highest_forecast_gpus": Gauge("Its highest median forecast within the plan.", _BY_SERVICE),
    "service_applied": Gauge("0 while it is in shadow.", _BY_SERVICE),
    "service_saturated": Gauge("1 if it wants more GPUs than it holds.", _BY_SERVICE),
    "service_demand_known": Gauge("0 while there is no recent reading of its demand.", _BY_SERVICE),
    "budget": Gauge("A team's budget for this month, in GPU-hours or the currency.", _BY_TEAM),
    "budget_spent": Gauge("What the team has used of its budget.", _BY_TEAM),
    "budget_projected": Gauge("What the team will have used by the month's end, at this pace.", _BY_TEAM),
}
_GAUGES = HEALTH_GAUGES | PLAN_GAUGES


@dataclass(frozen=True)
class StatusMetrics(Collector):
    """The gauges of one scrape. What is not known is left out, never reported as 0."""

    settings: Settings
    status: Status
    database_up: bool
    digest: CycleDigest | None = None  # `status` was read from it, and lacks what it only counts.
    worsened: int | None = None

    def collect(self) -> Iterator[Metric]:
        status = self.status
        outbox = read_outbox(self.settings.state_dir) if webhook_address() else None
        values = {
            "database_up": self.database_up,
            "planner_up": status.planner.alive,
            "watchdog_up": status.watchdog.alive,
            "configuration_valid": status.configuration_error is None,
            "failing_cycles": status.failing.count if status.failing else 0,
            "replan_interval_seconds": self.settings.replan_seconds,
            "webhook_failures": outbox.failures if outbox else None,
            "solve_age_seconds": None if status.solve is None else status.time - status.solve,
            "solve_gap_ratio": status.gap,
            "recurring_jobs_worsened": self.worsened,
        }
        yield from (_gauge(name, value) for name, value in values.items() if value is not None)
        yield _labelled("mode", {(mode,): mode == status.mode for mode in get_args(InstallationMode)})
        if status.cycle is not None and self.digest:
            yield _gauge("cycle_age_seconds", status.time - status.cycle)
            yield _gauge("warnings", len(status.warnings) + self.digest.other_warnings)
            yield _gauge("cluster_gpus", status.gpus)
            yield from self._jobs(self.digest.others)
            yield from self._services()
        if budgets := status.budgets:
            yield _labelled("budget", {(b.team, b.unit): b.budget for b in budgets})
            yield _labelled("budget_spent", {(b.team, b.unit): b.spent for b in budgets})
            yield _labelled("budget_projected", {(b.team, b.unit): b.projected for b in budgets})

    def _jobs(self, others: OtherJobs) -> Iterator[Metric]:
        jobs = Counter(waiting=others.count - others.backed_off, backed_off=others.backed_off)
        gpus = Counter(waiting=others.gpus - others.backed_off_gpus, backed_off=others.backed_off_gpus)
        for job in self.status.jobs:
            jobs[job.state] += 1
            gpus[job.state] += job.gpus
            jobs["waiting"] += job.unlisted
            gpus["waiting"] += job.unlisted * job.gpus
        states = [state for state in get_args(JobState) if state != "ended"]
        yield _labelled("jobs", {(state,): jobs[state] for state in states})
        yield _labelled("job_gpus", {(state,): gpus[state] for state in states})
        submitted = [others.submitted, *(job.submitted for job in self.status.jobs if job.started is None)]
        waits = (self.status.time - time for time in submitted if time is not None)
        yield _gauge("longest_wait_seconds", max(waits, default=0))

    def _services(self) -> Iterator[Metric]:
        def gauge(name: str, value_of: Callable[[ServiceView], float]) -> Metric:
            return _labelled(name, {(service.name,): value_of(service) for service in self.status.services})

        yield gauge("service_gpus", lambda s: s.gpus)
        yield gauge("service_placed_gpus", lambda s: s.placed_gpus)
        yield gauge("service_max_gpus", lambda s: s.max_gpus)
        yield gauge("service_floor_gpus", lambda s: s.now.floor)
        yield gauge("service_forecast_gpus", lambda s: s.now.p50)
        yield gauge("service_highest_forecast_gpus", lambda s: s.highest_forecast)
        yield gauge("service_applied", lambda s: s.control != "shadow")
        yield gauge("service_saturated", lambda s: s.saturated)
        yield gauge("service_demand_known", lambda s: s.demand_known)


def read_metrics(settings: Settings, now: Instant, configuration_error: str | None) -> StatusMetrics:
    """The metrics, read from the last cycle's digest, so that a scrape costs the same with any queue."""
    try:
        with open_source(settings, now) as whole:
            source = whole.in_brief
            status = status_of(source, configuration_error)
            if not source.digests:
                return StatusMetrics(settings, status, True)
            return StatusMetrics(
                settings, status, True, source.digests[source.mode], worsened_count(source.journal)
            )
    except GpuplanError as error:
        is_up = isinstance(error, NotStartedError)
        return StatusMetrics(settings, read_basic_status(settings, now, configuration_error), is_up)


def _gauge(name: str, value: float) -> Metric:
    return _labelled(name, {(): value})


def _labelled(name: str, values: Mapping[tuple[str, ...], float]) -> Metric:
    """A gauge with a value for each tuple of its labels' values."""
    family = GaugeMetricFamily(PREFIX + name, _GAUGES[name].meaning, labels=_GAUGES[name].labels)
    for labels, value in values.items():
        family.add_metric(labels, value)
    return family
