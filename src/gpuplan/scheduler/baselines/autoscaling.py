"""The baselines that scale services on their present demand, and stop jobs to get GPUs back."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from operator import attrgetter

from gpuplan.config.services import ServiceSettings
from gpuplan.model.jobs import Attempt, GpusByNode, JobSpec
from gpuplan.model.placement import find_block
from gpuplan.model.units import HOUR
from gpuplan.scheduler.baselines.turn import Turn, baseline


@baseline
def reactive(turn: Turn) -> None:
    """First fit on what is free. It reads only the current step of demand, and kills the youngest jobs."""
    _follow_demand(turn, _youngest_first(turn))
    turn.start_what_fits(turn.few_enough(turn.snapshot.waiting))


@baseline
def reactive_shortest_first(turn: Turn) -> None:
    """As `reactive`, in order of the GPU time that each job is forecast to have left, over its priority."""
    _follow_demand(turn, _youngest_first(turn))
    turn.start_shortest_first()
    turn.credit_stopped(less_lost_work=True)


@baseline
def least_attained_service(turn: Turn) -> None:
    """Jobs that have had the least GPU time for their priority go first, and stop checkpointable others.

    As in Tiresias, GPU time counts in a few levels, so that like jobs do not keep stopping each other. Only
    checkpointable jobs borrow from the services, which can therefore always get their GPUs back.
    """
    now, parameters, may_stop = turn.snapshot.time, turn.parameters, turn.settings.may_stop

    def gpu_hours(job: JobSpec, age: float = 0.0) -> float:
        return job.gpus * (turn.seconds_credited(job) + age) / HOUR / job.priority

    def level(job: JobSpec, age: float = 0.0) -> int:
        return bisect_right(parameters.attained_levels_gpu_hours, gpu_hours(job, age))

    stoppable = [attempt for attempt in turn.snapshot.running if may_stop(attempt.job)]
    stoppable.sort(key=lambda attempt: -gpu_hours(attempt.job, now - attempt.started))
    _follow_demand(turn, stoppable)
    settled = [a for a in stoppable if now - a.started >= parameters.attained_shortest_run]
    levels = [(level(a.job, now - a.started), a) for a in settled] if turn.snapshot.waiting else []
    unlent, no_room = _unlent_gpus(turn), set()
    queue = turn.snapshot.waiting if levels else turn.few_enough(turn.snapshot.waiting)
    for job in sorted(queue, key=lambda job: (level(job), job.gpus)):
        shape = turn.shape_of(job), may_stop(job)
        if shape in no_room or not turn.admission.allows(job, job.gpus):
            continue
        barred = turn.nodes_in(pool for pool, gpus in unlent.items() if gpus < job.gpus and not may_stop(job))
        own = level(job)
        victims = [a for theirs, a in levels if theirs > own and a.job.id not in turn.stopped]
        if block := turn.free_block(job, barred) or _make_room(turn, job, barred, victims):
            turn.start(job, block)
            if not may_stop(job) and (pool := turn.pool_of(block)) in unlent:
                unlent[pool] -= job.gpus
        else:
            no_room.add(shape)
    turn.credit_stopped(less_lost_work=False)


def _youngest_first(turn: Turn) -> list[Attempt]:
    return sorted(turn.snapshot.running, key=attrgetter("started"))[::-1]


def _follow_demand(turn: Turn, victims: Sequence[Attempt]) -> None:
    """Scale services on the current step's demand, and stop the first victims that are in their way."""

    def target(service: ServiceSettings) -> int:
        wanted = turn.forecasts.demand[service.name].quantiles[0, 0] / turn.parameters.reactive_utilization
        gpus = math.ceil(wanted / service.replica_gpus) * service.replica_gpus
        return min(max(gpus, service.min_gpus), service.max_gpus)

    turn.scale_services(target)
    for service in turn.services:
        nodes = turn.nodes_in([service.pool])
        for attempt in victims:
            if not turn.can_grow(service, target(service)):
                break
            if attempt.job.id not in turn.stopped and not nodes.isdisjoint(attempt.nodes):
                turn.stop(attempt)
                turn.grow(service, target(service))
    for attempt in reversed(list(turn.stopped.values())):  # A later victim may have made it needless.
        if all(turn.free[node] >= gpus for node, gpus in attempt.nodes.items()):
            turn.undo_stop(attempt)
    # While the swap cap holds a service back, a job started in its pool would soon be stopped.
    owed = {service.pool for service in turn.services if turn.held(service) < target(service)}
    turn.admission.drained |= turn.nodes_in(owed)


def _unlent_gpus(turn: Turn) -> dict[str, int]:
    """In each pool that has services, the GPUs beside their peaks that no unstoppable job holds."""
    fixed = [attempt for attempt in turn.snapshot.running if not turn.settings.may_stop(attempt.job)]
    unlent = {}
    for pool in turn.pools.keys() & {service.pool for service in turn.services}:
        nodes = turn.nodes_in([pool])
        taken = sum(attempt.gpus for attempt in fixed if not nodes.isdisjoint(attempt.nodes))
        peaks = sum(service.max_gpus for service in turn.services if service.pool == pool)
        unlent[pool] = sum(node.gpus for node in turn.pools[pool]) - peaks - taken
    return unlent


def _make_room(turn: Turn, job: JobSpec, barred: set[str], victims: Sequence[Attempt]) -> GpusByNode | None:
    """The first block that the victims would leave, in their order. Only those in its way are stopped."""
    barred = barred | turn.admission.barred(job, job.limit_seconds or 0)
    nodes = [node for node in turn.snapshot.nodes if node.name not in barred]

    def block_without(count: int) -> GpusByNode | None:
        room = dict(turn.free)
        for attempt in victims[:count]:
            for node, gpus in attempt.nodes.items():
                room[node] += gpus
        return find_block(nodes, room, job.gpus, job.gpus_per_node)

    if not victims or not block_without(len(victims)):
        return None
    count = bisect_right(range(len(victims)), False, key=lambda count: bool(block_without(count)))
    block = block_without(count) or {}
    for attempt in reversed(victims[:count]):  # The last is needed, and may make earlier ones needless.
        if any(turn.free[node] < block[node] for node in attempt.nodes if node in block):
            turn.stop(attempt)
    return block
