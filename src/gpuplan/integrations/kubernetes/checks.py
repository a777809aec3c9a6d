"""Whether gpuplan can do its work on this cluster, and what else is at work there."""

from collections.abc import Iterator
from functools import cache
from http import HTTPStatus

from gpuplan.config.settings import Settings
from gpuplan.integrations.interface import CheckResult
from gpuplan.integrations.kubernetes import devices, rights
from gpuplan.integrations.kubernetes.api import KubernetesApi, RejectedError
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.priority_checks import OPTIONAL_RIGHTS, check_priorities
from gpuplan.integrations.kubernetes.resources import EVENTS, Resource, Right
from gpuplan.integrations.kubernetes.service_checks import check_service
from gpuplan.integrations.kubernetes.workloads import Workloads, every_kind, kinds_of
from gpuplan.integrations.kubernetes.workloads.kueue import CHECKS, CONTROLLER, KueueWorkload, own_checks
from gpuplan.model.errors import OutageError

OTHER_SCHEDULERS = {
    "scheduling.volcano.sh": "Volcano",
    "scheduling.run.ai": "Run:ai or the KAI scheduler",
    "yunikorn.apache.org": "YuniKorn",
    "scheduling.x-k8s.io": "Coscheduling",
}
REVIEWS = Resource("authorization.k8s.io/v1", "SelfSubjectAccessReview", "selfsubjectaccessreviews")
UPGRADE = "Run `helm upgrade` on the chart deploy/helm/gpuplan, with this configuration in its values."


def check(api: KubernetesApi, settings: Settings) -> list[CheckResult]:
    results: list[CheckResult] = []
    try:
        results.append(CheckResult("ok", f"Kubernetes {api.call('GET', '/version')['gitVersion']} answers."))
        results += _permissions(api, settings)
        installed = _Installed(api)
        results += _kinds(installed, settings)
        results += _other_schedulers(installed)
        inventory = (workloads := Workloads(settings, api.items)).inventory
        if KueueWorkload in workloads.kinds and installed.has(CHECKS):
            results += _admission_checks(inventory)
        fix = "Compare nodes in the configuration with `kubectl get nodes`."
        results += [CheckResult("warning", warning, fix) for warning in inventory.nodes.warnings]
        results += [result for service in settings.services for result in check_service(service, inventory)]
        results += check_priorities(api, workloads)
    except OutageError as error:
        is_forbidden = isinstance(error, RejectedError) and error.status == HTTPStatus.FORBIDDEN
        if not (is_forbidden and any(result.level == "error" for result in results)):
            fix = "Check kubernetes.kubeconfig and kubernetes.context, and that the API server is up."
            results.append(CheckResult("error", str(error), fix))
    return results


def _permissions(api: KubernetesApi, settings: Settings) -> Iterator[CheckResult]:
    """The rights that the chart would grant for these settings."""
    jobs = [rights.of_workloads()[kind.name] for kind in kinds_of(settings)]
    served = [(service, rights.of_services()[service.kind]) for service in settings.services]
    observed = [rights.always(), *jobs, *(needs for _, needs in served)]
    purposes = {
        "observe": {right for needs in observed for right in needs.observe},
        "start jobs": {right for needs in jobs if settings.applied_queues for right in needs.apply},
        "scale services": {right for service, needs in served if service.apply for right in needs.apply},
    }
    for purpose, needed in purposes.items():
        file = "rbac.yaml" if purpose == "observe" else "rbac-apply.yaml"
        fix = f"{UPGRADE} For only Jobs and Deployments, `kubectl apply -f deploy/kubernetes/{file}` will do."
        missing: dict[str | None, list[str]] = {}
        for right in sorted(needed):
            if not _may(api, right):
                missing.setdefault(_doing_without(right), []).append(f"{right.verb} {right.resource}")
        if essential := missing.pop(None, None):
            what = f"To {purpose} on Kubernetes, gpuplan lacks the right to {', '.join(essential)}."
            yield CheckResult("error", what, fix)
            continue
        if needed:
            yield CheckResult("ok", f"gpuplan has the rights to {purpose} on Kubernetes.")
        for effect, named in missing.items():
            yield CheckResult("warning", f"gpuplan may not {', '.join(named)}, so {effect}.", fix)


