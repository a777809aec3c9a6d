"""The single writer: the only code that applies the scheduler's decisions to the cluster.

`commit` and `react` take the writer's lock, run a cycle with the step's stored proposal, store its actions as
an intent, and only then apply them.
"""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gpuplan.config.settings import Settings
from gpuplan.controller import set_aside
from gpuplan.controller.edits import without_edited_jobs
from gpuplan.controller.stand_ins import with_jobs_set_aside
from gpuplan.controller.steering import STEER_AGAIN_SECONDS, steer
from gpuplan.installation import Installation
from gpuplan.model.forecasts import Forecasts
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.plan import Plan
from gpuplan.model.problem import Problem
from gpuplan.model.runs import runs_of
from gpuplan.model.snapshot import Action, Refusal, ScaleService, Snapshot, StartJob, StopJob
from gpuplan.model.units import Instant
from gpuplan.recording import store_attempts
from gpuplan.scheduler import cycle
from gpuplan.scheduler.safeguards import at_peak, backed_off, backoff_warnings
from gpuplan.scheduler.state import Decision, LostWork, Proposal, SchedulerState
from gpuplan.storage.audit import AuditRecord, audit_record
from gpuplan.storage.database import writer_lock
from gpuplan.storage.journal import CycleContext, ForecastBand, StoredCycle
from gpuplan.storage.state_folder import OperatingMode, beat, note_applied, operating_modes, position
from gpuplan.training.champions import Models

# With this many jobs waiting, a cycle takes long enough to delay the answer to an event.
LONG_QUEUE = 200


@dataclass(frozen=True, slots=True)
class Committed:
    """The result of one cycle.

    Step 0 of `plan` is what `actions` did, or in shadow mode would have. The rest is a forecast. `state`
    is what the next cycle begins from, and `wake` is when the clock alone calls for that.
    """

    mode: OperatingMode
    time: Instant
    actions: tuple[Action, ...]
    problem: Problem
    plan: Plan
    warnings: tuple[str, ...]
    state: SchedulerState
    wake: Instant


def commit(installation: Installation, models: Models) -> Committed:
    """Commit the current step, from its proposal and the cluster as it is now."""
    with writer_lock(installation.engine, installation.settings.state_dir):
        snapshot = installation.record(installation.cluster.observe(installation.clock()))
        return _commit(installation, models, snapshot, "replan")


def react(
    installation: Installation, models: Models, cause_of: Callable[[Snapshot], str | None]
) -> Committed | None:
    """Observe the cluster, and run a cycle if `cause_of` finds a reason to."""
    if installation.accounting:
        installation.accounting.catch_up_in_background()
    with writer_lock(installation.engine, installation.settings.state_dir):
        snapshot = installation.cluster.observe(installation.clock())
        if cause := cause_of(snapshot):
            return _commit(installation, models, installation.record(snapshot), cause)
        beat(installation.settings.state_dir, "planner")
        return None


def _commit(installation: Installation, models: Models, snapshot: Snapshot, cause: str) -> Committed:
    """Run a cycle in each operating mode, and return the first.

    An intent that was stored but never applied is not retried: the next cycle decides from what it sees.
    """
    snapshot = replace(snapshot, warnings=(*snapshot.warnings, *models.failures))
    made = [
        _commit_in(mode, installation, models, snapshot, cause)
        for mode in operating_modes(installation.settings)
    ]
    beat(installation.settings.state_dir, "planner")
    return made[0]


def _commit_in(
    mode: OperatingMode, installation: Installation, models: Models, observed: Snapshot, cause: str
) -> Committed:
    """Decide, store the intent, apply it unless in shadow mode, and store what the cluster refused."""
    journal, now = installation.journal, observed.time
    before = journal.state(mode)
    if before:
        _record_vanished(installation, before.context.snapshot, observed)
    proposal = journal.proposal(mode, installation.settings.step_start(now))

    def plan(seen: Snapshot) -> tuple[Decision, StoredCycle]:
        forecasts = models.forecast(installation, seen)
        settings, snapshot, forecasts, state = cycle_inputs(
            mode, installation.settings, seen, forecasts, before
        )
        decision = _decide(settings, snapshot, forecasts, state, proposal)
        return decision, _storable(_stored_cycle(settings, replace(snapshot, stuck=seen.stuck), decision))

    earlier, early_refusals = set_aside.load(journal, mode), None
    if mode == "apply" and before and not earlier and _is_slow_to_draw(installation.settings, observed):
        early_refusals = _act_before_drawing(installation, models, observed, before, proposal, cause)
    (decision, stored), aside = set_aside.despite_jobs(plan, observed, earlier)
    if aside != earlier:
        set_aside.store(journal, mode, aside)
    stored = with_jobs_set_aside(
        stored, _as_managed(mode, installation.settings, observed), set_aside.reasons(aside)
    )
    assert decision.drawing, "a cycle that is told to publish always draws its plan"
    actions, wake = decision.actions, math.inf
    if mode == "shadow":
        records = [audit_record(action, now, mode, cause) for action in actions]
        journal.add_intent(mode, stored, _not_yet_logged(installation, records))
    else:
        is_applied = early_refusals is not None
        if refusals := early_refusals if is_applied else _apply(installation, stored, actions, now, cause):
            stored = _after_refusals(stored, _scheduler_state(before), refusals, installation.clock())
        steered = steer(installation, stored, decision.order, cause)
        if is_applied or refusals or steered.warnings:
            stored = _with_warnings(stored, steered.warnings)
            journal.add_intent(mode, stored, ())
        wake = now + STEER_AGAIN_SECONDS if steered.is_unfinished else wake
    drawing, state, warnings = decision.drawing, stored.context.scheduler_state, stored.context.warnings
    wake = min(wake, cycle.next_wake(stored.context.snapshot, state))
    return Committed(mode, now, actions, drawing.problem, drawing.plan, warnings, state, wake)


