"""Reading a workload, or pods that are only observed, as a `JobSpec`. Its namespace is its user and team."""

from collections.abc import Sequence
from dataclasses import replace

from gpuplan.ingest.description import described
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.layout import gpus_in, shape_of, stages_of
from gpuplan.integrations.kubernetes.objects import Object, annotations, created
from gpuplan.integrations.kubernetes.observed import ObservedWork, gpus_by_node
from gpuplan.integrations.kubernetes.workloads.interface import DESCRIPTION, Workload
from gpuplan.model.cluster import Node
from gpuplan.model.jobs import JobSpec

# No nodes at all would mean any node.
NO_NODE = "(none matches its selector, affinity and tolerations)"


def spec_of(workload: Workload) -> tuple[JobSpec | None, str | None]:
    """A live workload with the nodes that it may use, and a warning if its description had to be ignored."""
    if (job := plain_spec_of(workload)) is None:
        return None, None
    nodes = eligible_nodes(workload)
    job = replace(job, managed=workload.is_managed, **_kept_to(nodes, workload.inventory))
    if nodes and job.gpus > (job.gpus_per_node or 0) and (shape := shape_of(stages_of(workload), nodes)):
        each = shape.each
        job = replace(job, gpus=shape.gpus, gpus_per_node=each.gpus, cpus=each.cpus, memory_gb=each.memory_gb)
    return as_described(workload, job)


def plain_spec_of(workload: Workload) -> JobSpec | None:
    """What its own fields ask for, or None if that is no GPU."""
    if not (stages := stages_of(workload)):
        return None
    pods = [asked for stage in stages for asked in stage]
    return JobSpec(
        id=workload.id,
        submitted=workload.submitted,
        gpus=max(map(gpus_in, stages)),
        gpus_per_node=max(asked.gpus for asked in pods),
        cpus=max(asked.cpus for asked in pods),
        memory_gb=max(asked.memory_gb for asked in pods),
        limit_seconds=workload.limit_seconds,
        team=workload.namespace,
        queue=workload.queue or "",
        description={"user": workload.namespace, "name": workload.series},
        manager="kubernetes",
    )


def as_described(workload: Workload, plain: JobSpec) -> tuple[JobSpec, str | None]:
    """Add its team and its description. Also returns a warning if that had to be ignored."""
    job, warning = described(plain, workload.namespace, workload.description, workload.inventory.settings)
    after = tuple(name if "/" in name else f"{workload.namespace}/{name}" for name in job.after)
    return replace(job, after=after) if after else job, warning


def eligible_nodes(workload: Workload) -> list[Node]:
    """The nodes that admit every one of its pods that has GPUs."""
    first, *others = (
        workload.inventory.nodes.eligible(s.spec, workload.namespace) for s, _ in workload.gpu_sets
    )
    for other in map(set, others):
        first = [node for node in first if node in other]
    return first


def spec_of_observed(work: ObservedWork, inventory: Inventory) -> JobSpec:
    """gpuplan plans around such a job, and never starts it."""
    pod = min(work.pods, key=created)
    namespace, asked = pod["metadata"]["namespace"], inventory.devices.of_pod(pod)
    held = sum(gpus_by_node(work.pods, inventory).values())
    pods = -(-max(held, sum(map(inventory.gpus_of, work.unfinished))) // asked.gpus)
    job = JobSpec(
        id=work.id,
        submitted=created(pod),
        gpus=max(pods, 1) * asked.gpus,
        gpus_per_node=asked.gpus,
        cpus=asked.cpus,
        memory_gb=asked.memory_gb,
        limit_seconds=pod["spec"].get("activeDeadlineSeconds") if len(work.pods) == 1 else None,
        description={"user": namespace, "name": work.owner["name"]},
        manager="kubernetes",
        managed=False,
        **_kept_to(inventory.nodes.eligible(pod["spec"], namespace), inventory),
    )
    return described(job, namespace, annotations(pod).get(DESCRIPTION, ""), inventory.settings)[0]


def _kept_to(eligible: Sequence[Node], inventory: Inventory) -> Object:
    """The `pools` and `nodes` of a job that may use just these."""
    if not eligible:
        return {"pools": inventory.nodes.node_pools.pools, "nodes": (NO_NODE,)}
    pools = tuple(dict.fromkeys(node.pool for node in eligible))
    narrowed = len(eligible) < sum(node.pool in pools for node in inventory.nodes.in_pools.values())
    return {"pools": pools, "nodes": tuple(node.name for node in eligible) if narrowed else ()}
