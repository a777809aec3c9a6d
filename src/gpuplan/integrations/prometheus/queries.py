"""The PromQL that gives a service's demand and saturation, and what it says now.

A series that Prometheus holds twice counts once. Of a pair of servers, the higher value is taken. Of a target
that two jobs scrape, one scrape is read: a target is an `instance` within its `cluster`, or else a pod. So
pods that a proxy serves at one address, under different jobs, each need an `instance` of their own.

The queries are tested on Prometheus 2.42 with synthetic series, and not against a running vLLM.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpuplan.config.connections import PrometheusSettings
from gpuplan.config.services import ServiceSettings
from gpuplan.integrations.prometheus.client import PrometheusClient
from gpuplan.model.errors import InputError
from gpuplan.model.units import Instant

ASSUMED_CONCURRENCY = 32
TARGET = "gpuplan_target"
# Two clusters may use the same addresses.
_OF_A_TARGET = f"cluster, {TARGET}, gpuplan_metric"


class VllmQueries:
    """The PromQL queries about one service.

    Each signal gives one series, or none where the metrics are missing or older than the window.
    """

    def __init__(self, service: ServiceSettings, prometheus: PrometheusSettings) -> None:
        self.service, self._window = service, f"[{prometheus.window_seconds}s]"
        self.replica_labels = prometheus.replica_labels
        # Another exporter may name the service's own replicas in `replica`.
        self._recorders = "job, prometheus" if service.metrics.query else "job, prometheus, replica"
        model = service.metrics.model or service.name
        self.selector = selector({"model_name": model, **service.metrics.labels})

    def demand(self) -> str:
        """The GPUs that it wants: the sum of its own query, or else the replicas that its load needs."""
        service = self.service
        if service.metrics.query:
            return f"sum({self.terms()})"
        return f"({self._replicas_wanted()}) * {service.replica_gpus}"

    def own_query(self) -> str:
        """The user's query, whose last line may be a comment.

        A plain selector in it repeats its last value for Prometheus's lookback, five minutes by default.
        """
        return f"{self.service.metrics.query}\n"

    def terms(self) -> str:
        """The series that its demand is a sum over."""
        return self._once(self._recorded())

    def scraped_twice(self) -> str:
        """A series for each scrape of a target that is passed over for another."""
        return _second_scrapes(self._without_replicas(self._recorded()), self._recorders)

    def serving(self) -> str:
        """The GPUs of the replicas that report, which they do once their model is loaded."""
        replicas = f"count without (engine) ({self._fresh('num_requests_running')})"
        return f"count({replicas}) * {self.service.replica_gpus}"

    def waiting(self) -> str:
        return f"avg({self._fresh('num_requests_waiting')})"

    def first_token(self) -> str:
        return f"histogram_quantile(0.9, sum by (le) ({self._rate('time_to_first_token_seconds_bucket')}))"

    def _replicas_wanted(self) -> str:
        """Its load over one replica's capacity, which is a concurrency, or else a rate of requests or tokens.

        Requests that a gateway holds or sheds never reach vLLM, so only a query of the gateway counts them.
        """
        service = self.service
        running = f"sum({self._fresh('num_requests_running')})"
        waiting = f"sum({self._fresh('num_requests_waiting')})"
        if not service.metrics.replica_concurrency:
            # What was served stops growing under overload, so it is scaled up by the share that waits.
            backlog = f"(1 + {waiting} / clamp_min({running}, 1))"
            if requests := service.replica_requests_per_second:
                return f"sum({self._rate('request_success_total')}) * {backlog} / {requests}"
            if tokens := service.replica_tokens_per_second:
                read, written = self._rate("prompt_tokens_total"), self._rate("generation_tokens_total")
                return f"(sum({read}) + sum({written})) * {backlog} / {tokens}"
        return f"({running} + {waiting}) / {service.metrics.replica_concurrency or ASSUMED_CONCURRENCY}"

    def _fresh(self, gauge: str) -> str:
        return self._once(self._recent(gauge))

    def _recent(self, gauge: str) -> str:
        """The plain selector drops a replica that is gone at once, and the range drops a stale one."""
        series = f"vllm:{gauge}{self.selector}"
        return f"{series} and count_over_time({series}{self._window})"

    def _rate(self, counter: str) -> str:
        """Of each series before any sum, so that one replica's restart is seen as a reset."""
        return self._once(f"rate(vllm:{counter}{self.selector}{self._window})")

    def _once(self, query: str) -> str:
        """Its series, without the copies that a pair of servers makes, or a second scrape job of a target."""
        return _once_for_each_target(self._without_replicas(query), self._recorders)

    def _without_replicas(self, query: str) -> str:
        return f"max without ({', '.join(self.replica_labels)}) ({query})"

    def _recorded(self) -> str:
        if not self.service.metrics.query:
            return self._recent("num_requests_running")
        # `without` drops a metric's name, and two metrics must not then pass for copies.
        return f'label_replace({self.own_query()}, "gpuplan_metric", "$1", "__name__", "(.*)")'


