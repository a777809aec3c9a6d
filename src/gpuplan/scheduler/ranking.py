"""The queues that gpuplan only puts in order: that order, and what their manager should make of it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpuplan.model.headroom import Headroom
from gpuplan.model.jobs import JobSpec
from gpuplan.scheduler.admission import Admission
from gpuplan.scheduler.cluster_state import ClusterState
from gpuplan.scheduler.context import SchedulingContext
from gpuplan.scheduler.dispatch import PoolDispatch
from gpuplan.scheduler.queue import Queue
from gpuplan.scheduler.reservations import Draining, reserve
from gpuplan.scheduler.state import Reservation


def rank(context: SchedulingContext, cluster: ClusterState) -> tuple[tuple[str, ...], dict[str, Reservation]]:
    """The ranked queues' waiting jobs, the first to start first, and each pool's overdue job among them.

    `context` has the cluster as the actions leave it. An overdue job heads the order until it starts, so that
    the manager's backfill empties nodes for it. Only a cycle in shadow mode starts any, and those lead.
    The rest keep the plan's order, except for those that `_tiers` moves back.
    """
    queues = context.settings.ranked_queues
    started = [job_id for job_id, attempt in cluster.started.items() if attempt.job.queue in queues]
    jobs = [job for job in context.snapshot.waiting if job.queue in queues]
    if not jobs:
        return tuple(started), {}
    admission = cluster.admission.for_manager(queues)
    alone = context.of(replace(context.snapshot, waiting=jobs))
    overdue = reserve(alone, admission, context.state.overdue)
    first = {held.job_id for held in overdue.values()}
    planned = [jobs[index] for index in Queue(context, jobs).order(context.state.plan).tolist()]
    planned.sort(key=lambda job: job.id not in first)
    tiers = dict(_tiers(admission, planned, first))
    return (*started, *sorted(tiers, key=tiers.__getitem__)), overdue


def _tiers(admission: Admission, jobs: Sequence[JobSpec], overdue: set[str]) -> Iterator[tuple[str, int]]:
    """0 for a job that keeps its place, 1 if its team would have to borrow, and 2 if it cannot start soon.

    Of the jobs under a usage limit, as many keep their places as could run at once. They are then first in
    line when the limit frees, and a long array does not fill the head of the order.
    """
    next_round, taken = Headroom(admission.headroom.limits), Counter[str]()
    for job in jobs:
        if not (admission.is_released(job) and next_round.take(job.id)):
            yield job.id, 2
        elif taken[job.team] + job.gpus > admission.quota_left(job.team) and job.id not in overdue:
            yield job.id, 1
        else:
            taken[job.team] += job.gpus
            yield job.id, 0


def start_as_manager(context: SchedulingContext, cluster: ClusterState, jobs: Sequence[JobSpec]) -> None:
    """Start these jobs in order, as a manager with backfill would. It weighs no risk and grows no job.

    In each pool, the first job that finds no room books nodes, which later ones use only if they end in time.
    """
    for name in cluster.pools if jobs else ():
        pool, booking = PoolDispatch(context, cluster, name, None), None
        for job in jobs:
            if pool.spare <= 0:
                break
            if job.id in cluster.started or not job.may_use(name):
                continue
            gpus = context.fewest_gpus(job, name)
            if (gpus <= pool.spare and pool.start(job, gpus)) or booking:
                continue
            if cluster.admission.allows(job, gpus):
                draining = Draining(context.of(cluster.outcome()), cluster.admission, name)
                if booking := draining.reservation_for(job):
                    pool = PoolDispatch(context, cluster, name, booking)
