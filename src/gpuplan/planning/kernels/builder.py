"""Turning an order of jobs into starts and blocks, which are legal by construction."""

from gpuplan.planning.kernels.arrays import (
    NEVER,
    NO_ROOM,
    RISK,
    SHORTFALL,
    WAITING,
    Cluster,
    Grid,
    Jobs,
    Limits,
    Risk,
    Schedule,
    Usage,
)
from gpuplan.planning.kernels.blocks import Request, find_block
from gpuplan.planning.kernels.jit import inlined, kernel, merged
from gpuplan.planning.kernels.limits import (
    borrowing,
    clear_usage,
    earliest_start,
    open_nodes,
    pull_forward,
    use,
)
from gpuplan.planning.kernels.risk import added_risk, chance_running, is_live


@kernel
def build(
    cluster: Cluster,
    jobs: Jobs,
    limits: Limits,
    risk: Risk,
    grid: Grid,
    usage: Usage,
    schedule: Schedule,
    kept: int,
) -> float:
    """Place the jobs after the first `kept` anew. Returns what all gain, before any shortfall."""
    _clear(cluster, grid)
    total, is_limited = 0.0, len(limits.team) > 0
    if is_limited:
        clear_usage(limits, usage)
    for position in range(len(schedule.order)):
        if is_limited:
            pull_forward(limits, usage, schedule, position)
        job = max(schedule.order[position], 0)  # Numba then leaves out its test for a negative index.
        if position >= kept:
            _place(cluster, jobs, limits, risk, grid, usage, schedule, job)
        if schedule.start[job] != WAITING:
            _occupy(cluster, jobs, risk, grid, schedule, job)
            total += schedule.net[job]
            if is_limited:
                use(cluster, jobs, limits, usage, schedule, job)
    return total


@kernel
def counted_shortfall(cluster: Cluster, grid: Grid) -> float:
    """The price of the shortfall that the jobs add, if services could use any GPU that is left."""
    total = 0.0
    for pool in range(grid.load.shape[0]):
        for step in range(grid.load.shape[1]):
            short = -cluster.spare[pool, step]
            total += cluster.squeeze[pool, step, max(0, short + grid.load[pool, step])]
            total -= cluster.squeeze[pool, step, max(0, short)]
    return total


@inlined
def _clear(cluster: Cluster, grid: Grid) -> None:
    grid.in_the_way[0] = 0
    for cell in range(grid.until.size):
        grid.until.flat[cell] = cluster.until.flat[cell]
    for cell in range(grid.load.size):
        grid.load.flat[cell] = 0
    for cell in range(grid.expected.size):
        grid.expected.flat[cell] = 0.0
    for cell in range(grid.no_fit.size):
        grid.no_fit.flat[cell] = NEVER + 1


@merged
def _place(
    cluster: Cluster,
    jobs: Jobs,
    limits: Limits,
    risk: Risk,
    grid: Grid,
    usage: Usage,
    schedule: Schedule,
    job: int,
) -> None:
    """Try the job's chosen size in each of its pools, and smaller sizes only if that fails."""
    schedule.start[job], schedule.blocker[job] = WAITING, NO_ROOM
    worth = 0.0
    for option in range(schedule.option[job], jobs.first_option[job] - 1, -1):
        for pool in range(len(grid.load)):
            if jobs.eligible[job, pool]:
                worth = _try_starts(
                    cluster, jobs, limits, risk, grid, usage, schedule, job, option, pool, worth
                )
        if schedule.start[job] != WAITING:
            return


