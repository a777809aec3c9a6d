"""Stopping a checkpointable job so that it can restart on more GPUs."""

from collections.abc import Mapping, Sequence

import numpy as np

from gpuplan.model.jobs import Attempt
from gpuplan.model.snapshot import Reason, Solver
from gpuplan.model.wording import gpu_count
from gpuplan.scheduler.cluster_state import ClusterState
from gpuplan.scheduler.context import SchedulingContext
from gpuplan.scheduler.dispatch import PoolDispatch
from gpuplan.scheduler.queue import Queue
from gpuplan.scheduler.state import Reservation
from gpuplan.scheduler.victims import budget_left, solver_may_stop, stop_costs


def can_double(attempt: Attempt) -> bool:
    return 2 * attempt.gpus <= (attempt.job.max_gpus or 0)


def grow_jobs(context: SchedulingContext, cluster: ClusterState, reserved: Mapping[str, Reservation]) -> None:
    """The heuristic's choice: the job that gains most, after its stop, from GPUs that no other job wants."""
    attempts = [a for a in context.snapshot.running if can_double(a) and solver_may_stop(context, a)]
    if not attempts or cluster.stopped or not budget_left(context, cluster):
        return
    queue, gains = Queue(context.after_stopping(attempts)), []
    for index, cost in enumerate(stop_costs(context, cluster, attempts, queue).tolist()):
        attempt, later = attempts[index], cluster.copy()
        later.stop(attempt)
        pool = context.pool_of(attempt)
        dispatch = PoolDispatch(context, later, pool, reserved.get(pool))
        idle = dispatch.spare - wanted_gpus(context, cluster, pool)
        if larger := [size for size in context.sizes(attempt.job, pool) if attempt.gpus < size <= idle]:
            now, *grown = dispatch.gains(queue, index, [attempt.gpus, *larger]).tolist()
            if max(grown) > max(now + cost, 0):
                gains.append((max(grown) - now - cost, index, larger[int(np.argmax(grown))]))
    if gains:
        _, index, gpus = max(gains)
        stop_to_grow(context, cluster, attempts, {attempts[index].job.id: gpus}, reserved, "heuristic")


def wanted_gpus(context: SchedulingContext, cluster: ClusterState, pool: str) -> int:
    """Those that waiting jobs ask of the pool. A larger size is less efficient, so none grows into them."""
    jobs = (job for job in context.snapshot.waiting if job.may_use(pool) and job.id not in cluster.started)
    return sum(job.gpus for job in jobs if not cluster.admission.is_limited(job))


def stop_to_grow(
    context: SchedulingContext,
    cluster: ClusterState,
    attempts: Sequence[Attempt],
    sizes: Mapping[str, int],
    reserved: Mapping[str, Reservation],
    by: Solver,
) -> dict[str, int]:
    """Stop those of `attempts` for whose new sizes there is room, and return those sizes.

    Each restarts in a later cycle, once it is back in the queue. `later` is the cluster by then. Its
    new GPUs are not held for it meanwhile, so if another job takes them, it restarts at a size that fits.
    """
    later, restarts = cluster.copy(), {}
    for attempt in attempts:
        job, pool = attempt.job, context.pool_of(attempt)
        if (gpus := sizes.get(job.id)) and job.id not in cluster.stopped:
            later.stop(attempt)
            if PoolDispatch(context, later, pool, reserved.get(pool)).start(job, gpus):
                text = f"It should end sooner if it restarts on {gpu_count(gpus)}."
                with cluster.because(Reason(by, text)):
                    cluster.stop(attempt)
                restarts[job.id] = gpus
            else:
                later.undo_stop(attempt)
    return restarts
