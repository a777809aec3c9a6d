"""The single writer: the only code that applies the scheduler's decisions to the cluster.

`commit` and `react` take the writer's lock, run a cycle with the step's stored proposal, store its actions as
an intent, and only then apply them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from gpuplan.config.settings import Settings
from gpuplan.controller import set_aside
from gpuplan.controller.directives import closing
from gpuplan.controller.directives.effects import note_missing_jobs
from gpuplan.controller.planning import live_inputs, plan_cycle, scheduler_state
from gpuplan.controller.savings import record_lending
from gpuplan.controller.steering import STEER_AGAIN_SECONDS, steer
from gpuplan.installation import Installation
from gpuplan.model.directives import Directives
from gpuplan.model.errors import GpuplanError
from gpuplan.model.jobs import Attempt
from gpuplan.model.plan import Plan
from gpuplan.model.problem import Problem
from gpuplan.model.snapshot import Action, Refusal, ScaleService, Snapshot, StartJob, StopJob
from gpuplan.model.units import Instant
from gpuplan.recording.records import store_vanished
from gpuplan.scheduler import cycle
from gpuplan.scheduler.safeguards import backed_off
from gpuplan.scheduler.state import SchedulerState
from gpuplan.storage.audit import AuditRecord, audit_record
from gpuplan.storage.cycles import StoredCycle
from gpuplan.storage.database import writer_lock
from gpuplan.storage.directives import read_directives
from gpuplan.storage.state_folder import OperatingMode, operating_modes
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
        installation.beat("planner")
        return None


def _commit(installation: Installation, models: Models, snapshot: Snapshot, cause: str) -> Committed:
    """Run a cycle in each operating mode, and return the first.

    An intent that was stored but never applied is not retried: the next cycle decides from what it sees.
    """
    installation.switch()  # Another machine may have set it while this one waited for the lock.
    given = read_directives(installation.engine)
    note_missing_jobs(installation.engine, given, snapshot)
    if closing.is_due(installation, given, snapshot):
        snapshot = _after_closing(installation, given, snapshot)
    snapshot = replace(snapshot, warnings=(*snapshot.warnings, *models.failures))
    made = [
        _commit_in(mode, installation, models, snapshot, given, cause)
        for mode in operating_modes(installation.settings)
    ]
    installation.beat("planner")
    committed, planned_from, applied = made[0]
    record_lending(installation, planned_from, committed.mode, applied)
    return committed


def _after_closing(installation: Installation, given: Directives, snapshot: Snapshot) -> Snapshot:
    """Close or open drained nodes, and look again. An operator asked for it, so shadow mode does it too."""
    if (switch := installation.switch()) == "running":
        try:
            closing.tell_managers(installation, given, snapshot.time)
            return installation.record(installation.cluster.observe(installation.clock()))
        except GpuplanError as error:
            why = str(error)
    else:
        why = f"gpuplan is {switch}."
    return replace(
        snapshot, warnings=(*snapshot.warnings, f"Drained nodes are yet to be closed or opened. {why}")
    )


def _commit_in(
    mode: OperatingMode,
    installation: Installation,
    models: Models,
    observed: Snapshot,
    given: Directives,
    cause: str,
) -> tuple[Committed, Snapshot, list[Action]]:
    """Decide, store the intent, apply it unless in shadow mode, and store what the cluster refused.

    It also returns the stored snapshot, and the actions that the cluster carried out.
    """
    journal, now = installation.journal, observed.time
    before, own_priorities = journal.last_cycle(mode), journal.get(f"{mode} own priorities") or {}
    if before:
        _record_vanished(installation, before.context.snapshot, observed, own_priorities)
    earlier, early_refusals = set_aside.load(journal, mode), None
    if mode == "apply" and before and not earlier and _is_slow_to_draw(installation.settings, observed):
        early_refusals = _act_before_drawing(installation, models, observed, before, given, cause)
    decision, stored, aside = plan_cycle(mode, installation, models, observed, before, given, earlier)
    if aside != earlier:
        set_aside.store(journal, mode, aside)
    if (overridden := _overridden_priorities(observed, stored.context.snapshot)) != own_priorities:
        journal.put(f"{mode} own priorities", overridden)
    assert decision.drawing, "a cycle that is told to publish always draws its plan"
    actions, applied, wake = decision.actions, [], math.inf
    if mode == "shadow":
        records = [audit_record(action, now, mode, cause) for action in actions]
        journal.add_intent(mode, stored, _not_yet_logged(installation, records))
    else:
        is_applied = early_refusals is not None
        if refusals := early_refusals if is_applied else _apply(installation, stored, actions, now, cause):
            stored = _after_refusals(stored, scheduler_state(before), refusals, installation.clock())
        refused = [refusal.action for refusal in refusals or ()]
        applied = [action for action in actions if action not in refused]
        steered = steer(installation, stored, decision.order, cause)
        if is_applied or refusals or steered.warnings:
            stored = _with_warnings(stored, steered.warnings)
            journal.add_intent(mode, stored, ())
        wake = now + STEER_AGAIN_SECONDS if steered.is_unfinished else wake
    drawing, state, warnings = decision.drawing, stored.context.scheduler_state, stored.context.warnings
    edges = (time for w in stored.context.snapshot.maintenance for time in (w.start, w.end) if time > now)
    wake = min(wake, cycle.next_wake(stored.context.snapshot, state), *edges)
    committed = Committed(mode, now, actions, drawing.problem, drawing.plan, warnings, state, wake)
    return committed, stored.context.snapshot, applied


def _is_slow_to_draw(settings: Settings, observed: Snapshot) -> bool:
    """Whether drawing the plan would be most of the time from an event to its action."""
    return bool(settings.kubernetes) and len(observed.waiting) >= LONG_QUEUE


def _act_before_drawing(
    installation: Installation,
    models: Models,
    observed: Snapshot,
    before: StoredCycle,
    given: Directives,
    cause: str,
) -> Sequence[Refusal] | None:
    """Apply a cycle's actions with only its step 0 checked. Returns the refusals, or None if it did nothing.

    The intent is stored with the last plan, which the new one replaces once it is drawn. The cycle is pure,
    so the one that draws it decides the same.
    """
    proposal = installation.journal.proposal("apply", installation.settings.step_start(observed.time))
    try:
        inputs = live_inputs("apply", installation, models, observed, before, given)
        decision = cycle.cycle(*inputs, proposal, check=True)
    except Exception:  # The cycle that draws will fail too, and look for the job at fault.
        return None
    if not decision.actions:
        return None
    intent = replace(before, context=replace(before.context, scheduler_state=decision.state))
    return _apply(installation, intent, decision.actions, observed.time, cause)


def _apply(
    installation: Installation, intent: StoredCycle, actions: Sequence[Action], now: Instant, cause: str
) -> Sequence[Refusal]:
    """Store the intent, carry it out, and record how each action went."""
    installation.note_applied()
    records = [audit_record(action, now, "apply", cause) for action in actions]
    record_ids = installation.journal.add_intent("apply", intent, records)
    if (switch := installation.switch()) == "running":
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


def _overridden_priorities(observed: Snapshot, stored: Snapshot) -> dict[str, float]:
    """The own priority of each running job that was planned with a budget's or an operator's."""
    planned = {attempt.job.id: attempt.job.priority for attempt in stored.running}
    jobs = (attempt.job for attempt in observed.running if math.isfinite(attempt.job.priority))
    return {job.id: job.priority for job in jobs if planned.get(job.id, job.priority) != job.priority}


def _record_vanished(
    installation: Installation, before: Snapshot, now: Snapshot, own_priorities: Mapping[str, float]
) -> None:
    """Enter jobs that are gone from nodes which are still there as cancelled, until a record says otherwise.

    Kubernetes keeps no record of a deleted Job. Slurm's come soon, unless its accounting is out of reach.
    """
    present = {job.id for job in now.waiting} | {a.job.id for a in now.running if not a.terminating}
    nodes = {node.name for node in now.nodes}
    missing = (a for a in before.running if not a.terminating and a.job.id not in present)
    ended = (a for a in missing if not (nodes.isdisjoint(a.nodes) or _is_regrouped(a, before, now)))
    gone = []
    for attempt in ended:
        job = replace(attempt.job, priority=own_priorities.get(attempt.job.id, attempt.job.priority))
        gone.append(replace(attempt, job=job, ended=now.time, outcome="cancelled"))
    if gone and installation.accounting and installation.accounting.is_answering():
        gone = [attempt for attempt in gone if attempt.job.manager != "slurm"]
    left_queue = [job for job in before.waiting if job.id not in present]
    store_vanished(installation.history, gone, now.time, left_queue)


def _is_regrouped(attempt: Attempt, before: Snapshot, now: Snapshot) -> bool:
    """Whether its observed pods run on under a new id, as when their job spreads to a second pool."""
    if attempt.job.managed or attempt.job.manager != "kubernetes":
        return False
    known = {each.job.id for each in before.running}
    new = (each for each in now.running if not (each.terminating or each.job.id in known))
    return any(each.started <= attempt.started and each.nodes.keys() & attempt.nodes for each in new)
