"""One listing of the nodes, Jobs, pods and Deployments, and which nodes a pod may use."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from gpuplan.config.node_pools import NodePools
from gpuplan.config.settings import Settings
from gpuplan.integrations.kubernetes import objects
from gpuplan.integrations.kubernetes.api import KubernetesApi
from gpuplan.integrations.kubernetes.autoscalers import Autoscaler, autoscalers_of
from gpuplan.integrations.kubernetes.objects import Object
from gpuplan.model.cluster import Node
from gpuplan.model.units import Instant

# A cordon makes the node drained, for every job alike.
_CORDON = "node.kubernetes.io/unschedulable"


class Inventory:
    """The cluster's objects at one moment, indexed.

    `pool_nodes` are all the pools' nodes, and `nodes` those that work. `pods` are the unfinished pods with
    GPUs, wherever they are.
    """

    def __init__(
        self,
        settings: Settings,
        nodes: Sequence[Object],
        jobs: Sequence[Object],
        pods: Sequence[Object],
        deployments: Sequence[Object] = (),
        autoscalers: Mapping[str, Autoscaler] | None = None,
    ) -> None:
        self.settings, self.node_pools = settings, NodePools(settings, "kubernetes")
        self.jobs = {objects.key_of(job): job for job in jobs}
        self.deployments = {objects.key_of(deployment): deployment for deployment in deployments}
        self.autoscalers = autoscalers or {}
        self.warnings: list[str] = []
        self.nodes: dict[str, Node] = {}
        self.pool_nodes: dict[str, Node] = {}
        self._objects = {node["metadata"]["name"]: node for node in nodes}
        self._eligible: dict[str, list[Node]] = {}
        self._index_nodes()
        self.pods: list[Object] = []
        self._staying: dict[str | None, list[Object]] = defaultdict(list)
        for pod in pods:
            if pod["status"].get("phase") not in ("Succeeded", "Failed"):
                self._add(pod)
        self._free_by: dict[str, Instant] = defaultdict(float)
        self._job_gone_by: dict[str | None, Instant] = defaultdict(float)
        for pod in filter(objects.is_terminating, filter(objects.node_of, self.pods)):
            gone = objects.instant(pod["metadata"]["deletionTimestamp"])
            node, owner = objects.node_of(pod), objects.controller_of(pod).get("uid")
            self._free_by[node] = max(self._free_by[node], gone)
            self._job_gone_by[owner] = max(self._job_gone_by[owner], gone)

    def pods_of(self, job: Object) -> list[Object]:
        return self._staying[job["metadata"]["uid"]]

    def job_gone_by(self, job: Object) -> Instant:
        """When the grace periods of a Job's terminating pods end, or 0 if it has none on a node."""
        return self._job_gone_by[job["metadata"]["uid"]]

    def free_by(self, nodes: Iterable[str]) -> Instant:
        """When the grace periods of the terminating pods on these nodes end, or 0 if there are none."""
        return max((self._free_by[node] for node in nodes), default=0.0)

    def replicas_of(self, deployment: Object) -> list[Object]:
        return self._staying[objects.key_of(deployment)]

    def hostname(self, node: str) -> str:
        return objects.labels(self._objects[node]).get(objects.HOSTNAME, node)

    def may_be_ours(self, node: str) -> bool:
        return node in self.pool_nodes or node not in self._objects

    def eligible(self, pod_spec: Object) -> list[Node]:
        """The nodes that admit such a pod, even if they are down for now."""
        constraints = constraints_of(pod_spec)
        if (key := json.dumps(constraints)) not in self._eligible:
            nodes = self.pool_nodes.values()
            self._eligible[key] = [node for node in nodes if admits(self._objects[node.name], constraints)]
        return self._eligible[key]

    def _index_nodes(self) -> None:
        for name, obj in self._objects.items():
            offered = objects.allocatable(obj)
            if node := self.node_pools.node(name, offered.gpus, objects.labels(obj).get(objects.GPU_TYPE)):
                state = "drained" if obj["spec"].get("unschedulable") else node.state
                node = replace(node, cpus=offered.cpus, memory_gb=offered.memory_gb, state=state)
                self.pool_nodes[name] = node
                if offered.gpus and objects.condition(obj, "Ready"):
                    self.nodes[name] = node
            elif offered.gpus:
                self.warnings.append(
                    f"Kubernetes node {name} is in no pool, so it is ignored; add it to nodes."
                )
        for node in self.settings.cluster_nodes():
            if node.pool in self.node_pools.pools and node.name not in self.nodes:
                unready = f"is not ready, or offers no {objects.GPU}"
                why = unready if node.name in self._objects else "does not exist"
                self.warnings.append(f"Kubernetes node {node.name} {why}.")

    def _add(self, pod: Object) -> None:
        asked, deployment = objects.requests(pod["spec"]), objects.deployment_of(pod)
        if asked.gpus:
            self.pods.append(pod)
            if not objects.is_terminating(pod):
                self._staying[deployment or objects.controller_of(pod).get("uid")].append(pod)
        node = self.nodes.get(objects.node_of(pod))
        if node and (not asked.gpus or deployment in self.deployments):
            cpus, memory = (node.cpus or 0) - asked.cpus, (node.memory_gb or 0) - asked.memory_gb
            self.nodes[node.name] = replace(node, cpus=max(cpus, 0), memory_gb=max(memory, 0))


