"""Choosing the GPUs for one job. A block's score is lower the less it is in anything's way."""

from typing import NamedTuple

from gpuplan.optimizer.heuristic.kernels.arrays import ClusterArrays, Grid
from gpuplan.optimizer.heuristic.kernels.jit import inlined, kernel, merged

UNUSABLE = 1 << 50
IN_A_SERVICES_WAY = 1 << 16
LEFT_OVER = 8


class BlockRequest(NamedTuple):
    first_node: int
    stop_node: int
    size: int
    per_node: int
    start: int
    end: int
    avoid_services: int


@merged
def find_block(cluster: ClusterArrays, grid: Grid, pool: int, request: BlockRequest) -> bool:
    """Leave the best block in `grid.block`, if there is one. `request` spans the pool's nodes."""
    _, _, size, per_node, start, end, avoid_services = request
    if per_node and size % per_node:
        return False
    if not per_node and _run_in_one_node(cluster, grid, request):
        return True
    if not per_node and size <= cluster.smallest_node:
        return False
    first, stop = cluster.first_island[pool], cluster.first_island[pool + 1]
    best, least = first, UNUSABLE
    # Each island overwrites the block, so a last turn goes back to the best.
    for turn in range(first, stop + 1):
        if turn == stop and (least == UNUSABLE or best == stop - 1):
            break
        island = turn if turn < stop else best
        low, high = cluster.island_nodes[island], cluster.island_nodes[island + 1]
        inside = BlockRequest(low, high, size, per_node, start, end, avoid_services)
        if _stated_shape(cluster, grid, inside) if per_node else _whole_nodes(cluster, grid, inside):
            score = 0
            for slot in range(size):
                score += _score(cluster, grid, request, grid.block[slot])
            if score <= least:
                best, least = island, score
    return least < UNUSABLE


@inlined
def _score(cluster: ClusterArrays, grid: Grid, request: BlockRequest, gpu: int) -> int:
    start, end, gpu = max(request.start, 0), max(request.end, 0), max(gpu, 0)
    if grid.until[start, gpu] < end or cluster.ready[gpu] > start:
        return UNUSABLE
    in_the_way = cluster.wanted[end, gpu] - cluster.wanted[start, gpu]
    if in_the_way and request.avoid_services:
        return UNUSABLE
    leaves_gap = start > 0 and grid.until[start - 1, gpu] >= start
    score: int = in_the_way * IN_A_SERVICES_WAY + (grid.until[start, gpu] - end) + LEFT_OVER * leaves_gap
    return score


@inlined
def _run_in_one_node(cluster: ClusterArrays, grid: Grid, request: BlockRequest) -> bool:
    size, start, best, best_first = request.size, max(request.start, 0), UNUSABLE, -1
    gpu = cluster.first_gpu[request.first_node]
    stop = cluster.first_gpu[request.stop_node]
    while gpu + size <= stop and best > 0:
        if grid.until[start, gpu + size - 1] < request.end:
            gpu += size
            continue
        low, node_end = gpu, cluster.first_gpu[cluster.node[gpu] + 1]
        if grid.barred[cluster.node[gpu]]:
            gpu = node_end
            continue
        while gpu < node_end:
            grid.sums[gpu - low] = _score(cluster, grid, request, gpu)
            if grid.sums[gpu - low] == UNUSABLE:
                break
            gpu += 1
        length, window = gpu - low, 0
        for last in range(length):
            window += grid.sums[last] - (grid.sums[last - size] if last >= size else 0)
            splits_run = size - 1 < last < length - 1
            score = window + LEFT_OVER * (length - size + splits_run * length)
            if last >= size - 1 and score < best:
                best, best_first = score, low + last - size + 1
        gpu += gpu < node_end
    for slot in range(size):
        grid.block[slot] = best_first + slot
    return best_first >= 0


@kernel
def _whole_nodes(cluster: ClusterArrays, grid: Grid, request: BlockRequest) -> bool:
    """Nodes may differ in size, so this is a subset sum: `sums[n]` is the node that first made n GPUs."""
    size, sums = request.size, grid.sums
    for node in range(request.first_node, request.stop_node):
        gpu, stop = cluster.first_gpu[node], cluster.first_gpu[node + 1]
        score = 0 if stop - gpu < size and not grid.barred[node] else UNUSABLE
        while gpu < stop and score < UNUSABLE:
            score += _score(cluster, grid, request, gpu)
            gpu += 1
        grid.scores[node] = score
    for total in range(size + 1):
        sums[total] = -1
    while sums[size] < 0:
        node = _take_best_node(grid, request)
        if node < 0:
            return False
        gpus = cluster.first_gpu[node + 1] - cluster.first_gpu[node]
        for total in range(size, gpus - 1, -1):
            if sums[total] < 0 and (total == gpus or sums[total - gpus] >= 0):
                sums[total] = node
    while size:
        node = sums[size]
        for gpu in range(cluster.first_gpu[node], cluster.first_gpu[node + 1]):
            size -= 1
            grid.block[size] = gpu
    return True


@kernel
def _stated_shape(cluster: ClusterArrays, grid: Grid, request: BlockRequest) -> bool:
    """Any `per_node` GPUs of each node will do."""
    per_node = request.per_node
    last_slot = request.size - per_node
    for node in range(request.first_node, request.stop_node):
        grid.scores[node] = _best_of_node(cluster, grid, request, node, last_slot)
    for slot in range(0, request.size, per_node):
        node = _take_best_node(grid, request)
        if node < 0:
            return False
        _best_of_node(cluster, grid, request, node, slot)
    return True


@kernel
def _best_of_node(cluster: ClusterArrays, grid: Grid, request: BlockRequest, node: int, slot: int) -> int:
    """Put the node's best `per_node` GPUs in the block from `slot` on, and return their score."""
    low, usable = cluster.first_gpu[node], 0
    gpus = cluster.first_gpu[node + 1] - low
    for index in range(gpus):
        grid.sums[index] = _score(cluster, grid, request, low + index)
        usable += grid.sums[index] < UNUSABLE
    if usable < request.per_node or grid.barred[node]:
        return UNUSABLE
    score = LEFT_OVER * (usable - request.per_node)
    for offset in range(request.per_node):
        best = 0
        for index in range(gpus):
            if grid.sums[index] < grid.sums[best]:
                best = index
        score += grid.sums[best]
        grid.sums[best] = UNUSABLE
        grid.block[slot + offset] = low + best
    return score


@inlined
def _take_best_node(grid: Grid, request: BlockRequest) -> int:
    best, best_score = -1, UNUSABLE
    for node in range(request.first_node, request.stop_node):
        if grid.scores[node] < best_score:
            best, best_score = node, grid.scores[node]
    if best >= 0:
        grid.scores[best] = UNUSABLE
    return best
