"""The cluster with its GPUs numbered, and what running jobs leave of it."""

from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from gpuplan.domain.problem import Job, Problem
from gpuplan.domain.rules import usable_holdings
from gpuplan.domain.units import Ints


class Layout:
    """GPUs are numbered node by node, and nodes pool by pool. `busy_until[gpu]` is when its job ends."""

    def __init__(self, problem: Problem) -> None:
        named = [node.pool for node in problem.nodes] + [service.pool for service in problem.services]
        self.pools = list(dict.fromkeys(named))
        by_pool = [[node for node in problem.nodes if node.pool == pool] for pool in self.pools]
        self.nodes = [node for nodes in by_pool for node in nodes]
        self.first_node = ints(accumulate(map(len, by_pool), initial=0))
        self.first_gpu = ints(accumulate((node.gpus for node in self.nodes), initial=0))
        self.node = np.repeat(np.arange(len(self.nodes)), [node.gpus for node in self.nodes])
        bounds = self.first_gpu[self.first_node].tolist()
        self.spans = [slice(bounds[pool], bounds[pool + 1]) for pool in range(len(self.pools))]

        node_by_gpu = {gpu: node for node in self.nodes for gpu in node.gpu_names()}
        self.names = list(node_by_gpu)
        self.number = {name: number for number, name in enumerate(self.names)}
        holdings = usable_holdings(problem, node_by_gpu)
        self.holdings = [[self.number[gpu] for gpu in holdings[s.name]] for s in problem.services]
        self.busy_until = self._running_jobs(problem)

        self._node_sizes = [[node.gpus for node in nodes] for nodes in by_pool]
        self._fits: dict[tuple[int, int, int], bool] = {}

    def fits(self, job: Job, size: int, pool: int) -> bool:
        """Whether the job could run on that many GPUs of the pool, if the pool were empty."""
        key = pool, size, min(job.gpus_per_node or 0, size)
        if key not in self._fits:
            self._fits[key] = _has_block(self._node_sizes[pool], *key[1:])
        return self._fits[key] and job.may_use(self.pools[pool])

    def _running_jobs(self, problem: Problem) -> Ints:
        busy_until = [0] * len(self.names)
        for job in problem.jobs:
            if job.holding:
                end = min(problem.run_steps(job, len(job.holding)), problem.horizon_steps)
                for gpu in map(self.number.get, job.holding):
                    if gpu is not None and end > busy_until[gpu]:
                        busy_until[gpu] = end
        return ints(busy_until)


def ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int64)


def _has_block(node_sizes: list[int], size: int, per_node: int) -> bool:
    if per_node:
        return size % per_node == 0 and sum(gpus >= per_node for gpus in node_sizes) * per_node >= size
    if size <= max(node_sizes, default=0):
        return True
    totals = 1  # Bit n is set if some whole nodes add up to n.
    for gpus in node_sizes:
        totals |= totals << gpus
    return bool(totals >> size & 1)
