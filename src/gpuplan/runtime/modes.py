"""Applying and shadowing: which of them an installation does, and what each may decide on."""

from collections.abc import Callable
from dataclasses import replace

from gpuplan.config.settings import Settings
from gpuplan.control.setbacks import at_peak
from gpuplan.domain.forecasts import Forecasts
from gpuplan.domain.snapshot import Snapshot
from gpuplan.domain.workloads import Submission
from gpuplan.storage.state import Mode
from gpuplan.storage.switch import position


def modes_of(settings: Settings) -> tuple[Mode, ...]:
    """The first is the one that operators are shown. A paused or released installation only shadows."""
    switches = [queue.apply for queue in settings.queues] + [service.apply for service in settings.services]
    if position(settings.state_dir) != "running" or (settings.managers and not any(switches)):
        return ("shadow",)
    return ("apply", "shadow") if settings.managers and not all(switches) else ("apply",)


def view_of(
    mode: Mode, settings: Settings, snapshot: Snapshot, forecasts: Forecasts
) -> tuple[Settings, Snapshot, Forecasts]:
    """When applying, what is still in shadow is only observed: such a service neither lends nor moves."""
    services = tuple(service for service in settings.services if service.name in snapshot.holdings)
    if mode == "shadow" or not settings.managers:
        return settings.model_copy(update={"services": services}), snapshot, forecasts
    applied = {queue.name for queue in settings.queues if queue.apply}
    peaks = {service.name: at_peak(service, forecasts) for service in services if not service.apply}
    services = tuple(s if s.apply else s.model_copy(update={"swap_cap": 0}) for s in services)
    return (
        settings.model_copy(update={"services": services}),
        _managing(snapshot, lambda job: job.queue in applied),
        replace(forecasts, demand={**forecasts.demand, **peaks}),
    )


def _managing(snapshot: Snapshot, is_managed: Callable[[Submission], bool]) -> Snapshot:
    def marked(job: Submission) -> Submission:
        return job if is_managed(job) else replace(job, managed=False)

    running = [replace(attempt, job=marked(attempt.job)) for attempt in snapshot.running]
    return replace(snapshot, waiting=list(map(marked, snapshot.waiting)), running=running)
