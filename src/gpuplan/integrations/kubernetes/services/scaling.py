"""Giving a service of any kind its planned GPUs, and returning it to its peak."""

from typing import NamedTuple

from gpuplan.config.services import ServiceSettings
from gpuplan.integrations.kubernetes.api import ActionRefusedError, KubernetesApi, wait_for
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.objects import is_staying
from gpuplan.integrations.kubernetes.resources import PODS
from gpuplan.integrations.kubernetes.services import find, plannable
from gpuplan.integrations.kubernetes.services.interface import Service
from gpuplan.model.snapshot import ScaleService


class Resize(NamedTuple):
    """A service as it was `before`, the replicas `left` once some have gone, and the `replicas` to have."""

    before: Service
    left: int
    replicas: int


def shrink(api: KubernetesApi, inventory: Inventory, action: ScaleService) -> Resize:
    """Remove the replicas that must go or move. The caller gives the service its final number."""
    settings = next((s for s in inventory.settings.services if s.name == action.service and s.apply), None)
    if settings is None or isinstance(service := plannable(settings, inventory), str):
        raise ActionRefusedError(
            "it needs apply: true, and an object on Kubernetes that matches its settings"
        )
    (to_go, replicas), scaler = service.resize_for(action.nodes), service.autoscaler
    if scaler and ((to_go and not scaler.may_shrink) or (replicas > service.asked and not scaler.may_grow)):
        raise ActionRefusedError(scaler.limited_by)
    service.mark_for_deletion(api, to_go)
    if to_go and not scaler:
        kept = min(replicas, len(service.replicas()[: service.asked]) - len(to_go))
        left = replicas if service.settings.has_ordinals else kept
    elif scaler and scaler.is_exact and replicas < service.asked:
        left = replicas
    else:
        return Resize(service, service.asked, replicas)
    service.scale(api, left)
    wait_for(lambda: _replica_count(api, service) <= left)
    return Resize(service, left, replicas)


def restore(api: KubernetesApi, inventory: Inventory, settings: ServiceSettings) -> str | None:
    """Return a service to its peak. Returns what was done, or None if nothing was needed."""
    if isinstance(service := find(settings, inventory), str):
        if settings.apply:
            raise ActionRefusedError(service)
        return None
    scaler = service.autoscaler
    service.mark_for_deletion(api, [])
    if not (settings.apply or (scaler and scaler.original is not None)):
        return None
    peak = settings.max_gpus // (service.replica_gpus or settings.replica_gpus)
    if scaler:
        floor = scaler.restore(api, peak)
        if scaler.ceiling < peak:
            raise ActionRefusedError(f"{scaler} allows {scaler.ceiling} replicas, and its peak is {peak}")
        own = scaler.floor if scaler.original is None else scaler.original
        but = "" if scaler.may_grow else f", but {scaler.limited_by}"
        return (
            None
            if floor is None
            else f"has a floor of {floor} replicas in {scaler}, whose own was {own}{but}"
        )
    if service.asked >= peak:
        return None
    service.scale(api, peak)
    wait_for(lambda: _replica_count(api, service) >= peak)
    return f"is back at {peak} replicas"


def _replica_count(api: KubernetesApi, service: Service) -> float:
    return sum(is_staying(pod) and service.owns(pod) for pod in api.items(PODS)) / len(service.pod_specs())
