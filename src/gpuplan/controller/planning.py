"""From what was observed to a decision and its stored form. Nothing here changes the cluster."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

from gpuplan.config.settings import Settings
from gpuplan.controller import set_aside
from gpuplan.controller.budgets import read_budgets, with_budget_priorities
from gpuplan.controller.directives.effects import directed
from gpuplan.controller.edits import without_edited_jobs
from gpuplan.controller.stand_ins import with_jobs_set_aside, with_waiting
from gpuplan.installation import Installation
from gpuplan.model.directives import Directives
from gpuplan.model.forecasts import Forecasts
from gpuplan.model.jobs import JobSpec
from gpuplan.model.runs import runs_of
from gpuplan.model.snapshot import Snapshot
from gpuplan.scheduler import cycle
from gpuplan.scheduler.safeguards import at_peak, backoff_warnings
from gpuplan.scheduler.state import Decision, LostWork, Proposal, SchedulerState
from gpuplan.storage.cycles import CycleContext, ForecastBand, StoredCycle
from gpuplan.storage.directives import with_events
from gpuplan.storage.state_folder import OperatingMode
from gpuplan.training.champions import Models

CycleInputs: TypeAlias = tuple[Settings, Snapshot, Forecasts, SchedulerState]
NO_DIRECTIVES = Directives()


def plan_cycle(
    mode: OperatingMode,
    installation: Installation,
    models: Models,
    observed: Snapshot,
    last: StoredCycle | None,
    given: Directives,
    aside: Mapping[str, set_aside.SetAside],
) -> tuple[Decision, StoredCycle, dict[str, set_aside.SetAside]]:
    """Run a cycle with the step's proposal. Returns its decision, its stored form, and the jobs set aside."""
    proposal = installation.journal.proposal(mode, installation.settings.step_start(observed.time))

    def plan(seen: Snapshot) -> tuple[Decision, StoredCycle]:
        settings, snapshot, forecasts, state = live_inputs(mode, installation, models, seen, last, given)
        decision = _decide(settings, snapshot, forecasts, state, proposal)
        stored = _stored_cycle(settings, replace(snapshot, stuck=seen.stuck), decision)
        if withheld := [job for job in seen.waiting if job.id in snapshot.withheld]:
            stored = with_waiting(stored, withheld, snapshot.unplanned)
        return decision, _storable(stored)

    (decision, stored), aside = set_aside.despite_jobs(plan, observed, aside)
    managed = _as_managed(mode, installation.settings, observed)
    return decision, with_jobs_set_aside(stored, managed, set_aside.reasons(aside)), aside


def live_inputs(
    mode: OperatingMode,
    installation: Installation,
    models: Models,
    observed: Snapshot,
    last: StoredCycle | None,
    given: Directives,
) -> CycleInputs:
    """The `cycle_inputs` of an installation, with its announced events and its teams' spent budgets."""
    settings = with_events(installation.settings, given)
    forecasts = models.forecast(replace(installation, settings=settings), observed)
    observed = with_budget_priorities(observed, read_budgets(installation.journal, settings, observed.time))
    return cycle_inputs(mode, settings, observed, forecasts, last, given)


def cycle_inputs(
    mode: OperatingMode,
    settings: Settings,
    observed: Snapshot,
    forecasts: Forecasts,
    last: StoredCycle | None,
    given: Directives = NO_DIRECTIVES,
) -> CycleInputs:
    """All that a cycle or a solve in this mode begins from.

    Shadow decisions are never carried out, so in shadow mode the state forgets what they would have spent.
    """
    settings, snapshot, forecasts = inputs_for_mode(mode, settings, observed, forecasts)
    snapshot = directed(settings, snapshot, forecasts, given, last.context.snapshot if last else None)
    state = scheduler_state(last)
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

    return snapshot.with_each_job(marked)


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


def scheduler_state(stored: StoredCycle | None) -> SchedulerState:
    return stored.context.scheduler_state if stored else SchedulerState()
