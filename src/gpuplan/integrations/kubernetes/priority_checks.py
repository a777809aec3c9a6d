"""Whether priorities let lent GPUs come back: serving above planned jobs, and those above other pods."""

from collections.abc import Container, Iterator
from contextlib import suppress

from gpuplan.integrations.interface import CheckResult
from gpuplan.integrations.kubernetes.api import KubernetesApi, RejectedError
from gpuplan.integrations.kubernetes.objects import UNREADABLE
from gpuplan.integrations.kubernetes.priorities import CLASSES, JOB, SERVING, Priorities
from gpuplan.integrations.kubernetes.resources import Resource
from gpuplan.integrations.kubernetes.services import services_of
from gpuplan.integrations.kubernetes.workloads import Workloads
from gpuplan.model.wording import listed

POLICY = "gpuplan-planned-pools"
_ADMISSION = "admissionregistration.k8s.io/v1"
POLICIES = Resource(_ADMISSION, "ValidatingAdmissionPolicy", "validatingadmissionpolicies")
BINDINGS = Resource(_ADMISSION, "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings")
# gpuplan plans without these rights too, so that an installation with older roles goes on working.
OPTIONAL_RIGHTS = {*CLASSES.rights("list", "watch"), *POLICIES.rights("list"), *BINDINGS.rights("list")}


def check_priorities(api: KubernetesApi, workloads: Workloads) -> Iterator[CheckResult]:
    """The classes, their use by each service and by the queued jobs, and the admission policy."""
    priorities = Priorities(workloads.inventory)
    jobs = dict(_queued(workloads, priorities))
    bypassing = priorities.of({})
    if priorities.listed_classes is not None:
        yield _check_classes(priorities, priorities.listed_classes)
    for service in services_of(workloads.inventory)[0]:
        name, own = f"Service {service.settings.name}", priorities.preempts_below(service.gpu_specs)
        if own > max([bypassing, *jobs.values()]):
            yield CheckResult("ok", f"{name} outranks the queued jobs, and pods that bypass the queue.")
        else:
            rivals = "pods that bypass the queue" if own <= bypassing else "all queued jobs"
            what = f"{name} does not outrank {rivals}, so the GPUs that it lends may not come back."
            yield CheckResult("warning", what, f"Put `priorityClassName: {SERVING}` in its pod template.")
    if low := [job_id for job_id, priority in jobs.items() if priority <= bypassing]:
        what = f"Pods that bypass the queue can take the GPUs that are freed for {listed(low)}."
        yield CheckResult("warning", what, f"Put `priorityClassName: {JOB}` in queued jobs' pod templates.")
    elif jobs:
        yield CheckResult("ok", "Every queued job outranks pods that bypass the queue.")
    with suppress(RejectedError):  # The check of the rights says what is lacking.
        yield _check_policy(api, low)


def _queued(workloads: Workloads, priorities: Priorities) -> Iterator[tuple[str, int]]:
    for workload in workloads.unfinished():
        try:
            if workloads.inventory.settings.queue(workload.queue or "") and workload.gpu_sets:
                yield workload.id, priorities.of_workload(workload)
        except UNREADABLE:  # The status warns of it.
            continue


def _check_classes(priorities: Priorities, classes: Container[str]) -> CheckResult:
    fix = "Set the chart's priorityClasses.create, or apply deploy/kubernetes/priority-classes.yaml."
    if missing := [name for name in (SERVING, JOB) if name not in classes]:
        return CheckResult("warning", f"There is no PriorityClass {' or '.join(missing)}.", fix)
    serving, job = (priorities.preempts_below([{"priorityClassName": name}]) for name in (SERVING, JOB))
    other = priorities.of({})
    if not serving > job > other:
        what = f"{SERVING} must be able to preempt {JOB}, and that a pod with no class, which has {other}."
        return CheckResult("warning", what, f"Delete the two PriorityClasses, and make them again. {fix}")
    return CheckResult(
        "ok", f"The PriorityClass {SERVING} is above {JOB}, and that above pods with no class."
    )


def _check_policy(api: KubernetesApi, unclassed: list[str]) -> CheckResult:
    is_installed = any(policy["metadata"]["name"] == POLICY for policy in api.items(POLICIES))
    bindings = [each["spec"] for each in api.items(BINDINGS) if each["spec"].get("policyName") == POLICY]
    if not is_installed:
        return CheckResult(
            "ok", f"The optional admission policy {POLICY} is off, so pods can bypass the queue."
        )
    if not any("Deny" in binding.get("validationActions", ()) for binding in bindings):
        what = f"The admission policy {POLICY} has no binding that denies, so it keeps no pod out."
        return CheckResult(
            "warning", what, "Apply deploy/kubernetes/admission-policy.yaml, or the chart, again."
        )
    if unclassed:
        what = f"The admission policy {POLICY} may refuse the pods of {listed(unclassed)} after a release."
        return CheckResult("warning", what, f"Put `priorityClassName: {JOB}` in queued jobs' pod templates.")
    return CheckResult("ok", f"The admission policy {POLICY} keeps pods that bypass the queue off the pools.")
