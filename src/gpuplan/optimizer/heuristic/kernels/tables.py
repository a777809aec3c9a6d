"""Filling in the arrays' tables. On a small problem, NumPy's calls would cost more than the search."""

import math

import numpy as np
from numpy.typing import NDArray

from gpuplan.model.units import Ints
from gpuplan.optimizer.heuristic.kernels.arrays import ClusterArrays, Floors, ServiceArrays
from gpuplan.optimizer.heuristic.kernels.jit import entry_point, inlined, merged


@entry_point
def fill_services(
    services: ServiceArrays, floors: Floors, bands: Ints, node: Ints, in_window: NDArray[np.bool_]
) -> None:
    """Set `most` and `level`, and take the floors off `unmet`. `bands` has the fewest and most GPUs."""
    for service in range(len(bands)):
        for step in range(len(in_window)):
            held = serving = 0
            for gpu in range(len(node)):
                if floors.service[gpu] == service and floors.since[gpu] <= step < floors.until[gpu]:
                    held += 1
                    serving += not in_window[step, node[gpu]]
            services.unmet[service, step] -= serving
            # Below its floor a service may not shrink, so it takes nothing that it might have to give back.
            room = max(0, bands[service, 1] - held) if held >= bands[service, 0] else 0
            services.most[service, step] = room // services.replica[service]
        _set_level(services, service)


@merged
def _set_level(services: ServiceArrays, service: int) -> None:
    """The least that covers demand and moves no faster than the budget, as far as it can be reached."""
    level, most, budget = services.level, services.most, services.budget
    horizon = level.shape[1]
    ahead, room = 0, most[service, horizon - 1]
    for step in range(horizon - 1, -1, -1):
        # A floor that moves has both places for a step, and there may be no swap left to make room.
        room = most[service, step] = min(room, most[service, step])
        wanted = math.ceil(min(services.unmet[service, step] / services.replica[service] - 1e-9, room))
        level[service, step] = max(0, wanted, ahead)
        ahead = level[service, step] - budget[service, step]
    behind = swaps = 0
    for step in range(horizon):
        behind = max(level[service, step], behind - budget[service, step])
        swaps += budget[service, step]
        count = services.inherited[service]
        level[service, step] = min(max(min(behind, most[service, step]), count - swaps), count + swaps)


@entry_point
def fill_cluster(
    cluster: ClusterArrays,
    services: ServiceArrays,
    floors: Floors,
    busy_until: Ints,
    off_limits: NDArray[np.bool_],
) -> None:
    """Set `until`, `free`, `spare` and `squeeze`."""
    pools, horizon = cluster.free.shape
    for step in range(horizon - 1, -1, -1):
        for pool in range(pools):
            free = 0
            first, stop = cluster.first_node[pool], cluster.first_node[pool + 1]
            for gpu in range(cluster.first_gpu[first], cluster.first_gpu[stop]):
                is_held = step < busy_until[gpu] or floors.since[gpu] <= step < floors.until[gpu]
                is_closed = off_limits[step, cluster.node[gpu]]
                free += not (is_held or is_closed)
                # A service that cannot leave in time stays until it can.
                is_taken = is_held or (is_closed and step >= floors.ready[gpu])
                later = cluster.until[step + 1, gpu] if step + 1 < horizon else horizon
                cluster.until[step, gpu] = step if is_taken else later
            cluster.free[pool, step] = free
            cluster.spare[pool, step] = free - _set_squeeze(cluster, services, pool, step)


@merged
def _set_squeeze(cluster: ClusterArrays, services: ServiceArrays, pool: int, step: int) -> int:
    """Sum the prices of the GPUs that the pool's services want, cheapest first, and return how many."""
    count, price = 0, -math.inf
    cluster.squeeze[pool, step, 0] = 0.0
    while price < math.inf:
        following = math.inf
        for service in range(len(services.pool)):
            for index in range(services.level[service, step] if services.pool[service] == pool else 0):
                its_price = _replica_price(services, service, step, index)
                if its_price > price:
                    following = min(following, its_price)
                for _ in range(services.replica[service] if its_price == price else 0):
                    cluster.squeeze[pool, step, count + 1] = cluster.squeeze[pool, step, count] + price
                    count += 1
        price = following
    return count


@inlined
def _replica_price(services: ServiceArrays, service: int, step: int, index: int) -> float:
    """For each of its GPUs. One that serves nothing yet is on a ramp: losing it is a shortfall elsewhere."""
    replica = services.replica[service]
    used = (services.unmet[service, step] - index * replica) / replica
    price: float = services.price[service] * (used if 0 < used < 1 else 1.0)
    return price
