"""The Deployment, whose replicas are alike, so that gpuplan can choose which of them go."""

from collections import Counter
from collections.abc import Sequence

from gpuplan.integrations.kubernetes.api import KubernetesApi
from gpuplan.integrations.kubernetes.objects import (
    Object,
    annotations,
    condition,
    created,
    deployment_of,
    key_of,
)
from gpuplan.integrations.kubernetes.resources import DEPLOYMENTS, PODS, Right
from gpuplan.integrations.kubernetes.services.interface import Replica, Service
from gpuplan.model.jobs import GpusByNode

DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
# An odd figure, so that it is known for gpuplan's.
GOES_FIRST = "-2000000017"


class Deployment(Service):
    """Each replica is one pod, and gpuplan chooses which ones go by giving them the lowest deletion cost.

    Kubernetes still removes unready replicas first, and spreads the cut during a rollout. If that leaves a
    job's node occupied, the job is planned again. The scheduler chooses the nodes of new replicas.

    To move a replica out of a job's way, gpuplan removes it. It asks for the new one once the job has its
    nodes, or after a minute, and the service is short until that one has warmed up. If the old replica stays
    longer, the new one may take the job's GPUs, and the job is withdrawn and tried again.
    """

    resource = DEPLOYMENTS

    @classmethod
    def rights(cls) -> tuple[Right, ...]:
        return (*super().rights(), *PODS.rights("patch"))

    def owns(self, pod: Object) -> bool:
        return deployment_of(pod) == key_of(self.obj)

    def replicas(self) -> list[Replica]:
        return [[pod] for pod in sorted(self.placed_pods, key=_removal_order)]

    def resize_for(self, holding: GpusByNode) -> tuple[list[Replica], int]:
        left, to_go = Counter(holding), []
        for replica in filter(self.is_in_pool, filter(None, self.kept)):
            left[node := self.inventory.nodes.of(replica[0])] -= self.replica_gpus
            if left[node] < 0:
                to_go.append(replica)
        return to_go, sum(holding.values()) // self.replica_gpus + self.elsewhere

    def mark_for_deletion(self, api: KubernetesApi, to_go: Sequence[Replica]) -> None:
        keys = {key_of(pod) for [pod] in to_go}
        for [pod] in filter(None, self.kept):
            if _is_marked_for_deletion(pod) != (key_of(pod) in keys):
                cost = GOES_FIRST if key_of(pod) in keys else None
                api.patch(PODS, pod, {"metadata": {"annotations": {DELETION_COST: cost}}})


def _removal_order(pod: Object) -> tuple[bool, bool, float, str]:
    return not condition(pod, "Ready"), _is_marked_for_deletion(pod), created(pod), key_of(pod)


def _is_marked_for_deletion(pod: Object) -> bool:
    return annotations(pod).get(DELETION_COST) == GOES_FIRST
