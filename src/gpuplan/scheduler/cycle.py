"""The cycle: a snapshot, forecasts and the last state in; actions and the next state out.

`propose` solves the MILP ahead of a step, and changes nothing. `cycle` commits step 0 of the better plan when
the step begins, and follows that plan at each event until the next.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

from gpuplan.config.settings import Settings
from gpuplan.model.errors import SolverError
from gpuplan.model.forecasts import Forecasts
from gpuplan.model.snapshot import Reason, Snapshot, WithdrawJob
from gpuplan.model.units import Instant
from gpuplan.scheduler import heuristic
from gpuplan.scheduler.cluster_state import ClusterState
from gpuplan.scheduler.contention import contention_warnings
from gpuplan.scheduler.context import SchedulingContext
from gpuplan.scheduler.dispatch import dispatch, spare_gpus
from gpuplan.scheduler.drawing import draw
from gpuplan.scheduler.fair_share import record_usage
from gpuplan.scheduler.lending import hand_over_idle
from gpuplan.scheduler.obligations import meet_obligations, unserved
from gpuplan.scheduler.parameters import DEFAULT_PARAMETERS, SchedulerParameters
from gpuplan.scheduler.preemption import preempt_for_jobs, stoppable_jobs
from gpuplan.scheduler.problem import Step
from gpuplan.scheduler.proposals import follow, has_a_choice, improve
from gpuplan.scheduler.ranking import rank
from gpuplan.scheduler.resizing import grow_jobs
from gpuplan.scheduler.safeguards import apply_safeguards, backed_off, backed_off_by_cause
from gpuplan.scheduler.service_targets import record_step
from gpuplan.scheduler.start_estimates import start_estimates
from gpuplan.scheduler.state import Decision, Proposal, Reservation, SchedulerState, StandingPlan
from gpuplan.scheduler.victims import record_losses


def cycle(
    settings: Settings,
    snapshot: Snapshot,
    forecasts: Forecasts,
    state: SchedulerState,
    proposal: Proposal | None = None,
    publish: bool = False,
    parameters: SchedulerParameters = DEFAULT_PARAMETERS,
    check: bool = False,
) -> Decision:
    """Decide what to start, stop and scale now.

    A proposal is taken up once, and only in the step that it is for. With `publish`, the plan is also drawn,
    and so checked. With `check` alone, the checker sees it without the jobs that are left waiting.
    An operator's directive outdates the standing plan and the proposal, so the heuristic plans afresh.
    """
    is_new_plan = _needs_new_plan(settings, snapshot, state)
    proposal = proposal if proposal and _is_current(proposal, settings, snapshot) else None

    # Do what no solver may decide against.
    context, cluster, reserved = _begin(settings, snapshot, forecasts, state, parameters)
    state, plan = context.state, context.state.plan

    # Start jobs: by the MILP's plan if it won, by a new plan of the heuristic, or by the standing plan.
    if proposal and proposal.plan and proposal.time != state.followed:
        follow(context, cluster, proposal, reserved)
        state, plan = replace(state, followed=proposal.time), proposal.plan
        dispatch(context, cluster, plan, reserved)
        hand_over_idle(context.targets, cluster, reserved)
    elif is_new_plan:
        cluster, plan = heuristic.decide(context, cluster, reserved)
    elif context.snapshot.waiting:
        dispatch(context, cluster, plan, reserved)

    # Stop jobs for far more urgent ones, or so that they can grow.
    preempt_for_jobs(context, cluster, plan, reserved, context.snapshot.running)
    if is_new_plan and plan.by == "heuristic":
        grow_jobs(context, cluster, reserved)

    # Give saturated services what is left, and put off any growth that must wait for a stop.
    hand_over_idle([t for t in context.targets if t.service.name in snapshot.saturated], cluster, reserved)
    for service in settings.services:
        if service.name in cluster.scaled_because and cluster.must_wait_for_stops(service):
            cluster.put_off_growth(service)

    # Work out the next state, and the order of the queues that Slurm starts.
    plan = _with_what_is_idle(context, cluster, plan)
    after = context.of(cluster.outcome(), _remember(context, cluster, replace(state, plan=plan), reserved))
    decision = Decision((*_withdrawals(snapshot), *cluster.actions()), after.state)
    if plan.starts is not context.state.plan.starts:
        decision = replace(decision, state=replace(after.state, start_estimates=start_estimates(after)))
    if settings.ranked_queues or state.overdue:
        order, overdue = rank(after, cluster)
        decision = replace(decision, order=order, state=replace(decision.state, overdue=overdue))

    # Draw the plan, which also checks it.
    if publish:
        decision = draw(after, decision, proposal)
    elif check:
        draw(after.of(replace(after.snapshot, waiting=()), after.state), decision, proposal)
    late = [proposal.warning] if proposal and proposal.warning else []
    return replace(decision, warnings=(*late, *decision.warnings, *_contention(context, cluster)))


def propose(
    settings: Settings,
    snapshot: Snapshot,
    forecasts: Forecasts,
    state: SchedulerState,
    time: Instant | None = None,
    seconds: float = math.inf,
    always: bool = True,
    parameters: SchedulerParameters = DEFAULT_PARAMETERS,
) -> Proposal:
    """Solve the MILP for the cluster as it should be at `time`, which by default is now.

    The solver's work is bounded, so with no limit on `seconds` the answer is repeatable. Unless `always`, a
    step that leaves nothing to choose is not solved, which changes no decision and only loses its figures.
    """
    ahead = replace(snapshot, time=max(time or 0, snapshot.time))
    context, cluster, reserved = _begin(settings, ahead, forecasts, state, parameters)
    stoppable = stoppable_jobs(context, cluster)
    if not context.pools or not (always or has_a_choice(context, cluster, stoppable)):
        return Proposal(snapshot.time, context.step_start, revision=snapshot.revision)
    try:
        proposal = improve(Step(context, cluster, stoppable), reserved, snapshot.time, seconds)
    except SolverError as error:
        return Proposal.unanswered(snapshot.time, context.step_start, f"failed ({error})")
    return replace(proposal, revision=snapshot.revision)


def next_wake(snapshot: Snapshot, state: SchedulerState) -> Instant:
    """When the clock alone next matters: a warm-up, boost or back-off ends, or a job becomes ready."""
    times = [warming.until for warming in state.warming.values()]
    times += [backoff.until for backoff in state.backoffs.values()]
    times += [boost.until for boost in state.boosts.values()]
    times += filter(None, [job.earliest for job in snapshot.waiting])
    return min((time for time in times if time > snapshot.time), default=math.inf)


def _is_current(proposal: Proposal, settings: Settings, snapshot: Snapshot) -> bool:
    """One that has no answer is only a warning, which holds whatever operators have done since."""
    is_outdated = proposal.revision != snapshot.revision and (proposal.plan or proposal.cost is not None)
    return proposal.step_start == settings.step_start(snapshot.time) and not is_outdated


def _needs_new_plan(settings: Settings, snapshot: Snapshot, state: SchedulerState) -> bool:
    return (state.step_start, state.revision) != (settings.step_start(snapshot.time), snapshot.revision)


def _begin(
    settings: Settings,
    snapshot: Snapshot,
    forecasts: Forecasts,
    state: SchedulerState,
    parameters: SchedulerParameters,
) -> tuple[SchedulingContext, ClusterState, dict[str, Reservation]]:
    """Renew what lasts for a step, apply the safeguards, and do what no solver may decide against."""
    step_start, is_new_plan = settings.step_start(snapshot.time), _needs_new_plan(settings, snapshot, state)
    if state.revision != snapshot.revision:
        state = replace(state, plan=StandingPlan(), revision=snapshot.revision)
    if state.step_start != step_start:
        records = record_step(settings, state.records, snapshot.readings, parameters)
        state = replace(state, step_start=step_start, swaps_spent={}, records=records)
    state = backed_off(state, snapshot.stuck, snapshot.time, parameters)
    state = backed_off_by_cause(state, snapshot, parameters)
    inputs = apply_safeguards(settings, snapshot, forecasts, state, parameters)
    return meet_obligations(SchedulingContext(*inputs, parameters), is_new_plan)


def _with_what_is_idle(context: SchedulingContext, cluster: ClusterState, plan: StandingPlan) -> StandingPlan:
    """The plan, without those of its idle GPUs that other work has since taken."""
    if not (plan.held and plan.idle):
        return plan
    spare = spare_gpus(context, cluster)
    return replace(plan, idle={pool: min(n, max(spare.get(pool, 0), 0)) for pool, n in plan.idle.items()})


def _remember(
    context: SchedulingContext,
    cluster: ClusterState,
    state: SchedulerState,
    reserved: dict[str, Reservation],
) -> SchedulerState:
    settings = context.settings
    stopped = [attempt for attempt in cluster.stopped.values() if attempt.job.id in context.running_ids]
    return replace(
        state,
        swaps_spent=cluster.swaps_spent(),
        warming={service.name: cold for service in settings.services if (cold := cluster.warming(service))},
        reservations=unserved(reserved, cluster),
        progress=context.progress_after(stopped),
        lost_work=record_losses(context, stopped),
        usage=record_usage(settings, state.usage, cluster.outcome()) if settings.teams else state.usage,
    )


def _contention(context: SchedulingContext, cluster: ClusterState) -> Iterable[str]:
    """Warnings of the services and jobs for which pending pods keep GPUs from being freed."""
    if not (snapshot := context.snapshot).pending:
        return ()
    above = {target.service: cluster.held(target.service) - target.floor[0] for target in context.targets}
    short = [(s.name, cluster.nodes_to_grow_on(s)) for s, gpus in above.items() if gpus < 0]
    could_free = any(gpus > 0 for gpus in above.values()) or stoppable_jobs(context, cluster)
    waiting = filter(cluster.admission.is_ready, cluster.outcome().waiting if could_free else ())
    return contention_warnings(snapshot, short, waiting)


def _withdrawals(snapshot: Snapshot) -> list[WithdrawJob]:
    return [
        WithdrawJob(job_id, Reason("heuristic", f"It was told to start, and did not. {why}"))
        for job_id, why in snapshot.stuck.items()
    ]
