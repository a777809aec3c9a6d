"""How a real-time inference service is configured."""

from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, Field, PositiveFloat, PositiveInt, model_validator

from gpuplan.config.connections import Labels
from gpuplan.config.documents import Schema
from gpuplan.config.values import Country, Name, Share, Zone
from gpuplan.model.cluster import DEFAULT_POOL

ServiceKind = Literal["Deployment", "StatefulSet", "LeaderWorkerSet", "InferenceService"]


class ServiceMetrics(Schema):
    """How Prometheus is asked for a service's demand. The defaults are for vLLM.

    Demand comes from the first of these that is given: `query`, `replica_concurrency`, the service's
    `replica_requests_per_second`, and its `replica_tokens_per_second`. With none, gpuplan guesses that a
    replica serves 32 requests at once. Changing these keys does not change the samples already stored.
    """

    model: str | None = None
    """The service's `model_name` in vLLM's metrics, if that is not its own name."""
    labels: Labels = Field(default_factory=dict)
    """More labels to match, such as `{namespace: serving}` if two services have one model."""
    query: Annotated[str, Field(min_length=1)] | None = None
    """Your own PromQL for the demand, in GPUs. Its series are summed."""
    replica_concurrency: PositiveFloat | None = None
    """The requests that one replica serves well at once. Measure it with a load test."""
    max_waiting: float = Field(default=4, ge=0)
    """The service counts as saturated when more requests than this wait, as a mean over its replicas. A
    saturated service lends nothing, and takes GPUs back.
    """
    max_first_token_seconds: PositiveFloat = 5
    """It also counts as saturated when the 90th percentile of the time to a first token is above this."""

    def __hash__(self) -> int:
        """The cycle caches by service, and `labels` cannot be hashed."""
        return hash((self.model, self.query))


class EventSettings(Schema):
    """An announced change in demand, such as a launch. Give a `factor`, extra `gpus`, or both.

    The service expects its usual demand times `factor`, plus `gpus`. The forecasts do not learn from the
    event's hours.
    """

    name: str = ""
    """What the event is called."""
    start: AwareDatetime
    """When it begins."""
    end: AwareDatetime
    """When it ends."""
    factor: PositiveFloat = 1
    """The usual demand is multiplied by this."""
    gpus: float = Field(default=0, ge=0)
    """The GPUs of demand that are added."""

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if self.end <= self.start:
            raise ValueError("end must be after start")
        if self.factor == 1 and not self.gpus:
            raise ValueError("changes nothing; give a factor, such as 2, or a number of extra gpus")
        return self


class ServiceSettings(Schema):
    """A real-time inference service. Jobs borrow the GPUs that it does not need.

    On a real cluster, a service must be in a Kubernetes pool, since Slurm has nothing to scale.
    """

    name: Name
    """The service's name, as in the `service` column of its demand table."""
    team: Name | None = None
    """The team that pays for it in the usage report. By default it is the team of its namespace."""
    priority: PositiveFloat = 1
    """When services compete for GPUs, the one with the higher priority gets them first. It does not decide
    how much is lent to jobs; `served` does.
    """
    min_gpus: int = Field(default=0, ge=0)
    """The fewest GPUs that it holds, unless nodes fail. To fix its size, make this equal to `max_gpus`. A
    service with no replica reports no demand, so on a real cluster keep at least one, or query a gateway.
    """
    max_gpus: PositiveInt
    """The most GPUs that it holds, which is its peak. `gpuplan release` returns it to this size."""
    swap_cap: PositiveInt
    """The most GPUs that it may gain and give up, added together, in one step. With 4, growing from 4 GPUs to
    12 takes two steps. It must be at least one replica.
    """
    pool: Name = DEFAULT_POOL
    """The pool that it runs in."""
    replica_gpus: PositiveInt = 1
    """The GPUs in one replica. Only a LeaderWorkerSet may spread a replica over several nodes. `min_gpus`,
    `max_gpus` and `swap_cap` must be multiples of it.
    """
    warmup_minutes: float = Field(default=0, ge=0, le=240)
    """How long a new replica serves nothing."""
    served: Share = 0.995
    """The share of its demand to serve, such as `99.9%`. Less is lent when it falls short of this. It is an
    average that gpuplan steers at and does not guarantee, so raise it for a service that cannot bear a few
    bad minutes. Demand above `max_gpus` does not count.
    """
    max_lent: Share = 1
    """The largest share of `max_gpus` that jobs which cannot be stopped may ever borrow. This is a hard
    limit, whatever is forecast. Checkpointable jobs may borrow beyond it.
    """
    time_zone: Zone = "UTC"
    """The zone whose days and weeks its demand follows, such as `Europe/Berlin`."""
    holidays: Country | None = None
    """The country or region whose public holidays its demand follows, such as `DE` or `US-CA`."""
    events: tuple[EventSettings, ...] = ()
    """Changes in demand that are known ahead."""
    kind: ServiceKind = "Deployment"
    """The kind of its Kubernetes object. New in version 2."""
    deployment: Annotated[str, Field(pattern=r"^[a-z0-9-]+/[a-z0-9.-]+$")] | None = None
    """Its Kubernetes object, as `namespace/name`, whatever the `kind`. A real cluster needs it."""
    apply: bool = False
    """Whether gpuplan scales it. With `false` the service is in shadow mode, where gpuplan only records what
    it would do.
    """
    metrics: ServiceMetrics = ServiceMetrics()
    """How Prometheus is asked for its demand."""
    replica_requests_per_second: PositiveFloat | None = None
    """The requests that one replica serves in a second. It turns demand that is given in requests into GPUs.
    Imported rates are stored as they are, so correcting it also corrects them.
    """
    replica_tokens_per_second: PositiveFloat | None = None
    """The prompt and generated tokens that one replica serves in a second. It does the same for demand that
    is given in tokens.
    """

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
