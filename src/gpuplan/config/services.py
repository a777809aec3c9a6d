"""How a real-time inference service is configured."""

from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, Field, PositiveFloat, PositiveInt, model_validator

from gpuplan.config.connections import Labels
from gpuplan.config.documents import Schema
from gpuplan.config.values import Country, Name, Share, Zone
from gpuplan.model.cluster import DEFAULT_POOL

ServiceKind = Literal["Deployment", "StatefulSet", "LeaderWorkerSet", "InferenceService"]


class ServiceMetrics(Schema):
    """Where Prometheus has a service's demand.

    `model` is the service's name in vLLM's metrics, if not its own. A `query` gives its demand in GPUs.
    """

    model: str | None = None
    labels: Labels = Field(default_factory=dict)
    query: Annotated[str, Field(min_length=1)] | None = None
    replica_concurrency: PositiveFloat | None = None
    max_waiting: float = Field(default=4, ge=0)
    max_first_token_seconds: PositiveFloat = 5

    def __hash__(self) -> int:
        """The cycle caches by service, and `labels` cannot be hashed."""
        return hash((self.model, self.query))


class EventSettings(Schema):
    """An announced change in demand: the usual demand times `factor`, plus `gpus`."""

    name: str = ""
    start: AwareDatetime
    end: AwareDatetime
    factor: PositiveFloat = 1
    gpus: float = Field(default=0, ge=0)

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if self.end <= self.start:
            raise ValueError("end must be after start")
        if self.factor == 1 and not self.gpus:
            raise ValueError("changes nothing; give a factor, such as 2, or a number of extra gpus")
        return self


class ServiceSettings(Schema):
    """A real-time inference service: the band of GPUs that it may hold, and how well it must be served."""

    name: Name
    team: Name | None = None
    priority: PositiveFloat = 1
    min_gpus: int = Field(default=0, ge=0)
    max_gpus: PositiveInt
    swap_cap: PositiveInt
    pool: Name = DEFAULT_POOL
    replica_gpus: PositiveInt = 1
    warmup_minutes: float = Field(default=0, ge=0, le=240)
    served: Share = 0.995
    max_lent: Share = 1
    time_zone: Zone = "UTC"
    holidays: Country | None = None
    events: tuple[EventSettings, ...] = ()
    kind: ServiceKind = "Deployment"
    deployment: Annotated[str, Field(pattern=r"^[a-z0-9-]+/[a-z0-9.-]+$")] | None = None
    apply: bool = False
    metrics: ServiceMetrics = ServiceMetrics()
    replica_requests_per_second: PositiveFloat | None = None
    replica_tokens_per_second: PositiveFloat | None = None

    @property
    def has_ordinals(self) -> bool:
        """Whether its replicas are numbered, so that only the highest can be removed."""
        return self.kind in ("StatefulSet", "LeaderWorkerSet")

    @property
    def unlent_gpus(self) -> int:
        """The GPUs that are never lent to jobs that cannot be stopped. They make whole replicas."""
        replicas_lent = int(self.max_gpus // self.replica_gpus * self.max_lent + 1e-9)
        return self.max_gpus - replicas_lent * self.replica_gpus

    @model_validator(mode="after")
    def _band_holds_whole_replicas(self) -> Self:
        if self.min_gpus > self.max_gpus:
            raise ValueError(f"min_gpus ({self.min_gpus}) is above max_gpus ({self.max_gpus}); lower it")
        for field in ("min_gpus", "max_gpus", "swap_cap"):
            if getattr(self, field) % self.replica_gpus:
                raise ValueError(f"{field} must be a multiple of replica_gpus ({self.replica_gpus})")
        return self
