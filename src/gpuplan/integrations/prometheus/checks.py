"""What `gpuplan doctor` checks of Prometheus: that it answers, and has each service's demand just once."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.ingest.export import ReadOptions
from gpuplan.ingest.readers.series import parts_of
from gpuplan.integrations.interface import CheckResult
from gpuplan.integrations.prometheus.client import PrometheusClient
from gpuplan.integrations.prometheus.dcgm import DCGM_METRICS, node_of
from gpuplan.integrations.prometheus.queries import (
    ASSUMED_CONCURRENCY,
    TARGET,
    VllmQueries,
    selector,
    signals_of,
)
from gpuplan.integrations.prometheus.replies import MetricSeries, total, without_copies
from gpuplan.model.errors import GpuplanError, InputError
from gpuplan.model.units import DAY, HOUR, MINUTE, WEEK, Instant
from gpuplan.model.wording import named

# How sites name the label of a Prometheus server. Ray's `ReplicaId` is a service's real replica.
_OF_A_PROMETHEUS = re.compile("replica|prometheus")
# Text and comments, to be passed over, or else a name, and the brace that may open its labels.
_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`[^`]*`|#.*|([a-zA-Z_:][a-zA-Z0-9_:]*)(\s*\{)?""")
# Two servers scrape at different moments, so their values differ a little.
_DOUBLED = 1.5


def check_prometheus(client: PrometheusClient, settings: Settings, now: Instant) -> list[CheckResult]:
    assert settings.prometheus
    found = []
    try:
        client.at("vector(1)", now)
        found.append(CheckResult("ok", f"{client.name} answers."))
        for service in settings.services:
            found += _check_service(client, VllmQueries(service, settings.prometheus), now)
        found.append(_check_dcgm(client, settings, settings.prometheus.dcgm_labels, now))
    except GpuplanError as error:
        fix = "Check that it runs, prometheus.url, and the login and headers beside it."
        found.append(CheckResult("error", str(error), fix))
    return found


def check_repeats(client: PrometheusClient, queries: VllmQueries, now: Instant) -> Iterator[CheckResult]:
    """Say which of the service's series repeat others, and whether they count twice."""
    service, name = queries.service, queries.service.name
    for label in queries.replica_labels if service.metrics.query else ():
        yield from _check_own_query(client, name, queries.own_query(), label, now)
    yield from _check_copies(name, list(client.between(queries.terms(), now - HOUR, now, MINUTE)))
    if twice := client.at(queries.scraped_twice(), now):
        targets = named("target", (series.labels[TARGET] for series in twice))
        yield CheckResult("ok", f"{name}: Prometheus has copies of the {targets}. Each counts once.")


def _check_service(client: PrometheusClient, queries: VllmQueries, now: Instant) -> Iterator[CheckResult]:
    service, name = queries.service, queries.service.name
    (signals,) = signals_of(client, [queries], now)
    if signals.fault:
        yield CheckResult("error", f"{name}: {signals.fault}", "Correct its metrics.query.")
        return
    if signals.demand is None:
        what = f"{name}'s demand is missing or stale, so it will lend nothing."
        yield CheckResult("error", what, _how_to_find_demand(client, queries, now))
        return
    yield CheckResult("ok", f"{name} wants {signals.demand:.1f} GPUs now.")
    rated = service.replica_requests_per_second or service.replica_tokens_per_second
    if not (service.metrics.query or service.metrics.replica_concurrency or rated):
        what = f"{name}: one replica is assumed to serve {ASSUMED_CONCURRENCY} requests at once."
        fix = "Measure it with a load test, and set metrics.replica_concurrency."
        yield CheckResult("warning", what, fix)
    yield from check_repeats(client, queries, now)
    if signals.waiting is None:
        what = f"{name} has no vLLM queue metric, so only its demand shows when it is saturated."
        yield CheckResult("warning", what, "If vLLM serves it, set metrics.model.")
    if not service.min_gpus and not service.metrics.query:
        what = f"{name} may shrink to no replica, and none would then report its demand."
        yield CheckResult("warning", what, f"Set its min_gpus to {service.replica_gpus} or more.")
    known = total(client.between(queries.demand(), now - WEEK - DAY, now, HOUR))
    if (age := now - min(known, default=now)) < WEEK:
        what = f"Prometheus has {age / DAY:.1f} days of {name}'s demand, and forecasts need a week."
        fix = "Let gpuplan collect the rest, or load it with `gpuplan import`."
        yield CheckResult("warning", what, fix)


