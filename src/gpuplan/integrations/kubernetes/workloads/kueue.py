"""The Workload of Kueue, for which gpuplan is an AdmissionCheck.

Kueue keeps the quotas, and suspends and resumes the job. gpuplan answers `Ready` to start it, and `Retry` to
stop it or to free its quota for another. An AdmissionCheck has the name of the gpuplan queue that it feeds.
"""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Self

from gpuplan.integrations.kubernetes.api import KubernetesApi
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.objects import (
    Object,
    annotations,
    condition,
    controller_of,
    created,
    instant,
    is_terminating,
    labels,
    set_annotation,
    status_of,
    timestamp,
    uid_of,
)
from gpuplan.integrations.kubernetes.recorded_attempts import (
    RecordedAttempt,
    close_attempt,
    open_attempt,
    write_attempt,
)
from gpuplan.integrations.kubernetes.resources import NODES, PODS, Resource, Right
from gpuplan.integrations.kubernetes.workloads.interface import DESCRIPTION, Ending, PodSet, Workload
from gpuplan.model.jobs import Outcome
from gpuplan.model.units import Instant

_VERSION = "kueue.x-k8s.io/v1beta2"
WORKLOADS = Resource(_VERSION, "Workload", "workloads")
CHECKS = Resource(_VERSION, "AdmissionCheck", "admissionchecks")
FLAVORS = Resource(_VERSION, "ResourceFlavor", "resourceflavors")

CONTROLLER = "gpuplan/planner"
"""The `controllerName` of the Kueue AdmissionChecks that gpuplan answers."""
WORKLOAD = "gpuplan/workload"
"""A label that ties a pod to its Kueue Workload.

For a job on several nodes, gpuplan also labels those nodes `gpuplan/workload-UID` until the attempt is over,
because Kueue lets a check add only a node selector.
"""
LAST_FLAVORS = "gpuplan/flavors"
"""An annotation with the flavors that a Workload last had, which Kueue forgets as it takes quota back."""
# A Workload that has given its quota up asks again after this long, unless gpuplan starts it sooner.
RETRY_SECONDS = 120
# How long Kueue may take to give the quota back, before it counts as used up.
QUOTA_SECONDS = 30
_OUTCOMES: dict[str, Outcome] = {"Succeeded": "completed", "Failed": "failed"}


