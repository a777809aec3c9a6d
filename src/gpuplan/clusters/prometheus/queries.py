"""What is asked about a service that vLLM serves."""

import json
from collections.abc import Mapping

from gpuplan.config.services import ServiceSettings

ASSUMED_CONCURRENCY = 32


class Queries:
    """Each gives one series, or none where the metrics are missing or older than the window."""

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


def together(queries: Mapping[str, str]) -> str:
    """One query for them all. Each one's series carries its key in the label `part`."""
    return " or ".join(f'label_replace({query}, "part", "{key}", "", "")' for key, query in queries.items())
