"""Whether Prometheus answers, and has what each service and the GPUs' utilization need."""

from collections.abc import Iterator

from gpuplan.clusters.discovery import Finding
from gpuplan.clusters.prometheus.client import Client
from gpuplan.clusters.prometheus.pulse import signs_of
from gpuplan.clusters.prometheus.queries import ASSUMED_CONCURRENCY, Queries, selector
from gpuplan.config.prometheus import PrometheusSettings
from gpuplan.config.settings import Settings
from gpuplan.domain.errors import GpuplanError
from gpuplan.domain.units import DAY, HOUR, WEEK, Instant
from gpuplan.history.prometheus import total
from gpuplan.history.utilization import DCGM_METRICS, node_of


def findings(client: Client, settings: Settings, own: PrometheusSettings, now: Instant) -> list[Finding]:
    found = []
    try:
        client.at("vector(1)", now)
        found.append(Finding("ok", f"{client.name} answers."))
        for service in settings.services:
            found += _service(client, Queries(service, own.window_seconds), now)
        found.append(_dcgm(client, settings, own, now))
    except GpuplanError as error:
        fix = "Check that it runs, prometheus.url, and the variable that prometheus.token_env names."
        found.append(Finding("error", str(error), fix))
    return found


def _service(client: Client, queries: Queries, now: Instant) -> Iterator[Finding]:
    service, name = queries.service, queries.service.name
    (signs,) = signs_of(client, [queries], now)
    if signs.fault:
        yield Finding("error", f"{name}: {signs.fault}", "Correct its metrics.query.")
        return
    if signs.demand is None:
        what = f"{name}'s demand is missing or stale, so it will lend nothing."
        yield Finding("error", what, _how_to_find_demand(client, queries, now))
        return
    yield Finding("ok", f"{name} wants {signs.demand:.1f} GPUs now.")
    rated = service.replica_requests_per_second or service.replica_tokens_per_second
    if not (service.metrics.query or service.metrics.replica_concurrency or rated):
        what = f"{name}: one replica is assumed to serve {ASSUMED_CONCURRENCY} requests at once."
        yield Finding("warning", what, "Measure it with a load test, and set metrics.replica_concurrency.")
    if signs.waiting is None:
        what = f"{name} has no vLLM queue metric, so only its demand shows when it is saturated."
        yield Finding("warning", what, "If vLLM serves it, set metrics.model.")
    if not service.min_gpus and not service.metrics.query:
        what = f"{name} may shrink to no replica, and none would then report its demand."
        yield Finding("warning", what, f"Set its min_gpus to {service.replica_gpus} or more.")
    known = total(client.between(queries.demand(), now - WEEK - DAY, now, HOUR))
    if (age := now - min(known, default=now)) < WEEK:
        what = f"Prometheus has {age / DAY:.1f} days of {name}'s demand, and forecasts need a week."
        yield Finding("warning", what, "Let gpuplan collect the rest, or load it with `gpuplan import`.")


def _how_to_find_demand(client: Client, queries: Queries, now: Instant) -> str:
    if queries.service.metrics.query:
        return "Make its metrics.query give a number of GPUs, 0 or more, at all times."
    reporting = client.at("count by (model_name) (vllm:num_requests_running)", now)
    models = ", ".join(sorted(series.labels.get("model_name", "") for series in reporting)[:20])
    return (
        f"Have Prometheus scrape vllm:num_requests_running{queries.selector} at least twice in "
        f"prometheus.window_seconds, or set metrics.model or metrics.query. "
        f"Models there now: {models or 'none'}."
    )


def _dcgm(client: Client, settings: Settings, own: PrometheusSettings, now: Instant) -> Finding:
    busy = (name for name, measure in DCGM_METRICS.items() if measure.column == "busy")
    reporting = client.at(" or ".join(name + selector(own.dcgm_labels) for name in busy), now)
    nodes = {node_of(series.labels) for series in reporting}
    missing = [node.name for node in settings.cluster_nodes() if node.name not in nodes]
    if not missing:
        return Finding("ok", "DCGM reports every node's utilization.")
    return Finding(
        "warning",
        f"DCGM reports no utilization for {len(missing)} of the nodes, such as {missing[0]}.",
        "Planning works without it. To have it, scrape dcgm-exporter, with the node's name as its Hostname.",
    )
