"""Which pool a real node is in, and which pools a job of each manager may use."""

from collections.abc import Iterable
from dataclasses import replace

from gpuplan.config.settings import Settings
from gpuplan.model.cluster import Node
from gpuplan.model.jobs import JobSpec, ManagerName


class NodePools:
    """The pools of one manager, and which of them each node is in.

    A node that is not configured, such as an autoscaler's, joins the pool of its GPU type.
    """

    def __init__(self, settings: Settings, manager: ManagerName) -> None:
        """Until a manager is configured, any pool may be that of an imported job."""
        every_pool = tuple(pool.name for pool in settings.cluster_pools())
        self.pools = settings.pools_of(manager) if settings.managers else every_pool
        self._named = {node.name: node for node in settings.cluster_nodes() if node.pool in self.pools}
        described = map(settings.pool, reversed(self.pools))
        self._by_type = {pool.gpu_type.casefold(): pool.name for pool in described if pool.gpu_type}

    def node(self, name: str, gpus: int, gpu_type: str | None) -> Node | None:
        """None if it belongs to no pool."""
        if known := self._named.get(name):
            return Node(name, gpus, known.pool, known.island)
        pool = self._by_type.get((gpu_type or "").casefold())
        return Node(name, gpus, pool) if pool else None

    def pools_of(self, nodes: Iterable[str], gpu_type: str | None = None) -> tuple[str, ...]:
        return tuple(dict.fromkeys(node.pool for name in nodes if (node := self.node(name, 0, gpu_type))))


def with_manager_pools(job: JobSpec, settings: Settings) -> JobSpec:
    """Nothing is lent across managers. With two, a job that names no pool or manager is Slurm's."""
    if job.pools or not any(pool.manager for pool in settings.pools):
        return job
    pools = settings.pools_of(job.manager or "slurm")
    return replace(job, pools=pools) if pools else job