def _doing_without(right: Right) -> str | None:
    """What happens without a right that release 0.1 did not grant. None if gpuplan cannot do without it."""
    if any(right in resource.rights("list", "watch") for resource in devices.READS):
        return "it does not count GPUs that are claimed through dynamic resource allocation"
    if right in OPTIONAL_RIGHTS:
        return "it infers priorities from the pods, and cannot check the classes or the admission policy"
    if right.verb == "watch":
        return "it lists them at every poll, and answers changes later"
    if right.resource == EVENTS.plural:
        return "`kubectl describe` does not show why a job waits"
    return None


def _may(api: KubernetesApi, right: Right) -> bool:
    resource, _, part = right.resource.partition("/")
    asked = {"verb": right.verb, "group": right.group, "resource": resource, "subresource": part}
    review = api.create(REVIEWS, {"spec": {"resourceAttributes": asked}})
    return bool(review["status"]["allowed"])


class _Installed:
    """The resources that the API server has. Anybody may ask for them."""

    def __init__(self, api: KubernetesApi) -> None:
        groups = api.call("GET", "/apis")["groups"]
        self.groups = {each["name"]: [one["groupVersion"] for one in each["versions"]] for each in groups}
        self._plurals = cache(
            lambda at: {each["name"] for each in api.call("GET", f"/apis/{at}")["resources"]}
        )

    def versions(self, resource: Resource) -> list[str]:
        return [at for at in self.groups.get(resource.group, ()) if resource.plural in self._plurals(at)]

    def has(self, resource: Resource) -> bool:
        return not resource.is_custom or resource.api_version in self.versions(resource)


def _kinds(installed: _Installed, settings: Settings) -> Iterator[CheckResult]:
    """Compare the kinds that are switched on with those that the cluster has."""
    switched_on = kinds_of(settings)
    for kind in switched_on:
        if lacking := [each for each in (kind.resource, *kind.parts, *kind.reads) if not installed.has(each)]:
            first, others = lacking[0], " and ".join(installed.versions(lacking[0]))
            what = f"{kind.name} is switched on, but the cluster has no {first.kind} of {first.api_version}"
            fix = f"Install a release that serves that version, or take {kind.name} out of kubernetes.kinds."
            yield CheckResult("error", f"{what}, only of {others}." if others else f"{what}.", fix)
    unused = [
        kind
        for kind in every_kind().values()
        if kind not in switched_on and kind.resource.is_custom and installed.has(kind.resource)
    ]
    if names := ", ".join(kind.name for kind in unused if kind is not KueueWorkload):
        what = f"The cluster also has {names}, which gpuplan only plans around."
        yield CheckResult("ok", f"{what} To queue such work, add its kind to kubernetes.kinds.")
    if KueueWorkload not in switched_on and installed.versions(KueueWorkload.resource):
        fix = (
            "Add Kueue to kubernetes.kinds. It then keeps the quotas, and gpuplan chooses when a job starts."
        )
        if KueueWorkload not in unused:
            fix = f"Upgrade Kueue to a release that serves {KueueWorkload.resource.api_version}. {fix}"
        yield CheckResult("warning", "Kueue is installed, and starts its jobs without asking gpuplan.", fix)


def _admission_checks(inventory: Inventory) -> Iterator[CheckResult]:
    """Each AdmissionCheck of gpuplan's must have the name of an applied queue, and some queue needs one."""
    names = {check["metadata"]["name"] for check in own_checks(inventory)}
    applied = inventory.settings.applied_queues
    for name in sorted(names - applied):
        what = f"The AdmissionCheck {name} is gpuplan's, but no applied queue has that name."
        fix = f"Apply to a queue named {name}, or take the check out of its ClusterQueues and delete it."
        yield CheckResult("error", f"{what} Workloads that need it would wait for ever.", fix)
    if answered := ", ".join(sorted(names & applied)):
        yield CheckResult(
            "ok", f"gpuplan answers Kueue for the ClusterQueues that list the check {answered}."
        )
    elif applied:
        what = "No applied queue has an AdmissionCheck, so Kueue starts its jobs without asking gpuplan."
        fix = f"{UPGRADE} Or make one named {min(applied)}, with the controllerName {CONTROLLER}."
        yield CheckResult("warning", what, f"{fix} Then list it in your ClusterQueues.")


def _other_schedulers(installed: _Installed) -> list[CheckResult]:
    fix = "Keep Jobs with the label gpuplan/queue out of its queues, and give it other nodes if you can."
    return [
        CheckResult("warning", f"{name} is installed, and may also start Jobs or hand out GPUs.", fix)
        for group, name in OTHER_SCHEDULERS.items()
        if group in installed.groups
    ] or [CheckResult("ok", "No competing scheduler that gpuplan knows of is installed on Kubernetes.")]
