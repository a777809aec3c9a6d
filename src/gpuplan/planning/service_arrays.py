"""Services as arrays. Each is split into a floor, which is fixed, and replicas that come and go above it."""

import numpy as np

from gpuplan.domain.problem import Problem
from gpuplan.domain.units import Floats, Ints
from gpuplan.planning.floors import Floors, lay_floors
from gpuplan.planning.kernels.arrays import Services
from gpuplan.planning.layout import Layout, ints


def service_arrays(problem: Problem, layout: Layout) -> tuple[Services, Floors]:
    services, horizon, gpus = problem.services, problem.horizon_steps, len(layout.names)
    liking = _liking(layout)
    rank = np.argsort(liking)
    replica = ints(service.replica_gpus for service in services)
    budget = np.empty((len(services), horizon), np.int64)
    for number, service in enumerate(services):
        budget[number] = min(service.swap_cap // service.replica_gpus, 2 * gpus)
        budget[number, 0] = min(service.swaps_allowed(0) // service.replica_gpus, 2 * gpus)
    floors, elastic = lay_floors(layout, liking, rank, budget)
    by_priority = sorted(range(len(services)), key=lambda number: -services[number].priority)

    floor_gpus, serving = np.empty_like(budget), np.empty_like(budget)
    held = np.zeros((len(services), gpus + replica.max(initial=0)), np.int64)
    is_floor = floors.is_held(horizon)
    for number, above in enumerate(elastic):
        held[number, : len(above)] = above
        own = floors.service == number
        floor_gpus[number] = is_floor[:, own].sum(axis=1)
        serving[number] = (is_floor[:, own] & ~layout.in_window[:, layout.node[own]]).sum(axis=1)
    count = ints(map(len, elastic)) // replica
    unmet = np.array([service.demand for service in services], float).reshape(-1, horizon) - serving
    most = (ints(min(service.max_gpus, gpus) for service in services)[:, None] - floor_gpus) // replica[
        :, None
    ]
    # Below its floor a service may not shrink, so it takes nothing that it might have to give back.
    most[(most < 0) | (floor_gpus < ints(service.min_gpus for service in services)[:, None])] = 0
    # A floor that moves has both places for a step, and there may be no swap left to make room.
    most = (
        np.ascontiguousarray(np.minimum.accumulate(most[:, ::-1], axis=1)[:, ::-1])
        if problem.maintenance
        else most
    )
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
    keys = [-busy, -held]
    if layout.has_closures:
        # They cling to drained nodes, which they could not take back, and shun those with a window soon.
        keys += [
            -(~layout.in_window).cumprod(axis=0).sum(axis=0),
            ints(n.state != "drained" for n in layout.nodes),
        ]
    return np.lexsort((-np.arange(len(node)), *(key[node] for key in keys), pool[node]))


def _level(wanted: Floats, most: Ints, count: Ints, budget: Ints) -> Ints:
    """The least that covers `wanted` and moves no faster than the budget, as far as `count` can reach it."""
    swaps = budget.cumsum(axis=1)
    level = wanted.clip(0, most).astype(np.int64)
    level = np.maximum.accumulate((level - swaps)[:, ::-1], axis=1)[:, ::-1] + swaps
    level = np.minimum(np.maximum.accumulate(level + swaps, axis=1) - swaps, most)
    return np.ascontiguousarray(np.clip(level, count[:, None] - swaps, count[:, None] + swaps))
