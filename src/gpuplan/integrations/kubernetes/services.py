"""A service's Deployment: its replicas, and how their number is changed."""

from collections import Counter
from dataclasses import dataclass

from gpuplan.config.services import ServiceSettings
from gpuplan.integrations.kubernetes.api import KubernetesApi
from gpuplan.integrations.kubernetes.autoscalers import Autoscaler
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.objects import (
    Object,
    annotations,
    condition,
    created,
    key_of,
    node_of,
    requests,
)
from gpuplan.model.jobs import GpusByNode

DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
# An odd figure, so that it is known for gpuplan's.
GOES_FIRST = "-2000000017"


@dataclass(frozen=True, slots=True)
class ServiceDeployment:
    """A service together with its Deployment and the replicas that it has."""

    settings: ServiceSettings
    deployment: Object
    inventory: Inventory

    @property
    def autoscaler(self) -> Autoscaler | None:
        return self.inventory.autoscalers.get(key_of(self.deployment))

    @property
    def asked(self) -> int:
        """The replicas asked for. An autoscaler takes a few seconds to act on a higher floor."""
        return max(int(self.deployment["spec"]["replicas"]), self.autoscaler.floor if self.autoscaler else 0)

    def placed(self) -> list[Object]:
        """The replicas that have nodes. Those that a scale-down would remove first come last."""
        return sorted(filter(node_of, self.inventory.replicas_of(self.deployment)), key=_removal_order)

    def staying(self) -> list[Object]:
        return list(filter(self._is_in_pool, self.placed()[: self.asked]))

    def surplus(self) -> list[Object]:
        return self.placed()[self.asked :]

    def pending(self) -> int:
        return max(0, self.asked - len(self.placed()))

    def open_nodes(self) -> list[str]:
        nodes = self.inventory.eligible(self.deployment["spec"]["template"]["spec"])
        usable = (node for node in nodes if node.pool == self.settings.pool and node.state == "up")
        return [node.name for node in usable if node.name in self.inventory.nodes]

    def replicas_for(self, holding: GpusByNode) -> int:
        """Replicas outside the pool or on a failed node are in no holding, but the Deployment counts them."""
        elsewhere = len(self.placed()[: self.asked]) - len(self.staying())
        return sum(holding.values()) // self.settings.replica_gpus + elsewhere

    def replicas_to_remove(self, holding: GpusByNode) -> list[Object]:
        """The replicas for which `holding` has no place."""
        left, extra = Counter(holding), []
        for pod in self.staying():
            left[node_of(pod)] -= self.settings.replica_gpus
            if left[node_of(pod)] < 0:
                extra.append(pod)
        return extra

    def mark_for_deletion(self, api: KubernetesApi, to_go: list[Object]) -> None:
        keys = {key_of(pod) for pod in to_go}
        for pod in self.placed()[: self.asked]:
            if _is_marked_for_deletion(pod) != (key_of(pod) in keys):
                cost = GOES_FIRST if key_of(pod) in keys else None
                api.patch("pods", pod, {"metadata": {"annotations": {DELETION_COST: cost}}})

    def scale(self, api: KubernetesApi, replicas: int) -> None:
        if self.autoscaler:
            self.autoscaler.set_floor(api, replicas)
        else:
            api.patch("deployments", self.deployment, {"spec": {"replicas": replicas}}, "scale")

    def _is_in_pool(self, pod: Object) -> bool:
        node = self.inventory.nodes.get(node_of(pod))
        return node is not None and node.pool == self.settings.pool


def _removal_order(pod: Object) -> tuple[bool, bool, float, str]:
    return not condition(pod, "Ready"), _is_marked_for_deletion(pod), created(pod), key_of(pod)


def _is_marked_for_deletion(pod: Object) -> bool:
    return annotations(pod).get(DELETION_COST) == GOES_FIRST


def services_of(inventory: Inventory) -> tuple[list[ServiceDeployment], list[str]]:
    """The services that can be planned, and a warning for each of the others."""
    services, warnings = [], []
    for settings in inventory.settings.services:
        deployment = inventory.deployments.get(settings.deployment or "")
        if fault := fault_of(settings, deployment):
            warnings.append(f"Service {settings.name} is not planned: {fault}.")
        elif deployment:
            services.append(ServiceDeployment(settings, deployment, inventory))
    return services, warnings


def fault_of(settings: ServiceSettings, deployment: Object | None) -> str | None:
    if deployment is None:
        return f"there is no Deployment {settings.deployment}"
    if (gpus := requests(deployment["spec"]["template"]["spec"]).gpus) != settings.replica_gpus:
        return f"replica_gpus is {settings.replica_gpus}, but a pod of {settings.deployment} asks for {gpus}"
    return None
