"""Moving GPUs between services and jobs. A service gives GPUs up only to a job or service that needs them."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

from gpuplan.model.jobs import GpusByNode, JobSpec
from gpuplan.model.snapshot import PendingPod, Reason
from gpuplan.model.wording import gpu_count
from gpuplan.scheduler.cluster_state import ClusterState, whole_replicas
from gpuplan.scheduler.contention import left_by
from gpuplan.scheduler.packing import best_block
from gpuplan.scheduler.service_targets import ServiceTarget
from gpuplan.scheduler.state import Reservation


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

    def room(self, depth: int | None = None) -> dict[str, int]:
        """Each node's free GPUs, with those that its services have the swaps to leave.

        A service whose replicas go in a fixed order gives up the first `depth` of them at most.
        """
        room = dict(self._cluster.free)
        for target in self._targets:
            if (going := self._spare_replicas(target)) is not None:
                for node, gpus in (each for replica in going[:depth] for each in replica.items()):
                    room[node] += gpus
                continue
            movable = whole_replicas(target.service, self._cluster.swaps_left(target.service))
            for node, held in self._cluster.holdings.get(target.service.name, {}).items():
                room[node] += min(held, movable)
        return room

    def clear_block(self, job: JobSpec, gpus: int, barred: Collection[str]) -> GpusByNode | None:
        """A block that is now free, or None with nothing changed."""
        cluster = self._cluster
        nodes = [node for node in cluster.pools[self._pool] if node.name not in barred]
        if rivals := cluster.contention.rivals_of_job(job):
            nodes = [node for node in nodes if not cluster.is_contested(node.name, rivals)]
        best = partial(
            best_block, free=cluster.free, occupancy=cluster.admission.occupancy, spot=cluster.spot
        )
        if block := best(job, gpus, nodes, cluster.free):
            return block
        if not self._targets:
            return None
        if rivals:
            shares = ((node, min(job.gpus_per_node or gpus, node.gpus)) for node in nodes)
            nodes = [node for node, share in shares if left_by(rivals, node.name, share) == share]
        deepest = max(len(self._spare_replicas(target) or ()) for target in self._targets)
        for room in map(self.room, range(1, max(deepest, 1) + 1)):
            block = best(job, gpus, nodes, room)
            if block and self._vacate(block, rivals):
                return block
        return None

    def drain(self, nodes: Collection[str]) -> None:
        """Move the services off these nodes, as far as their floors and swap budgets allow."""
        cluster = self._cluster
        for target in self._targets:
            service, floor = target.service, int(target.floor[0])
            cluster.shrink(service, cluster.must_keep(service, floor), among=nodes)
            there = sum(cluster.holdings.get(service.name, {}).get(node, 0) for node in nodes)
            if there and (held := cluster.held(service)) >= floor and not cluster.is_restricted(service):
                if service.warmup_minutes:
                    # The old replicas go in a later cycle, once the new ones serve.
                    cluster.grow(service, min(floor + there, service.max_gpus), avoid=nodes)
                else:
                    cluster.grow(service, held + min(there, cluster.swaps_left(service) // 2), avoid=nodes)
                    cluster.shrink(service, held, among=nodes)

    def _kept(self, target: ServiceTarget) -> int:
        return kept_gpus(self._cluster, target, self._recallable)

    def _spare_replicas(self, target: ServiceTarget) -> list[GpusByNode] | None:
        """None for a service that can lose any replica."""
        if not self._cluster.is_restricted(target.service):
            return None
        return self._cluster.spare_replicas(target.service, self._kept(target))

    def _vacate(self, block: GpusByNode, rivals: Sequence[PendingPod]) -> bool:
        cluster = self._cluster
        free, holdings = dict(cluster.free), {name: dict(held) for name, held in cluster.holdings.items()}
        reasons, unharmed = dict(cluster.scaled_because), True
        for target in reversed(self._targets):
            service = target.service
            if (going := self._spare_replicas(target)) is not None:
                while any(cluster.free[node] < block[node] for r in going for node in r.keys() & block):
                    cluster.remove(service, going.pop(0))
                continue
            keep, budget = min(cluster.held(service), self._kept(target)), cluster.swaps_left(service)
            for node, gpus in block.items():
                missing = -whole_replicas(service, min(0, cluster.free[node] - gpus))
                if taken := min(missing, cluster.holdings.get(service.name, {}).get(node, 0)):
                    cluster.move(service, node, -taken)
                    budget -= taken
            if not service.warmup_minutes:  # A replica that moved would serve nothing for a while.
                cluster.grow(service, keep, avoid=block)
            unharmed &= budget >= 0 and cluster.held(service) >= keep
        unharmed &= not (rivals and any(cluster.is_contested(node, rivals) for node in block))
        if unharmed and all(cluster.free[node] >= gpus for node, gpus in block.items()):
            return True
        cluster.free, cluster.holdings, cluster.scaled_because = free, holdings, reasons
        return False


def kept_gpus(cluster: ClusterState, target: ServiceTarget, recallable: bool) -> int:
    """What a service does not lend. `max_lent` binds only loans that cannot be recalled."""
    unlent = 0 if recallable else target.service.unlent_gpus
    return max(cluster.must_keep(target.service, int(target.floor[0])), unlent)


def restore_floors(
    targets: Sequence[ServiceTarget], cluster: ClusterState, reserved: Mapping[str, Reservation]
) -> None:
    """Before any job starts, in order of priority: from free GPUs, others' surplus, then reserved nodes."""
    floors = {target.service.name: int(target.floor[0]) for target in targets}
    for target in targets:
        service = target.service
        if not floors[service.name] <= cluster.held(service) <= service.max_gpus:
            with cluster.because(floor_reason(target)):
                cluster.shrink(service, service.max_gpus)
                scale_up(cluster, target, targets, floors, reserved)
                cluster.grow(service, floors[service.name])


