"""Services as arrays. Each is split into a floor, which is fixed, and replicas that come and go above it."""

from collections import Counter
from itertools import pairwise

import numpy as np

from gpuplan.domain.problem import Problem
from gpuplan.domain.units import Ints
from gpuplan.planning.floors import lay_floors
from gpuplan.planning.kernels.arrays import Floors, Services
from gpuplan.planning.kernels.tables import fill_services
from gpuplan.planning.layout import Layout, ints


def service_arrays(problem: Problem, layout: Layout) -> tuple[Services, Floors]:
    services, horizon, gpus = problem.services, problem.horizon_steps, len(layout.names)
    liking = _liking(layout)
    rank = liking.argsort()
    replica = ints(service.replica_gpus for service in services)
    budget = np.empty((len(services), horizon), np.int64)
    for number, service in enumerate(services):
        budget[number] = min(service.swap_cap // service.replica_gpus, 2 * gpus)
        budget[number, 0] = min(service.swaps_allowed(0) // service.replica_gpus, 2 * gpus)
    floors, elastic = lay_floors(layout, liking, rank, budget)
    by_priority = sorted(range(len(services)), key=lambda number: -services[number].priority)

    held = np.zeros((len(services), gpus + max((s.replica_gpus for s in services), default=0)), np.int64)
    for number, above in enumerate(elastic):
        held[number, : len(above)] = above
    arrays = Services(
        pool=ints(layout.pools.index(service.pool) for service in services),
        replica=replica,
        by_priority=ints(by_priority),
        most=np.empty_like(budget),
        level=np.empty_like(budget),
        budget=budget,
        unmet=np.array([service.demand for service in services], float).reshape(-1, horizon),
        price=np.array([problem.penalty * s.priority * problem.step_hours for s in services], float),
        inherited=ints(map(len, elastic)) // replica,
        held=held,
        liking=liking,
        rank=rank,
    )
    bands = np.array([(s.min_gpus, min(s.max_gpus, gpus)) for s in services], np.int64).reshape(-1, 2)
    fill_services(arrays, floors, bands, layout.node, layout.in_window)
    return arrays, floors


def _needed_whole(layout: Layout) -> set[str]:
    """Nodes of which some waiting job, being confined to them, needs every GPU."""
    confined = [job for job in layout.problem.jobs if job.nodes and not job.holding]
    gpus = Counter({node.name: node.gpus for node in layout.nodes} if confined else ())
    return {node for job in confined if job.gpus >= sum(gpus[n] for n in job.nodes) for node in job.nodes}


def _liking(layout: Layout) -> Ints:
    """Services pack into nodes that they use already, then into busy ones, and so leave whole nodes free."""
    first_gpu, node_of = layout.first_gpu.tolist(), layout.node.tolist()
    held = Counter(node_of[gpu] for gpus in layout.holdings for gpu in gpus)
    busy_until, open_steps = layout.busy_until.tolist(), [0] * len(layout.nodes)
    if layout.problem.maintenance:
        open_steps = (~layout.in_window).cumprod(axis=0).sum(axis=0).tolist()

    needed = _needed_whole(layout)

    def appeal(node: int) -> tuple[int, ...]:
        # They cling to drained nodes, which they could not take back, and shun those with a window soon.
        busy = sum(busy_until[first_gpu[node] : first_gpu[node + 1]])
        is_drained, is_needed = layout.nodes[node].state == "drained", layout.nodes[node].name in needed
        return is_drained, open_steps[node], not is_needed, held[node], busy, node

    liking: list[int] = []
    for first, stop in pairwise(layout.first_node.tolist()):
        for node in sorted(range(first, stop), key=appeal, reverse=True):
            liking += reversed(range(first_gpu[node], first_gpu[node + 1]))
    return ints(liking)
