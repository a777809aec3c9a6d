"""The cycle: a snapshot, forecasts and the last state in; actions, a plan and the next state out."""

from dataclasses import replace

from gpuplan.config.settings import Settings
from gpuplan.model.forecasts import Forecasts
from gpuplan.model.plan import Plan, Proposal, proposal_of
from gpuplan.model.problem import Problem
from gpuplan.model.snapshot import Snapshot
from gpuplan.optimizer.planner import build_within, solve
from gpuplan.scheduler.bookings import (
    as_booked,
    book,
    floors_are_as_planned,
    in_booked_order,
    make_way,
    routes_of,
    still_hold,
)
from gpuplan.scheduler.cluster_state import ClusterState
from gpuplan.scheduler.context import SchedulingContext, record_usage
from gpuplan.scheduler.dispatch import dispatch
from gpuplan.scheduler.lending import hand_over_idle, leave_for_maintenance, restore_floors
from gpuplan.scheduler.parameters import DEFAULT_PARAMETERS, SchedulerParameters
from gpuplan.scheduler.preemption import preempt_for_quotas, preempt_for_services
from gpuplan.scheduler.problem import build_problem
from gpuplan.scheduler.queue import Queue
from gpuplan.scheduler.reservations import claim_quotas, reserve
from gpuplan.scheduler.service_targets import record_step
from gpuplan.scheduler.state import Decision, SchedulerState, StartEstimate


def cycle(
    settings: Settings,
    snapshot: Snapshot,
    forecasts: Forecasts,
    state: SchedulerState,
    proposal: Proposal | None = None,
    publish: bool = False,
    parameters: SchedulerParameters = DEFAULT_PARAMETERS,
) -> Decision:
    """Decide what to start, stop and scale now.

    It plans afresh in a new step or when given a proposal. Otherwise it only dispatches from the standing
    order. With `publish`, even a dispatch comes with a plan of what follows from it.
    """
    is_new_step = state.step_start != settings.step_start(snapshot.time)
    replanning = is_new_step or proposal is not None
    state = _enter_step(settings, snapshot, forecasts, state, parameters)
    context = SchedulingContext(settings, snapshot, forecasts, state, parameters)
    cluster = ClusterState(settings, snapshot, state.swaps_spent, state.warming, parameters)
    claim_quotas(context, cluster.admission)
    if replanning:
        state = replace(
            state,
            standing=state.standing if state.bookings else _search(context, state, proposal or Proposal()),
            reservations=reserve(context, cluster.admission, state.reservations),
        )
    waiting = {job.id for job in snapshot.waiting}
    reserved = {pool: held for pool, held in state.reservations.items() if held.job_id in waiting}
    reserved_nodes = {node for held in reserved.values() for node in held.nodes}
    if state.bookings and is_new_step:
        make_way(context, cluster, state.routes)
    restore_floors(context, cluster, reserved_nodes)
    preempt_for_services(context, cluster)
    leave_for_maintenance(context, cluster)
    if waiting:
        dispatch(context, cluster, _order(state), reserved)
        preempt_for_quotas(context, cluster, reserved)
    if replanning and not state.bookings:
        hand_over_idle(context, cluster, reserved_nodes)
    warming = {service.name: cold for service in settings.services if (cold := cluster.warming(service))}
    state = replace(state, swaps_spent=cluster.swaps_spent(), warming=warming, reservations=reserved)
    if settings.teams:
        state = replace(state, usage=record_usage(settings, state.usage, cluster.outcome()))
    if not (replanning or publish):
        return Decision(cluster.actions(), state)
    after = SchedulingContext(settings, cluster.outcome(), forecasts, state, parameters)
    return _publish(after, cluster, state)


def propose(
    settings: Settings,
    snapshot: Snapshot,
    forecasts: Forecasts,
    state: SchedulerState,
    parameters: SchedulerParameters = DEFAULT_PARAMETERS,
) -> Plan:
    """The full solve. It is slow, so it changes nothing: hand its proposal to a later `cycle`."""
    state = _enter_step(settings, snapshot, forecasts, state, parameters)
    context = SchedulingContext(settings, snapshot, forecasts, state, parameters)
    return solve(
        build_problem(context, state.swaps_spent),
        "full",
        time_limit=settings.planning.time_limit_seconds,
        proposal=Queue(context).proposal(Proposal()),
    )


def _enter_step(
    settings: Settings,
    snapshot: Snapshot,
    forecasts: Forecasts,
    state: SchedulerState,
    parameters: SchedulerParameters,
) -> SchedulerState:
    """Renew what lasts for a step, and drop the bookings if anything is new."""
    step_start = settings.step_start(snapshot.time)
    if is_new_step := state.step_start != step_start:
        records = record_step(settings, state.records, snapshot.readings, parameters)
        state = replace(state, step_start=step_start, swaps_spent={}, records=records)
    if not state.bookings:
        return state
    context = SchedulingContext(settings, snapshot, forecasts, state, parameters)
    is_news = state.reservations or (is_new_step and not floors_are_as_planned(context, state.routes))
    return replace(state, bookings={}) if is_news or not still_hold(context) else state


def _order(state: SchedulerState) -> Proposal:
    return in_booked_order(state.bookings) if state.bookings else state.standing


def _search(context: SchedulingContext, state: SchedulerState, start_from: Proposal) -> Proposal:
    """The order that the search finds, or none if it does not clearly beat the order of urgency."""
    if not context.snapshot.waiting:
        return Proposal()
    problem, queue = _without_stops(build_problem(context, state.swaps_spent)), Queue(context)
    plain = solve(problem, proposal=queue.proposal(Proposal()), moves=0)
    found = solve(problem, proposal=queue.proposal(start_from), moves=context.parameters.search_moves)
    is_clear = found.objective - plain.objective > context.parameters.clear_gain * queue.worth.sum()
    return proposal_of(found) if is_clear else Proposal()


def _without_stops(problem: Problem) -> Problem:
    """Trying stops is slow, and an order of jobs could not express them."""
    jobs = (replace(job, checkpointable=False) if job.checkpointable else job for job in problem.jobs)
    return replace(problem, jobs=tuple(jobs))


def _publish(after: SchedulingContext, cluster: ClusterState, state: SchedulerState) -> Decision:
    """Plan the rest of the horizon around what was really committed, so that step 0 tells the truth."""
    no_swaps_left = {service.name: service.swap_cap for service in after.settings.services}
    problem = build_problem(after, no_swaps_left)
    published = build_within(problem, as_booked(after, problem), Queue(after).proposal(_order(state)))
    warnings = [forecast.warning for forecast in after.forecasts.demand.values() if forecast.warning]
    warnings += after.forecasts.warnings
    state = replace(
        state,
        start_estimates=_start_estimates(after, published),
        bookings=book(after, problem, published),
        routes=routes_of(after, published),
    )
    return Decision(cluster.actions(), state, problem, published, (*warnings, *published.warnings))


def _start_estimates(context: SchedulingContext, published: Plan) -> dict[str, StartEstimate]:
    """The range in which each waiting job may expect to start, if it ever can."""
    now, step = context.snapshot.time, context.settings.step_seconds
    least, most = context.parameters.start_estimate_factors
    starts = published.explanation.starts.items()
    waits = {job_id: context.step_start + start * step - now for job_id, start in starts if start is not None}
    return {
        job_id: StartEstimate(now + least * (wait - step), now + most * wait + step)
        for job_id, wait in waits.items()
    }