def _is_slow_to_draw(settings: Settings, observed: Snapshot) -> bool:
    """Whether drawing the plan would be most of the time from an event to its action."""
    return bool(settings.kubernetes) and len(observed.waiting) >= LONG_QUEUE


def _act_before_drawing(
    installation: Installation,
    models: Models,
    observed: Snapshot,
    before: StoredCycle,
    proposal: Proposal | None,
    cause: str,
) -> Sequence[Refusal] | None:
    """Apply a cycle's actions with only its step 0 checked. Returns the refusals, or None if it did nothing.

    The intent is stored with the last plan, which the new one replaces once it is drawn. The cycle is pure,
    so the one that draws it decides the same.
    """
    try:
        forecasts = models.forecast(installation, observed)
        inputs = cycle_inputs("apply", installation.settings, observed, forecasts, before)
        decision = cycle.cycle(*inputs, proposal, check=True)
    except Exception:  # The cycle that draws will fail too, and look for the job at fault.
        return None
    if not decision.actions:
        return None
    intent = replace(before, context=replace(before.context, scheduler_state=decision.state))
    return _apply(installation, intent, decision.actions, observed.time, cause)


def _decide(
    settings: Settings,
    snapshot: Snapshot,
    forecasts: Forecasts,
    state: SchedulerState,
    proposal: Proposal | None,
) -> Decision:
    try:
        return cycle.cycle(settings, snapshot, forecasts, state, proposal, publish=True)
    except Exception as error:  # A stored proposal must not stop every cycle of its step.
        if not (proposal and proposal.plan):
            raise
        why = f"gave a plan that could not be followed ({error!r})"
        return _decide(
            settings, snapshot, forecasts, state, Proposal.unanswered(proposal.time, proposal.step_start, why)
        )


def cycle_inputs(
    mode: OperatingMode,
    settings: Settings,
    observed: Snapshot,
    forecasts: Forecasts,
    last: StoredCycle | None,
) -> tuple[Settings, Snapshot, Forecasts, SchedulerState]:
    """All that a cycle or a solve in this mode begins from. Nothing that a shadow cycle decided was done."""
    settings, snapshot, forecasts = inputs_for_mode(mode, settings, observed, forecasts)
    state = _scheduler_state(last)
    if last:
        state = without_edited_jobs(state, last.context.snapshot, snapshot)
    if mode == "shadow":
        snapshot = replace(snapshot, stuck={})
        state = replace(state, swaps_spent={}, warming={}, followed=None, progress={}, lost_work=LostWork())
    return settings, snapshot, forecasts, state


def inputs_for_mode(
    mode: OperatingMode, settings: Settings, snapshot: Snapshot, forecasts: Forecasts
) -> tuple[Settings, Snapshot, Forecasts]:
    """The settings, snapshot and forecasts that a cycle in this mode decides from.

    When applying, a queue or service that is still in shadow is only observed. Its jobs count as unmanaged,
    and the service neither lends nor moves.
    """
    services = tuple(service for service in settings.services if service.name in snapshot.holdings)
    if mode == "shadow" or not settings.managers:
        return settings.model_copy(update={"services": services}), snapshot, forecasts
    peaks = {service.name: at_peak(service, forecasts) for service in services if not service.apply}
    services = tuple(s if s.apply else s.model_copy(update={"swap_cap": 0}) for s in services)
    return (
        settings.model_copy(update={"services": services}),
        _as_managed(mode, settings, snapshot),
        replace(forecasts, demand={**forecasts.demand, **peaks}),
    )


def _as_managed(mode: OperatingMode, settings: Settings, snapshot: Snapshot) -> Snapshot:
    if mode == "shadow" or not settings.managers:
        return snapshot
    held = settings.held_queues

    def marked(job: JobSpec) -> JobSpec:
        return job if job.queue in held or not job.managed else replace(job, managed=False)

    running = [replace(attempt, job=marked(attempt.job)) for attempt in snapshot.running]
    return replace(snapshot, waiting=list(map(marked, snapshot.waiting)), running=running)


