"""All that gpuplan reads from Prometheus."""

import time
from collections.abc import Mapping, Sequence
from statistics import fmean

import pandas as pd

from gpuplan.clusters.discovery import Finding
from gpuplan.clusters.prometheus.checks import findings
from gpuplan.clusters.prometheus.client import Client
from gpuplan.clusters.prometheus.pulse import Pulse, signs_of
from gpuplan.clusters.prometheus.queries import Queries, selector
from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.domain.errors import GpuplanError, InputError, OutageError
from gpuplan.domain.snapshot import Reading
from gpuplan.domain.units import DAY, MINUTE, Instant
from gpuplan.domain.workloads import DemandSample, GpusByNode
from gpuplan.history.prometheus import total
from gpuplan.history.utilization import DCGM_METRICS, utilization_table

DEMAND_SECONDS = MINUTE


class Prometheus:
    """Ranges leave out `since` and take in `until`, so reading on from the last end repeats nothing."""

    def __init__(self, settings: Settings) -> None:
        if settings.prometheus is None:
            raise InputError("prometheus: is missing; add it, with a url")
        self._settings, self._own = settings, settings.prometheus
        self._client = Client(self._own)
        self._queries = {s.name: Queries(s, self._own.window_seconds) for s in settings.services}
        self._read: tuple[Instant | None, dict[str, Reading]] = (None, {})
        self._held: dict[str, dict[Instant, int]] = {name: {} for name in self._queries}

    def demand(self, service: ServiceSettings, since: Instant, until: Instant) -> Sequence[DemandSample]:
        """A sample on each whole minute for which the demand is known."""
        try:
            gpus = self._by_minute(Queries(service, self._own.window_seconds).demand(), since, until)
        except InputError as error:
            raise OutageError(f"{service.name}: {error}") from None
        return [DemandSample(at, service.name, wanted) for at, wanted in gpus.items()]

    def pulse(self, now: Instant, holdings: Mapping[str, GpusByNode]) -> Pulse:
        """It does not raise: when Prometheus is down, every service is blind."""
        held = {name: sum(nodes.values()) for name, nodes in holdings.items() if name in self._queries}
        for name, gpus in held.items():
            self._held[name][now - now % DEMAND_SECONDS] = gpus
        try:
            signs = signs_of(self._client, list(self._queries.values()), now)
        except GpuplanError as error:
            warning = f"{error} No service lends more until its demand is known."
            return Pulse(warnings=[warning], blind=frozenset(self._queries))
        saturated, blind, warnings = set(), set(), []
        for service, seen in zip(self._settings.services, signs, strict=True):
            if strain := seen.strain(service, held.get(service.name)):
                saturated.add(service.name)
                warnings.append(f"{service.name} is saturated: {strain}.")
            if seen.demand is None:
                blind.add(service.name)
                cause = seen.fault or "`gpuplan doctor` says what to check."
                warnings.append(f"{service.name}'s demand is missing or stale, so it lends no more. {cause}")
        return Pulse(frozenset(saturated), self._readings(now), warnings, frozenset(blind))

    def utilization(self, since: Instant, until: Instant, step: float = MINUTE) -> pd.DataFrame:
        """The last reading of each step, since a mean would hide pulses. See `history.utilization`."""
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

    def check(self, now: Instant | None = None) -> list[Finding]:
        return findings(self._client, self._settings, self._own, time.time() if now is None else now)

    def _by_minute(self, query: str, since: Instant, until: Instant) -> dict[Instant, float]:
        values = total(self._client.between(query, since, until, DEMAND_SECONDS))
        return {at: value for at, value in values.items() if value >= 0}

    def _readings(self, now: Instant) -> Mapping[str, Reading]:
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

    def _reading(self, queries: Queries, end: Instant) -> Reading | None:
        """Replicas that report are what served. A server that is not vLLM is taken to serve what it held."""
        service, span = queries.service, (end - self._settings.step_seconds - 1, end - 1)
        serving = self._by_minute(queries.serving(), *span) or self._held[service.name]
        demand = self._by_minute(queries.demand(), *span)
        wanted = {at: min(gpus, service.max_gpus) for at, gpus in demand.items() if at in serving}
        if not wanted:
            return None
        return Reading(fmean(wanted.values()), fmean(max(w - serving[at], 0) for at, w in wanted.items()))
