"""Where and when Slurm would let a waiting job start."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from gpuplan.clusters.slurm.hosts import Host
from gpuplan.clusters.slurm.jobs import Job
from gpuplan.domain.outage import Maintenance
from gpuplan.domain.units import Instant
from gpuplan.history.slurm.notation import NO_LIMIT_SECONDS, hosts_in


def suitable(job: Job, hosts: Iterable[Host]) -> list[Host]:
    excluded, own = set(hosts_in(job.excluded)), set(hosts_in(job.own_nodes))
    fitting = [
        host
        for host in hosts
        if host.name not in excluded
        and not host.partitions.isdisjoint(job.partitions)
        and (job.gpu_type is None or host.gpu_type in (None, job.gpu_type))
        and has_features(job.features, host.features)
    ]
    if not own:
        return fitting
    # A plan can keep a job to some nodes, but cannot insist on one. So it gets just enough others.
    others = [host for host in fitting if host.name not in own and host.state == "up"]
    return [host for host in fitting if host.name in own] + others[: max(0, job.node_count - len(own))]


def has_features(constraint: str, features: Collection[str]) -> bool:
    """Slurm reads `&` and `|` from left to right. A count, as in `a100*2`, binds no single node."""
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


def share_of(job: Job, hosts: Sequence[Host]) -> int | None:
    """Its GPUs on each node, if it needs several."""
    if job.gpus_per_node and job.gpus % job.gpus_per_node == 0:
        return job.gpus_per_node if job.gpus > job.gpus_per_node else None
    largest = max((host.gpus for host in hosts), default=job.gpus)
    fewest = max(job.node_count, len(hosts_in(job.own_nodes)), math.ceil(job.gpus / largest))
    return job.gpus // fewest if fewest > 1 and job.gpus % fewest == 0 else None


def around_reservations(
    job: Job, hosts: list[Host], windows: Sequence[Maintenance], now: Instant
) -> tuple[list[Host], Maintenance | None]:
    """The nodes that its whole time limit leaves clear. If too few, all, and the window that it waits for."""
    if own := next((window for window in windows if window.name == job.reservation), None):
        return [host for host in hosts if host.name in own.nodes], None
    end, names = now + (job.limit_seconds or NO_LIMIT_SECONDS), {host.name for host in hosts}
    in_the_way = [w for w in windows if w.overlaps(now, end) and not names.isdisjoint(w.nodes)]
    taken = {node for window in in_the_way for node in window.nodes}
    clear = [host for host in hosts if host.name not in taken]
    if not in_the_way or (len(clear) >= job.node_count and sum(host.gpus for host in clear) >= job.gpus):
        return clear, None
    return hosts, min(in_the_way, key=lambda window: window.end)


class Dependencies:
    """Which unfinished jobs each job waits for. Slurm does not keep this up to date for a held one."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._by_id, self._by_name = defaultdict[str, list[Job]](list), defaultdict[object, list[Job]](list)
        self._throttled: dict[str, Job] = {}
        for job in sorted(jobs, key=lambda job: (job.is_waiting, not job.mark, _place(job))):
            whole = str(_place(job)[0])
            family = self._by_id[whole]
            if job.most_tasks and len(family) >= job.most_tasks:
                self._throttled[job.id] = family[-job.most_tasks]
            for key in {job.id, whole, str(job.number) if "_" not in job.id else whole}:
                self._by_id[key].append(job)
            self._by_name[job.user, job.name].append(job)

    def of(self, job: Job) -> tuple[str, ...]:
        """Of alternatives (`?`), the one with the least left to wait for."""
        text = re.sub(r"\(\w+\)|\+\d+|_\*", "", job.dependency)
        ways = ([j for term in way.split(",") for j in self._awaited(job, term)] for way in text.split("?"))
        turn = [self._throttled[job.id]] if job.id in self._throttled else []
        return tuple(dict.fromkeys(other.id for other in (*min(ways, key=len), *turn)))

    def _awaited(self, job: Job, term: str) -> list[Job]:
        kind, *ids = term.split(":")
        if kind == "singleton":
            return [other for other in self._by_name[job.user, job.name] if _place(other) < _place(job)]
        if kind == "aftercorr" and "_" in job.id:
            ids = [f"{array}_{_place(job)[1]}" for array in ids]
        others = [other for job_id in ids for other in self._by_id.get(job_id, ())]
        return [other for other in others if other.is_waiting or kind != "after"]


def _place(job: Job) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", job.id)))
