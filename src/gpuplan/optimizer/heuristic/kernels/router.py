"""Giving services the GPUs that jobs leave, step by step and within their swap caps.

Each replica has a deadline: the step at which a job or a window takes one of its GPUs.
A service takes a replica only if it can still let go of all that it holds in time,
so the result is legal whatever the jobs do.
"""

from gpuplan.optimizer.heuristic.kernels.arrays import NOBODY, ClusterArrays, Grid, Routes, ServiceArrays
from gpuplan.optimizer.heuristic.kernels.jit import inlined, kernel, merged


@kernel
def route(cluster: ClusterArrays, services: ServiceArrays, grid: Grid, routes: Routes) -> float:
    """Fill in `routes.owner`, and return the price of all unmet demand."""
    _set_targets(cluster, services, grid, routes)
    _inherit(services, grid, routes)
    cost = 0.0
    for step in range(len(grid.until)):
        if step:
            for gpu in range(routes.owner.shape[1]):
                routes.owner[step, gpu] = routes.owner[step - 1, gpu]
        for service in services.by_priority:
            _shrink(services, routes, service, step)
        for service in services.by_priority:
            while routes.left[service] and routes.replicas[service] < routes.target[service, step]:
                if not _take(cluster, services, grid, routes, service, step, step):
                    break
        for service in services.by_priority:
            _prepare(cluster, services, grid, routes, service, step)
            serving = routes.replicas[service] - _in_maintenance(cluster, services, routes, service, step)
            unmet = services.unmet[service, step] - serving * services.replica[service]
            cost += services.price[service] * max(0.0, unmet)
    return cost


@merged
def _in_maintenance(
    cluster: ClusterArrays, services: ServiceArrays, routes: Routes, service: int, step: int
) -> int:
    count = 0
    for index in range(routes.replicas[service] if len(cluster.in_window) else 0):
        count += cluster.in_window[
            step, cluster.node[routes.held[service, index * services.replica[service]]]
        ]
    return count


@kernel
def _set_targets(cluster: ClusterArrays, services: ServiceArrays, grid: Grid, routes: Routes) -> None:
    """Where the pool is short, give up the replicas that are missed least."""
    for step in range(len(grid.until)):
        for service in services.by_priority:
            routes.target[service, step] = services.level[service, step]
        for pool in range(len(grid.load)):
            short = grid.load[pool, step] - cluster.spare[pool, step]
            while short > 0:
                cheapest, least = NOBODY, 0.0
                for service in services.by_priority:
                    replica, count = services.replica[service], routes.target[service, step]
                    used = (services.unmet[service, step] - (count - 1) * replica) / replica
                    loss = services.price[service] * min(1.0, max(0.0, used))
                    if services.pool[service] == pool and count and (cheapest == NOBODY or loss <= least):
                        cheapest, least = service, loss
                routes.target[cheapest, step] -= 1
                short -= services.replica[cheapest]


@kernel
def _inherit(services: ServiceArrays, grid: Grid, routes: Routes) -> None:
    horizon = len(grid.until)
    for gpu in range(routes.owner.shape[1]):
        routes.owner[0, gpu] = NOBODY
    for service in services.by_priority:
        replica = services.replica[service]
        routes.replicas[service] = services.inherited[service]
        for step in range(horizon + 1):
            routes.due[service, step] = 0
        for index in range(services.inherited[service]):
            deadline = horizon
            for slot in range(index * replica, (index + 1) * replica):
                gpu = routes.held[service, slot] = services.held[service, slot]
                routes.owner[0, gpu] = service
                deadline = min(deadline, grid.until[0, gpu])
            routes.deadline[service, index] = deadline
            routes.due[service, deadline] += 1


@merged
def _shrink(services: ServiceArrays, routes: Routes, service: int, step: int) -> None:
    """Let go of what cannot wait, and of any surplus that the steps ahead can do without."""
    routes.left[service] = services.budget[service, step]
    while routes.left[service] and routes.replicas[service]:
        count = routes.replicas[service]
        if count <= services.most[service, step] and not _is_overdue(services, routes, service, step):
            if count <= routes.target[service, step]:
                return
            soonest = routes.deadline[service, _first_to_go(services, routes, service)]
            if _next_pinch(services, routes, service, step, count - 1) < soonest:
                return
        _give_up(services, routes, service, step)


@merged
def _prepare(
    cluster: ClusterArrays, services: ServiceArrays, grid: Grid, routes: Routes, service: int, step: int
) -> None:
    """Spend idle swaps on moves for which the steps ahead have no budget."""
    while routes.left[service]:
        count = routes.replicas[service]
        pinch = _next_pinch(services, routes, service, step, count)
        if pinch == len(grid.until):
            return
        has_surplus = count > routes.target[service, step]
        if has_surplus and routes.deadline[service, _first_to_go(services, routes, service)] <= pinch:
            _give_up(services, routes, service, step)
        elif count >= services.most[service, step] or not _take(
            cluster, services, grid, routes, service, step, pinch
        ):
            return


