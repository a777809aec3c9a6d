"""What a service holds: its replicas that have nodes, and those that are asked for and have room."""

from collections import Counter
from collections.abc import Iterable

from gpuplan.integrations.kubernetes.free_gpus import FreeGpus
from gpuplan.integrations.kubernetes.objects import Object, status_of
from gpuplan.integrations.kubernetes.services.interface import Replica, Service
from gpuplan.model.snapshot import ServiceState


class ServiceReplicas:
    """A service's replicas in its pool, each with the GPUs taken for it. It begins with the placed pods.

    The replicas that it is `owed` after a move count as asked for.
    """

    def __init__(self, service: Service, free_gpus: FreeGpus, owed: int) -> None:
        self.service, self._free_gpus = service, free_gpus
        replicas = [*filter(service.is_in_pool, service.kept), *(Replica() for _ in range(owed))]
        self._replicas = [(pods, free_gpus.take_for(pods)) for pods in replicas]
        self._placed_gpus = sum(nodes.total() for nodes in self._whole())

    @property
    def pods(self) -> list[Object]:
        return [pod for pods, _ in self._replicas for pod in pods]

    @property
    def nodes(self) -> dict[str, int]:
        return dict(sum(self._whole(), Counter[str]()))

    @property
    def pods_without_room(self) -> int:
        """How many of the pods that are asked for have no room."""
        size = self.service.replica_gpus
        return sum(size - nodes.total() for _, nodes in self._replicas) // self.service.pod_gpus

    def place_pending(self, priority: int) -> None:
        """Take GPUs for each replica that has room for all its missing pods, by preemption if need be.

        A pod goes where the scheduler has said, or else to the service's own nodes, and then to the emptiest.
        """
        service, supply, gpus = self.service, self._free_gpus, self.service.pod_gpus
        liked = {status_of(pod).get("nominatedNodeName") for pod in service.pods}
        own = set(self.nodes)
        for pods, nodes in self._replicas:
            if not (missing := len(service.gpu_specs) - len(pods)) > 0:
                continue
            room = supply.free + supply.preemptible(priority)
            if sum(room[node] // gpus for node in service.open_nodes) < missing:
                continue
            for _ in range(missing):
                roomy = (node for node in service.open_nodes if room[node] >= gpus)
                node = max(
                    roomy, key=lambda n: (supply.free[n] >= gpus, n in liked, n in own, supply.free[n])
                )
                nodes.update(supply.take(node, gpus, priority))
                room[node] -= gpus
                own.add(node)

    def give_up_partial(self) -> list[Replica]:
        """The replicas that have only some of their GPUs, and so serve nothing. Those GPUs are freed."""
        partial = [
            (pods, nodes) for pods, nodes in self._replicas if 0 < nodes.total() < self.service.replica_gpus
        ]
        for _, nodes in partial:
            self._free_gpus.free.update(nodes)
        return [pods for pods, _ in partial]

    def state(self, priority: int, preempts_below: int, yielding: Iterable[str]) -> ServiceState:
        service, scaler = self.service, self.service.autoscaler
        most = None
        if scaler:
            ceiling = scaler.ceiling if scaler.may_grow else scaler.asked
            most = (ceiling - service.elsewhere) * service.replica_gpus
        is_limited = scaler and not (scaler.may_shrink and (most or 0) >= service.settings.max_gpus)
        return ServiceState(
            placed_gpus=self._placed_gpus,
            priority=priority,
            preempts_below=preempts_below,
            yielding=frozenset(yielding),
            pod_gpus=service.pod_gpus,
            replicas=list(map(dict, self._whole())) if service.settings.has_ordinals else (),
            may_shrink=not scaler or scaler.may_shrink,
            most_gpus=most,
            limited_by=scaler.limited_by if scaler and is_limited else "",
            barred=frozenset(service.inventory.nodes.working).difference(service.open_nodes),
        )

    def _whole(self) -> list[Counter[str]]:
        return [nodes for _, nodes in self._replicas if nodes.total() == self.service.replica_gpus]
