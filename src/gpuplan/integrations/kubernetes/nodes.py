"""The pools' nodes: which of them work, which a pod may use, and how a pod is pinned to one."""

import json
from collections.abc import Sequence
from dataclasses import replace

from gpuplan.config.node_pools import NodePools
from gpuplan.config.settings import Settings
from gpuplan.integrations.kubernetes.devices import GPU, GPU_TYPE, Devices
from gpuplan.integrations.kubernetes.objects import Object, condition, labels
from gpuplan.model.cluster import Node

HOSTNAME = "kubernetes.io/hostname"
# A cordon makes the node drained, for every job alike.
_CORDON = "node.kubernetes.io/unschedulable"
# Clouds taint their GPU nodes with the resource's name, and give this to each pod that asks for it. They do
# not give it to templates.
_GPU_TOLERATION = {"key": GPU, "operator": "Exists", "effect": "NoSchedule"}


class Nodes:
    """The nodes of Kubernetes' pools. `in_pools` has them all, and `working` those that are ready."""

    def __init__(self, settings: Settings, objects: Sequence[Object], devices: Devices) -> None:
        self.node_pools = NodePools(settings, "kubernetes")
        self.in_pools: dict[str, Node] = {}
        self.working: dict[str, Node] = {}
        self.interrupted: frozenset[str] = frozenset()
        self.warnings: list[str] = []
        self._objects = {node["metadata"]["name"]: node for node in objects}
        self._eligible: dict[str, list[Node]] = {}
        for name, obj in self._objects.items():
            offered = devices.offered(obj)
            if node := self.node_pools.node(name, offered.gpus, labels(obj).get(GPU_TYPE)):
                state = "drained" if obj["spec"].get("unschedulable") else node.state
                node = replace(node, cpus=offered.cpus, memory_gb=offered.memory_gb, state=state)
                self.in_pools[name] = node
                if offered.gpus and condition(obj, "Ready"):
                    self.working[name] = node
            elif offered.gpus:
                self.warnings.append(
                    f"Kubernetes node {name} is in no pool, so it is ignored; add it to nodes."
                )
        for node in settings.cluster_nodes():
            if node.pool in self.node_pools.pools and node.name not in self.working:
                why = f"is not ready, or offers no {GPU}" if node.name in self._objects else "does not exist"
                self.warnings.append(f"Kubernetes node {node.name} {why}.")

    def of(self, pod: Object) -> str:
        """The node whose GPUs the pod has, which is empty until it is scheduled."""
        return str(pod["spec"].get("nodeName", ""))

    def object_of(self, node: str) -> Object:
        return self._objects[node]

    def may_be_ours(self, node: str) -> bool:
        """A node that no longer exists gets the benefit of the doubt."""
        return node in self.in_pools or node not in self._objects

    def left_beside(self, pods: Sequence[Object], devices: Devices) -> tuple[Node, ...]:
        """The working nodes, with the CPUs and memory that these pods leave for jobs."""
        left = dict(self.working)
        for pod in pods:
            if node := left.get(self.of(pod)):
                asked = devices.of_pod(pod)
                cpus, memory = (node.cpus or 0) - asked.cpus, (node.memory_gb or 0) - asked.memory_gb
                left[node.name] = replace(node, cpus=max(cpus, 0), memory_gb=max(memory, 0))
        return tuple(left.values())

    def eligible(self, pod_spec: Object, namespace: str) -> list[Node]:
        """The nodes that admit such a pod with GPUs, even if they are down for now."""
        constraints = constraints_of(pod_spec)
        constraints["tolerations"] = [*constraints["tolerations"], _GPU_TOLERATION]
        if (key := json.dumps(constraints)) not in self._eligible:
            nodes = self.in_pools.values()
            self._eligible[key] = [node for node in nodes if admits(self.object_of(node.name), constraints)]
        return self._eligible[key]

    def selector(self, node: str) -> dict[str, str]:
        """The node selector that matches this node alone."""
        obj = self.object_of(node)
        return {HOSTNAME: labels(obj).get(HOSTNAME, obj["metadata"]["name"])}

    def tolerations_to_add(self, pod_spec: Object, node: str) -> list[Object]:
        """What the pod lacks for the node's GPU taint, on a cluster that does not add it."""
        taints = self.object_of(node)["spec"].get("taints", ())
        own = pod_spec.get("tolerations", ())
        lacks = any(_tolerates(_GPU_TOLERATION, t) and not any(_tolerates(o, t) for o in own) for t in taints)
        return [_GPU_TOLERATION] if lacks else []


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
        and constraints["selector"].items() <= labels(node).items()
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
    tests = [(rule, labels(node).get(rule["key"])) for rule in term.get("matchExpressions", ())]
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
