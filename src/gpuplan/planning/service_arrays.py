"""Services as arrays. Each is split into a floor, which is fixed, and replicas that come and go above it."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from gpuplan.domain.problem import Problem, Service
from gpuplan.domain.units import Floats, Ints
from gpuplan.planning.kernels.arrays import NOBODY, Services
from gpuplan.planning.layout import Layout, ints


@dataclass(frozen=True, slots=True)
class Floors:
    """`service[gpu]` holds a GPU from `since[gpu]` on. No job starts on one before `ready[gpu]`."""

    service: Ints
    since: Ints
    ready: Ints


def service_arrays(problem: Problem, layout: Layout) -> tuple[Services, Floors]:
    services, horizon, gpus = problem.services, problem.horizon_steps, len(layout.names)
    liking = _liking(layout)
    rank = np.argsort(liking)
    floors = Floors(np.full(gpus, NOBODY), np.full(gpus, horizon), np.zeros(gpus, np.int64))
    replica = ints(service.replica_gpus for service in services)
    budget = np.empty((len(services), horizon), np.int64)
    elastic = []
    for number, service in enumerate(services):
        budget[number] = min(service.swap_cap // service.replica_gpus, 2 * gpus)
        budget[number, 0] = min(service.swaps_allowed(0) // service.replica_gpus, 2 * gpus)
        floor, above = _split(service, sorted(layout.holdings[number], key=rank.__getitem__), layout)
        floors.service[floor], floors.since[floor] = number, 0
        turns = np.arange(len(above))[::-1] // service.replica_gpus + 1
        floors.ready[above] = budget[number].cumsum().searchsorted(turns)
        elastic.append(above)
    by_priority = sorted(range(len(services)), key=lambda number: -services[number].priority)
    for number in by_priority:
        if len(layout.holdings[number]) < services[number].min_gpus:
            _raise_to_floor(services[number], number, layout, liking, floors, budget[number])

    floor_gpus = np.empty_like(budget)
    held = np.zeros((len(services), gpus + replica.max(initial=0)), np.int64)
    for number, above in enumerate(elastic):
        held[number, : len(above)] = above
        since = floors.since[floors.service == number]
        floor_gpus[number] = np.bincount(since, minlength=horizon).cumsum()
    count = ints(map(len, elastic)) // replica
    unmet = np.array([service.demand for service in services], float).reshape(-1, horizon) - floor_gpus
    most = (ints(min(service.max_gpus, gpus) for service in services)[:, None] - floor_gpus) // replica[
        :, None
    ]
    # Below its floor a service may not shrink, so it takes nothing that it might have to give back.
    most[(most < 0) | (floor_gpus < ints(service.min_gpus for service in services)[:, None])] = 0
    level = _level(np.ceil(unmet / replica[:, None] - 1e-9), most, count, budget)
    return Services(
        pool=ints(layout.pools.index(service.pool) for service in services),
        replica=replica,
        by_priority=ints(by_priority),
        most=most,
        level=level,
        budget=budget,
        unmet=unmet,
        price=np.array([problem.penalty * s.priority * problem.step_hours for s in services], float),
        inherited=count,
        held=held,
        liking=liking,
        rank=rank,
    ), floors


def squeeze_prices(services: Services, pools: int) -> Floats:
    """[pool, step, gpus]: the price of leaving a pool's services that many GPUs short, cheapest first."""
    wanted = services.level * services.replica[:, None]
    peaks, horizon = wanted.max(axis=1), wanted.shape[1]
    prices = np.full((pools, horizon, 1 + peaks.sum()), np.inf)
    prices[:, :, 0], column = 0, 1
    for service, peak in enumerate(peaks.tolist()):
        gpu, replica = np.arange(peak), services.replica[service]
        used = (services.unmet[service, :, None] - gpu // replica * replica) / replica
        # A replica that serves nothing yet is on a ramp: losing it is a shortfall at another step.
        share = np.where((used > 0) & (used < 1), used, 1.0)
        price = np.where(gpu < wanted[service, :, None], services.price[service] * share, np.inf)
        prices[services.pool[service], :, column : column + peak] = price
        column += peak
    prices.sort(axis=2)
    return prices.cumsum(axis=2)


def _liking(layout: Layout) -> Ints:
    """Services pack into nodes that they use already, then into busy ones, and so leave whole nodes free."""
    nodes = len(layout.nodes)
    held = np.bincount(layout.node[ints(g for gpus in layout.holdings for g in gpus)], minlength=nodes)
    busy = np.bincount(layout.node, weights=layout.busy_until, minlength=nodes)
    pool = np.repeat(np.arange(len(layout.pools)), np.diff(layout.first_node))
    node = layout.node
    return np.lexsort((-np.arange(len(node)), -busy[node], -held[node], pool[node]))


def _split(service: Service, holding: list[int], layout: Layout) -> tuple[list[int], list[int]]:
    """The GPUs that stay (broken replicas, then whole ones up to the minimum), and the others."""
    size = service.replica_gpus
    broken, whole = [], holding
    if size > 1:
        whole = []
        for _, group in groupby(holding, key=layout.node.__getitem__):
            gpus = list(group)
            whole += gpus[: len(gpus) // size * size]
            broken += gpus[len(gpus) // size * size :]
    needed = -(-max(0, service.min_gpus - len(broken)) // size) * size
    return broken + whole[:needed], whole[needed:]


def _raise_to_floor(
    service: Service, number: int, layout: Layout, liking: Ints, floors: Floors, budget: Ints
) -> None:
    """Reserve the replicas that a service lacks, as early as GPUs and its swap cap allow."""
    count, size = len(layout.holdings[number]), service.replica_gpus
    gpus = liking[layout.spans[layout.pools.index(service.pool)]]
    for step in range(len(budget)):
        free_from = np.maximum(layout.busy_until[gpus], floors.ready[gpus])
        free = gpus[(free_from <= step) & (floors.service[gpus] == NOBODY)]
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


def _level(wanted: Floats, most: Ints, count: Ints, budget: Ints) -> Ints:
    """The least that covers `wanted` and moves no faster than the budget, as far as `count` can reach it."""
    swaps = budget.cumsum(axis=1)
    level = wanted.clip(0, most).astype(np.int64)
    level = np.maximum.accumulate((level - swaps)[:, ::-1], axis=1)[:, ::-1] + swaps
    level = np.minimum(np.maximum.accumulate(level + swaps, axis=1) - swaps, most)
    return np.ascontiguousarray(np.clip(level, count[:, None] - swaps, count[:, None] + swaps))
