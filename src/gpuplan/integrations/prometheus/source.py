"""All that the controller reads from Prometheus: the services' demand and health, and the GPUs' use."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.integrations.interface import CheckResult
from gpuplan.integrations.prometheus.checks import check_prometheus, check_repeats
from gpuplan.integrations.prometheus.client import PrometheusClient
from gpuplan.integrations.prometheus.dcgm import DCGM_METRICS, utilization_table
from gpuplan.integrations.prometheus.queries import VllmQueries, selector, signals_of
from gpuplan.integrations.prometheus.replies import total
from gpuplan.model.errors import GpuplanError, InputError, OutageError
from gpuplan.model.jobs import GpusByNode
from gpuplan.model.services import DemandSample
from gpuplan.model.snapshot import ServiceUsage
from gpuplan.model.units import DAY, MINUTE, Instant

DEMAND_SECONDS = MINUTE


@dataclass(frozen=True, slots=True)
class ServiceHealth:
    """How all the services are doing right now.

    The demand of a service in `metrics_stale` is missing or stale, so it must lend nothing more.
    """

    saturated: frozenset[str] = frozenset()
    readings: Mapping[str, ServiceUsage] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    metrics_stale: frozenset[str] = frozenset()


class Prometheus:
    """The source of the services' demand and health, and of the GPUs' utilization.

    Ranges leave out `since` and take in `until`, so reading on from the last end repeats nothing.
    """

    def __init__(self, settings: Settings) -> None:
        if settings.prometheus is None:
            raise InputError(
                "prometheus: is missing from the configuration. Add it, like "
                "prometheus: {url: 'http://prometheus.example.org:9090'}"
            )
        self._settings, self._connection = settings, settings.prometheus
        self._client = PrometheusClient(self._connection)
        self._queries = {s.name: VllmQueries(s, self._connection) for s in settings.services}
        self._last_readings: tuple[Instant | None, dict[str, ServiceUsage]] = (None, {})
        self._held: dict[str, dict[Instant, int]] = {name: {} for name in self._queries}

    def demand(self, service: ServiceSettings, since: Instant, until: Instant) -> Sequence[DemandSample]:
        """A sample for each whole minute. An empty reply, NaN or a negative value is a gap, never a zero."""
        try:
            gpus = self._by_minute(VllmQueries(service, self._connection).demand(), since, until)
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
        over = f"{selector(self._connection.dcgm_labels)}[{step:.0f}s]"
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
        return check_prometheus(self._client, self._settings, time.time() if now is None else now)

    def check_repeats(self, service: ServiceSettings, now: Instant) -> Iterator[CheckResult]:
        return check_repeats(self._client, VllmQueries(service, self._connection), now)

    def _by_minute(self, query: str, since: Instant, until: Instant) -> dict[Instant, float]:
        values = total(self._client.between(query, since, until, DEMAND_SECONDS))
        return {at: value for at, value in values.items() if value >= 0}

    def _readings(self, now: Instant) -> Mapping[str, ServiceUsage]:
        """Asked for once a step, even if that fails: a step with no reading leaves a penalty as it is."""
        end = self._settings.step_start(now)
        if self._last_readings[0] != end:
            self._last_readings = end, {}
            for name, queries in self._queries.items():
                try:
                    if reading := self._reading(queries, end):
                        self._last_readings[1][name] = reading
                except InputError:
                    continue
                except GpuplanError:
                    break
            self._held = {n: {t: g for t, g in held.items() if t >= end} for n, held in self._held.items()}
        return self._last_readings[1]

    def _reading(self, queries: VllmQueries, end: Instant) -> ServiceUsage | None:
        """Replicas that report are what served. A server that is not vLLM is taken to serve what it held."""
        service, span = queries.service, (end - self._settings.step_seconds - 1, end - 1)
        serving = self._by_minute(queries.serving(), *span) or self._held[service.name]
        demand = self._by_minute(queries.demand(), *span)
        wanted = {at: min(gpus, service.max_gpus) for at, gpus in demand.items() if at in serving}
        if not wanted:
            return None
        unmet = (max(gpus - serving[at], 0) for at, gpus in wanted.items())
        return ServiceUsage(fmean(wanted.values()), fmean(unmet))
