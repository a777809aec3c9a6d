"""Kubernetes as a `ClusterManager`, and what `gpuplan init` discovers on it."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from gpuplan.config.connections import KubernetesSettings
from gpuplan.config.settings import Settings
from gpuplan.integrations.interface import CheckResult, Discovery, FoundNode, FoundService, ReleaseResult
from gpuplan.integrations.kubernetes import objects, workloads
from gpuplan.integrations.kubernetes.actions import ActionRunner, release
from gpuplan.integrations.kubernetes.api import KubernetesApi
from gpuplan.integrations.kubernetes.checks import check
from gpuplan.integrations.kubernetes.inventory import Inventory, read_inventory
from gpuplan.integrations.kubernetes.objects import Object
from gpuplan.integrations.kubernetes.snapshot import KubernetesSnapshotBuilder
from gpuplan.integrations.kubernetes.start_stop import continue_starts
from gpuplan.model.jobs import Attempt
from gpuplan.model.snapshot import Action, Refusal, Snapshot
from gpuplan.model.units import Instant

log = logging.getLogger(__name__)


class Kubernetes:
    """The `ClusterManager` of the pools that Kubernetes runs."""

    def __init__(self, settings: Settings, read_only: bool = False) -> None:
        own = settings.kubernetes or KubernetesSettings()
        self._settings, self._api, self._grace = settings, KubernetesApi(own), own.start_grace_seconds
        self._observed_at, self._read_only = 0.0, read_only

    def observe(self, now: Instant) -> Snapshot:
        """Take a snapshot. Unless it is read-only, it also places the gated pods of Jobs that it started."""
        inventory, self._observed_at = read_inventory(self._api, self._settings), now
        if not self._read_only:
            inventory.warnings += continue_starts(self._api, inventory, now, self._grace)
        return KubernetesSnapshotBuilder(inventory, now, self._grace).snapshot()

    def ended_since(self, since: Instant, until: Instant = math.inf) -> Sequence[Attempt]:
        jobs = [job for job in self._api.items("jobs") if _last_end(job) >= int(since)]
        if not jobs:
            return []
        inventory, pods = Inventory(self._settings, self._api.items("nodes"), jobs, ()), defaultdict(list)
        for pod in self._api.items("pods", labelSelector="job-name"):
            pods[objects.controller_of(pod).get("uid")].append(pod)
        ended = []
        for job in jobs:
            try:
                if job_spec := workloads.spec_of_job(job, inventory)[0]:
                    ended += workloads.attempts_of(job, job_spec, pods[job["metadata"]["uid"]])
            except objects.UNREADABLE as error:
                log.warning("Job %s is left out of the history: %r.", objects.key_of(job), error)
        return [a for a in ended if a.ended and int(since) <= a.ended <= until and _ran_here(a, inventory)]

    def apply(self, actions: Sequence[Action]) -> Sequence[Refusal]:
        if not actions:
            return []
        return ActionRunner(self._api, self._settings, self._now(), self._grace).run(actions)

    def release(self) -> ReleaseResult:
        return release(self._api, read_inventory(self._api, self._settings), self._now())

    def check(self) -> list[CheckResult]:
        return check(self._api, self._settings)

    def _now(self) -> Instant:
        """Nothing is noted as done before the observation that it was decided on."""
        return max(time.time(), self._observed_at)


def _last_end(job: Object) -> Instant:
    ending = workloads.ending_of(job)
    return max([ending[0] if ending else -1, *(run.ended or -1 for run in workloads.recorded_attempts(job))])


def _ran_here(attempt: Attempt, inventory: Inventory) -> bool:
    """A node that no longer exists gets the benefit of the doubt."""
    if attempt.nodes:
        return any(map(inventory.may_be_ours, attempt.nodes))
    return workloads.NO_NODE not in attempt.job.nodes


def discover_kubernetes(settings: KubernetesSettings) -> Discovery:
    api = KubernetesApi(settings)
    pods = api.items("pods", fieldSelector=objects.UNFINISHED)
    return discovery_of(api.items("nodes"), api.items("jobs"), pods, api.items("deployments"))


def discovery_of(
    nodes: Sequence[Object], jobs: Sequence[Object], pods: Sequence[Object], deployments: Sequence[Object]
) -> Discovery:
    job_specs = list(filter(None, map(workloads.job_spec_of, jobs)))
    pods = [pod for pod in pods if objects.requests(pod["spec"]).gpus and not objects.is_terminating(pod)]
    owners = {job.team for job in job_specs} | {pod["metadata"]["namespace"] for pod in pods}
    return Discovery(
        [node for node in map(_node, nodes) if node.gpus],
        sorted({job.queue for job in job_specs} - {""}),
        sorted(owners),
        [service for obj in deployments if (service := _service(obj, pods)).replica_gpus],
    )


def _node(node: Object) -> FoundNode:
    offered, gpu_type = objects.allocatable(node), objects.labels(node).get(objects.GPU_TYPE)
    name = node["metadata"]["name"]
    return FoundNode(name, offered.gpus, gpu_type, offered.cpus or None, offered.memory_gb or None)


def _service(deployment: Object, pods: Sequence[Object]) -> FoundService:
    key, spec = objects.key_of(deployment), deployment["spec"]["template"]["spec"]
    nodes = sorted({objects.node_of(pod) for pod in pods if objects.deployment_of(pod) == key} - {""})
    return FoundService(key, objects.requests(spec).gpus, deployment["spec"]["replicas"], nodes, _model(spec))


def _model(pod_spec: Object) -> str | None:
    """The name under which vLLM reports its metrics, from its command line."""
    lines = (line for c in pod_spec["containers"] for line in (*c.get("command", ()), *c.get("args", ())))
    following = dict(pairwise(" ".join(lines).replace("=", " ").split()))
    names = (following.get(word, "-") for word in ("--served-model-name", "--model", "serve"))
    return next((name.strip("'\"") for name in names if not name.startswith(("-", "$"))), None)