class KueueWorkload(Workload):
    """A Workload of Kueue 0.15 or later. It stands for the job that owns it, and has that job's id.

    gpuplan plans a Workload once Kueue has given it quota, and only on nodes of the assigned flavor. One that
    has never had quota, or that already ran when the check was added, is only observed. One that asks for no
    GPU is let through at once.

    To start a Workload, gpuplan answers `Ready` with a selector for the planned nodes. To stop one, it
    answers `Retry`. A Workload that Kueue evicts is recorded as preempted, and planned again.

    While any Workload waits for quota, even in another ClusterQueue, those that gpuplan holds back get
    `Retry` in two minutes. That frees their quota, and they keep their places in the plan. gpuplan ends the
    delay when it starts one, and withdraws the start if Kueue gives no quota in 30 seconds.

    The selector stays while the job runs, so a pod that replaces one on a failed node waits for another of
    the planned nodes. With topology-aware scheduling, Kueue chooses the nodes and gpuplan only the time.
    Kueue deletes plain pods when it evicts them, so gpuplan does not withdraw those that fail to start.
    """

    name, resource, reads = "Kueue", WORKLOADS, (CHECKS, FLAVORS)
    owns_pods = False

    def __init__(self, obj: Object, inventory: Inventory, checks: frozenset[str]) -> None:
        super().__init__(obj, inventory)
        self._checks = checks
        # Kueue holds plain pods by a gate of its own, and deletes them as it evicts them.
        self.remakes_pods = all(each["kind"] != PODS.kind for each in _owners(obj))

    @classmethod
    def find(cls, inventory: Inventory) -> Iterator[Self]:
        """Workloads with gpuplan's check, and those whose LocalQueue has the name of a queue in shadow."""
        checks = frozenset(check["metadata"]["name"] for check in own_checks(inventory))
        shadowed = {queue.name for queue in inventory.settings.queues if not queue.apply}
        for obj in inventory.items(WORKLOADS):
            if (workload := cls(obj, inventory, checks))._entry(obj) or workload.queue in shadowed:
                yield workload

    @classmethod
    def rights(cls) -> tuple[Right, ...]:
        statuses = (*WORKLOADS.rights("patch", part="status"), *CHECKS.rights("patch", part="status"))
        return (*super().rights(), *statuses, *CHECKS.rights("get"), *NODES.rights("patch"))

    @classmethod
    def reconcile(cls, api: KubernetesApi, inventory: Inventory) -> None:
        """Tell Kueue that the applied queues' checks work, and unmark the nodes of attempts that are over."""
        for check in own_checks(inventory):
            is_applied = check["metadata"]["name"] in inventory.settings.applied_queues
            if is_applied and not condition(check, "Active"):
                api.edit(CHECKS, check, _activate, "status")
        under_way = (obj for obj in inventory.items(WORKLOADS) if not condition(obj, "Finished"))
        in_use = {_node_label(obj) for obj in under_way if open_attempt(obj) or condition(obj, "Admitted")}
        for node in inventory.items(NODES):
            if stale := [key for key in labels(node) if key.startswith(f"{WORKLOAD}-") and key not in in_use]:
                api.patch(NODES, node, {"metadata": {"labels": dict.fromkeys(stale)}})

    @classmethod
    def hold_back(cls, api: KubernetesApi, waiting: Sequence[Self]) -> None:
        """Give their quota back, if any other Workload is waiting for some."""
        holders = [workload for workload in waiting if workload._has_quota and workload._state == "Pending"]
        if holders and any(map(_wants_quota, holders[0].inventory.items(WORKLOADS))):
            for workload in holders:
                workload._retry(api, "gpuplan does not start it yet, so others may use its quota.")

    @property
    def subject(self) -> Object:
        owner = controller_of(self.obj)
        return (
            {key: owner[key] for key in ("apiVersion", "kind", "name", "uid")} if owner else super().subject
        )

    @cached_property
    def owned(self) -> list[tuple[Resource, Object]]:
        """Its job with all its parts. The label finds the pods of a kind that is not read."""
        found = [(PODS, pod) for pod in self.inventory.labelled(WORKLOAD, uid_of(self.obj))]
        for uid in (reference["uid"] for reference in _owners(self.obj)):
            found += filter(None, [self.inventory.by_uid.get(uid), *self.inventory.owned_by(uid)])
        return list({uid_of(obj): (resource, obj) for resource, obj in found}.values())

    @property
    def queue(self) -> str | None:
        queue: str | None = self._entry(self.obj).get("name") or self.obj["spec"].get("queueName")
        return queue

    @property
    def description(self) -> str:
        """From the job, or if its kind is not read, from a pod template."""
        places = [self._job, *(each["template"] for each in self.obj["spec"]["podSets"])]
        return next(filter(None, (annotations(place).get(DESCRIPTION) for place in places)), "")

    @property
    def submitted(self) -> Instant:
        return created(self._job)

    @property
    def limit_seconds(self) -> float | None:
        limit = self.obj["spec"].get("maximumExecutionTimeSeconds")
        return limit or self._job["spec"].get("activeDeadlineSeconds") or None

    @property
    def fault(self) -> str | None:
        return None

    def pod_sets(self) -> list[PodSet]:
        """Kueue does not say which sets come late, so a start waits only for the pods that exist."""
        status = status_of(self.obj)
        finished = {each["name"]: each["count"] for each in status.get("reclaimablePods", ())}
        admitted = {each["name"]: each.get("count") for each in self._assignments}
        return [
            PodSet(
                name,
                self._in_flavors(name, each["template"]["spec"]),
                admitted.get(name) or each["count"],
                finished.get(name, 0),
                is_late=True,
            )
            for each in self.obj["spec"]["podSets"]
            for name in [each["name"]]
        ]

    def ending(self) -> Ending | None:
        if not (finished := condition(self.obj, "Finished")):
            return None
        return Ending(instant(finished["lastTransitionTime"]), _OUTCOMES.get(finished["reason"], "cancelled"))

    @property
    def is_suspended(self) -> bool:
        """An attempt that has not begun may still be waiting for its quota."""
        if not self._state:
            return not condition(self.obj, "Admitted")
        if self._is_let_in:
            return False
        run = open_attempt(self.obj)
        return not (run and not run.begun)

    @property
    def is_admissible(self) -> bool:
        """It has quota, or has given it up so lately that it can expect it back."""
        if is_terminating(self.obj) or not self.obj["spec"].get("active", True):
            return False
        if (
            self._has_quota
            or open_attempt(self.obj)
            or self.queue not in self.inventory.settings.applied_queues
        ):
            return True
        lost = condition(self.obj, "QuotaReserved", "False")
        if not (lost and LAST_FLAVORS in annotations(self.obj)):
            return False
        return time.time() < instant(lost["lastTransitionTime"]) + RETRY_SECONDS + QUOTA_SECONDS

    @property
    def is_settled(self) -> bool:
        return not condition(self.obj, "Admitted")

    @property
    def depends_on_gpuplan(self) -> bool:
        return bool(self._state)

    def start_failure(self, seconds_since_start: float) -> str | None:
        if self._state != "Ready" and seconds_since_start > QUOTA_SECONDS:
            return "Kueue has not given it quota for the planned nodes."
        return None

    def start(self, api: KubernetesApi, run: RecordedAttempt) -> None:
        self.edit(api, partial(write_attempt, run=run))
        self.follow_up(api)

    def follow_up(self, api: KubernetesApi) -> None:
        """Answer for a start once it has quota. A job without GPUs is none of gpuplan's business."""
        if self._state != "Pending":
            return
        if (run := open_attempt(self.obj)) and not run.begun:
            if not self._has_quota:
                self.edit(api, _requeue_now, "status")
            elif self._admits(run.nodes):
                self._answer(api, "Ready", "gpuplan has started it.", podSetUpdates=self._pins(api, run))
        elif not self.gpu_sets and self.queue in self.inventory.settings.applied_queues:
            self._answer(api, "Ready", "It asks for no GPU.")

    def stop(self, api: KubernetesApi, ended: Instant | None) -> None:
        """The attempt is closed last. If a crash comes between, it closes like one that Kueue evicted."""
        if self._is_let_in:
            self._retry(api, "gpuplan has stopped it.")
        self.edit(api, partial(close_attempt, ended=ended))

    def release(self, api: KubernetesApi) -> None:
        self._answer(api, "Ready", "gpuplan was released, and lets every Workload through.")
        self.edit(api, _requeue_now, "status")

    def _retry(self, api: KubernetesApi, message: str) -> None:
        self.edit(api, partial(set_annotation, key=LAST_FLAVORS, value=json.dumps(self._flavors)))
        self._answer(api, "Retry", message, requeueAfterSeconds=RETRY_SECONDS)

    def _answer(self, api: KubernetesApi, state: str, message: str, **more: object) -> None:
        def change(obj: Object) -> None:
            entry = self._entry(obj)
            # The pins depend on the flavors, and Kueue refuses to change them while the check is Ready.
            if entry.get("state") in (None, state) or ("podSetUpdates" in more and not _has_quota(obj)):
                return
            for key in ("podSetUpdates", "requeueAfterSeconds"):
                entry.pop(key, None)
            entry |= {
                "state": state,
                "message": message,
                "lastTransitionTime": timestamp(time.time()),
                **more,
            }

        self.edit(api, change, "status")

    def _pins(self, api: KubernetesApi, run: RecordedAttempt) -> list[Object]:
        """What Kueue adds to each pod set. It takes only a selector, so several nodes must share a label."""
        nodes, selector = self.inventory.nodes, {_node_label(self.obj): str(int(run.started))}
        if any("topologyAssignment" in each for each in self._assignments):
            selector = {}  # Kueue has chosen the nodes itself.
        elif len(run.nodes) == 1:
            selector = nodes.selector(next(iter(run.nodes)))
        else:
            for node in run.nodes:
                api.patch(NODES, nodes.object_of(node), {"metadata": {"labels": selector}})
        updates: dict[str, Object] = {
            each.name: {"name": each.name, "labels": {WORKLOAD: uid_of(self.obj)}} for each in self.pod_sets()
        }
        for each, _ in self.gpu_sets:
            tolerations = next(filter(None, (nodes.tolerations_to_add(each.spec, n) for n in run.nodes)), [])
            updates[each.name] |= {"nodeSelector": selector, "tolerations": tolerations}
        return list(updates.values())

    def _admits(self, nodes: Iterable[str]) -> bool:
        """Whether the flavors that it has now allow these nodes."""
        eligible = (self.inventory.nodes.eligible(each.spec, self.namespace) for each, _ in self.gpu_sets)
        return all({node.name for node in each}.issuperset(nodes) for each in eligible)

    def _in_flavors(self, pod_set: str, spec: Object) -> Object:
        """The pod's spec with the selectors and tolerations that its flavors will add."""
        for name in self._flavors.get(pod_set, ()):
            flavor = (self.inventory.get(FLAVORS, f"/{name}") or {}).get("spec", {})
            spec = spec | {
                "nodeSelector": spec.get("nodeSelector", {}) | flavor.get("nodeLabels", {}),
                "tolerations": [*spec.get("tolerations", ()), *flavor.get("tolerations", ())],
            }
        return spec

    def _entry(self, obj: Object) -> Object:
        """gpuplan's entry among a Workload's checks, which is empty if it has none."""
        return next((e for e in status_of(obj).get("admissionChecks", ()) if e["name"] in self._checks), {})

    @property
    def _state(self) -> str | None:
        return self._entry(self.obj).get("state")

    @property
    def _is_let_in(self) -> bool:
        """A check that is added to a ClusterQueue stays `Pending` on the Workloads that already run."""
        if self._state == "Pending":
            return self._has_quota and bool(condition(self.obj, "Admitted"))
        return self._state == "Ready"

    @property
    def _has_quota(self) -> bool:
        return _has_quota(self.obj)

    @property
    def _assignments(self) -> list[Object]:
        return list(status_of(self.obj).get("admission", {}).get("podSetAssignments", ()))

    @property
    def _flavors(self) -> dict[str, list[str]]:
        """The flavors of each pod set, or those that it last had."""
        now = {each["name"]: sorted(set(each.get("flavors", {}).values())) for each in self._assignments}
        return now or json.loads(annotations(self.obj).get(LAST_FLAVORS, "{}"))

    @property
    def _job(self) -> Object:
        return self.inventory.owner(controller_of(self.obj)) or self.obj


