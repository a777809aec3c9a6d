"""All that the controller reads from Prometheus, and the checks that it is there to be read."""

import time
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

import pandas as pd

from gpuplan.config.connections import PrometheusSettings
from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.integrations.interface import CheckResult
from gpuplan.integrations.prometheus.client import PrometheusClient, total
from gpuplan.integrations.prometheus.dcgm import DCGM_METRICS, node_of, utilization_table
from gpuplan.integrations.prometheus.service_health import (
    ASSUMED_CONCURRENCY,
    ServiceHealth,
    VllmQueries,
    selector,
    signals_of,
)
from gpuplan.model.errors import GpuplanError, InputError, OutageError
from gpuplan.model.jobs import GpusByNode
from gpuplan.model.services import DemandSample
from gpuplan.model.snapshot import ServiceUsage
from gpuplan.model.units import DAY, HOUR, MINUTE, WEEK, Instant

DEMAND_SECONDS = MINUTE


class Prometheus:
    """The source of the services' demand and health, and of the GPUs' utilization.

    Ranges leave out `since` and take in `until`, so reading on from the last end repeats nothing.
    """

    def __init__(self, settings: Settings) -> None:
        if settings.prometheus is None:
            raise InputError("prometheus: is missing; add it, with a url")
        self._settings, self._own = settings, settings.prometheus
        self._client = PrometheusClient(self._own)
        self._queries = {s.name: VllmQueries(s, self._own.window_seconds) for s in settings.services}
        self._read: tuple[Instant | None, dict[str, ServiceUsage]] = (None, {})
        self._held: dict[str, dict[Instant, int]] = {name: {} for name in self._queries}

    def demand(self, service: ServiceSettings, since: Instant, until: Instant) -> Sequence[DemandSample]:
        """A sample on each whole minute for which the demand is known."""
        try:
            gpus = self._by_minute(VllmQueries(service, self._own.window_seconds).demand(), since, until)
        except InputError as error:
            raise OutageError(f"{service.name}: {error}") from None
        return [DemandSample(at, service.name, wanted) for at, wanted in gpus.items()]

    def health(self, now: Instant, holdings: Mapping[str, GpusByNode]) -> ServiceHealth:
        """How the services are doing. It does not raise: when Prometheus is down, all metrics are stale."""
        held = {name: sum(nodes.values()) for name, nodes in holdings.items() if name in self._queries}
        for name, gpus in held.items():
            self._held[name][now - now % DEMAND_SECONDS] = gpus
        try:
            signals = signals_of(self._client, list(self._queries.values()), now)
        except GpuplanError as error:
            warning = f"{error} No service lends more until its demand is known."
            return ServiceHealth(warnings=[warning], metrics_stale=frozenset(self._queries))
        saturated, metrics_stale, warnings = set(), set(), []
        for service, seen in zip(self._settings.services, signals, strict=True):
            if saturation_reason := seen.saturation_reason(service, held.get(service.name)):
                saturated.add(service.name)
                warnings.append(f"{service.name} is saturated: {saturation_reason}.")
            if seen.demand is None:
                metrics_stale.add(service.name)
                cause = seen.fault or "`gpuplan doctor` says what to check."
                warnings.append(f"{service.name}'s demand is missing or stale, so it lends no more. {cause}")
        return ServiceHealth(frozenset(saturated), self._readings(now), warnings, frozenset(metrics_stale))

    def utilization(self, since: Instant, until: Instant, step: float = MINUTE) -> pd.DataFrame:
        """The utilization table, with the last reading of each step, since a mean would hide bursts."""
        over = f"{selector(self._own.dcgm_labels)}[{step:.0f}s]"
        tables: list[pd.DataFrame] = []
        while not tables or since < until:  # A day at a time, as a reply holds every GPU's series.
            span = since, min(since + DAY, until), step
            metrics = {
                m: list(self._client.between(f"last_over_time({m}{over})", *span)) for m in DCGM_METRICS
            }
            tables.append(utilization_table(metrics))
            since += DAY
        return pd.concat(tables, ignore_index=True)

    def check(self, now: Instant | None = None) -> list[CheckResult]:
        return _check(self._client, self._settings, self._own, time.time() if now is None else now)

    def _by_minute(self, query: str, since: Instant, until: Instant) -> dict[Instant, float]:
        values = total(self._client.between(query, since, until, DEMAND_SECONDS))
        return {at: value for at, value in values.items() if value >= 0}

    def _readings(self, now: Instant) -> Mapping[str, ServiceUsage]:
        """Asked for once a step, even if that fails: a step with no reading leaves a penalty as it is."""
        end = self._settings.step_start(now)
        if self._read[0] != end:
            self._read = end, {}
            for name, queries in self._queries.items():
                try:
                    if reading := self._reading(queries, end):
                        self._read[1][name] = reading
                except InputError:
                    continue
                except GpuplanError:
                    break
            self._held = {n: {t: g for t, g in held.items() if t >= end} for n, held in self._held.items()}
        return self._read[1]

    def _reading(self, queries: VllmQueries, end: Instant) -> ServiceUsage | None:
        """Replicas that report are what served. A server that is not vLLM is taken to serve what it held."""
        service, span = queries.service, (end - self._settings.step_seconds - 1, end - 1)
        serving = self._by_minute(queries.serving(), *span) or self._held[service.name]
        demand = self._by_minute(queries.demand(), *span)
        wanted = {at: min(gpus, service.max_gpus) for at, gpus in demand.items() if at in serving}
        if not wanted:
            return None
        return ServiceUsage(
            fmean(wanted.values()), fmean(max(w - serving[at], 0) for at, w in wanted.items())
        )


