"""The entries of a problem file's lists. Each has the fields of its namesake in the domain."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from gpuplan.config.documents import Section
from gpuplan.domain.cluster import DEFAULT_POOL, NodeState
from gpuplan.domain.workloads import DEFAULT_SPEEDUP, JobKind

Name = Annotated[str, Field(min_length=1, max_length=256)]
Label = Annotated[str, Field(max_length=256)]
Count = Annotated[int, Field(ge=0, le=1_000_000)]
Size = Annotated[int, Field(ge=1, le=1_000_000)]
Weight = Annotated[float, Field(ge=0, le=1e6)]
Amount = Annotated[float, Field(ge=0, le=1e12)]
Duration = Annotated[float, Field(ge=1e-6, le=1e9)]


class PoolEntry(Section):
    name: Name
    speed: Annotated[float, Field(ge=0.001, le=1000)] = 1.0
    gpu_memory_gb: Weight | None = None
    price: Weight = 0.0


class TeamEntry(Section):
    name: Name
    quota: Count | None = None
    borrow: Count = 0
    share: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0
    used: Amount = 0.0

    @model_validator(mode="after")
    def _borrows_above_a_quota(self) -> Self:
        if self.borrow and self.quota is None:
            raise ValueError("borrow counts GPUs above a quota; add a quota, or remove borrow")
        return self


class WindowEntry(Section):
    name: Name
    start_step: Count
    end_step: Count
    nodes: Annotated[tuple[Name, ...], Field(min_length=1)]

    @model_validator(mode="after")
    def _lasts(self) -> Self:
        if self.end_step <= self.start_step:
            raise ValueError(
                f"end_step ({self.end_step}) is not after start_step ({self.start_step}); raise it"
            )
        return self


class NodeEntry(Section):
    name: Name
    gpus: Size
    pool: Name = DEFAULT_POOL
    island: Label = ""
    cpus: Weight | None = None
    memory_gb: Weight | None = None
    state: NodeState = "up"


class ServiceEntry(Section):
    name: Name
    priority: Weight = 1.0
    min_gpus: Count
    max_gpus: Count
    swap_cap: Count
    holding: tuple[str, ...] = ()
    demand: tuple[Weight, ...]
    pool: Name = DEFAULT_POOL
    replica_gpus: Size = 1

    @model_validator(mode="after")
    def _has_a_band(self) -> Self:
        if self.min_gpus > self.max_gpus:
            raise ValueError(f"min_gpus ({self.min_gpus}) is above max_gpus ({self.max_gpus}); lower it")
        if 0 < self.max_gpus < self.replica_gpus:
            raise ValueError(
                f"replica_gpus ({self.replica_gpus}) is above max_gpus ({self.max_gpus}); lower it"
            )
        return self


class JobEntry(Section):
    id: Name
    kind: JobKind | None = None
    priority: Weight = 1.0
    gpus: Size
    hours: Duration
    max_gpus: Size | None = None
    speedup: Annotated[float, Field(ge=0.1, le=10)] = DEFAULT_SPEEDUP
    release_step: Count = 0
    holding: tuple[str, ...] = ()
    pools: tuple[Name, ...] = ()
    nodes: tuple[Name, ...] = ()
    gpus_per_node: Size | None = None
    team: Label = ""
    gpu_memory_gb: Weight = 0.0
    cpus: Weight = 0.0
    memory_gb: Weight = 0.0
    deadline_step: Count | None = None
    after: tuple[Name, ...] = ()
    checkpointable: bool = False
    lost_hours: Weight = 0.5

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.max_gpus is not None and self.max_gpus < self.gpus:
            raise ValueError(f"max_gpus ({self.max_gpus}) is below gpus ({self.gpus}); raise or remove it")
        if self.holding and self.release_step:
            raise ValueError("a job with a holding is already running; remove its release_step")
        if self.gpus_per_node and self.gpus % self.gpus_per_node:
            raise ValueError(f"gpus_per_node ({self.gpus_per_node}) must divide gpus ({self.gpus})")
        return self
