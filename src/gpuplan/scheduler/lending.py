"""Moving GPUs between services and jobs. A service gives GPUs up only to a job or service that needs them."""

from collections.abc import Collection, Sequence

from gpuplan.model.jobs import GpusByNode
from gpuplan.model.placement import find_block
from gpuplan.scheduler.cluster_state import ClusterState, whole_replicas
from gpuplan.scheduler.context import SchedulingContext
from gpuplan.scheduler.service_targets import ServiceTarget


class Lender:
    """Finds a job room in one pool, with GPUs that its services can spare if the free ones will not do.

    `recallable` loans are to jobs that may be stopped, so a service's `max_lent` does not limit them.
    """

    def __init__(
        self, cluster: ClusterState, pool: str, targets: Sequence[ServiceTarget], recallable: bool = False
    ) -> None:
        self._cluster, self._pool, self._targets, self._recallable = cluster, pool, targets, recallable

    def spare(self) -> int:
        """The GPUs that neither jobs nor the services' floors claim."""
        above_floor = sum(self._cluster.held(target.service) - self._kept(target) for target in self._targets)
        return self._cluster.free_in(self._pool) + above_floor

    def clear_block(self, gpus: int, gpus_per_node: int | None, barred: Collection[str]) -> GpusByNode | None:
        """A block that is now free, or None with nothing changed."""
        cluster = self._cluster
        nodes = [node for node in cluster.pools[self._pool] if node.name not in barred]
        if block := find_block(nodes, cluster.free, gpus, gpus_per_node):
            return block
        room = dict(cluster.free)
        for target in self._targets:
            movable = whole_replicas(target.service, cluster.swaps_left(target.service))
            for node, held in cluster.holdings.get(target.service.name, {}).items():
                room[node] += min(held, movable)
        block = find_block(nodes, room, gpus, gpus_per_node, lambda node: (-cluster.free[node], room[node]))
        return block if block and self._vacate(block) else None

    def drain(self, nodes: Collection[str]) -> None:
        """Move the services off these nodes, as far as their floors and swap budgets allow."""
        cluster = self._cluster
        for target in self._targets:
            service, floor = target.service, int(target.floor[0])
            cluster.shrink(service, cluster.must_keep(service, floor), among=nodes)
            there = sum(cluster.holdings.get(service.name, {}).get(node, 0) for node in nodes)
            if there and (held := cluster.held(service)) >= floor:
                if service.warmup_minutes:
                    # The old replicas go in a later cycle, once the new ones serve.
                    cluster.grow(service, min(floor + there, service.max_gpus), avoid=nodes)
                else:
                    cluster.grow(service, held + min(there, cluster.swaps_left(service) // 2), avoid=nodes)
                    cluster.shrink(service, held, among=nodes)

    def _kept(self, target: ServiceTarget) -> int:
        unlent = 0 if self._recallable else target.service.unlent_gpus
        return max(self._cluster.must_keep(target.service, int(target.floor[0])), unlent)

    def _vacate(self, block: GpusByNode) -> bool:
        cluster = self._cluster
        free, holdings = dict(cluster.free), {name: dict(held) for name, held in cluster.holdings.items()}
        unharmed = True
        for target in reversed(self._targets):
            service = target.service
            keep, budget = min(cluster.held(service), self._kept(target)), cluster.swaps_left(service)
            for node, gpus in block.items():
                missing = -whole_replicas(service, min(0, cluster.free[node] - gpus))
                if taken := min(missing, cluster.holdings.get(service.name, {}).get(node, 0)):
                    cluster.move(service, node, -taken)
                    budget -= taken
            if not service.warmup_minutes:  # A replica that moved would serve nothing for a while.
                cluster.grow(service, keep, avoid=block)
            unharmed &= budget >= 0 and cluster.held(service) >= keep
        if unharmed and all(cluster.free[node] >= gpus for node, gpus in block.items()):
            return True
        cluster.free, cluster.holdings = free, holdings
        return False


def restore_floors(
    context: SchedulingContext, cluster: ClusterState, reserved_nodes: Collection[str]
) -> None:
    """Before any job starts, in order of priority: from free GPUs, others' surplus, then reserved nodes."""
    for target in context.targets:
        service, floor = target.service, int(target.floor[0])
        cluster.shrink(service, service.max_gpus)
        cluster.grow(service, floor, avoid=reserved_nodes)
        for other in reversed(context.targets_in(service.pool)):
            while other is not target and cluster.can_grow(service, floor):
                held = cluster.held(other.service)
                kept = cluster.must_keep(other.service, int(other.floor[0]))
                cluster.shrink(other.service, max(held - other.service.replica_gpus, kept))
                cluster.grow(service, floor, avoid=reserved_nodes)
                if cluster.held(other.service) == held:
                    break
        cluster.grow(service, floor)


def leave_for_maintenance(context: SchedulingContext, cluster: ClusterState) -> None:
    """Move replicas off nodes that are about to close, if the pool has any that stay open."""
    leaving = cluster.admission.leaving
    for pool, nodes in cluster.pools.items() if leaving else ():
        if any(node.name not in leaving for node in nodes):
            Lender(cluster, pool, context.targets_in(pool)).drain(leaving)


def hand_over_idle(
    context: SchedulingContext, cluster: ClusterState, reserved_nodes: Collection[str]
) -> None:
    """Once a step, GPUs that no job took go to the services, as far as they could conceivably need them."""
    for target in context.targets:
        cluster.grow(target.service, target.headroom, avoid=cluster.admission.leaving.union(reserved_nodes))
