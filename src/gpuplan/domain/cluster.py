"""The hardware: nodes, grouped into pools of one GPU type."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

DEFAULT_POOL = "default"

# Work stays on a drained node, but none is added. A failed node holds nothing.
NodeState: TypeAlias = Literal["up", "drained", "failed"]


@dataclass(frozen=True, slots=True)
class Pool:
    """Jobs run `speed` times as fast here as their hours say. `price` is for one GPU-hour."""

    name: str
    speed: float = 1.0
    gpu_memory_gb: float | None = None
    price: float = 0.0

    def has_memory(self, gpu_memory_gb: float) -> bool:
        return self.gpu_memory_gb is None or gpu_memory_gb <= self.gpu_memory_gb


@dataclass(frozen=True, slots=True)
class Node:
    """A job's nodes share one `island` of fabric. `cpus` and `memory_gb` are for jobs; None is no limit."""

    name: str
    gpus: int
    pool: str = DEFAULT_POOL
    island: str = ""
    cpus: float | None = None
    memory_gb: float | None = None
    state: NodeState = "up"

    def gpu_names(self) -> list[str]:
        return [f"{self.name}/{index}" for index in range(self.gpus)]


def by_pool(nodes: Iterable[Node]) -> dict[str, list[Node]]:
    pools: dict[str, list[Node]] = {}
    for node in nodes:
        pools.setdefault(node.pool, []).append(node)
    return pools


def nodes_by_gpu(nodes: Iterable[Node]) -> dict[str, Node]:
    return {gpu: node for node in nodes for gpu in node.gpu_names()}


def node_of(gpu: str) -> str:
    return gpu.rpartition("/")[0]
