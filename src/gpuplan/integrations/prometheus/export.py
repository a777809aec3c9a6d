"""`gpuplan import --prometheus`: asking the server for the jobs, demand and utilization of a period."""

import math
from collections.abc import Iterator

from gpuplan.config.settings import Settings
from gpuplan.ingest.demand import demand_table
from gpuplan.ingest.export import Correction, Export
from gpuplan.integrations.prometheus import pod_metrics as metrics
from gpuplan.integrations.prometheus.client import PrometheusClient
from gpuplan.integrations.prometheus.replies import (
    total,
)
from gpuplan.integrations.prometheus.source import Prometheus
from gpuplan.model.units import DAY, HOUR, MINUTE, Instant

IMPORT_STEP_SECONDS = 5 * MINUTE
_FINAL_PHASE = f'{metrics.PHASE}{{phase=~"{"|".join(metrics.FINAL_PHASES)}"}}'


def past_exports(settings: Settings, since: Instant, until: Instant) -> Iterator[Export]:
    """Ask the server for the jobs, demand and utilization of a period. Kinds that it lacks are left out."""
    source = Prometheus(settings)
    assert settings.prometheus
    if jobs := _jobs(PrometheusClient(settings.prometheus), settings, since, until):
        yield jobs
    if samples := [one for service in settings.services for one in source.demand(service, since, until)]:
        found = (each for service in settings.services for each in source.check_repeats(service, until))
        notes = tuple(Correction(f"{each.what} {each.fix or ''}".strip()) for each in found)
        yield Export("demand", "the services' metrics", demand_table(samples), understood=notes)
    if len(table := source.utilization(since, until, IMPORT_STEP_SECONDS)):
        yield Export("utilization", "DCGM's metrics", table)


def _jobs(client: PrometheusClient, settings: Settings, since: Instant, until: Instant) -> Export | None:
    pods, scraped, step = metrics.PodMetrics(), set[Instant](), IMPORT_STEP_SECONDS
    gpu_requests = f'{metrics.REQUESTS}{{resource=~"{metrics.gpu_resource_pattern(settings)}"}}'
    # A day at a time, as a reply holds every pod's series.
    for start in range(math.floor(since), math.floor(until), int(DAY)):
        end = min(start + DAY, until)
        scraped.update(total(client.between(f"count({_last(metrics.CREATED, step)})", start, end, step)))
        pods.add(client.between(_last(gpu_requests, step), start, end, step))
        for query in _pod_queries(gpu_requests):
            pods.add(client.between(query, start, end + HOUR, HOUR))
    if not scraped:
        return None
    steps = math.floor(until / step) - math.floor(since / step)
    return metrics.rebuilt_export(pods, metrics.ScrapedPeriod(scraped, steps, step), settings)


def _pod_queries(gpu_requests: str) -> Iterator[str]:
    """Queries for what stays as it is once set, so that each hour's last sample is enough."""
    of_gpu_pods = f"and on (namespace, pod, uid) {_last(gpu_requests, HOUR)}"
    for metric in (metrics.CREATED, metrics.STARTED, metrics.COMPLETED, metrics.OWNER, _FINAL_PHASE):
        yield f"{_last(metric, HOUR)} > 0 {of_gpu_pods}"
    yield _last(metrics.JOB_CREATED, HOUR)


def _last(selector: str, seconds: float) -> str:
    """It sees a pod that lived for a single scrape, and unlike other functions it keeps the metric's name."""
    # Before version 3, a window takes in both its ends.
    return f"last_over_time({selector}[{seconds * 1000 - 1:.0f}ms])"