def _apply(
    installation: Installation, intent: StoredCycle, actions: Sequence[Action], now: Instant, cause: str
) -> Sequence[Refusal]:
    """Store the intent, carry it out, and record how each action went."""
    note_applied(installation.settings)
    records = [audit_record(action, now, "apply", cause) for action in actions]
    record_ids = installation.journal.add_intent("apply", intent, records)
    if (switch := position(installation.settings.state_dir)) == "running":
        refusals = installation.cluster.apply(actions)
    else:
        refusals = [Refusal(action, f"gpuplan was {switch} while it decided.") for action in actions]
    errors = [next((r.reason for r in refusals if r.action == action), None) for action in actions]
    installation.journal.record_outcomes(dict(zip(record_ids, errors, strict=True)), installation.clock())
    return refusals


def _not_yet_logged(installation: Installation, records: list[AuditRecord]) -> list[AuditRecord]:
    """Drop what the last shadow cycle logged. Nothing changes in shadow mode, so its decisions repeat."""
    decided = {f"{record.action} {record.subject}": sum(record.nodes.values()) for record in records}
    earlier = installation.journal.get("shadow actions") or {}
    installation.journal.put("shadow actions", decided)
    return [record for record, key in zip(records, decided, strict=True) if earlier.get(key) != decided[key]]


def _scheduler_state(stored: StoredCycle | None) -> SchedulerState:
    return stored.context.scheduler_state if stored else SchedulerState()


def _stored_cycle(settings: Settings, snapshot: Snapshot, decision: Decision) -> StoredCycle:
    drawing = decision.drawing
    assert drawing
    steps, bands = slice(settings.horizon_steps), {}
    for service, floor in drawing.floors.items():
        forecast = drawing.demand[service]
        p10, p50, p90 = (
            tuple(forecast.quantile(level)[steps].round(2).tolist()) for level in (0.1, 0.5, 0.9)
        )
        bands[service] = ForecastBand(p10, p50, p90, tuple(floor[steps].tolist()))
    backoffs = backoff_warnings(snapshot, decision.state)
    context = CycleContext(
        snapshot,
        decision.state,
        settings.step_start(snapshot.time),
        settings.step_seconds,
        {run.job.id: run.end - run.start for run in runs_of(drawing.problem, drawing.plan.jobs)},
        bands,
        tuple(dict.fromkeys([*snapshot.warnings, *backoffs, *decision.warnings])),
        run_times=drawing.run_times,
    )
    return StoredCycle(context, drawing.plan)


def _storable(stored: StoredCycle) -> StoredCycle:
    """Raise unless every database can hold it, and the next cycle can read it back."""
    StoredCycle.load(json.loads(json.dumps(stored.dump(), allow_nan=False)))
    return stored


def _after_refusals(
    stored: StoredCycle, earlier: SchedulerState, refusals: Sequence[Refusal], now: Instant
) -> StoredCycle:
    """Jobs that were refused are backed off. Swaps and stops that could not be made are not charged for."""
    state = stored.context.scheduler_state
    spent = earlier.swaps_spent if earlier.step_start == state.step_start else {}
    unscaled = [r.action.service for r in refusals if isinstance(r.action, ScaleService)]
    refunds = {service: spent.get(service, 0) for service in unscaled}
    if any(isinstance(refusal.action, StopJob) for refusal in refusals):
        state = replace(state, lost_work=earlier.lost_work)
    failed = {r.action.job_id: r.reason for r in refusals if isinstance(r.action, StartJob)}
    state = backed_off(replace(state, swaps_spent={**state.swaps_spent, **refunds}), failed, now)
    stored = replace(stored, context=replace(stored.context, scheduler_state=state))
    return _with_warnings(stored, [refusal.reason for refusal in refusals])


def _with_warnings(stored: StoredCycle, more: Sequence[str]) -> StoredCycle:
    warnings = tuple(dict.fromkeys([*stored.context.warnings, *more]))
    return replace(stored, context=replace(stored.context, warnings=warnings))


def _record_vanished(installation: Installation, before: Snapshot, now: Snapshot) -> None:
    """Enter jobs that are gone from nodes which are still there as cancelled, until a record says otherwise.

    Kubernetes keeps no record of a deleted Job. Slurm's come soon, unless its accounting is out of reach.
    """
    present = {job.id for job in now.waiting} | {a.job.id for a in now.running if not a.terminating}
    nodes = {node.name for node in now.nodes}
    missing = (a for a in before.running if not a.terminating and a.job.id not in present)
    ended = (a for a in missing if not (nodes.isdisjoint(a.nodes) or _is_regrouped(a, before, now)))
    gone = [replace(attempt, ended=now.time, outcome="cancelled") for attempt in ended]
    if gone and installation.accounting and installation.accounting.is_answering():
        gone = [attempt for attempt in gone if attempt.job.manager != "slurm"]
    store_attempts(installation.history.add_unrecorded_jobs, gone, now.time)


def _is_regrouped(attempt: Attempt, before: Snapshot, now: Snapshot) -> bool:
    """Whether its observed pods run on under a new id, as when their job spreads to a second pool."""
    if attempt.job.managed or attempt.job.manager != "kubernetes":
        return False
    known = {each.job.id for each in before.running}
    new = (each for each in now.running if not (each.terminating or each.job.id in known))
    return any(each.started <= attempt.started and each.nodes.keys() & attempt.nodes for each in new)
