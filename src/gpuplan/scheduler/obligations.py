"""What is done before any solver is asked, since none may decide against it."""

from dataclasses import replace

from gpuplan.model.placement import cheapest_block
from gpuplan.scheduler.admission import Admission
from gpuplan.scheduler.cluster_state import ClusterState
from gpuplan.scheduler.context import SchedulingContext
from gpuplan.scheduler.dispatch import serve_reservations
from gpuplan.scheduler.lending import leave_for_maintenance, restore_floors
from gpuplan.scheduler.preemption import (
    preempt_bypassers,
    preempt_for_quotas,
    preempt_for_services,
    stop_on_interrupted_nodes,
)
from gpuplan.scheduler.reservations import claim_quotas, reserve
from gpuplan.scheduler.state import Reservation
from gpuplan.scheduler.victims import record_losses


def meet_obligations(
    context: SchedulingContext, is_new_plan: bool
) -> tuple[SchedulingContext, ClusterState, dict[str, Reservation]]:
    """See to interrupted nodes, the services' floors, maintenance, overdue jobs and quotas, in that order.

    Returns the context and the cluster as that leaves them, and each pool's reservation.
    """
    state = context.state
    cluster = ClusterState(
        context.settings, context.snapshot, state.swaps_spent, state.warming, context.parameters
    )
    claim_quotas(context, cluster.admission)
    waited_for = {
        p: held
        for p, held in state.reservations.items()
        if p in context.pools and context.waiting_job(held.job_id)
    }
    stale = [
        pool for pool, held in waited_for.items() if not _still_suits(context, cluster.admission, pool, held)
    ]
    if is_new_plan or stale:
        sound = {pool: held for pool, held in state.reservations.items() if pool not in stale}
        reserved = reserve(context, cluster.admission, sound)
    else:
        reserved = waited_for
    # An owner is counted against its usage limits, or smaller jobs would use them up while its nodes drain.
    reserved = {p: held for p, held in reserved.items() if cluster.admission.headroom.take(held.job_id)}

    stop_on_interrupted_nodes(context, cluster)
    restore_floors(context.targets, cluster, reserved)
    preempt_for_services(context, cluster)
    leave_for_maintenance(context.targets, cluster)
    preempt_bypassers(context, cluster, reserved)
    left = serve_reservations(context, cluster, reserved)
    preempt_for_quotas(context, cluster, left)

    if cluster.started or cluster.stopped or cluster.reclaimed:
        stopped = cluster.stopped.values()
        state = replace(
            state, progress=context.progress_after(stopped), lost_work=record_losses(context, stopped)
        )
        context = context.of(cluster.outcome(), state)
    if len(left := unserved(left, cluster)) < len(reserved):
        # Smaller jobs would take the nodes that the next overdue job needs before the step ends.
        left = reserve(context, cluster.admission, left)
        left = {p: held for p, held in left.items() if cluster.admission.headroom.take(held.job_id)}
    return context, cluster, left


def unserved(reserved: dict[str, Reservation], cluster: ClusterState) -> dict[str, Reservation]:
    return {pool: held for pool, held in reserved.items() if held.job_id not in cluster.started}


def _still_suits(context: SchedulingContext, admission: Admission, pool: str, held: Reservation) -> bool:
    """Whether its job may start now, and on just those nodes. Its user may have edited it since."""
    job = context.waiting_job(held.job_id)
    if not (job and job.managed and admission.is_released(job) and job.may_use(pool)):
        return False
    nodes = [node for node in context.pools[pool] if node.name in held.nodes and node.state == "up"]
    if len(nodes) < len(held.nodes):  # The next step replaces a node that is lost.
        return True
    fit = [node for node in nodes if not admission.rules.obstacle(job, node)]
    block = cheapest_block(fit, context.fewest_gpus(job, pool), job.gpus_per_node)
    return block is not None and len(block.nodes) == len(nodes)