def _check(
    client: PrometheusClient, settings: Settings, own: PrometheusSettings, now: Instant
) -> list[CheckResult]:
    found = []
    try:
        client.at("vector(1)", now)
        found.append(CheckResult("ok", f"{client.name} answers."))
        for service in settings.services:
            found += _service(client, VllmQueries(service, own.window_seconds), now)
        found.append(_dcgm(client, settings, own, now))
    except GpuplanError as error:
        fix = "Check that it runs, prometheus.url, and the variable that prometheus.token_env names."
        found.append(CheckResult("error", str(error), fix))
    return found


def _service(client: PrometheusClient, queries: VllmQueries, now: Instant) -> Iterator[CheckResult]:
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
        yield CheckResult(
            "warning", what, "Measure it with a load test, and set metrics.replica_concurrency."
        )
    if signals.waiting is None:
        what = f"{name} has no vLLM queue metric, so only its demand shows when it is saturated."
        yield CheckResult("warning", what, "If vLLM serves it, set metrics.model.")
    if not service.min_gpus and not service.metrics.query:
        what = f"{name} may shrink to no replica, and none would then report its demand."
        yield CheckResult("warning", what, f"Set its min_gpus to {service.replica_gpus} or more.")
    known = total(client.between(queries.demand(), now - WEEK - DAY, now, HOUR))
    if (age := now - min(known, default=now)) < WEEK:
        what = f"Prometheus has {age / DAY:.1f} days of {name}'s demand, and forecasts need a week."
        yield CheckResult("warning", what, "Let gpuplan collect the rest, or load it with `gpuplan import`.")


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


def _dcgm(client: PrometheusClient, settings: Settings, own: PrometheusSettings, now: Instant) -> CheckResult:
    busy = (name for name, measure in DCGM_METRICS.items() if measure.column == "busy")
    reporting = client.at(" or ".join(name + selector(own.dcgm_labels) for name in busy), now)
    nodes = {node_of(series.labels) for series in reporting}
    missing = [node.name for node in settings.cluster_nodes() if node.name not in nodes]
    if not missing:
        return CheckResult("ok", "DCGM reports every node's utilization.")
    return CheckResult(
        "warning",
        f"DCGM reports no utilization for {len(missing)} of the nodes, such as {missing[0]}.",
        "Planning works without it. To have it, scrape dcgm-exporter, with the node's name as its Hostname.",
    )
