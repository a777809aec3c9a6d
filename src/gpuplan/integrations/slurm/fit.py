"""The nodes on which Slurm would let a waiting job start, and what the job would take of each."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from gpuplan.integrations.slurm.jobs import SlurmJob
from gpuplan.integrations.slurm.nodes import SlurmNode
from gpuplan.integrations.slurm.notation import NO_LIMIT_SECONDS, expand_hostlist
from gpuplan.model.cluster import Maintenance
from gpuplan.model.gpu_units import WHOLE
from gpuplan.model.units import Instant


def suitable(job: SlurmJob, nodes: Iterable[SlurmNode]) -> list[SlurmNode]:
    """The nodes on which Slurm would let the job start."""
    excluded, own = set(expand_hostlist(job.excluded)), set(expand_hostlist(job.own_nodes))
    fitting = [
        node
        for node in nodes
        if node.name not in excluded
        and not node.partitions.isdisjoint(job.partitions)
        and node.unit.sharing == job.sharing
        and (job.gpu_type is None or job.sharing or node.unit == job.unit)
        and (job.gpu_type is None or node.gpu_type in (None, job.gpu_type))
        and has_features(job.features, node.features)
    ]
    # Slurm may give it any unit, but it surely counts on a whole GPU if there is one.
    if job.gpu_type is None:
        have_whole = {node.name for node in fitting if node.unit == WHOLE}
        fitting = [node for node in fitting if node.unit == WHOLE or node.name not in have_whole]
    if not own:
        return fitting
    # A plan can keep a job to some nodes, but cannot insist on one. So it gets just enough others.
    others = [node for node in fitting if node.name not in own and node.state == "up"]
    return [node for node in fitting if node.name in own] + others[: max(0, job.node_count - len(own))]


def rivals_of(
    queues: Collection[str], jobs: Iterable[SlurmJob], nodes: Iterable[SlurmNode]
) -> list[SlurmJob]:
    """The jobs that are not these queues' to plan, and that wait only for room on the same nodes."""
    shared = [node for node in nodes if node.gpus and not node.partitions.isdisjoint(queues)]
    return [
        job
        for job in jobs
        if job.is_waiting and job.priority and job.reason in ("Resources", "Priority")
        if not job.is_only_for(queues) and suitable(job, shared)
    ]


def has_features(constraint: str, features: Collection[str]) -> bool:
    """Whether a node's features meet a `--constraint`.

    Slurm reads `&` and `|` from left to right. A count, as in `a100*2`, binds no single node.
    """
    if not constraint or "*" in constraint:
        return True
    stack, value, operator = list[tuple[bool, str]](), True, "&"
    for token in re.findall(r"[^&|,()\[\]]+|.", constraint):
        if token in ("&", ",", "|"):
            operator = token
        elif token in ("(", "["):
            stack.append((value, operator))
            value, operator = True, "&"
        else:
            operand = token in features
            if token in (")", "]") and stack:
                operand, (value, operator) = value, stack.pop()
            value = (value or operand) if operator == "|" else (value and operand)
    return value


def gpus_per_node(job: SlurmJob, nodes: Sequence[SlurmNode]) -> int | None:
    """Its GPUs on each node, if it needs several."""
    if job.gpus_per_node and job.gpus % job.gpus_per_node == 0:
        return job.gpus_per_node if job.gpus > job.gpus_per_node else None
    largest = max((node.gpus for node in nodes), default=job.gpus)
    fewest = max(job.node_count, len(expand_hostlist(job.own_nodes)), math.ceil(job.gpus / largest))
    return job.gpus // fewest if fewest > 1 and job.gpus % fewest == 0 else None


def around_reservations(
    job: SlurmJob, nodes: list[SlurmNode], windows: Sequence[Maintenance], now: Instant
) -> tuple[list[SlurmNode], Maintenance | None]:
    """The nodes that its whole time limit leaves clear. If too few, all, and the window that it waits for."""
    if own := next((window for window in windows if window.name == job.reservation), None):
        return [node for node in nodes if node.name in own.nodes], None
    end, names = now + (job.limit_seconds or NO_LIMIT_SECONDS), {node.name for node in nodes}
    in_the_way = [w for w in windows if w.overlaps(now, end) and not names.isdisjoint(w.nodes)]
    taken = {name for window in in_the_way for name in window.nodes}
    clear = [node for node in nodes if node.name not in taken]
    if not in_the_way or are_enough(clear, job):
        return clear, None
    return nodes, min(in_the_way, key=lambda window: window.end)


def are_enough(nodes: Sequence[SlurmNode], job: SlurmJob) -> bool:
    return len(nodes) >= job.node_count and sum(node.gpus for node in nodes) >= job.gpus


def of_one_size(job: SlurmJob, nodes: list[SlurmNode], busy: Collection[str]) -> list[SlurmNode]:
    """Nodes that are alike, for a job that takes all of a node's CPUs or memory, however much that is.

    A plan has one figure for what a job takes. So the job is offered the size that it is pinned to, or else
    one with enough empty nodes, or else the commonest.
    """
    sizes = defaultdict[object, list[SlurmNode]](list)
    for node in nodes:
        sizes[node.cpus, node.memory_gb].append(node)
    pinned = expand_hostlist(job.required) if job.pin else ()

    def preference(alike: list[SlurmNode]) -> tuple[bool, bool, int]:
        working = [node for node in alike if node.state == "up"]
        empty = [node for node in working if node.name not in busy]
        return any(node.name in pinned for node in alike), are_enough(empty, job), len(working)

    own = set(expand_hostlist(job.own_nodes))
    possible = (n for n in sizes.values() if are_enough(n, job) and own <= {node.name for node in n})
    return max(possible, key=preference, default=nodes)
