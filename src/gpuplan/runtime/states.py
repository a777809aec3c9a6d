"""From a cycle's decision to the state that is stored, and what two states in a row reveal."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.control.memory import Memory
from gpuplan.control.outlook import Outlook
from gpuplan.control.policy import Decision
from gpuplan.control.setbacks import backed_off
from gpuplan.domain.forecasts import Forecasts
from gpuplan.domain.runs import runs_of
from gpuplan.domain.snapshot import Refusal, ScaleService, Snapshot, StartJob
from gpuplan.domain.units import Instant, iso
from gpuplan.history.jobs import job_table
from gpuplan.storage.state import Band, Basis, State


def state_of(settings: Settings, snapshot: Snapshot, forecasts: Forecasts, decision: Decision) -> State:
    assert decision.problem and decision.plan
    outlook, steps = Outlook(settings, snapshot, forecasts, decision.memory), slice(settings.horizon_steps)
    bands = {}
    for need in outlook.needs:
        forecast = forecasts.demand[need.service.name]
        p10, p50, p90 = (
            tuple(forecast.quantile(level)[steps].round(2).tolist()) for level in (0.1, 0.5, 0.9)
        )
        bands[need.service.name] = Band(p10, p50, p90, tuple(need.floor[steps].tolist()))
    unstarted = {job.id for job in snapshot.waiting} | set(snapshot.stuck)
    backoffs = (
        f"Job {job_id} did not start, and is tried again at {iso(round(backoff.until))}. {backoff.reason}"
        for job_id, backoff in decision.memory.backoffs.items()
        if backoff.until > snapshot.time and job_id in unstarted
    )
    basis = Basis(
        snapshot,
        decision.memory,
        outlook.step_start,
        settings.step_seconds,
        {run.job.id: run.end - run.start for run in runs_of(decision.problem, decision.plan.jobs)},
        bands,
        tuple(dict.fromkeys([*snapshot.warnings, *backoffs, *decision.warnings])),
    )
    return State(basis, decision.plan)


def after_refusals(state: State, earlier: Memory, refusals: Sequence[Refusal], now: Instant) -> State:
    """Jobs that were refused are backed off, and a service gets back the swaps that it could not make."""
    memory = state.basis.memory
    spent = earlier.swaps_spent if earlier.step_start == memory.step_start else {}
    refunds = {
        r.action.service: spent.get(r.action.service, 0)
        for r in refusals
        if isinstance(r.action, ScaleService)
    }
    failed = {r.action.job_id: r.reason for r in refusals if isinstance(r.action, StartJob)}
    memory = backed_off(replace(memory, swaps_spent={**memory.swaps_spent, **refunds}), failed, now)
    warnings = tuple(dict.fromkeys([*state.basis.warnings, *(refusal.reason for refusal in refusals)]))
    return replace(state, basis=replace(state.basis, memory=memory, warnings=warnings))


def vanished(before: Snapshot, now: Snapshot) -> pd.DataFrame:
    """Jobs that are gone from nodes which are still there. Kubernetes keeps no record of a deleted one."""
    present = {job.id for job in now.waiting} | {a.job.id for a in now.running if not a.remnant}
    nodes = {node.name for node in now.nodes}
    gone = (a for a in before.running if not (a.remnant or a.job.id in present or nodes.isdisjoint(a.nodes)))
    return job_table((replace(a, ended=now.time, outcome="cancelled") for a in gone), (), now.time)
