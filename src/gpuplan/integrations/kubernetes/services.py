"""A service's Deployment: its replicas, and how their number is changed."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from gpuplan.config.services import ServiceSettings
from gpuplan.integrations.kubernetes.api import ApiRefusedError, KubernetesApi, wait_for
from gpuplan.integrations.kubernetes.autoscalers import HPAS, SCALED_OBJECTS, Autoscaler, autoscaler_of
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.objects import (
    Object,
    annotations,
    condition,
    created,
    deployment_of,
    is_bound,
    is_staying,
    key_of,
)
from gpuplan.integrations.kubernetes.resources import DEPLOYMENTS, PODS
from gpuplan.model.jobs import GpusByNode
from gpuplan.model.snapshot import ScaleService

READS = (DEPLOYMENTS, HPAS, SCALED_OBJECTS)
TO_SCALE = {
    *DEPLOYMENTS.rights("get"),
    *DEPLOYMENTS.rights("patch", part="scale"),
    *(right for each in (PODS, HPAS, SCALED_OBJECTS) for right in each.rights("patch")),
}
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
        return autoscaler_of(self.deployment, self.inventory)

    @property
    def asked(self) -> int:
        """The replicas asked for. An autoscaler takes a few seconds to act on a higher floor."""
        return max(int(self.deployment["spec"]["replicas"]), self.autoscaler.floor if self.autoscaler else 0)

    def placed(self) -> list[Object]:
        """The replicas that have nodes. Those that a scale-down would remove first come last."""
        return sorted(
            filter(is_bound, _replicas(self.deployment, self.inventory.gpu_pods)), key=_removal_order
        )

    def staying(self) -> list[Object]:
        return list(filter(self._is_in_pool, self.placed()[: self.asked]))

    def surplus(self) -> list[Object]:
        return self.placed()[self.asked :]

    def pending(self) -> int:
        return max(0, self.asked - len(self.placed()))

    def open_nodes(self) -> list[str]:
        nodes = self.inventory.nodes.eligible(
            self.deployment["spec"]["template"]["spec"], self.deployment["metadata"]["namespace"]
        )
        usable = (node for node in nodes if node.pool == self.settings.pool and node.state == "up")
        return [node.name for node in usable if node.name in self.inventory.nodes.working]

    def replicas_for(self, holding: GpusByNode) -> int:
        """Replicas outside the pool or on a failed node are in no holding, but the Deployment counts them."""
        elsewhere = len(self.placed()[: self.asked]) - len(self.staying())
        return sum(holding.values()) // self.settings.replica_gpus + elsewhere

    def replicas_to_remove(self, holding: GpusByNode) -> list[Object]:
        """The replicas for which `holding` has no place."""
        left, extra = Counter(holding), []
        for pod in self.staying():
            left[self.inventory.nodes.of(pod)] -= self.settings.replica_gpus
            if left[self.inventory.nodes.of(pod)] < 0:
                extra.append(pod)
        return extra

    def mark_for_deletion(self, api: KubernetesApi, to_go: list[Object]) -> None:
        keys = {key_of(pod) for pod in to_go}
        for pod in self.placed()[: self.asked]:
            if _is_marked_for_deletion(pod) != (key_of(pod) in keys):
                cost = GOES_FIRST if key_of(pod) in keys else None
                api.patch(PODS, pod, {"metadata": {"annotations": {DELETION_COST: cost}}})

    def scale(self, api: KubernetesApi, replicas: int) -> None:
        if self.autoscaler:
            self.autoscaler.set_floor(api, replicas)
        else:
            api.patch(DEPLOYMENTS, self.deployment, {"spec": {"replicas": replicas}}, "scale")
            api.get(DEPLOYMENTS, key_of(self.deployment))  # So that the next look has the new number.

    def _is_in_pool(self, pod: Object) -> bool:
        node = self.inventory.nodes.working.get(self.inventory.nodes.of(pod))
        return node is not None and node.pool == self.settings.pool


def _removal_order(pod: Object) -> tuple[bool, bool, float, str]:
    return not condition(pod, "Ready"), _is_marked_for_deletion(pod), created(pod), key_of(pod)


def _is_marked_for_deletion(pod: Object) -> bool:
    return annotations(pod).get(DELETION_COST) == GOES_FIRST


def services_of(inventory: Inventory) -> tuple[list[ServiceDeployment], list[str]]:
    """The services that can be planned, and a warning for each of the others."""
    services, warnings = [], []
    for settings in inventory.settings.services:
        deployment = inventory.get(DEPLOYMENTS, settings.deployment or "")
        if fault := fault_of(settings, deployment, inventory):
            warnings.append(f"Service {settings.name} is not planned: {fault}.")
        elif deployment:
            services.append(ServiceDeployment(settings, deployment, inventory))
    return services, warnings


def fault_of(settings: ServiceSettings, deployment: Object | None, inventory: Inventory) -> str | None:
    if deployment is None:
        return f"there is no Deployment {settings.deployment}"
    if (gpus := _replica_gpus(deployment, inventory)) != settings.replica_gpus:
        return f"replica_gpus is {settings.replica_gpus}, but a pod of {settings.deployment} asks for {gpus}"
    return None


def shrink(api: KubernetesApi, inventory: Inventory, action: ScaleService) -> Callable[[], None]:
    """Remove the replicas that must go or move. Returns what gives the service its final number."""
    service = next((s for s in services_of(inventory)[0] if s.settings.name == action.service), None)
    if service is None or not service.settings.apply:
        raise ApiRefusedError("it needs apply: true, and a Deployment that matches its settings")
    to_go, replicas = service.replicas_to_remove(action.nodes), service.replicas_for(action.nodes)
    service.mark_for_deletion(api, to_go)
    if to_go and not service.autoscaler:
        kept = len(service.placed()[: service.asked]) - len(to_go)
        service.scale(api, kept)
        wait_for(lambda: len(_replicas(service.deployment, api.items(PODS))) <= kept)
    return partial(service.scale, api, replicas)


def restore(api: KubernetesApi, inventory: Inventory, settings: ServiceSettings) -> str | None:
    """Return a service to its peak. Returns what was done, or None if nothing was needed."""
    if (deployment := inventory.get(DEPLOYMENTS, settings.deployment or "")) is None:
        if settings.apply:
            raise ApiRefusedError(f"there is no Deployment {settings.deployment}")
        return None
    service = ServiceDeployment(settings, deployment, inventory)
    scaler = service.autoscaler
    service.mark_for_deletion(api, [])
    if not (settings.apply or (scaler and scaler.original is not None)):
        return None
    peak = settings.max_gpus // (_replica_gpus(deployment, inventory) or settings.replica_gpus)
    if scaler:
        floor = scaler.restore(api, peak)
        if scaler.ceiling < peak:
            raise ApiRefusedError(f"{scaler} allows {scaler.ceiling} replicas, and its peak is {peak}")
        own = scaler.floor if scaler.original is None else scaler.original
        return None if floor is None else f"has a floor of {floor} replicas in {scaler}, whose own was {own}"
    if service.asked >= peak:
        return None
    service.scale(api, peak)
    wait_for(lambda: len(_replicas(deployment, api.items(PODS))) >= peak)
    return f"is back at {peak} replicas"


def _replicas(deployment: Object, pods: list[Object]) -> list[Object]:
    return [pod for pod in pods if is_staying(pod) and deployment_of(pod) == key_of(deployment)]


def _replica_gpus(deployment: Object, inventory: Inventory) -> int:
    return inventory.devices.requests(
        deployment["spec"]["template"]["spec"], deployment["metadata"]["namespace"]
    ).gpus