def selector(labels: Mapping[str, str]) -> str:
    matches = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in labels.items())
    return "{" + ",".join(matches) + "}"


def _once_for_each_target(series: str, recorders: str) -> str:
    """PromQL for the series of one scrape of each target. The labels `recorders` tell scrapes apart."""
    labels = f"{_OF_A_TARGET}, {recorders}"
    kept = f"{_with_target(series)} unless on ({labels}) ({_second_scrapes(series, recorders)})"
    return f"max without ({TARGET}) ({kept})"


def _second_scrapes(series: str, recorders: str) -> str:
    """PromQL for all but one of each target's scrapes. `vector(1)` matches the series that have no target."""
    scrapes = f"count by ({_OF_A_TARGET}, {recorders}) ({_with_target(series)})"
    known = f"({scrapes} unless on ({TARGET}) vector(1))"
    return f"{known} unless topk by ({_OF_A_TARGET}) (1, {known})"


def _with_target(series: str) -> str:
    """A target is an instance or, where there is none, a pod. Every machine has a localhost."""
    by_pod = f'label_join({series}, "{TARGET}", "/", "namespace", "pod")'
    by_instance = f'label_replace({by_pod}, "{TARGET}", "$1", "instance", "(.+)")'
    return f'label_replace({by_instance}, "{TARGET}", "", "{TARGET}", ".*/|(localhost|127[.0-9]+)(:.*)?")'


@dataclass(frozen=True, slots=True)
class ServiceSignals:
    """One service's demand in GPUs, requests waiting at each replica, and seconds to a first token."""

    demand: float | None
    waiting: float | None
    first_token: float | None
    fault: str | None = None

    def saturation_reason(self, service: ServiceSettings, held: int | None) -> str | None:
        """Why it is saturated, in words that stay the same from one poll to the next."""
        limits = service.metrics
        if (self.waiting or 0) > limits.max_waiting:
            return f"more than {limits.max_waiting:g} requests wait at each replica"
        if (self.first_token or 0) > limits.max_first_token_seconds:
            return f"first tokens take over {limits.max_first_token_seconds:g} s"
        if held is not None and round(self.demand or 0, 6) > held:
            return "it wants more GPUs than it holds"
        return None


def signals_of(
    client: PrometheusClient, services: Sequence[VllmQueries], now: Instant
) -> list[ServiceSignals]:
    """Read every service's signals.

    One request for all, and one more for each query of the user's own, whose faults stay its own.
    """
    parts: dict[str, str] = {}
    for n, queries in enumerate(services):
        parts |= {f"waiting{n}": queries.waiting(), f"first{n}": queries.first_token()}
        if not queries.service.metrics.query:
            parts[f"demand{n}"] = queries.demand()
    # Each query's series carries its key in the label `part`.
    labelled = (f'label_replace({query}, "part", "{key}", "", "")' for key, query in parts.items())
    replies = client.at(" or ".join(labelled), now) if parts else []
    found = {series.labels["part"]: value for series in replies for value in series.values.values()}
    signals = []
    for n, queries in enumerate(services):
        demand, fault = found.get(f"demand{n}"), None
        if queries.service.metrics.query:
            try:
                demand = next((v for s in client.at(queries.demand(), now) for v in s.values.values()), None)
            except InputError as error:
                fault = str(error)
        known = demand if demand is not None and demand >= 0 else None
        signals.append(ServiceSignals(known, found.get(f"waiting{n}"), found.get(f"first{n}"), fault))
    return signals
