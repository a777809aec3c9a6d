"""The hardware: nodes, grouped into pools of one GPU type."""

from collections.abc import Iterable
from dataclasses import dataclass

DEFAULT_POOL = "default"


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    gpus: int
    pool: str = DEFAULT_POOL

    def gpu_names(self) -> list[str]:
        return [f"{self.name}/{index}" for index in range(self.gpus)]


def by_pool(nodes: Iterable[Node]) -> dict[str, list[Node]]:
    pools: dict[str, list[Node]] = {}
    for node in nodes:
        pools.setdefault(node.pool, []).append(node)
    return pools


def node_of(gpu: str) -> str:
    return gpu.rpartition("/")[0]
