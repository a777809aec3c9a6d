"""What `gpuplan init` finds on Kubernetes: nodes, queues, namespaces and services with GPUs."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from gpuplan.config.cluster import PoolSettings
from gpuplan.config.connections import KubernetesSettings
from gpuplan.config.services import ServiceKind, ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.integrations.interface import Discovery, FoundNode, FoundService
from gpuplan.integrations.kubernetes import spot
from gpuplan.integrations.kubernetes.api import KubernetesApi, RejectedError
from gpuplan.integrations.kubernetes.devices import cpus_and_memory_gb
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.objects import Object, controller_of, is_terminating, key_of
from gpuplan.integrations.kubernetes.resources import NODES, Resource
from gpuplan.integrations.kubernetes.services import KINDS, find
from gpuplan.integrations.kubernetes.workloads.job import Job

OTHER_VENDORS = ("amd.com/gpu", "gpu.intel.com/i915", "gpu.intel.com/xe", "habana.ai/gaudi")


def discover_kubernetes(settings: KubernetesSettings) -> Discovery:
    return discovery_of(settings, KubernetesApi(settings).items)


def discovery_of(settings: KubernetesSettings, read: Callable[[Resource], Sequence[Object]]) -> Discovery:
    pools = tuple(PoolSettings(name=name, gpu_resource=name) for name in OTHER_VENDORS)
    inventory = Inventory(Settings.model_construct(nodes=(), pools=pools, kubernetes=settings), read)
    jobs = [job for job in Job.find(inventory) if job.gpu_sets]
    pods = [pod for pod in inventory.gpu_pods if not is_terminating(pod)]
    services, unread = list[FoundService](), list[str]()
    for kind in KINDS:
        try:
            services += _services(kind, inventory)
        except RejectedError:  # The chart grants this right only once such a service is configured.
            unread.append(kind)
    notes = [f"No service was looked for in the kinds that may not be listed: {', '.join(unread)}."]
    return Discovery(
        [found for node in inventory.items(NODES) for found in _nodes(node, inventory)],
        sorted({job.queue for job in jobs if job.queue}),
        sorted({job.namespace for job in jobs} | {pod["metadata"]["namespace"] for pod in pods}),
        services,
        notes if unread else [],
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


def _services(kind: ServiceKind, inventory: Inventory) -> Iterator[FoundService]:
    """Those with GPUs. KServe's Deployments and a LeaderWorkerSet's StatefulSets are only parts of one."""
    [resource] = (each for each in KINDS[kind].reads() if each.kind == kind)
    for obj in inventory.items(resource):
        service = find(ServiceSettings.model_construct(kind=kind, deployment=key_of(obj)), inventory)
        is_part = controller_of(obj).get("kind") in (*KINDS, "Pod")
        if not (is_part or isinstance(service, str)) and service.replica_gpus:
            yield FoundService(
                key_of(obj),
                service.replica_gpus,
                service.obj["spec"].get("replicas", 1),
                sorted(set(map(inventory.nodes.of, service.placed_pods))),
                _model(service.pod_specs()[0]),
                kind,
                len(service.gpu_specs),
            )


def _model(pod_spec: Object) -> str | None:
    """The name under which vLLM reports its metrics, from its command line."""
    lines = (line for c in pod_spec["containers"] for line in (*c.get("command", ()), *c.get("args", ())))
    following = dict(pairwise(" ".join(lines).replace("=", " ").split()))
    names = (following.get(word, "-") for word in ("--served-model-name", "--model", "serve"))
    return next((name.strip("'\"") for name in names if not name.startswith(("-", "$"))), None)