def _how_to_find_demand(client: PrometheusClient, queries: VllmQueries, now: Instant) -> str:
    if queries.service.metrics.query:
        return "Make its metrics.query give a number of GPUs, 0 or more, at all times."
    reporting = client.at("count by (model_name) (vllm:num_requests_running)", now)
    models = ", ".join(sorted(series.labels.get("model_name", "") for series in reporting)[:20])
    return (
        f"Have Prometheus scrape vllm:num_requests_running{queries.selector} at least twice in "
        f"prometheus.window_seconds, or set metrics.model or metrics.query. "
        f"Models there now: {models or 'none'}."
    )


def _check_dcgm(
    client: PrometheusClient, settings: Settings, labels: Mapping[str, str], now: Instant
) -> CheckResult:
    busy = (name for name, measure in DCGM_METRICS.items() if measure.column == "busy")
    reporting = client.at(" or ".join(name + selector(labels) for name in busy), now)
    nodes = {node_of(series.labels) for series in reporting}
    missing = [node.name for node in settings.cluster_nodes() if node.name not in nodes]
    if not missing:
        return CheckResult("ok", "DCGM reports every node's utilization.")
    what = f"DCGM reports no utilization for {len(missing)} of the nodes, such as {missing[0]}."
    fix = "To have it, scrape dcgm-exporter, with the node's name as its Hostname."
    return CheckResult("warning", what, f"Planning works without it. {fix}")


def _check_copies(service: str, series: Sequence[MetricSeries]) -> Iterator[CheckResult]:
    """Warn of series that look like copies, by a label that `replica_labels` lacks, or like a total."""
    for label in sorted({name for one in series for name in one.labels if _OF_A_PROMETHEUS.search(name)}):
        if len(without_copies(series, [label])) < len(series):
            what = f"{service}: some of its series differ only in the label {label}, and each is counted."
            fix = f"If they are copies from two Prometheus servers, add {label} to prometheus.replica_labels."
            yield CheckResult("warning", what, fix)
            return
    points = [pd.Series(one.values, dtype="float64") for one in series]
    if found := parts_of(service, [one.labels for one in series], points, ReadOptions()).repeats:
        fix = "Pick one in metrics.labels or metrics.query, or add the label to prometheus.replica_labels."
        yield CheckResult("warning", f"{service}: its demand may count twice, since {found[0]}.", fix)


def _check_own_query(
    client: PrometheusClient, service: str, query: str, label: str, now: Instant
) -> Iterator[CheckResult]:
    """Warn of a user's query that adds up copies itself, which cannot be undone afterwards.

    Its last day is compared with what it gives on one server's series alone.
    """

    def last_day(text: str) -> dict[Instant, float]:
        return total(without_copies(client.between(text, now - DAY, now, 5 * MINUTE), [label]))

    words = "|".join(sorted({found[1] for found in _TOKEN.finditer(query) if found[1]}))
    metrics = client.at(f'count by (__name__, {label}) ({{__name__=~"{words}", {label}!=""}})', now)
    names = {one.labels["__name__"] for one in metrics}
    if not any(client.at(f"count(count without ({label}) ({name}) > 1)", now) for name in names):
        return
    server = json.dumps(min(one.labels[label] for one in metrics))
    try:
        whole, single = last_day(query), last_day(_narrowed(query, names, f"{label}={server}"))
    except InputError:  # One of its labels has a metric's name, so the narrowed query is not valid.
        return
    both = whole.keys() & single.keys()
    if sum(whole[at] for at in both) > _DOUBLED * sum(single[at] for at in both):
        what = f"{service}: its query adds up the copies of series that differ only in {label}."
        fix = f"Leave its outer sum to gpuplan, or write it like sum(max without ({label}) (...))."
        yield CheckResult("warning", f"{what} Its demand is too high.", fix)


def _narrowed(query: str, metrics: Collection[str], matcher: str) -> str:
    """The query, with one more matcher on each of these metrics."""

    def narrow(found: re.Match[str]) -> str:
        return f"{found[1]}{{{matcher}{',' if found[2] else '}'}" if found[1] in metrics else found[0]

    return _TOKEN.sub(narrow, query)