@merged
def _try_starts(
    cluster: Cluster,
    jobs: Jobs,
    limits: Limits,
    risk: Risk,
    grid: Grid,
    usage: Usage,
    schedule: Schedule,
    job: int,
    option: int,
    pool: int,
    worth: float,
) -> float:
    """Take the earliest start at which the job gains more than `worth`, and return the gain.

    A live problem is planned again as its horizon moves, and a job that held out for a better start
    could do so for ever. With no risk table the horizon is all there is, so the best start wins.
    """
    horizon, size, polite = len(grid.until), jobs.size[option], schedule.polite[0]
    shape, is_limited = jobs.shape[option], len(limits.team) > 0
    low, high = cluster.first_node[pool], cluster.first_node[pool + 1]
    start = counted = max(jobs.release[job], earliest_start(limits, usage, job) if is_limited else 0)
    # `grid.toll` is known up to `counted`, and the pool has room from `start` up to there.
    grid.toll[min(start, horizon)] = paid = 0.0
    while start < horizon and jobs.gain[option, pool, start] > worth:
        true_end = min(start + jobs.steps[option, pool], cluster.reach)
        end = min(true_end, horizon)
        full = _last_full_step(cluster, grid, pool, size, counted, end)
        if full >= counted:
            start = counted = full + 1
            grid.toll[counted] = paid = 0.0
            continue
        for step in range(max(counted, 0), end):
            grid.toll[step + 1] = paid = paid + _squeeze(cluster, grid, pool, step, size)
        counted = end
        gain, toll = jobs.gain[option, pool, start], paid - grid.toll[start]
        if gain - toll <= worth:
            schedule.blocker[job] = max(schedule.blocker[job], SHORTFALL)
        elif true_end < grid.no_fit[pool, shape, start]:
            gain -= borrowing(limits, usage, job, size, start, end) if is_limited else 0.0
            added = added_risk(jobs, risk, grid, job, option, pool, start, gain - toll - worth)
            request = Request(low, high, size, jobs.per_node[option], start, end, polite)
            if gain - toll - added <= worth:
                schedule.blocker[job] = RISK if gain - toll > worth else schedule.blocker[job]
            elif (
                not is_limited or open_nodes(cluster, limits, usage, grid.barred, job, pool, start, true_end)
            ) and find_block(cluster, grid, pool, request):
                worth = gain - toll - added
                schedule.start[job], schedule.pool[job], schedule.taken[job] = start, pool, option
                schedule.net[job] = gain - added
                for slot in range(size):
                    schedule.gpus[jobs.first_slot[job] + slot] = grid.block[slot]
                if is_live(risk):
                    break
            else:
                grid.no_fit[pool, shape, start] = true_end
        start += 1
    return worth


@inlined
def _last_full_step(cluster: Cluster, grid: Grid, pool: int, size: int, start: int, end: int) -> int:
    """The last of these steps in which the pool lacks that many GPUs, or else one before them."""
    step = end - 1
    while step >= max(start, 0) and grid.load[pool, step] + size <= cluster.free[pool, step]:
        step -= 1
    return step


@inlined
def _squeeze(cluster: Cluster, grid: Grid, pool: int, step: int, size: int) -> float:
    short = grid.load[pool, step] - cluster.spare[pool, step]
    if short + size <= 0:
        return 0.0
    price: float = cluster.squeeze[pool, step, short + size] - cluster.squeeze[pool, step, max(0, short)]
    return price


@inlined
def _occupy(cluster: Cluster, jobs: Jobs, risk: Risk, grid: Grid, schedule: Schedule, job: int) -> None:
    option, pool, start = schedule.taken[job], max(schedule.pool[job], 0), max(schedule.start[job], 0)
    size, end = jobs.size[option], min(start + jobs.steps[option, pool], len(grid.until))
    for slot in range(jobs.first_slot[job], jobs.first_slot[job] + size):
        gpu = max(schedule.gpus[slot], 0)
        grid.in_the_way[0] += cluster.wanted[end, gpu] - cluster.wanted[start, gpu]
        for step in range(start, end):
            grid.until[step, gpu] = step
        step = start - 1
        while step >= 0 and grid.until[step, gpu] > start:
            grid.until[step, gpu] = start
            step -= 1
    for step in range(start, end):
        grid.load[pool, step] += size
    for period in range(grid.expected.shape[1]):
        grid.expected[pool, period] += size * chance_running(risk, job, option, pool, start, period)
