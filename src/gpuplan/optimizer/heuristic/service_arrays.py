"""Services as arrays. Each is split into a floor, and replicas that come and go above it.

The floor is the GPUs that a service holds whatever the jobs do. It is fixed before any job is placed.
"""

from collections import Counter
from itertools import groupby, pairwise

import numpy as np

from gpuplan.model.problem import Problem, Service
from gpuplan.model.units import Ints
from gpuplan.optimizer.gpu_index import GpuIndex, ints
from gpuplan.optimizer.heuristic.kernels.arrays import NOBODY, Floors, ServiceArrays
from gpuplan.optimizer.heuristic.kernels.tables import fill_services


def service_arrays(problem: Problem, gpu_index: GpuIndex) -> tuple[ServiceArrays, Floors]:
    services, horizon, gpus = problem.services, problem.horizon_steps, len(gpu_index.names)
    preference = _liking(gpu_index)
    rank = preference.argsort()
    replica = ints(service.replica_gpus for service in services)
    budget = np.empty((len(services), horizon), np.int64)
    for number, service in enumerate(services):
        budget[number] = min(service.swap_cap // service.replica_gpus, 2 * gpus)
        budget[number, 0] = min(service.swaps_allowed(0) // service.replica_gpus, 2 * gpus)
    floors, elastic = _lay_floors(gpu_index, preference, rank, budget)
    by_priority = sorted(range(len(services)), key=lambda number: -services[number].priority)

    held = np.zeros((len(services), gpus + max((s.replica_gpus for s in services), default=0)), np.int64)
    for number, above in enumerate(elastic):
        held[number, : len(above)] = above
    arrays = ServiceArrays(
        pool=ints(gpu_index.pools.index(service.pool) for service in services),
        replica=replica,
        by_priority=ints(by_priority),
        most=np.empty_like(budget),
        level=np.empty_like(budget),
        budget=budget,
        unmet=np.array([service.demand for service in services], float).reshape(-1, horizon),
        price=np.array([problem.penalty * s.priority * problem.step_hours for s in services], float),
        inherited=ints(map(len, elastic)) // replica,
        held=held,
        preference=preference,
        rank=rank,
    )
    bands = np.array([(s.min_gpus, min(s.max_gpus, gpus)) for s in services], np.int64).reshape(-1, 2)
    fill_services(arrays, floors, bands, gpu_index.node, gpu_index.in_window)
    return arrays, floors


def _needed_whole(gpu_index: GpuIndex) -> set[str]:
    """Nodes of which some waiting job, being confined to them, needs every GPU."""
    confined = [job for job in gpu_index.problem.jobs if job.nodes and not job.holding]
    gpus = Counter({node.name: node.gpus for node in gpu_index.nodes} if confined else ())
    return {node for job in confined if job.gpus >= sum(gpus[n] for n in job.nodes) for node in job.nodes}


def _liking(gpu_index: GpuIndex) -> Ints:
    """Services pack into nodes that they use already, then into busy ones, and so leave whole nodes free."""
    first_gpu, node_of = gpu_index.first_gpu.tolist(), gpu_index.node.tolist()
    held = Counter(node_of[gpu] for gpus in gpu_index.holdings for gpu in gpus)
    busy_until, open_steps = gpu_index.busy_until.tolist(), [0] * len(gpu_index.nodes)
    if gpu_index.problem.maintenance:
        open_steps = (~gpu_index.in_window).cumprod(axis=0).sum(axis=0).tolist()

    needed = _needed_whole(gpu_index)

    def appeal(node: int) -> tuple[int, ...]:
        # They cling to drained nodes, which they could not take back, and shun those with a window soon.
        busy = sum(busy_until[first_gpu[node] : first_gpu[node + 1]])
        is_drained, is_needed = gpu_index.nodes[node].state == "drained", gpu_index.nodes[node].name in needed
        return is_drained, open_steps[node], not is_needed, held[node], busy, node

    preference: list[int] = []
    for first, stop in pairwise(gpu_index.first_node.tolist()):
        for node in sorted(range(first, stop), key=appeal, reverse=True):
            preference += reversed(range(first_gpu[node], first_gpu[node + 1]))
    return ints(preference)


def _lay_floors(
    gpu_index: GpuIndex, preference: Ints, rank: Ints, budget: Ints
) -> tuple[Floors, list[list[int]]]:
    """Also returns what each service holds above its floor. The floors' swaps come off `budget`."""
    services, horizon = gpu_index.problem.services, gpu_index.problem.horizon_steps
    floors = Floors(*np.array([[NOBODY], [horizon], [horizon], [0]]).repeat(len(gpu_index.names), axis=1))
    elastic, ranks = [], rank.tolist()
    for number, service in enumerate(services):
        broken, whole, above = _split(
            service, sorted(gpu_index.holdings[number], key=ranks.__getitem__), gpu_index
        )
        for gpu in broken + whole:
            floors.service[gpu], floors.since[gpu] = number, 0
        if gpu_index.problem.maintenance:
            for first in range(0, len(whole), service.replica_gpus):
                replica = whole[first : first + service.replica_gpus]
                _dodge_window(number, replica, gpu_index, preference, floors, budget[number])
        if above:
            turns = [place // service.replica_gpus + 1 for place in reversed(range(len(above)))]
            floors.ready[above] = budget[number].cumsum().searchsorted(turns)
        elastic.append(above)
    for number, service in sorted(enumerate(services), key=lambda pair: -pair[1].priority):
        if len(gpu_index.holdings[number]) < service.min_gpus:
            _raise_to_floor(service, number, gpu_index, preference, floors, budget[number])
    return floors, elastic


def _split(
    service: Service, holding: list[int], gpu_index: GpuIndex
) -> tuple[list[int], list[int], list[int]]:
    """Broken replicas and whole ones up to the minimum, which stay, and the others.

    Those on drained nodes stay too: no job can use them, and the service could not take them back.
    """
    size = service.replica_gpus
    broken, whole = [], holding
    if size > 1:
        whole = []
        for _, group in groupby(holding, key=gpu_index.node.__getitem__):
            gpus = list(group)
            whole += gpus[: len(gpus) // size * size]
            broken += gpus[len(gpus) // size * size :]
    needed = -(-max(0, service.min_gpus - len(broken)) // size) * size
    if gpu_index.has_closures:
        drained = sum(gpu_index.nodes[gpu_index.node[gpu]].state == "drained" for gpu in whole)
        needed = max(needed, min(drained, service.max_gpus - len(broken)) // size * size)
    return broken, whole[:needed], whole[needed:]


def _dodge_window(
    number: int, replica: list[int], gpu_index: GpuIndex, preference: Ints, floors: Floors, budget: Ints
) -> None:
    """Move a replica to a node with no window ahead: just before its own window, or else early in it."""
    service, window = (
        gpu_index.problem.services[number],
        np.flatnonzero(gpu_index.in_window[:, gpu_index.node[replica[0]]]),
    )
    if not len(window):
        return
    gpus = preference[gpu_index.spans[gpu_index.pools.index(service.pool)]]
    gpus = gpus[(floors.service[gpus] == NOBODY) & ~np.isin(gpus, np.concatenate(gpu_index.holdings))]
    may_overlap = service.min_gpus <= len(gpu_index.holdings[number]) <= service.max_gpus - len(replica)
    for step in (*range(window[0], -1, -1), *range(window[0] + 1, window[-1] + 1)):
        # With one swap to spend, the new replica comes a step before the old one goes.
        leave = step if budget[step] > 1 else step + 1
        if leave > step and not (may_overlap and leave < len(budget) and budget[step] and budget[leave]):
            continue
        is_open = gpu_index.open_until[step, gpu_index.node[gpus]] >= len(budget)
        free = gpus[is_open & (gpu_index.busy_until[gpus] <= step)].tolist()
        by_node = (list(group) for _, group in groupby(free, key=gpu_index.node.__getitem__))
        if new := next((group[: len(replica)] for group in by_node if len(group) >= len(replica)), None):
            floors.service[new], floors.since[new], floors.until[replica] = number, step, leave
            budget[step] -= 1
            budget[leave] -= 1
            return


def _raise_to_floor(
    service: Service, number: int, gpu_index: GpuIndex, preference: Ints, floors: Floors, budget: Ints
) -> None:
    """Reserve the replicas that a service lacks, as early as GPUs and its swap cap allow."""
    count, size = len(gpu_index.holdings[number]), service.replica_gpus
    gpus = preference[gpu_index.spans[gpu_index.pools.index(service.pool)]]
    for step in range(len(budget)):
        free_from = np.maximum(gpu_index.busy_until[gpus], floors.ready[gpus])
        is_open = gpu_index.open_until[step, gpu_index.node[gpus]] > step
        free = gpus[(free_from <= step) & is_open & (floors.service[gpus] == NOBODY)]
        by_node: dict[int, list[int]] = {}
        for gpu in free[
            np.argsort(np.isin(free, np.concatenate(gpu_index.holdings)), kind="stable")
        ].tolist():
            if count >= service.min_gpus or count + size > service.max_gpus:
                return
            replica = by_node.setdefault(gpu_index.node[gpu], [])
            replica.append(gpu)
            if len(replica) == size and budget[step]:
                floors.service[replica], floors.since[replica] = number, step
                budget[step] -= 1
                count += size
                replica.clear()
