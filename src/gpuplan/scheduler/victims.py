"""The running jobs that may be stopped, what stopping each would cost, and how few of them make room."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from gpuplan.model.cluster import Node
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.placement import cheapest_block
from gpuplan.model.units import DAY, HOUR, Floats, Ints
from gpuplan.scheduler.admission import Admission
from gpuplan.scheduler.cluster_state import ClusterState
from gpuplan.scheduler.context import SchedulingContext
from gpuplan.scheduler.lending import Lender
from gpuplan.scheduler.queue import Queue
from gpuplan.scheduler.state import LostWork

# The harm that stands for a GPU which neither a stop nor a service's surplus would free.
_OUT_OF_REACH = 1e3


def may_stop(context: SchedulingContext, attempt: Attempt) -> bool:
    is_leaving = attempt.terminating or attempt.job.id in context.snapshot.stuck  # A stuck job is withdrawn.
    return context.settings.may_stop(attempt.job) and not is_leaving


def has_made_progress(context: SchedulingContext, attempt: Attempt) -> bool:
    """Whether it may be stopped, and has run for long enough to outweigh the work that this would lose."""
    age = context.snapshot.time - attempt.started
    return (
        age >= context.parameters.shortest_loan
        and may_stop(context, attempt)
        and age >= 2 * context.settings.seconds_lost(attempt.job, math.inf)
    )


def solver_may_stop(context: SchedulingContext, attempt: Attempt) -> bool:
    """Whether a solver may choose to stop it. These limits do not bind a stop for a floor or a quota."""
    planning = context.settings.planning
    if not planning.preempt_for_jobs or not has_made_progress(context, attempt):
        return False
    days = max((context.snapshot.time - attempt.job.submitted) // DAY + 1, 1)
    has_stops_left = context.stops_so_far(attempt.job) < planning.max_stops_per_day * days
    return has_stops_left and not _is_racing_its_deadline(context, attempt)


def _is_racing_its_deadline(context: SchedulingContext, attempt: Attempt) -> bool:
    if attempt.job.deadline is None:
        return False
    parameters, left = context.parameters, attempt.job.deadline - context.snapshot.time
    safe = context.seconds_left(attempt, parameters.safe_quantile) + parameters.deadline_margin
    return context.seconds_left(attempt, parameters.planning_quantile) <= left <= safe


class Victims:
    """Running jobs, ranked as the queue is, with an array for each thing that a stop costs.

    `lost` is the GPU-hours that a stop throws away. `harm` adds the job's wait until it runs again.
    """

    def __init__(self, context: SchedulingContext, attempts: Sequence[Attempt]) -> None:
        self.attempts, self._context = attempts, context
        ages = [context.snapshot.time - attempt.started for attempt in attempts]
        self._pools = np.array([context.pool_of(attempt) for attempt in attempts])
        pace = [context.pace(a.job, a.gpus, context.pool_of(a)) for a in attempts]
        queue = Queue(context, [attempt.job for attempt in attempts], done=np.multiply(ages, pace))
        hours = np.fromiter(map(context.settings.seconds_lost, queue.jobs, ages), np.float64) / HOUR
        self.gpus: Ints = np.array([attempt.gpus for attempt in attempts], np.int64)
        self.urgency: Floats = queue.urgency
        self.lost: Floats = hours * self.gpus
        pause = context.parameters.pause_hours * queue.urgency * self.gpus
        self.harm: Floats = self.lost * queue.priority + hours * queue.wait_costs + pause

    def cheapest_first(self, wanted: int) -> Ints:
        """Indexes, by the harm done for each of the `wanted` GPUs that a stop would free."""
        return np.argsort(self.harm / np.minimum(self.gpus, wanted), kind="stable")

    def outranked_by(self, job: JobSpec, urgency: float | Floats, admission: Admission) -> NDArray[np.bool_]:
        """Those that may be stopped for a job of that urgency.

        It must be far more urgent than each, or two like jobs could stop each other for ever. Unless it is
        within a quota itself, it takes from another team only what that team holds beyond its quota.
        """
        outranked = self.urgency * self._context.parameters.urgency_to_stop < urgency
        if admission.is_owed(job) or not admission.rules.teams:
            return outranked
        left: dict[str, float] = {}
        for index in self.cheapest_first(job.gpus).tolist():
            team = self.attempts[index].job.team
            if outranked[index] and team != job.team:
                outranked[index] = not 0 <= left.setdefault(team, admission.quota_left(team)) < math.inf
                left[team] += self.gpus[index]
        return outranked

    def in_the_way(
        self,
        job: JobSpec,
        nodes: Sequence[Node],
        cluster: ClusterState,
        among: NDArray[np.bool_],
    ) -> list[int]:
        """Those on the job's least harmful block of these nodes, then any that would make way for replicas.

        The list is empty if stopping all of `among` would leave no block.
        """
        context, pool = self._context, nodes[0].pool
        gpus = context.fewest_gpus(job, pool)
        lender = Lender(cluster, pool, context.targets_in(pool), context.settings.may_stop(job))
        order = self.cheapest_first(gpus)
        order, spare = order[(among & (self._pools == pool))[order]], lender.spare()
        if spare + self.gpus[order].sum() < gpus:
            return []
        room, on_node, freed = lender.room(), defaultdict(list), Counter[str]()
        for index in order.tolist():
            for name, count in self.attempts[index].nodes.items():
                on_node[name].append((index, count))
                freed[name] += count
        surplus = max(spare - cluster.free_in(pool), 0)

        def harm(node: Node, share: int) -> float:
            missing, total = share - min(room[node.name], cluster.free[node.name] + surplus), 0.0
            for index, count in on_node[node.name]:
                if missing > 0:
                    total += self.harm[index] * min(count, gpus) / min(self.gpus[index], gpus)
                    missing -= count
            return total + _OUT_OF_REACH * max(missing, 0)

        all_freed = {name: count + freed[name] for name, count in room.items()}
        if not (block := cheapest_block(nodes, gpus, job.gpus_per_node, harm, all_freed)):
            return []
        names = {node.name for node in block.nodes}
        inside = np.array([not names.isdisjoint(self.attempts[index].nodes) for index in order], bool)
        replicas = sum(holding.get(name, 0) for holding in cluster.holdings.values() for name in names)
        return [*order[inside].tolist(), *order[~inside][: replicas + max(-spare, 0)].tolist()]


def stop_until(
    cluster: ClusterState, victims: Iterable[Attempt], has_room: Callable[[], object]
) -> list[Attempt]:
    """Stop the first victims that make room, less any that prove needless; or none, if all would not do."""
    stopped = []
    for attempt in victims:
        if has_room():
            break
        cluster.stop(attempt)
        stopped.append(attempt)
    is_enough = has_room()
    for attempt in stopped[::-1]:
        cluster.undo_stop(attempt)
        if is_enough and not has_room():
            cluster.stop(attempt)
    return [attempt for attempt in stopped if attempt.job.id in cluster.stopped]


def stop_costs(
    context: SchedulingContext, cluster: ClusterState, attempts: Sequence[Attempt], queue: Queue
) -> Floats:
    """What a plan pays to stop each of these, which `queue` ranks. It rises as the budget runs out."""
    now, gpus = context.snapshot.time, np.array([attempt.gpus for attempt in attempts])
    hours = np.array([context.settings.seconds_lost(a.job, now - a.started) for a in attempts]) / HOUR
    factor = context.parameters.stop_cost_factor / budget_left(context, cluster)
    return np.asarray(factor * hours * (queue.wait_costs + queue.priority * gpus))


def record_losses(context: SchedulingContext, stopped: Iterable[Attempt]) -> LostWork:
    """Add what these stops lose, and write off the allowed share of the work done since the last cycle."""
    before, now = context.state.lost_work, context.snapshot.time
    lost = sum(a.gpus * context.settings.seconds_lost(a.job, now - a.started) for a in stopped) / HOUR
    if not before.gpu_hours:
        return LostWork(now, lost) if lost else before
    worked = sum(a.gpus * max(now - max(before.time, a.started), 0) for a in context.snapshot.running) / HOUR
    return LostWork(now, max(before.gpu_hours - context.parameters.lost_share * worked, 0) + lost)


def budget_left(context: SchedulingContext, cluster: ClusterState) -> float:
    """The share of the budget for lost work that stops have not yet used, those on `cluster` included.

    Stops for services, quotas, deadlines and reservations count against it, but are never refused for it.
    """
    parameters, gpus = context.parameters, sum(node.gpus for node in context.snapshot.nodes)
    stopped = (attempt for attempt in cluster.stopped.values() if attempt.job.id in context.running_ids)
    budget = parameters.lost_share * gpus * parameters.lost_budget_hours
    return max(1 - record_losses(context, stopped).gpu_hours / budget, 0)