@inlined
def _is_overdue(services: ServiceArrays, routes: Routes, service: int, step: int) -> bool:
    """Whether the swaps after this step are too few to meet every deadline."""
    due, budget = routes.due[service, step], 0
    for later in range(step + 1, services.budget.shape[1]):
        if due > budget or budget >= routes.replicas[service]:
            break
        due += routes.due[service, later]
        budget += services.budget[service, later]
    return bool(due > budget)


@inlined
def _next_pinch(services: ServiceArrays, routes: Routes, service: int, step: int, count: int) -> int:
    """The first later step whose target is out of reach from `count` replicas, or else the horizon."""
    horizon, reach = services.budget.shape[1], count
    for later in range(step + 1, horizon):
        # A replica that is due costs two swaps: one to go, one to be replaced.
        reach += services.budget[service, later] - 2 * routes.due[service, later]
        if reach < routes.target[service, later]:
            return later
        if reach >= services.most[service, later] + 2 * routes.replicas[service]:
            break
    return int(horizon)


@inlined
def _first_to_go(services: ServiceArrays, routes: Routes, service: int) -> int:
    first, least = 0, 1 << 60
    for index in range(routes.replicas[service]):
        rank = services.rank[routes.held[service, index * services.replica[service]]]
        key = routes.deadline[service, index] * len(services.rank) - rank
        if key < least:
            first, least = index, key
    return first


@kernel
def _give_up(services: ServiceArrays, routes: Routes, service: int, step: int) -> None:
    index, last = _first_to_go(services, routes, service), routes.replicas[service] - 1
    replica = services.replica[service]
    for offset in range(replica):
        routes.owner[step, routes.held[service, index * replica + offset]] = NOBODY
        routes.held[service, index * replica + offset] = routes.held[service, last * replica + offset]
    routes.due[service, routes.deadline[service, index]] -= 1
    routes.deadline[service, index] = routes.deadline[service, last]
    routes.replicas[service] -= 1
    routes.left[service] -= 1


@kernel
def _take(
    cluster: ClusterArrays,
    services: ServiceArrays,
    grid: Grid,
    routes: Routes,
    service: int,
    step: int,
    through: int,
) -> bool:
    """Take the replica that stays free longest, if it lasts through that step and can be given up in time."""
    pool, replica, index = services.pool[service], services.replica[service], routes.replicas[service]
    best, deadline = NOBODY, through
    for place in range(
        cluster.first_gpu[cluster.first_node[pool]], cluster.first_gpu[cluster.first_node[pool + 1]]
    ):
        gpu = services.preference[place]
        until = grid.until[step, gpu]
        is_better = until > deadline and routes.owner[step, gpu] == NOBODY
        is_better = is_better and cluster.open_until[step, cluster.node[gpu]] > step
        if is_better and _gather(cluster, services, grid, routes, service, step, gpu):
            best, deadline = gpu, until
            if deadline == len(grid.until):
                break
    if best == NOBODY:
        return False
    routes.due[service, deadline] += 1
    routes.replicas[service] += 1
    if _is_overdue(services, routes, service, step):
        routes.due[service, deadline] -= 1
        routes.replicas[service] -= 1
        return False
    routes.replicas[service] -= 1
    _gather(cluster, services, grid, routes, service, step, best)
    for slot in range(index * replica, (index + 1) * replica):
        routes.owner[step, routes.held[service, slot]] = service
    routes.deadline[service, index] = deadline
    routes.replicas[service] += 1
    routes.left[service] -= 1
    return True


@inlined
def _gather(
    cluster: ClusterArrays,
    services: ServiceArrays,
    grid: Grid,
    routes: Routes,
    service: int,
    step: int,
    gpu: int,
) -> bool:
    """Note, after those held, a replica of this GPU and neighbours that stay free as long."""
    slot = routes.replicas[service] * services.replica[service]
    stop, node = slot + services.replica[service], cluster.node[gpu]
    routes.held[service, slot] = gpu
    slot += 1
    other = cluster.first_gpu[node + 1] - 1
    while slot < stop and other >= cluster.first_gpu[node]:
        is_free = routes.owner[step, other] == NOBODY and grid.until[step, other] >= grid.until[step, gpu]
        if is_free and other != gpu:
            routes.held[service, slot] = other
            slot += 1
        other -= 1
    return bool(slot == stop)
