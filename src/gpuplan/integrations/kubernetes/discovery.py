"""What `gpuplan init` finds on Kubernetes: nodes, queues, namespaces and Deployments with GPUs."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from gpuplan.config.cluster import PoolSettings
from gpuplan.config.connections import KubernetesSettings
from gpuplan.config.settings import Settings
from gpuplan.integrations.interface import Discovery, FoundNode, FoundService
from gpuplan.integrations.kubernetes import spot
from gpuplan.integrations.kubernetes.api import KubernetesApi, RejectedError
from gpuplan.integrations.kubernetes.devices import cpus_and_memory_gb
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.objects import Object, deployment_of, is_terminating, key_of
from gpuplan.integrations.kubernetes.resources import DEPLOYMENTS, NODES, Resource
from gpuplan.integrations.kubernetes.workloads.job import Job

OTHER_VENDORS = ("amd.com/gpu", "gpu.intel.com/i915", "gpu.intel.com/xe", "habana.ai/gaudi")


def discover_kubernetes(settings: KubernetesSettings) -> Discovery:
    return discovery_of(settings, KubernetesApi(settings).items)


def discovery_of(settings: KubernetesSettings, read: Callable[[Resource], Sequence[Object]]) -> Discovery:
    pools = tuple(PoolSettings(name=name, gpu_resource=name) for name in OTHER_VENDORS)
    inventory = Inventory(Settings.model_construct(nodes=(), pools=pools, kubernetes=settings), read)
    jobs = [job for job in Job.find(inventory) if job.gpu_sets]
    pods = [pod for pod in inventory.gpu_pods if not is_terminating(pod)]
    try:
        deployments, notes = inventory.items(DEPLOYMENTS), []
    except RejectedError as error:  # The chart grants this right only once a service is configured.
        deployments, notes = [], [f"No services were looked for. {error}"]
    services = (_service(deployment, pods, inventory) for deployment in deployments)
    return Discovery(
        [found for node in inventory.items(NODES) for found in _nodes(node, inventory)],
        sorted({job.queue for job in jobs if job.queue}),
        sorted({job.namespace for job in jobs} | {pod["metadata"]["namespace"] for pod in pods}),
        [service for service in services if service.replica_gpus],
        notes,
    )


def _nodes(node: Object, inventory: Inventory) -> Iterator[FoundNode]:
    cpus, memory_gb = cpus_and_memory_gb(node)
    for unit, gpus, gpu_type, (resource, *_) in inventory.devices.offers(node):
        is_told = "/" in resource and resource != inventory.devices.resources[0]
        yield FoundNode(
            node["metadata"]["name"],
            gpus,
            gpu_type,
            cpus or None,
            memory_gb or None,
            unit,
            resource if is_told else None,
            unit.share if unit.sharing else None,
            spot.is_labelled(node),
        )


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
