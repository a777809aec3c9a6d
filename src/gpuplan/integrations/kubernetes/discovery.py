"""What `gpuplan init` finds on Kubernetes: nodes, queues, namespaces and Deployments with GPUs."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from gpuplan.config.connections import KubernetesSettings
from gpuplan.config.settings import Settings
from gpuplan.integrations.interface import Discovery, FoundNode, FoundService
from gpuplan.integrations.kubernetes.api import KubernetesApi
from gpuplan.integrations.kubernetes.devices import GPU_TYPE
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.objects import Object, deployment_of, is_terminating, key_of, labels
from gpuplan.integrations.kubernetes.resources import DEPLOYMENTS, NODES, Resource
from gpuplan.integrations.kubernetes.workloads.job import Job


def discover_kubernetes(settings: KubernetesSettings) -> Discovery:
    return discovery_of(settings, KubernetesApi(settings).items)


def discovery_of(settings: KubernetesSettings, read: Callable[[Resource], Sequence[Object]]) -> Discovery:
    inventory = Inventory(Settings.model_construct(nodes=(), kubernetes=settings), read)
    jobs = [job for job in Job.find(inventory) if job.gpu_sets]
    pods = [pod for pod in inventory.gpu_pods if not is_terminating(pod)]
    nodes = (_node(node, inventory) for node in inventory.items(NODES))
    services = (_service(deployment, pods, inventory) for deployment in inventory.items(DEPLOYMENTS))
    return Discovery(
        [node for node in nodes if node.gpus],
        sorted({job.queue for job in jobs if job.queue}),
        sorted({job.namespace for job in jobs} | {pod["metadata"]["namespace"] for pod in pods}),
        [service for service in services if service.replica_gpus],
    )


def _node(node: Object, inventory: Inventory) -> FoundNode:
    offered, gpu_type = inventory.devices.offered(node), labels(node).get(GPU_TYPE)
    name = node["metadata"]["name"]
    return FoundNode(name, offered.gpus, gpu_type, offered.cpus or None, offered.memory_gb or None)


def _service(deployment: Object, pods: Sequence[Object], inventory: Inventory) -> FoundService:
    key, spec = key_of(deployment), deployment["spec"]["template"]["spec"]
    nodes = sorted({inventory.nodes.of(pod) for pod in pods if deployment_of(pod) == key} - {""})
    gpus = inventory.devices.requests(spec, deployment["metadata"]["namespace"]).gpus
    return FoundService(key, gpus, deployment["spec"]["replicas"], nodes, _model(spec))


def _model(pod_spec: Object) -> str | None:
    """The name under which vLLM reports its metrics, from its command line."""
    lines = (line for c in pod_spec["containers"] for line in (*c.get("command", ()), *c.get("args", ())))
    following = dict(pairwise(" ".join(lines).replace("=", " ").split()))
    names = (following.get(word, "-") for word in ("--served-model-name", "--model", "serve"))
    return next((name.strip("'\"") for name in names if not name.startswith(("-", "$"))), None)
