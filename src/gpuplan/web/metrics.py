"""The status, as Prometheus metrics. No label holds a job's id, so the series stay few."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import get_args

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuplan.config.settings import Settings
from gpuplan.config.web import webhook_address
from gpuplan.controller.sampling import worsened_count
from gpuplan.controller.status.overview import read_basic_status, status_of
from gpuplan.controller.status.source import NotStartedError, open_source
from gpuplan.controller.status.views import InstallationMode, JobState, Status
from gpuplan.model.errors import GpuplanError
from gpuplan.model.units import Instant
from gpuplan.storage.journal import CycleDigest, OtherJobs
from gpuplan.web.webhook.sender import read_outbox


@dataclass(frozen=True)
class StatusMetrics(Collector):
    """The gauges of one scrape. What is not known is left out, never reported as 0."""

    settings: Settings
    status: Status
    database_up: bool
    digest: CycleDigest | None = None  # `status` was read from it, and lacks what it only counts.

    def collect(self) -> Iterator[Metric]:
        status = self.status
        yield _gauge("database_up", "Whether the database can be read.", self.database_up)
        yield _gauge("planner_up", "Whether the planner's heartbeat is fresh.", status.planner.alive)
        yield _gauge("watchdog_up", "Whether the watchdog's heartbeat is fresh.", status.watchdog.alive)
        is_valid, failed = status.configuration_error is None, status.failing.count if status.failing else 0
        yield _gauge("configuration_valid", "0 while the last good configuration stands in.", is_valid)
        yield _gauge("failing_cycles", "Cycles that have failed in a row, from the second on.", failed)
        yield _gauges(
            "mode", "1 for the mode in force.", {m: m == status.mode for m in get_args(InstallationMode)}
        )
        yield _gauge("replan_interval_seconds", "Time between full solves.", self.settings.replan_seconds)
        if webhook_address() and (outbox := read_outbox(self.settings.state_dir)):
            yield _gauge("webhook_failures", "Failed tries of the message that is due.", outbox.failures)
        if status.solve is not None:
            yield _gauge("solve_age_seconds", "Time since the last full solve.", status.time - status.solve)
        if status.gap is not None:
            yield _gauge("solve_gap_ratio", "How far from the optimum that solve can be.", status.gap)
        if status.cycle is not None and self.digest:
            yield _gauge("cycle_age_seconds", "Time since the last cycle.", status.time - status.cycle)
            warnings = len(status.warnings) + self.digest.other_warnings
            yield _gauge("warnings", "Warnings that `gpuplan status` shows.", warnings)
            yield _gauge("cluster_gpus", "GPUs on nodes that are up or drained.", status.gpus)
            yield from self._jobs(self.digest.others)
            yield from self._services()
        if self.digest:
            yield from self._worsened()
        if status.budgets:
            yield from self._budgets()

    def _budgets(self) -> Iterator[Metric]:
        for name, field, meaning in (
            ("budget", "budget", "A team's budget for this month."),
            ("budget_spent", "spent", "What it has used of it."),
            ("budget_projected", "projected", "What it will have used by the month's end, at this pace."),
        ):
            family = GaugeMetricFamily(f"gpuplan_{name}", meaning, labels=["team", "unit"])
            for budget in self.status.budgets:
                family.add_metric([budget.team, budget.unit], getattr(budget, field))
            yield family

    def _worsened(self) -> Iterator[Metric]:
        with suppress(GpuplanError):
            if (count := worsened_count(self.settings)) is not None:
                yield _gauge("recurring_jobs_worsened", "Recurring jobs that are worse than before.", count)

    def _jobs(self, others: OtherJobs) -> Iterator[Metric]:
        jobs = Counter(waiting=others.count - others.backed_off, backed_off=others.backed_off)
        gpus = Counter(waiting=others.gpus - others.backed_off_gpus, backed_off=others.backed_off_gpus)
        for job in self.status.jobs:
            jobs[job.state] += 1
            gpus[job.state] += job.gpus
            jobs["waiting"] += job.unlisted
            gpus["waiting"] += job.unlisted * job.gpus
        states = [state for state in get_args(JobState) if state != "ended"]
        yield _gauges("jobs", "Jobs in each state.", {s: jobs[s] for s in states}, "state")
        yield _gauges("job_gpus", "GPUs that they hold or ask for.", {s: gpus[s] for s in states}, "state")
        submitted = [others.submitted, *(job.submitted for job in self.status.jobs if job.started is None)]
        waits = (self.status.time - time for time in submitted if time is not None)
        yield _gauge("longest_wait_seconds", "Age of the oldest job that waits.", max(waits, default=0))

    def _services(self) -> Iterator[Metric]:
        services = self.status.services
        for name, meaning, values in (
            ("gpus", "GPUs that it holds.", {s.name: s.gpus for s in services}),
            (
                "placed_gpus",
                "GPUs of its replicas that have nodes.",
                {s.name: s.placed_gpus for s in services},
            ),
            ("max_gpus", "The most that it may hold.", {s.name: s.max_gpus for s in services}),
            ("floor_gpus", "Its floor in this step.", {s.name: s.now.floor for s in services}),
            ("forecast_gpus", "Its median forecast for this step.", {s.name: s.now.p50 for s in services}),
            (
                "highest_forecast_gpus",
                "Its highest median forecast.",
                {s.name: s.highest_forecast for s in services},
            ),
            ("applied", "Whether it is out of shadow.", {s.name: s.control != "shadow" for s in services}),
            ("saturated", "Whether it wants more than it holds.", {s.name: s.saturated for s in services}),
            ("demand_known", "Whether its demand can be read.", {s.name: s.demand_known for s in services}),
        ):
            yield _gauges(f"service_{name}", meaning, values, "service")


def read_metrics(settings: Settings, now: Instant, configuration_error: str | None) -> StatusMetrics:
    """From the last cycle's digest, so that a scrape costs the same with any queue."""
    try:
        with open_source(settings, now) as whole:
            source = whole.in_brief
            digest = source.digests[source.mode] if source.digests else None
            return StatusMetrics(settings, status_of(source, configuration_error), True, digest)
    except GpuplanError as error:
        is_up = isinstance(error, NotStartedError)
        return StatusMetrics(settings, read_basic_status(settings, now, configuration_error), is_up)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"gpuplan_{name}", meaning, value)


def _gauges(name: str, meaning: str, values: Mapping[str, float], label: str = "mode") -> Metric:
    family = GaugeMetricFamily(f"gpuplan_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
