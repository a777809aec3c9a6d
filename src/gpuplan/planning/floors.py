"""Each service's floor: the GPUs that it holds whatever the jobs do, fixed before any job is placed."""

from itertools import groupby

import numpy as np

from gpuplan.domain.problem import Service
from gpuplan.domain.units import Ints
from gpuplan.planning.kernels.arrays import NOBODY, Floors
from gpuplan.planning.layout import Layout


def lay_floors(layout: Layout, liking: Ints, rank: Ints, budget: Ints) -> tuple[Floors, list[list[int]]]:
    """Also returns what each service holds above its floor. The floors' swaps come off `budget`."""
    services, horizon = layout.problem.services, layout.problem.horizon_steps
    floors = Floors(*np.array([[NOBODY], [horizon], [horizon], [0]]).repeat(len(layout.names), axis=1))
    elastic, ranks = [], rank.tolist()
    for number, service in enumerate(services):
        broken, whole, above = _split(service, sorted(layout.holdings[number], key=ranks.__getitem__), layout)
        for gpu in broken + whole:
            floors.service[gpu], floors.since[gpu] = number, 0
        if layout.problem.maintenance:
            for first in range(0, len(whole), service.replica_gpus):
                replica = whole[first : first + service.replica_gpus]
                _dodge_window(number, replica, layout, liking, floors, budget[number])
        if above:
            turns = [place // service.replica_gpus + 1 for place in reversed(range(len(above)))]
            floors.ready[above] = budget[number].cumsum().searchsorted(turns)
        elastic.append(above)
    for number, service in sorted(enumerate(services), key=lambda pair: -pair[1].priority):
        if len(layout.holdings[number]) < service.min_gpus:
            _raise_to_floor(service, number, layout, liking, floors, budget[number])
    return floors, elastic


def _split(service: Service, holding: list[int], layout: Layout) -> tuple[list[int], list[int], list[int]]:
    """Broken replicas and whole ones up to the minimum, which stay, and the others.

    Those on drained nodes stay too: no job can use them, and the service could not take them back.
    """
    size = service.replica_gpus
    broken, whole = [], holding
    if size > 1:
        whole = []
        for _, group in groupby(holding, key=layout.node.__getitem__):
            gpus = list(group)
            whole += gpus[: len(gpus) // size * size]
            broken += gpus[len(gpus) // size * size :]
    needed = -(-max(0, service.min_gpus - len(broken)) // size) * size
    if layout.has_closures:
        drained = sum(layout.nodes[layout.node[gpu]].state == "drained" for gpu in whole)
        needed = max(needed, min(drained, service.max_gpus - len(broken)) // size * size)
    return broken, whole[:needed], whole[needed:]


def _dodge_window(
    number: int, replica: list[int], layout: Layout, liking: Ints, floors: Floors, budget: Ints
) -> None:
    """Move a replica to a node with no window ahead: just before its own window, or else early in it."""
    service, window = (
        layout.problem.services[number],
        np.flatnonzero(layout.in_window[:, layout.node[replica[0]]]),
    )
    if not len(window):
        return
    gpus = liking[layout.spans[layout.pools.index(service.pool)]]
    gpus = gpus[(floors.service[gpus] == NOBODY) & ~np.isin(gpus, np.concatenate(layout.holdings))]
    may_overlap = service.min_gpus <= len(layout.holdings[number]) <= service.max_gpus - len(replica)
    for step in (*range(window[0], -1, -1), *range(window[0] + 1, window[-1] + 1)):
        # With one swap to spend, the new replica comes a step before the old one goes.
        leave = step if budget[step] > 1 else step + 1
        if leave > step and not (may_overlap and leave < len(budget) and budget[step] and budget[leave]):
            continue
        is_open = layout.open_until[step, layout.node[gpus]] >= len(budget)
        free = gpus[is_open & (layout.busy_until[gpus] <= step)].tolist()
        by_node = (list(group) for _, group in groupby(free, key=layout.node.__getitem__))
        if new := next((group[: len(replica)] for group in by_node if len(group) >= len(replica)), None):
            floors.service[new], floors.since[new], floors.until[replica] = number, step, leave
            budget[step] -= 1
            budget[leave] -= 1
            return


def _raise_to_floor(
    service: Service, number: int, layout: Layout, liking: Ints, floors: Floors, budget: Ints
) -> None:
    """Reserve the replicas that a service lacks, as early as GPUs and its swap cap allow."""
    count, size = len(layout.holdings[number]), service.replica_gpus
    gpus = liking[layout.spans[layout.pools.index(service.pool)]]
    for step in range(len(budget)):
        free_from = np.maximum(layout.busy_until[gpus], floors.ready[gpus])
        is_open = layout.open_until[step, layout.node[gpus]] > step
        free = gpus[(free_from <= step) & is_open & (floors.service[gpus] == NOBODY)]
        by_node: dict[int, list[int]] = {}
        for gpu in free[np.argsort(np.isin(free, np.concatenate(layout.holdings)), kind="stable")].tolist():
            if count >= service.min_gpus or count + size > service.max_gpus:
                return
            replica = by_node.setdefault(layout.node[gpu], [])
            replica.append(gpu)
            if len(replica) == size and budget[step]:
                floors.service[replica], floors.since[replica] = number, step
                budget[step] -= 1
                count += size
                replica.clear()
