"""Whether gpuplan can scale a service, and what may undo that."""

from collections.abc import Iterator

from gpuplan.config.services import ServiceSettings
from gpuplan.integrations.interface import CheckResult
from gpuplan.integrations.kubernetes.autoscalers import autoscaler_of
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.objects import annotations, controller_of, labels
from gpuplan.integrations.kubernetes.resources import DEPLOYMENTS
from gpuplan.integrations.kubernetes.services import fault_of

_GITOPS_MARKS = {
    "argocd.argoproj.io/tracking-id",
    "argocd.argoproj.io/instance",
    "kustomize.toolkit.fluxcd.io/name",
}


def check_service(settings: ServiceSettings, inventory: Inventory) -> Iterator[CheckResult]:
    deployment, name = inventory.get(DEPLOYMENTS, settings.deployment or ""), f"Service {settings.name}"
    if (fault := fault_of(settings, deployment, inventory)) or deployment is None:
        yield CheckResult("error", f"{name}: {fault}.", "Correct its deployment or its replica_gpus.")
        return
    scaler, peak = autoscaler_of(deployment, inventory), settings.max_gpus // settings.replica_gpus
    how = f"only a floor is set, in {scaler}" if scaler else "no autoscaler owns it"
    yield CheckResult("ok", f"{name} is Deployment {settings.deployment}; {how}.")
    if scaler and scaler.ceiling < peak:
        what = f"{name}: {scaler} allows {scaler.ceiling} replicas, and its peak is {peak}."
        fix = "Raise that limit, or lower max_gpus."
        yield CheckResult("error" if settings.apply else "warning", what, fix)
    if owner := controller_of(deployment):
        what = f"{name}: {owner['kind']} {owner['name']} owns its Deployment, and may undo any scaling."
        fix = "Tell it to leave the replicas alone, or keep the service in shadow."
        yield CheckResult("warning", what, fix)
    if _GITOPS_MARKS & (labels(deployment) | annotations(deployment)).keys():
        what = f"{name}: Argo CD or Flux syncs its Deployment, and may undo any scaling."
        fix = "Leave the replicas, or the autoscaler's floor, out of what it syncs."
        yield CheckResult("warning", what, fix)
    if {
        node.pool
        for node in inventory.nodes.eligible(
            deployment["spec"]["template"]["spec"], deployment["metadata"]["namespace"]
        )
    } != {settings.pool}:
        what = f"{name}: its replicas are not confined to the pool '{settings.pool}', or cannot run there."
        fix = "Give the Deployment a node selector and tolerations for that pool."
        yield CheckResult("warning", what, fix)
