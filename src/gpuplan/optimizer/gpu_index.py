"""The cluster with its GPUs numbered, and what running jobs and maintenance leave of it."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from gpuplan.model.checker import usable_holdings
from gpuplan.model.cluster import Node
from gpuplan.model.eligibility import Eligibility, requirements_of
from gpuplan.model.placement import cheapest_block
from gpuplan.model.problem import Job, Problem
from gpuplan.model.units import Ints
from gpuplan.optimizer.heuristic.kernels.arrays import NEVER


class GpuIndex:
    """A number for each GPU and node of a problem, and when each is free.

    GPUs are numbered node by node, nodes island by island, and islands pool by pool.

    `ends[job id]` is the step at which a running job ends or is stopped, and `busy_until[gpu]` the same, cut
    by the horizon. A job that starts on a node must end by `open_until[step, node]`, which is the step itself
    if the node takes no work then. Nothing changes after `reach`, which is the horizon or past it.
    """

    def __init__(self, problem: Problem, stops: Mapping[str, int] | None = None) -> None:
        self.problem, self.stops = problem, stops or {}
        named = [node.pool for node in problem.nodes] + [service.pool for service in problem.services]
        self.pools = list(dict.fromkeys(named))
        by_pool = [[node for node in problem.nodes if node.pool == pool] for pool in self.pools]
        by_island = [sorted(nodes, key=_island) for nodes in by_pool]
        self.nodes = [node for nodes in by_island for node in nodes]
        self.eligibility = Eligibility(self.nodes, problem.pool, problem.teams, problem.maintenance)
        islands = [[len(list(group)) for _, group in groupby(nodes, _island)] for nodes in by_island]
        self.first_island = firsts(map(len, islands))
        self.island_nodes = firsts(nodes for pool in islands for nodes in pool)
        self.first_node = self.island_nodes[self.first_island]
        sizes = [node.gpus for node in self.nodes]
        self.first_gpu = firsts(sizes)
        self.node = np.arange(len(sizes)).repeat(sizes)
        bounds = self.first_gpu[self.first_node].tolist()
        self.spans = [slice(bounds[pool], bounds[pool + 1]) for pool in range(len(self.pools))]

        node_by_gpu = {gpu: node for node in self.nodes for gpu in node.gpu_names()}
        self.names = list(node_by_gpu)
        self.number = {name: number for number, name in enumerate(self.names)}
        holdings = usable_holdings(problem, node_by_gpu)
        self.holdings = [[self.number[gpu] for gpu in holdings[s.name]] for s in problem.services]
        self.running = [job for job in problem.jobs if job.holding]
        self.ends = {j.id: self.stops.get(j.id, problem.run_steps(j, len(j.holding))) for j in self.running}
        self.busy_until = self._busy_until()

        self.has_closures = bool(problem.maintenance) or any(node.state != "up" for node in self.nodes)
        last_window = max((window.start for window in problem.maintenance), default=0)
        self.reach = min(max(problem.horizon_steps, last_window + 1), NEVER)
        self.in_window = np.zeros((problem.horizon_steps, len(sizes)), np.bool_)
        self.open_until = np.full(self.in_window.shape, self.reach)
        if self.has_closures:
            self._close_nodes()
        self._fits: dict[object, bool] = {}

    def fits(self, job: Job, size: int, pool: int) -> bool:
        """Whether the job could run on that many GPUs of the pool, if the pool were empty."""
        key = pool, size, job.gpus_per_node, requirements_of(job)
        if key not in self._fits:
            name, usable = self.pools[pool], self.eligibility.usable_nodes(job)
            self._fits[key] = has_block([node for node in usable if node.pool == name], job, size)
        return self._fits[key]

    def capacity(self) -> Ints:
        """[pool, step]: the GPUs that are open to new work, and that no running job holds."""
        steps = np.arange(self.problem.horizon_steps)[:, None]
        is_free = (steps >= self.busy_until) & (self.open_until > steps)[:, self.node]
        counts = [is_free[:, span].sum(axis=1) for span in self.spans]
        return np.array(counts, np.int64).reshape(-1, len(steps))

    def off_limits(self) -> NDArray[np.bool_]:
        """[step, node]: closed nodes. If a whole pool is under maintenance, its services may as well stay."""
        if not self.has_closures:
            return self.in_window
        is_closed = self.open_until <= np.arange(self.problem.horizon_steps)[:, None]
        for first, stop in pairwise(self.first_node.tolist()):
            is_closed[is_closed[:, first:stop].all(axis=1), first:stop] = False
        return is_closed | np.array([node.state != "up" for node in self.nodes], np.bool_)

    def _busy_until(self) -> Ints:
        busy_until = [0] * len(self.names)
        for job in self.running:
            end = min(self.ends[job.id], self.problem.horizon_steps)
            for gpu in map(self.number.get, job.holding):
                if gpu is not None and end > busy_until[gpu]:
                    busy_until[gpu] = end
        return ints(busy_until)

    def _close_nodes(self) -> None:
        steps = np.arange(self.problem.horizon_steps)[:, None]
        for window in self.problem.maintenance:
            names, start, end = set(window.nodes), max(0, window.start), max(0, window.end)
            nodes = [number for number, node in enumerate(self.nodes) if node.name in names]
            self.in_window[start:end, nodes] = True
            closes = np.maximum(steps[:end], min(start, self.reach - 1))
            self.open_until[:end, nodes] = np.minimum(self.open_until[:end, nodes], closes)
        self.open_until[:, [node.state != "up" for node in self.nodes]] = steps


def ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int64)


def firsts(lengths: Iterable[int]) -> Ints:
    """Where each of these ranges begins if they are laid end to end, and where the last ends."""
    return ints(accumulate(lengths, initial=0))


def has_block(nodes: Sequence[Node], job: Job, size: int) -> bool:
    """Whether these nodes, if they were empty, would hold the job at that size."""
    fits_first_node = nodes and size <= min(nodes[0].gpus, job.gpus_per_node or size)  # Most jobs do.
    return bool(fits_first_node or cheapest_block(nodes, size, job.gpus_per_node))


def _island(node: Node) -> str:
    return node.island