def read_inventory(api: KubernetesApi, settings: Settings) -> Inventory:
    """List the objects. Pods come last, so that none is older than what its owner is seen to want."""
    keys = [service.deployment for service in settings.services if service.deployment]
    deployments = [found for key in keys if (found := api.get("deployments", key))]
    autoscalers = autoscalers_of(api, keys)
    nodes, jobs = api.items("nodes"), api.items("jobs")
    pods = api.items("pods", fieldSelector=objects.UNFINISHED)
    return Inventory(settings, nodes, jobs, pods, deployments, autoscalers)


def constraints_of(pod_spec: Object) -> Object:
    affinity = pod_spec.get("affinity", {}).get("nodeAffinity", {})
    return {
        "name": pod_spec.get("nodeName"),
        "selector": pod_spec.get("nodeSelector", {}),
        "tolerations": pod_spec.get("tolerations", []),
        "terms": affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {}).get("nodeSelectorTerms"),
    }


def admits(node: Object, constraints: Object) -> bool:
    """Whether a pod's tolerations, node selector and required node affinity let it use the node."""
    every = node["spec"].get("taints", ())
    taints = (t for t in every if t["effect"] != "PreferNoSchedule" and t["key"] != _CORDON)
    return (
        constraints["name"] in (None, node["metadata"]["name"])
        and constraints["selector"].items() <= objects.labels(node).items()
        and all(any(_tolerates(o, t) for o in constraints["tolerations"]) for t in taints)
        and (constraints["terms"] is None or any(_meets(node, term) for term in constraints["terms"]))
    )


def _tolerates(toleration: Object, taint: Object) -> bool:
    return (
        toleration.get("effect", "") in ("", taint["effect"])
        and toleration.get("key", "") in ("", taint["key"])
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))
    )


def _meets(node: Object, term: Object) -> bool:
    """An empty term matches no node."""
    tests = [(rule, objects.labels(node).get(rule["key"])) for rule in term.get("matchExpressions", ())]
    tests += [(rule, node["metadata"]["name"]) for rule in term.get("matchFields", ())]
    return bool(tests) and all(_holds(rule, value) for rule, value in tests)


def _holds(rule: Object, value: str | None) -> bool:
    operator, values = str(rule["operator"]), list(rule.get("values", ()))
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    try:
        above = int(value or "") - int(values[0])
    except ValueError:
        return False
    return above > 0 if operator == "Gt" else above < 0
