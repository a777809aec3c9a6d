"""What a first look at Kubernetes finds."""

from collections.abc import Sequence
from itertools import pairwise

from gpuplan.clusters.discovery import Discovery, FoundNode, FoundService
from gpuplan.clusters.kubernetes.api import Api
from gpuplan.clusters.kubernetes.pods import UNFINISHED, deployment_of, is_leaving, node_of
from gpuplan.config.kubernetes import KubernetesSettings
from gpuplan.history.kubernetes.jobs import submission_of
from gpuplan.history.kubernetes.objects import GPU_TYPE, Object, allocatable, key_of, labels, requests


def discover(settings: KubernetesSettings) -> Discovery:
    api = Api(settings)
    pods = api.items("pods", fieldSelector=UNFINISHED)
    return discovery_of(api.items("nodes"), api.items("jobs"), pods, api.items("deployments"))


def discovery_of(
    nodes: Sequence[Object], jobs: Sequence[Object], pods: Sequence[Object], deployments: Sequence[Object]
) -> Discovery:
    submissions = list(filter(None, map(submission_of, jobs)))
    pods = [pod for pod in pods if requests(pod["spec"]).gpus and not is_leaving(pod)]
    owners = {job.team for job in submissions} | {pod["metadata"]["namespace"] for pod in pods}
    return Discovery(
        [node for node in map(_node, nodes) if node.gpus],
        sorted({job.queue for job in submissions} - {""}),
        sorted(owners),
        [service for thing in deployments if (service := _service(thing, pods)).replica_gpus],
    )


def _node(node: Object) -> FoundNode:
    offered, gpu_type = allocatable(node), labels(node).get(GPU_TYPE)
    return FoundNode(
        node["metadata"]["name"], offered.gpus, gpu_type, offered.cpus or None, offered.memory_gb or None
    )


def _service(deployment: Object, pods: Sequence[Object]) -> FoundService:
    key, spec = key_of(deployment), deployment["spec"]["template"]["spec"]
    nodes = sorted({node_of(pod) for pod in pods if deployment_of(pod) == key} - {""})
    return FoundService(key, requests(spec).gpus, deployment["spec"]["replicas"], nodes, _model(spec))


def _model(pod_spec: Object) -> str | None:
    """The name under which vLLM reports its metrics, from its command line."""
    lines = (line for c in pod_spec["containers"] for line in (*c.get("command", ()), *c.get("args", ())))
    following = dict(pairwise(" ".join(lines).replace("=", " ").split()))
    names = (following.get(word, "-") for word in ("--served-model-name", "--model", "serve"))
    return next((name.strip("'\"") for name in names if not name.startswith(("-", "$"))), None)
