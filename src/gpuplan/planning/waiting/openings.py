"""When the jobs that outlast a plan leave room for a shape."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import cache

from gpuplan.domain.cluster import Node, by_pool
from gpuplan.domain.problem import Job, Problem
from gpuplan.domain.runs import Run
from gpuplan.planning.waiting.fit import asks, cheapest_block, eligible, lacks
from gpuplan.planning.waiting.supply import FARTHEST_STEP


class Openings:
    """Counts cannot see that free GPUs lie apart, so no job starts before the plan leaves it a block."""

    def __init__(self, problem: Problem, running_on: Collection[Run], most: Mapping[str, int]) -> None:
        self._problem, self.most = problem, most
        self._runs = defaultdict(list)
        ends = {}
        for run in sorted(running_on, key=lambda run: run.end):
            ends.update(dict.fromkeys(run.gpus, min(run.end, FARTHEST_STEP)))
            for node in run.nodes() if asks(run.job) else ():
                self._runs[node].append(run)
        self._ends = {node.name: [ends.get(gpu, 0) for gpu in node.gpu_names()] for node in problem.nodes}
        self._has_gpus_from = cache(self._find_gpus)

    def of(self, job: Job) -> list[tuple[int, int]]:
        """For each pool: the smallest size that fits, or 0, and the step from which it does."""

        def free_from(node: Node, gpus: int) -> float:
            step = self._has_gpus_from(node.name, gpus, not job.gpus_per_node)
            return max(step, self._has_room_from(node, job)) if asks(job) else step

        nodes = by_pool(node for node in eligible(self._problem, job) if node.state == "up")
        openings = []
        for pool, most in self.most.items():
            sizes = (size for size in job.sizes() if size <= most and pool in nodes)
            blocks = ((size, cheapest_block(nodes[pool], job, size, free_from)) for size in sizes)
            openings.append(next(((size, int(block.cost)) for size, block in blocks if block), (0, 0)))
        return openings

    def _find_gpus(self, node: str, gpus: int, side_by_side: bool) -> int:
        ends = self._ends[node]
        if side_by_side and gpus > 1:
            return min(max(ends[first : first + gpus]) for first in range(len(ends) - gpus + 1))
        return sorted(ends)[gpus - 1]

    def _has_room_from(self, node: Node, job: Job) -> int:
        cpus, memory_gb = job.cpus, job.memory_gb
        for run in reversed(self._runs[node.name]):
            cpus, memory_gb = cpus + run.job.cpus, memory_gb + run.job.memory_gb
            if lacks(node, job.cpus and cpus, job.memory_gb and memory_gb):
                return min(run.end, FARTHEST_STEP)
        return 0
