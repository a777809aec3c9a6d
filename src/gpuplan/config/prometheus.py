"""How Prometheus is reached, and what it is asked."""

from gpuplan.config.documents import Section


class PrometheusSettings(Section):
    url: str


class ServiceMetrics(Section):
    """`model` is the service's name in vLLM's metrics, if not its own."""

    model: str | None = None
