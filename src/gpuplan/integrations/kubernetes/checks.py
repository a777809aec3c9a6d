"""Whether gpuplan can do its work on this cluster, and what else is at work there."""

from collections.abc import Iterator

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.integrations.interface import CheckResult
from gpuplan.integrations.kubernetes.api import GROUPS, KubernetesApi
from gpuplan.integrations.kubernetes.inventory import Inventory, read_inventory
from gpuplan.integrations.kubernetes.objects import annotations, controller_of, key_of, labels
from gpuplan.integrations.kubernetes.services import fault_of
from gpuplan.model.errors import OutageError

_AUTOSCALERS = ("horizontalpodautoscalers", "scaledobjects")
TO_OBSERVE = (
    *(("list", resource) for resource in ("nodes", "pods", "jobs", "deployments", *_AUTOSCALERS)),
    ("get", "deployments"),
)
TO_START = (("get", "jobs"), ("patch", "jobs"), ("patch", "jobs/status"), ("get", "pods"), ("patch", "pods"))
TO_SCALE = (("patch", "deployments/scale"), ("patch", "pods"), *(("patch", kind) for kind in _AUTOSCALERS))
OTHER_SCHEDULERS = {
    "kueue.x-k8s.io": "Kueue",
    "scheduling.volcano.sh": "Volcano",
    "scheduling.run.ai": "Run:ai or the KAI scheduler",
    "yunikorn.apache.org": "YuniKorn",
    "scheduling.x-k8s.io": "Coscheduling",
}
_GITOPS_MARKS = {
    "argocd.argoproj.io/tracking-id",
    "argocd.argoproj.io/instance",
    "kustomize.toolkit.fluxcd.io/name",
}


def check(api: KubernetesApi, settings: Settings) -> list[CheckResult]:
    results: list[CheckResult] = []
    try:
        results.append(CheckResult("ok", f"Kubernetes {api.call('GET', '/version')['gitVersion']} answers."))
        results += _permissions(api, settings)
        results += _other_schedulers(api)
        inventory = read_inventory(api, settings)
    except OutageError as error:
        fix = "Check kubernetes.kubeconfig and kubernetes.context, and that the API server is up."
        explained = any(result.level == "error" for result in results)
        return results if explained else [*results, CheckResult("error", str(error), fix)]
    fix = "Compare nodes in the configuration with `kubectl get nodes`."
    results += [CheckResult("warning", warning, fix) for warning in inventory.warnings]
    return results + [result for service in settings.services for result in _service(service, inventory)]


def _permissions(api: KubernetesApi, settings: Settings) -> Iterator[CheckResult]:
    for purpose, needs, file, in_use in (
        ("observe", TO_OBSERVE, "rbac.yaml", True),
        ("start Jobs", TO_START, "rbac-apply.yaml", any(queue.apply for queue in settings.queues)),
        ("scale services", TO_SCALE, "rbac-apply.yaml", any(service.apply for service in settings.services)),
    ):
        if missing := [" ".join(need) for need in needs if not _may(api, *need)]:
            what = f"To {purpose} on Kubernetes, gpuplan lacks the right to {', '.join(missing)}."
            fix = f"Run `kubectl apply -f deploy/kubernetes/{file}`, and use its service account."
            yield CheckResult("error" if in_use else "warning", what, fix)
        else:
            yield CheckResult("ok", f"gpuplan has the rights to {purpose} on Kubernetes.")


def _may(api: KubernetesApi, verb: str, target: str) -> bool:
    resource, _, part = target.partition("/")
    asked = {"verb": verb, "group": GROUPS[resource], "resource": resource, "subresource": part}
    review = api.create("selfsubjectaccessreviews", {"spec": {"resourceAttributes": asked}})
    return bool(review["status"]["allowed"])


def _other_schedulers(api: KubernetesApi) -> list[CheckResult]:
    groups = {group["name"] for group in api.call("GET", "/apis")["groups"]}
    fix = "Keep Jobs with the label gpuplan/queue out of its queues, and give it other nodes if you can."
    return [
        CheckResult("warning", f"{name} is installed, and may also start Jobs or hand out GPUs.", fix)
        for group, name in OTHER_SCHEDULERS.items()
        if group in groups
    ] or [CheckResult("ok", "No other known queueing system is installed on Kubernetes.")]


def _service(settings: ServiceSettings, inventory: Inventory) -> Iterator[CheckResult]:
    deployment, name = inventory.deployments.get(settings.deployment or ""), f"Service {settings.name}"
    if (fault := fault_of(settings, deployment)) or deployment is None:
        yield CheckResult("error", f"{name}: {fault}.", "Correct its deployment or its replica_gpus.")
        return
    scaler, peak = inventory.autoscalers.get(key_of(deployment)), settings.max_gpus // settings.replica_gpus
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
    if {node.pool for node in inventory.eligible(deployment["spec"]["template"]["spec"])} != {settings.pool}:
        what = f"{name}: its replicas are not confined to the pool '{settings.pool}', or cannot run there."
        fix = "Give the Deployment a node selector and tolerations for that pool."
        yield CheckResult("warning", what, fix)
