"""Whether gpuplan can do its work on this cluster, and what else is at work there."""

from collections.abc import Iterator

from gpuplan.config.settings import Settings
from gpuplan.integrations.interface import CheckResult
from gpuplan.integrations.kubernetes import rights
from gpuplan.integrations.kubernetes.api import KubernetesApi
from gpuplan.integrations.kubernetes.priorities import check_priorities
from gpuplan.integrations.kubernetes.resources import Resource, Right
from gpuplan.integrations.kubernetes.service_checks import check_service
from gpuplan.integrations.kubernetes.workloads import Workloads, kinds_of
from gpuplan.model.errors import OutageError

OTHER_SCHEDULERS = {
    "kueue.x-k8s.io": "Kueue",
    "scheduling.volcano.sh": "Volcano",
    "scheduling.run.ai": "Run:ai or the KAI scheduler",
    "yunikorn.apache.org": "YuniKorn",
    "scheduling.x-k8s.io": "Coscheduling",
}
REVIEWS = Resource("authorization.k8s.io/v1", "SelfSubjectAccessReview", "selfsubjectaccessreviews")


def check(api: KubernetesApi, settings: Settings) -> list[CheckResult]:
    results: list[CheckResult] = []
    try:
        results.append(CheckResult("ok", f"Kubernetes {api.call('GET', '/version')['gitVersion']} answers."))
        results += _permissions(api, settings)
        results += _other_schedulers(api)
        inventory = (workloads := Workloads(settings, api.items)).inventory
        fix = "Compare nodes in the configuration with `kubectl get nodes`."
        results += [CheckResult("warning", warning, fix) for warning in inventory.nodes.warnings]
        results += [result for service in settings.services for result in check_service(service, inventory)]
        results += check_priorities(api, workloads)
    except OutageError as error:
        fix = "Check kubernetes.kubeconfig and kubernetes.context, and that the API server is up."
        explained = any(result.level == "error" for result in results)
        return results if explained else [*results, CheckResult("error", str(error), fix)]
    return results


def _permissions(api: KubernetesApi, settings: Settings) -> Iterator[CheckResult]:
    jobs = [rights.of_workloads()[kind.name] for kind in kinds_of(settings)]
    served = [rights.of_services()["Deployment"] for _ in settings.services]
    for purpose, needs, file, in_use in (
        (
            "observe",
            {r for each in (rights.always(), *jobs, *served) for r in each.observe},
            "rbac.yaml",
            True,
        ),
        (
            "start Jobs",
            {r for each in jobs for r in each.apply},
            "rbac-apply.yaml",
            bool(settings.applied_queues),
        ),
        (
            "scale services",
            {r for each in served for r in each.apply},
            "rbac-apply.yaml",
            any(s.apply for s in settings.services),
        ),
    ):
        if missing := [f"{need.verb} {need.resource}" for need in sorted(needs) if not _may(api, need)]:
            what = f"To {purpose} on Kubernetes, gpuplan lacks the right to {', '.join(missing)}."
            fix = f"Run `kubectl apply -f deploy/kubernetes/{file}`, and use its service account."
            yield CheckResult("error" if in_use else "warning", what, fix)
        else:
            yield CheckResult("ok", f"gpuplan has the rights to {purpose} on Kubernetes.")


def _may(api: KubernetesApi, right: Right) -> bool:
    resource, _, part = right.resource.partition("/")
    asked = {"verb": right.verb, "group": right.group, "resource": resource, "subresource": part}
    review = api.create(REVIEWS, {"spec": {"resourceAttributes": asked}})
    return bool(review["status"]["allowed"])


def _other_schedulers(api: KubernetesApi) -> list[CheckResult]:
    groups = {group["name"] for group in api.call("GET", "/apis")["groups"]}
    fix = "Keep Jobs with the label gpuplan/queue out of its queues, and give it other nodes if you can."
    return [
        CheckResult("warning", f"{name} is installed, and may also start Jobs or hand out GPUs.", fix)
        for group, name in OTHER_SCHEDULERS.items()
        if group in groups
    ] or [CheckResult("ok", "No other known queueing system is installed on Kubernetes.")]
