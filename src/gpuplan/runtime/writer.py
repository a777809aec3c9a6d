"""The single writer. A slow solve only proposes; `commit` alone changes the cluster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gpuplan.control import cycle
from gpuplan.control.memory import Memory
from gpuplan.control.setbacks import backed_off, heed
from gpuplan.domain.forecasts import Forecasts
from gpuplan.domain.plan import Plan, Proposal, proposal_of
from gpuplan.domain.problem import Problem
from gpuplan.domain.snapshot import Action, Refusal, Snapshot, WithdrawJob
from gpuplan.domain.units import Instant
from gpuplan.runtime.installation import Installation
from gpuplan.runtime.models import Models
from gpuplan.runtime.modes import modes_of, view_of
from gpuplan.runtime.states import after_refusals, state_of, vanished
from gpuplan.storage.applied import note_applied
from gpuplan.storage.audit import Entry, entry_of
from gpuplan.storage.journal import Solve
from gpuplan.storage.lock import writer_lock
from gpuplan.storage.state import Mode, State
from gpuplan.storage.switch import beat, position


@dataclass(frozen=True, slots=True)
class Committed:
    """Step 0 of `plan` is what `actions` did, or in shadow mode would have. The rest is a forecast."""

    mode: Mode
    time: Instant
    actions: tuple[Action, ...]
    problem: Problem
    plan: Plan
    warnings: tuple[str, ...]


def propose(installation: Installation, models: Models) -> Plan:
    """Solve in full mode, with no lock, and store the order and sizes that it found."""
    mode, observed = modes_of(installation.settings)[0], installation.observe()
    settings, snapshot, forecasts = view_of(
        mode, installation.settings, observed, models.forecast(installation, observed)
    )
    plan = cycle.propose(*heed(settings, snapshot, forecasts, _memory(installation.journal.state(mode))))
    installation.journal.put_solve(Solve(observed.time, proposal_of(plan), plan.gap))
    return plan


def commit(installation: Installation, models: Models) -> Committed:
    """Commit the current step, from the latest proposal and the cluster as it is now."""
    with writer_lock(installation.engine, installation.settings.state_dir):
        solve = installation.journal.last_solve()
        return _commit(
            installation, models, installation.observe(), "replan", solve.proposal if solve else Proposal()
        )


def react(
    installation: Installation, models: Models, cause_of: Callable[[Snapshot], str | None]
) -> Committed | None:
    """Look at the cluster, and dispatch from the standing order if `cause_of` finds a cause to."""
    with writer_lock(installation.engine, installation.settings.state_dir):
        snapshot = installation.cluster.observe(installation.clock())
        cause = cause_of(snapshot)
        if cause:
            return _commit(installation, models, installation.record(snapshot), cause, None)
        beat(installation.settings.state_dir, "planner")
        return None


def _commit(
    installation: Installation, models: Models, snapshot: Snapshot, cause: str, proposal: Proposal | None
) -> Committed:
    """An intent that was stored but never applied is not retried: the next decides from what it sees."""
    forecasts = models.forecast(installation, snapshot)
    snapshot = replace(snapshot, warnings=(*snapshot.warnings, *models.failures))
    made = [
        _commit_in(mode, installation, snapshot, forecasts, cause, proposal)
        for mode in modes_of(installation.settings)
    ]
    beat(installation.settings.state_dir, "planner")
    return made[0]


def _commit_in(
    mode: Mode,
    installation: Installation,
    observed: Snapshot,
    forecasts: Forecasts,
    cause: str,
    proposal: Proposal | None,
) -> Committed:
    journal, now = installation.journal, observed.time
    before = journal.state(mode)
    if before:
        installation.history.add_unrecorded_jobs(vanished(before.basis.snapshot, observed))
    settings, snapshot, forecasts = view_of(mode, installation.settings, observed, forecasts)
    stuck = observed.stuck if mode == "apply" else {}
    memory = backed_off(_memory(before), stuck, now)
    if mode == "shadow":  # Its swaps were never made.
        memory = replace(memory, swaps_spent={}, warming={})
    settings, snapshot, forecasts, memory = heed(settings, snapshot, forecasts, memory)
    decision = cycle.cycle(settings, snapshot, forecasts, memory, proposal, publish=True)
    assert decision.problem and decision.plan, "a cycle that is told to publish always plans"
    actions = (*map(WithdrawJob, stuck), *decision.actions)
    state = state_of(settings, snapshot, forecasts, decision)
    entries = [entry_of(action, now, mode, cause) for action in actions]
    if mode == "shadow":
        journal.add_intent(mode, state, _not_yet_logged(installation, entries))
    else:
        note_applied(installation.settings)
        numbers = journal.add_intent(mode, state, entries)
        if refusals := _apply(installation, actions, numbers):
            state = after_refusals(state, _memory(before), refusals, installation.clock())
            journal.add_intent(mode, state, ())
    return Committed(mode, now, actions, decision.problem, decision.plan, state.basis.warnings)


def _apply(
    installation: Installation, actions: Sequence[Action], numbers: Sequence[int]
) -> Sequence[Refusal]:
    if (switch := position(installation.settings.state_dir)) == "running":
        refusals = installation.cluster.apply(actions)
    else:
        refusals = [Refusal(action, f"gpuplan was {switch} while it decided.") for action in actions]
    errors = [next((r.reason for r in refusals if r.action == action), None) for action in actions]
    installation.journal.settle(dict(zip(numbers, errors, strict=True)), installation.clock())
    return refusals


def _not_yet_logged(installation: Installation, entries: list[Entry]) -> list[Entry]:
    """In shadow mode nothing changes, so each cycle would decide the same again."""
    said = {f"{entry.action} {entry.subject}": sum(entry.nodes.values()) for entry in entries}
    earlier = installation.journal.get("shadow actions") or {}
    installation.journal.put("shadow actions", said)
    return [entry for entry, key in zip(entries, said, strict=True) if earlier.get(key) != said[key]]


def _memory(state: State | None) -> Memory:
    return state.basis.memory if state else Memory()