def floor_reason(target: ServiceTarget) -> Reason:
    service = target.service
    if target.warning:
        return Reason(
            "heuristic", f"Service {service.name} needs {gpu_count(target.floor[0])}. {target.warning}"
        )
    return Reason(
        "heuristic", f"Service {service.name} needs {gpu_count(target.floor[0])} for its forecast demand."
    )


def scale_up(
    cluster: ClusterState,
    target: ServiceTarget,
    targets: Sequence[ServiceTarget],
    wanted: Mapping[str, int],
    reserved: Mapping[str, Reservation],
) -> None:
    """Bring a service to its `wanted` GPUs, from free ones and then from what others hold above theirs."""
    service, avoid = target.service, _nodes_of(reserved)
    gpus = min(wanted.get(service.name, 0), service.max_gpus)
    cluster.grow(service, gpus, avoid)
    contested = {node for pod in cluster.contention.rivals_of_service(service.name) for node in pod.nodes}
    for other in reversed(targets):
        while other is not target and other.service.pool == service.pool and cluster.can_grow(service, gpus):
            held = cluster.held(other.service)
            kept = max(kept_gpus(cluster, other, recallable=True), wanted.get(other.service.name, held))
            among = cluster.free.keys() - contested if contested else None
            cluster.shrink(other.service, max(held - other.service.replica_gpus, kept), among)
            cluster.grow(service, gpus, avoid)
            if cluster.held(other.service) == held:
                break


def leave_for_maintenance(targets: Sequence[ServiceTarget], cluster: ClusterState) -> None:
    """Move replicas off nodes that are about to close, if the pool has any that stay open."""
    leaving = cluster.admission.leaving
    for pool, nodes in cluster.pools.items() if leaving else ():
        if any(node.name not in leaving for node in nodes):
            with cluster.because(
                Reason("heuristic", "Some of its nodes are about to close for maintenance.")
            ):
                Lender(cluster, pool, [t for t in targets if t.service.pool == pool]).drain(leaving)


def hand_over_idle(
    targets: Sequence[ServiceTarget], cluster: ClusterState, reserved: Mapping[str, Reservation]
) -> None:
    """Once a step, GPUs that no job took go to the services, as far as they could conceivably need them."""
    with cluster.because(Reason("heuristic", "No job took these GPUs, and its demand could need them.")):
        for target in targets:
            cluster.grow(
                target.service, target.ceiling, avoid=cluster.admission.leaving | _nodes_of(reserved)
            )


def _nodes_of(reserved: Mapping[str, Reservation]) -> set[str]:
    return {node for held in reserved.values() for node in held.nodes}
