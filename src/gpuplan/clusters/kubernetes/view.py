"""One reading of the cluster, indexed."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpuplan.clusters.kubernetes.api import Api
from gpuplan.clusters.kubernetes.autoscalers import Autoscaler, autoscalers_of
from gpuplan.clusters.kubernetes.matching import admits, constraints_of
from gpuplan.clusters.kubernetes.pods import (
    HOSTNAME,
    UNFINISHED,
    deployment_of,
    is_finished,
    is_leaving,
    node_of,
)
from gpuplan.config.settings import Settings
from gpuplan.domain.cluster import Node
from gpuplan.history.kubernetes.objects import (
    GPU,
    GPU_TYPE,
    Object,
    allocatable,
    condition,
    controller_of,
    key_of,
    labels,
    requests,
)
from gpuplan.history.siting import Siting


class View:
    """`nodes` are the pools' working nodes, and `pods` the unfinished ones with GPUs, wherever they are."""

    def __init__(
        self,
        settings: Settings,
        nodes: Sequence[Object],
        jobs: Sequence[Object],
        pods: Sequence[Object],
        deployments: Sequence[Object] = (),
        autoscalers: Mapping[str, Autoscaler] | None = None,
    ) -> None:
        self.settings, self.siting = settings, Siting(settings, "kubernetes")
        self.jobs = {key_of(job): job for job in jobs}
        self.deployments = {key_of(deployment): deployment for deployment in deployments}
        self.autoscalers = autoscalers or {}
        self.warnings: list[str] = []
        self.nodes: dict[str, Node] = {}
        self.sited: dict[str, Node] = {}
        self._objects = {node["metadata"]["name"]: node for node in nodes}
        self._eligible: dict[str, list[Node]] = {}
        self._site_nodes()
        self.pods: list[Object] = []
        self._staying: dict[str | None, list[Object]] = defaultdict(list)
        for pod in pods:
            if not is_finished(pod):
                self._add(pod)

    def pods_of(self, job: Object) -> list[Object]:
        return self._staying[job["metadata"]["uid"]]

    def replicas_of(self, deployment: Object) -> list[Object]:
        return self._staying[key_of(deployment)]

    def hostname(self, node: str) -> str:
        return labels(self._objects[node]).get(HOSTNAME, node)

    def may_be_ours(self, node: str) -> bool:
        return node in self.sited or node not in self._objects

    def eligible(self, pod_spec: Object) -> list[Node]:
        """Nodes that are down for now are among them."""
        constraints = constraints_of(pod_spec)
        if (key := json.dumps(constraints)) not in self._eligible:
            self._eligible[key] = [
                n for n in self.sited.values() if admits(self._objects[n.name], constraints)
            ]
        return self._eligible[key]

    def _site_nodes(self) -> None:
        for name, thing in self._objects.items():
            offered = allocatable(thing)
            if node := self.siting.node(name, offered.gpus, labels(thing).get(GPU_TYPE)):
                state = "drained" if thing["spec"].get("unschedulable") else node.state
                self.sited[name] = replace(node, cpus=offered.cpus, memory_gb=offered.memory_gb, state=state)
                if offered.gpus and condition(thing, "Ready"):
                    self.nodes[name] = self.sited[name]
            elif offered.gpus:
                self.warnings.append(
                    f"Kubernetes node {name} is in no pool, so it is ignored; add it to nodes."
                )
        for node in self.settings.cluster_nodes():
            if node.pool in self.siting.pools and node.name not in self.nodes:
                why = f"is not ready, or offers no {GPU}" if node.name in self._objects else "does not exist"
                self.warnings.append(f"Kubernetes node {node.name} {why}.")

    def _add(self, pod: Object) -> None:
        asked, deployment = requests(pod["spec"]), deployment_of(pod)
        if asked.gpus:
            self.pods.append(pod)
            if not is_leaving(pod):
                self._staying[deployment or controller_of(pod).get("uid")].append(pod)
        if (not asked.gpus or deployment in self.deployments) and (node := self.nodes.get(node_of(pod))):
            cpus, memory = (node.cpus or 0) - asked.cpus, (node.memory_gb or 0) - asked.memory_gb
            self.nodes[node.name] = replace(node, cpus=max(cpus, 0), memory_gb=max(memory, 0))


def read_view(api: Api, settings: Settings) -> View:
    """Pods are read last, so that none is older than what its owner is seen to want."""
    keys = [service.deployment for service in settings.services if service.deployment]
    deployments = [found for key in keys if (found := api.get("deployments", key))]
    autoscalers = autoscalers_of(api, keys)
    nodes, jobs = api.items("nodes"), api.items("jobs")
    return View(settings, nodes, jobs, api.items("pods", fieldSelector=UNFINISHED), deployments, autoscalers)
