"""What Prometheus remembers of a period: jobs, the services' demand, and utilization."""

import math
from collections.abc import Iterator

from gpuplan.clusters.prometheus.client import Client
from gpuplan.clusters.prometheus.source import Prometheus
from gpuplan.config.settings import Settings
from gpuplan.domain.units import DAY, HOUR, MINUTE, Instant
from gpuplan.history.demand import demand_table
from gpuplan.history.export import Export
from gpuplan.history.kubernetes import sightings as metrics
from gpuplan.history.kubernetes.state_metrics import Period, rebuilt_export
from gpuplan.history.prometheus import total

SIGHTING_SECONDS = 5 * MINUTE
_GPU_REQUESTS = f'{metrics.REQUESTS}{{resource="{metrics.GPU_RESOURCE}"}}'
_FINAL_PHASE = f'{metrics.PHASE}{{phase=~"{"|".join(metrics.FINAL_PHASES)}"}}'


def past_exports(settings: Settings, since: Instant, until: Instant) -> Iterator[Export]:
    """Only the kinds of which it has something."""
    source = Prometheus(settings)
    assert settings.prometheus
    if jobs := _jobs(Client(settings.prometheus), settings, since, until):
        yield jobs
    if samples := [one for service in settings.services for one in source.demand(service, since, until)]:
        yield Export("demand", "the services' metrics", demand_table(samples))
    if len(table := source.utilization(since, until, SIGHTING_SECONDS)):
        yield Export("utilization", "DCGM's metrics", table)


def _jobs(client: Client, settings: Settings, since: Instant, until: Instant) -> Export | None:
    sightings, scraped, step = metrics.Sightings(), set[Instant](), SIGHTING_SECONDS
    # A day at a time, as a reply holds every pod's series.
    for start in range(math.floor(since), math.floor(until), int(DAY)):
        end = min(start + DAY, until)
        scraped.update(total(client.between(f"count({_last(metrics.CREATED, step)})", start, end, step)))
        sightings.add(client.between(_last(_GPU_REQUESTS, step), start, end, step))
        for query in _facts():
            sightings.add(client.between(query, start, end + HOUR, HOUR))
    if not scraped:
        return None
    steps = math.floor(until / step) - math.floor(since / step)
    return rebuilt_export(sightings, Period(scraped, steps, step), settings)


def _facts() -> Iterator[str]:
    """These stay as they are once set, so each hour's last sample is enough."""
    of_gpu_pods = f"and on (namespace, pod, uid) {_last(_GPU_REQUESTS, HOUR)}"
    for metric in (metrics.CREATED, metrics.STARTED, metrics.COMPLETED, metrics.OWNER, _FINAL_PHASE):
        yield f"{_last(metric, HOUR)} > 0 {of_gpu_pods}"
    yield _last(metrics.JOB_CREATED, HOUR)


def _last(selector: str, seconds: float) -> str:
    """It sees a pod that lived for a single scrape, and unlike other functions it keeps the metric's name."""
    # Before version 3, a window takes in both its ends.
    return f"last_over_time({selector}[{seconds * 1000 - 1:.0f}ms])"
