"""Which pool a real node is in, what share of a GPU its unit is, and which pools a job may use."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gpuplan.config.cluster import PoolSettings
from gpuplan.config.settings import Settings
from gpuplan.model.cluster import Node
from gpuplan.model.gpu_units import (
    SLURM_SHARING,
    WHOLE,
    GpuUnit,
    card_in,
    machine_of,
    name_with,
    unit_in,
    unit_of,
)
from gpuplan.model.jobs import JobSpec, ManagerName
from gpuplan.model.spot import NO_NODE_OFF_SPOT


class NodePools:
    """The pools of one manager, or with None of the whole cluster, and which of them each node is in.

    A node that is not configured, such as an autoscaler's, joins the pool of its GPU type. Slices for which
    no pool is configured make one of their own, named after their cards' pool, as `a100@1g.10gb` is.
    """

    def __init__(self, settings: Settings, manager: ManagerName | None) -> None:
        """Until a manager is configured, any pool may be that of an imported job."""
        every_pool = tuple(pool.name for pool in settings.cluster_pools())
        self.pools = settings.pools_of(manager) if manager and settings.managers else every_pool
        self._described = {name: settings.pool(name) for name in self.pools}
        self._units = {name: pool.unit for name, pool in self._described.items()}
        self._serving = {service.pool for service in settings.services}
        self._listed: dict[str, list[Node]] = {}
        self._by_type = defaultdict[str, list[PoolSettings]](list)
        for node in (node for node in settings.cluster_nodes() if node.pool in self._described):
            self._listed.setdefault(machine_of(node.name), []).append(node)
            if "@" in node.name and self._units[node.pool] == WHOLE:
                self._units[node.pool] = unit_of(node.name)
        for pool in filter(lambda pool: pool.gpu_type, self._described.values()):
            self._by_type[(pool.gpu_type or "").casefold()].append(pool)

    def node(
        self,
        machine: str,
        gpus: int,
        gpu_type: str | None,
        unit: GpuUnit | None = None,
        *,
        is_alone: bool = True,
        is_spot: bool = False,
    ) -> Node | None:
        """The node for one unit of a machine, or None if it belongs to no pool.

        Unless the `unit` is given, it is the one that the type names. `is_alone` if no other is on offer.
        """
        unit, listed = unit or unit_in(gpu_type), self._listed.get(machine, [])
        known = next((node for node in listed if self._units[node.pool].is_like(unit)), None)
        if not known and is_alone and len(listed) == 1 and self._stands_for(listed[0].pool, unit):
            known = listed[0]
        if known:
            is_told = unit.sharing == "shared" and not self._described[known.pool].gpu_share
            return Node(name_with(machine, unit) if is_told else known.name, gpus, known.pool, known.island)
        # A service names its pool, so its nodes stay there.
        stays = is_alone and len(listed) == 1 and listed[0].pool in self._serving
        pool = listed[0].pool if stays else self._pool_for(unit, gpu_type, listed, is_spot)
        island = listed[0].island if listed else ""
        return Node(name_with(machine, unit), gpus, pool, island) if pool else None

    def name_of(self, machine: str, gpu_type: str | None, unit: GpuUnit | None = None) -> str:
        """The name of that node, even if it belongs to no pool."""
        node = self.node(machine, 0, gpu_type, unit)
        return node.name if node else name_with(machine, unit or unit_in(gpu_type))

    def pools_of(
        self, machines: Iterable[str], gpu_type: str | None = None, unit: GpuUnit | None = None
    ) -> tuple[str, ...]:
        nodes = (self.node(machine, 0, gpu_type, unit) for machine in machines)
        return tuple(dict.fromkeys(node.pool for node in nodes if node))

    def pools_for(self, machines: Sequence[str], gpu_type: str | None, unit: GpuUnit) -> tuple[str, ...]:
        """The pools of a past job. With no node on record for its slices, the pool's name keeps the unit."""
        pools = self.pools_of(machines or [""], gpu_type, unit)
        return pools if pools or machines or unit == WHOLE else (name_with("", unit),)

    def unit(self, pool: str) -> GpuUnit:
        return self._units.get(pool) or unit_of(pool)

    def share(self, pool: str, node: str = "") -> float:
        """The part of a GPU that one unit of a pool is. Unless that is configured, a node's name tells."""
        stated = self._described[pool].gpu_share if pool in self._described else None
        own = unit_of(node) if unit_of(node) != WHOLE else self.unit(pool)
        return stated or own.share or self.unit(pool).share or 1.0

    def is_spot(self, pool: str, is_labelled: bool = False) -> bool:
        """What is configured goes before a node's labels."""
        described = self._described.get(pool) or self._described.get(pool.rpartition("@")[0])
        return is_labelled if described is None or described.spot is None else described.spot

    def _stands_for(self, pool: str, unit: GpuUnit) -> bool:
        """Whether a machine that is listed in this pool alone is in it, although its unit seems another."""
        own = self._units[pool]
        if unit.sharing in SLURM_SHARING or own.sharing in SLURM_SHARING:
            return False
        is_stated = own.profile in ("", unit.profile) and self._described[pool].gpu_share is not None
        return unit == WHOLE or is_stated

    def _pool_for(self, unit: GpuUnit, gpu_type: str | None, listed: list[Node], is_spot: bool) -> str | None:
        def nearest(pools: Iterable[PoolSettings]) -> str | None:
            alike = [pool for pool in pools if self._units[pool.name].is_like(unit)]
            return min(alike, key=lambda pool: bool(pool.spot) != is_spot).name if alike else None

        typed = nearest(self._by_type.get((gpu_type or "").casefold(), ()))
        if typed or unit == WHOLE:
            return typed
        host = next((node.pool for node in listed if self._units[node.pool] == WHOLE), None)
        card = card_in(gpu_type) or (card_in(self._described[host].gpu_type) if host else "")
        alike = [pool for pool in self._described.values() if _may_be_one_card(card, card_in(pool.gpu_type))]
        if (own := nearest(alike)) or unit.sharing in SLURM_SHARING:
            return own
        of_cards = (pool.name for pool in alike if card and pool.gpu_type and self._units[pool.name] == WHOLE)
        host = host or next(of_cards, None) or (listed[0].pool if listed else None)
        return name_with(host, unit) if host else None


def _may_be_one_card(name: str, other: str) -> bool:
    """`a100` and `nvidia-a100-sxm4-40gb` may be."""
    words, others = (set(re.findall(r"[a-z0-9]+", text)) - {"nvidia"} for text in (name, other))
    return words <= others or others <= words


def with_manager_pools(job: JobSpec, settings: Settings) -> JobSpec:
    """A simulated job, kept to the pools that it may use.

    Nothing is lent across managers. With two, a job that names no pool or manager is Slurm's. A job that
    cannot be stopped stays off spot pools.
    """
    if not job.pools and any(pool.manager for pool in settings.pools):
        job = replace(job, pools=settings.pools_of(job.manager or "slurm"))
    spot = {pool.name for pool in settings.pools if pool.spot}
    if not spot or not job.managed or settings.may_stop(job):
        return job
    named = job.pools or [pool.name for pool in settings.cluster_pools()]
    firm = tuple(pool for pool in named if pool not in spot)
    return replace(job, pools=firm) if firm else replace(job, nodes=(NO_NODE_OFF_SPOT,))
