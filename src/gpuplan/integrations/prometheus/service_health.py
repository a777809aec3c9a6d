"""Asking vLLM's metrics what each service wants, and whether it is saturated."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpuplan.config.services import ServiceSettings
from gpuplan.integrations.prometheus.client import PrometheusClient
from gpuplan.model.errors import InputError
from gpuplan.model.snapshot import ServiceUsage
from gpuplan.model.units import Instant

ASSUMED_CONCURRENCY = 32


class VllmQueries:
    """The PromQL queries about one service.

    Each gives one series, or none where the metrics are missing or older than the window.
    """

    def __init__(self, service: ServiceSettings, window_seconds: int) -> None:
        self.service, self._window = service, f"[{window_seconds}s]"
        self.selector = selector(
            {"model_name": service.metrics.model or service.name, **service.metrics.labels}
        )

    def demand(self) -> str:
        """In GPUs."""
        service = self.service
        if service.metrics.query:
            return f"sum({service.metrics.query}\n)"  # Its last line may be a comment.
        return f"({self._replicas_wanted()}) * {service.replica_gpus}"

    def serving(self) -> str:
        """The GPUs of the replicas that report, which they do once their model is loaded."""
        replicas = f"count without (engine) ({self._fresh('num_requests_running')})"
        return f"count({replicas}) * {self.service.replica_gpus}"

    def waiting(self) -> str:
        return f"avg({self._fresh('num_requests_waiting')})"

    def first_token(self) -> str:
        return f"histogram_quantile(0.9, sum by (le) ({self._rate('time_to_first_token_seconds_bucket')}))"

    def _replicas_wanted(self) -> str:
        service = self.service
        running, waiting = (
            f"sum({self._fresh(f'num_requests_{state}')})" for state in ("running", "waiting")
        )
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
        """The plain selector drops a replica that is gone at once, and the range drops a stale one."""
        series = f"vllm:{gauge}{self.selector}"
        return f"{series} and count_over_time({series}{self._window})"

    def _rate(self, counter: str) -> str:
        """Of each series before any sum, so that one replica's restart is seen as a reset."""
        return f"rate(vllm:{counter}{self.selector}{self._window})"


def selector(labels: Mapping[str, str]) -> str:
    matches = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in labels.items())
    return "{" + ",".join(matches) + "}"


def _together(queries: Mapping[str, str]) -> str:
    """One query for them all. Each one's series carries its key in the label `part`."""
    return " or ".join(f'label_replace({query}, "part", "{key}", "", "")' for key, query in queries.items())


@dataclass(frozen=True, slots=True)
class ServiceHealth:
    """How all the services are doing right now.

    The demand of a service in `metrics_stale` is missing or stale, so it must lend nothing more.
    """

    saturated: frozenset[str] = frozenset()
    readings: Mapping[str, ServiceUsage] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    metrics_stale: frozenset[str] = frozenset()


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
    replies = client.at(_together(parts), now) if parts else []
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
