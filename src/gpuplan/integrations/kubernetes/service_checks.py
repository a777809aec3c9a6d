"""Whether gpuplan can scale a service, and what may undo that."""

from collections.abc import Iterator

from gpuplan.config.services import ServiceSettings
from gpuplan.integrations.interface import CheckResult
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.objects import Object, annotations, controller_of, labels
from gpuplan.integrations.kubernetes.services import plannable

_GITOPS_MARKS = {
    "argocd.argoproj.io/tracking-id": "Argo CD",
    "argocd.argoproj.io/instance": "Argo CD",
    "kustomize.toolkit.fluxcd.io/name": "Flux",
    "helm.toolkit.fluxcd.io/name": "Flux",
}
_INSTANCE = "app.kubernetes.io/instance"


def check_service(settings: ServiceSettings, inventory: Inventory) -> Iterator[CheckResult]:
    name, kind = f"Service {settings.name}", settings.kind
    if isinstance(service := plannable(settings, inventory), str):
        yield CheckResult("error", f"{name}: {service}.", "Correct its deployment, kind or replica_gpus.")
        return
    scaler, peak = service.autoscaler, settings.max_gpus // settings.replica_gpus
    how = f"only a floor is set, in {scaler}" if scaler else "no autoscaler owns it"
    yield CheckResult("ok", f"{name} is {service}; {how}.")
    if scaler and scaler.ceiling < peak:
        what = f"{name}: {scaler} allows {scaler.ceiling} replicas, and its peak is {peak}."
        fix = "Raise that limit, or lower max_gpus."
        yield CheckResult("error" if settings.apply else "warning", what, fix)
    if scaler and not scaler.may_shrink:
        what = (
            f"{name}: {scaler.limited_by}, so it {'lends nothing' if scaler.may_grow else 'is not scaled'}."
        )
        yield CheckResult("warning", what, "End the pause, or let it wake, and gpuplan carries on.")
    if owner := controller_of(service.subject):
        what = f"{name}: {owner['kind']} {owner['name']} owns its {kind}, and may undo any scaling."
        fix = "Tell it to leave the replicas alone, or keep the service in shadow."
        yield CheckResult("warning", what, fix)
    if syncer := _synced_by(service.subject) or (scaler and _synced_by(scaler.obj)):
        what = f"{name}: {syncer} syncs it, and may undo any scaling."
        fix = "Leave the replicas, or the autoscaler's floor, out of what it syncs."
        yield CheckResult("warning", what, fix)
    if service.eligible_pools() != {settings.pool}:
        what = f"{name}: its replicas are not confined to the pool '{settings.pool}', or cannot run there."
        fix = f"Give the {kind} a node selector and tolerations for that pool."
        yield CheckResult("warning", what, fix)


def _synced_by(obj: Object) -> str | None:
    """Charts set Argo CD's default label too. But Helm notes its release, and Argo CD does not."""
    marks = labels(obj) | annotations(obj)
    if tool := next((tool for mark, tool in _GITOPS_MARKS.items() if mark in marks), None):
        return tool
    if _INSTANCE in labels(obj) and "meta.helm.sh/release-name" not in marks and not controller_of(obj):
        return f"to judge by its label {_INSTANCE}, Argo CD"
    return None
