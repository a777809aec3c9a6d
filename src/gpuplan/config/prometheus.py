"""How Prometheus is reached, and what it is asked."""

from typing import Annotated, Self

from pydantic import Field, PositiveFloat, model_validator

from gpuplan.config.documents import Section
from gpuplan.config.operation import split_url

EXAMPLE = "http://prometheus.example.org:9090"
Labels = dict[Annotated[str, Field(pattern=r"^[a-zA-Z_][a-zA-Z0-9_]*$")], str]


class PrometheusSettings(Section):
    """Rates are taken over `window_seconds`, and a sample older than that is stale."""

    url: str
    token_env: Annotated[str, Field(min_length=1)] | None = None
    window_seconds: int = Field(default=180, ge=2, le=3600)
    dcgm_labels: Labels = Field(default_factory=dict)

    # The error of a field's own validator would quote the address, and any password in it.
    @model_validator(mode="after")
    def _a_web_address_without_a_login(self) -> Self:
        parts = split_url(self.url, ("http", "https"), EXAMPLE)
        if "@" in parts.netloc:
            raise ValueError("url holds a login; take it out, and name a token's variable in token_env")
        if not parts.hostname or parts.query or parts.fragment:
            raise ValueError(f"url is not understood; write it like {EXAMPLE}")
        return self

    def __hash__(self) -> int:
        return hash(self.url)


class ServiceMetrics(Section):
    """`model` is the service's name in vLLM's metrics, if not its own. A `query` gives its demand in GPUs."""

    model: str | None = None
    labels: Labels = Field(default_factory=dict)
    query: Annotated[str, Field(min_length=1)] | None = None
    replica_concurrency: PositiveFloat | None = None
    max_waiting: float = Field(default=4, ge=0)
    max_first_token_seconds: PositiveFloat = 5

    def __hash__(self) -> int:
        """The cycle caches by service, and `labels` cannot be hashed."""
        return hash((self.model, self.query))
