"""What a look at an outside system finds, before gpuplan plans anything."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class FoundNode:
    name: str
    gpus: int
    gpu_type: str | None = None
    cpus: float | None = None
    memory_gb: float | None = None


@dataclass(frozen=True, slots=True)
class FoundService:
    """A Deployment with GPUs, as `namespace/name`, and the nodes that its replicas are on."""

    deployment: str
    replica_gpus: int
    replicas: int
    nodes: Sequence[str] = ()
    model: str | None = None


@dataclass(frozen=True, slots=True)
class Discovery:
    """`owners` are accounts or namespaces."""

    nodes: Sequence[FoundNode]
    queues: Sequence[str] = ()
    owners: Sequence[str] = ()
    services: Sequence[FoundService] = ()


@dataclass(frozen=True, slots=True)
class Finding:
    """The outcome of one check. Any but "ok" says how to fix it."""

    level: Literal["ok", "warning", "error"]
    what: str
    fix: str = ""
