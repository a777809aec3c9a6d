"""How the cluster's nodes, and the pools that they form, are configured."""

from pydantic import Field, PositiveFloat

from gpuplan.config.documents import Section
from gpuplan.config.services import Name
from gpuplan.domain.cluster import DEFAULT_POOL, Node


class NodeGroup(Section):
    """`count` identical nodes, named `name-0`, `name-1`, ..."""

    name: Name
    count: int = Field(default=1, ge=1, le=10_000)
    gpus: int = Field(ge=1, le=1024)
    pool: Name = DEFAULT_POOL
    island: str = ""
    cpus: PositiveFloat | None = None
    memory_gb: PositiveFloat | None = None

    def nodes(self) -> list[Node]:
        names = (f"{self.name}-{index}" for index in range(self.count))
        return [Node(name, self.gpus, self.pool, self.island, self.cpus, self.memory_gb) for name in names]


class PoolSettings(Section):
    """What is known of a pool's GPUs. `price` is for one GPU-hour."""

    name: Name = DEFAULT_POOL
    gpu_type: Name | None = None
    gpu_memory_gb: PositiveFloat | None = None
    speed: float = Field(default=1, ge=0.01, le=100)
    price: float | None = Field(default=None, ge=0, le=1e6)