def _owners(workload: Object) -> list[Object]:
    """References to its job, or to each pod of a group."""
    return list(workload["metadata"].get("ownerReferences", ()))


def own_checks(inventory: Inventory) -> list[Object]:
    return [check for check in inventory.items(CHECKS) if check["spec"]["controllerName"] == CONTROLLER]


def _activate(check: Object) -> None:
    active = {
        "type": "Active",
        "status": "True",
        "reason": "Active",
        "message": "gpuplan answers this check.",
    }
    others = [each for each in status_of(check).get("conditions", ()) if each["type"] != "Active"]
    check["status"] = {"conditions": [*others, active | {"lastTransitionTime": timestamp(time.time())}]}


def _has_quota(workload: Object) -> bool:
    return bool(condition(workload, "QuotaReserved")) and not condition(workload, "Evicted")


def _wants_quota(workload: Object) -> bool:
    """Whether it is in Kueue's queue, and not waiting out a delay."""
    if condition(workload, "QuotaReserved") or condition(workload, "Finished"):
        return False
    return workload["spec"].get("active", True) and _requeue_at(workload) <= time.time()


def _requeue_at(workload: Object) -> Instant:
    return instant(at) if (at := status_of(workload).get("requeueState", {}).get("requeueAt")) else 0


def _requeue_now(workload: Object) -> None:
    """Cut short the delay that gpuplan asked for."""
    if LAST_FLAVORS in annotations(workload) and _requeue_at(workload) > time.time():
        workload["status"]["requeueState"]["requeueAt"] = timestamp(time.time())


def _node_label(workload: Object) -> str:
    return f"{WORKLOAD}-{uid_of(workload)}"
