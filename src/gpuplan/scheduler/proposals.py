"""The MILP's part in a step: improving on the heuristic's answer, and carrying out what it proposed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.snapshot import Reason
from gpuplan.model.units import Instant
from gpuplan.model.wording import gpu_count
from gpuplan.optimizer.live.later_starts import with_later_starts
from gpuplan.optimizer.live.problem import Schedule
from gpuplan.scheduler import heuristic
from gpuplan.scheduler.cluster_state import ClusterState
from gpuplan.scheduler.context import SchedulingContext
from gpuplan.scheduler.dispatch import PoolDispatch, dispatch, spare_gpus
from gpuplan.scheduler.lending import hand_over_idle, scale_up
from gpuplan.scheduler.limits import step_0_limits
from gpuplan.scheduler.preemption import grow_by_stopping, stop_for_job
from gpuplan.scheduler.problem import Step
from gpuplan.scheduler.queue import Queue
from gpuplan.scheduler.resizing import can_double, stop_to_grow
from gpuplan.scheduler.state import PlannedStart, Proposal, Reservation, StandingPlan
from gpuplan.scheduler.victims import solver_may_stop

if TYPE_CHECKING:
    from gpuplan.optimizer.live.milp import Milp


def has_a_choice(context: SchedulingContext, cluster: ClusterState, stoppable: Sequence[Attempt]) -> bool:
    """Whether step 0 could be decided in more than one way."""
    if len(context.targets) > 1 or (stoppable and (context.snapshot.waiting or context.targets)):
        return True
    queue = Queue(context)
    return any(map(can_double, stoppable)) or any(
        PoolDispatch(context, cluster, pool, None).may_fit(queue).any() for pool in context.pools
    )


def improve(step: Step, reserved: Mapping[str, Reservation], time: Instant, seconds: float) -> Proposal:
    """Solve the step from the heuristic's answer, and propose the better of the two plans.

    Both first steps are judged with the best later starts that follow from them, so that the MILP wins only
    by what it would commit.
    """
    from gpuplan.optimizer.live.milp import Effort, Milp

    context, first, least_gain = step.context, heuristic.solve(step, reserved), step.least_gain
    effort = Effort(context.parameters.milp_nodes, least_gain, seconds)
    milp = Milp(step.problem, step_0_limits(step, reserved, first.cluster), effort)
    cost = step.problem.cost(milp.completed(first.schedule))
    found, found_cost, bound = milp.improved()
    proposal = Proposal(time, context.step_start, heuristic_cost=cost, cost=cost, bound=min(bound, cost))
    if found_cost >= cost - least_gain:
        return proposal

    placed = step.cluster.copy()
    restarts = follow(context, placed, _step_0(step, found, proposal), reserved)
    # The problem does not know that a job within its team's quota goes first, so none is held back.
    if owed := [job for job in step.queue.jobs if placed.admission.is_owed(job)]:
        dispatch(context, placed, StandingPlan(), reserved, Queue(context, owed))
    best = min(_with_gaps_filled(step, milp, placed, reserved), key=lambda answer: answer.cost)
    cluster, plan, found_cost = best.cluster, best.plan, step.problem.cost(best.schedule)
    if found_cost >= cost - least_gain or best.cost >= first.cost:
        return proposal
    starts = {
        job_id: PlannedStart(place, context.snapshot.time, context.pool_of(attempt), attempt.gpus)
        for place, (job_id, attempt) in enumerate(cluster.started.items())
        if job_id not in step.cluster.started
    }
    return replace(
        proposal,
        plan=_with_restarts(context, plan, cluster, restarts),
        restarts=restarts,
        starts=starts,
        stops=tuple(job_id for job_id in cluster.stopped if job_id not in step.cluster.stopped),
        replicas={target.service.name: cluster.held(target.service) for target in context.targets},
        changes=tuple(_changes(context, first.cluster, cluster)),
        cost=found_cost,
        bound=min(bound, found_cost),
    )


def _with_gaps_filled(
    step: Step, milp: "Milp", placed: ClusterState, reserved: Mapping[str, Reservation]
) -> Iterator[heuristic.Answer]:
    """The MILP's step 0 as it is, and with the GPUs that it leaves offered to the jobs that it put off.

    Later periods may start part of a job, so on paper it can pay to put off what could as well start now.
    """
    yield (answer := _completed(step, milp, placed.copy(), reserved))
    tried = [placed.started]
    for plan in (StandingPlan(), replace(answer.plan, held=())):
        dispatch(step.context, filled := placed.copy(), plan, reserved, step.queue)
        if filled.started not in tried:
            tried.append(filled.started)
            yield _completed(step, milp, filled, reserved)


def _completed(
    step: Step, milp: "Milp", cluster: ClusterState, reserved: Mapping[str, Reservation]
) -> heuristic.Answer:
    """A placed step 0 with the MILP's later starts. Its cost is the heuristic's kind: that of whole jobs."""
    hand_over_idle(step.context.targets, cluster, reserved)
    step_0, stopped = step.step_0_of(cluster), [each for each in step.problem.classes if each.stop]
    schedule = milp.completed(step_0)
    plan = _standing(step, cluster, schedule)
    orders = (step.classes_in(step.queue.order(each)) + stopped for each in (plan, None))
    cost = min(step.problem.cost(with_later_starts(step.problem, step_0, order)) for order in orders)
    return heuristic.Answer(cluster, plan, schedule, cost)


def follow(
    context: SchedulingContext, cluster: ClusterState, proposal: Proposal, reserved: Mapping[str, Reservation]
) -> dict[str, int]:
    """Carry out as much of a proposal as is still legal. Returns those of its restarts that were.

    A job is stopped only if its GPUs are needed, or if there is room for it to grow.
    """
    running = context.snapshot.running
    stops = [a for a in running if a.job.id in proposal.stops and solver_may_stop(context, a)]
    jobs = [job for job in context.snapshot.waiting if job.id in proposal.starts]
    for job in sorted(jobs, key=lambda job: -proposal.starts[job.id].gpus):
        pool, gpus = proposal.starts[job.id].pool, proposal.starts[job.id].gpus
        if pool in context.pools and gpus in context.sizes(job, pool):
            _start(context, cluster, job, proposal.starts[job.id], reserved, stops)
    for target in context.targets:
        service = target.service
        text = (
            f"The plan of least cost gives service {service.name} these GPUs, against its expected shortfall."
        )
        with cluster.because(Reason("milp", text)):
            scale_up(cluster, target, context.targets, proposal.replicas, reserved)
            if not cluster.must_wait_for_stops(service):  # Only a floor's claim lasts until the next cycle.
                grow_by_stopping(context, cluster, service, proposal.replicas.get(service.name, 0), stops)
    return stop_to_grow(context, cluster, stops, proposal.restarts, reserved, "milp")


def _with_restarts(
    context: SchedulingContext, plan: StandingPlan, cluster: ClusterState, restarts: Mapping[str, int]
) -> StandingPlan:
    """The plan, with the jobs that were stopped to grow due to start at once."""
    now = context.snapshot.time
    starts = {
        job_id: replace(
            plan.starts[job_id], time=now, pool=context.pool_of(cluster.stopped[job_id]), gpus=gpus
        )
        for job_id, gpus in restarts.items()
    }
    held = tuple(job_id for job_id in plan.held if job_id not in restarts)
    return replace(plan, starts={**plan.starts, **starts}, held=held)


def _start(
    context: SchedulingContext,
    cluster: ClusterState,
    job: JobSpec,
    planned: PlannedStart,
    reserved: Mapping[str, Reservation],
    stops: Sequence[Attempt],
) -> None:
    def start_on(cluster: ClusterState) -> bool:
        text = f"The plan of least cost starts job {job.id} now, on {gpu_count(planned.gpus)}."
        with cluster.because(Reason("milp", text)):
            pool = PoolDispatch(context, cluster, planned.pool, reserved.get(planned.pool))
            return pool.start(job, planned.gpus)

    if not start_on(cluster) and stops:
        text = f"Its GPUs went to job {job.id}, which gains more by them than the stop loses."
        with cluster.because(Reason("milp", text)):
            stop_for_job(context, cluster, job, stops, has_room=lambda: start_on(cluster.copy()))
        start_on(cluster)


def _step_0(step: Step, schedule: Schedule, proposal: Proposal) -> Proposal:
    """Of each class, the most urgent jobs take its starts."""
    starts = {}
    for job_class in step.problem.classes:
        options = [o for o in job_class.options for _ in range(round(schedule.starts[o][0]))]
        for job_id, option in zip(job_class.jobs, options, strict=False):
            starts[job_id] = PlannedStart(0, None, step.problem.pools[option.pool].name, option.gpus)
    stopped = [job_class for job_class in step.problem.classes if job_class in schedule.stops]
    sizes = {attempt.job.id: attempt.gpus for attempt in step.context.snapshot.running}
    return replace(
        proposal,
        starts=starts,
        stops=tuple(job_class.jobs[0] for job_class in stopped),
        restarts={
            job_class.jobs[0]: option.gpus
            for job_class in stopped
            for option in job_class.options
            if option.gpus > sizes[job_class.jobs[0]] and schedule.starts[option][1] > 0.5
        },
        replicas={service.service: gpus for service, gpus in schedule.replicas.items()},
    )


def _standing(step: Step, cluster: ClusterState, schedule: Schedule) -> StandingPlan:
    """The jobs that are left, by their planned starts. Any that it weighed, and would fit now, is held."""
    starts = heuristic.standing_plan(step, cluster, schedule, StandingPlan()).starts
    order = sorted(starts, key=lambda job_id: starts[job_id].time or np.inf)
    spare = spare_gpus(step.context, cluster)
    fitting = (
        job.id
        for job in step.queue.jobs
        if job.id in starts and job.id in step.class_of and cluster.admission.is_ready(job)
        if any(job.gpus <= spare[pool] for pool in cluster.pools_for(job))
    )
    return StandingPlan(
        "milp",
        {job_id: replace(starts[job_id], place=place) for place, job_id in enumerate(order)},
        tuple(dict.fromkeys([*fitting, *cluster.stopped])),
        spare,
    )


def _changes(context: SchedulingContext, before: ClusterState, after: ClusterState) -> Iterator[str]:
    """How the MILP's step 0 differs from the heuristic's."""
    for job_id in {**before.started, **after.started}:
        old, new = before.started.get(job_id), after.started.get(job_id)
        places = [f"{gpu_count(a.gpus)} of pool {context.pool_of(a)}" if a else "" for a in (old, new)]
        if not new:
            yield f"It holds back job {job_id}."
        elif not old:
            yield f"It starts job {job_id}, on {places[1]}."
        elif places[0] != places[1]:
            yield f"It starts job {job_id} on {places[1]}, not {places[0]}."
    yield from (f"It stops job {job_id}." for job_id in after.stopped if job_id not in before.stopped)
    for service in context.settings.services:
        if (gpus := after.held(service)) != before.held(service):
            yield f"It gives service {service.name} {gpu_count(gpus)}, not {before.held(service)}."
