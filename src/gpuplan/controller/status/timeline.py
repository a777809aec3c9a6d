"""A stored plan, with times in place of its steps."""

import re
from collections import Counter
from collections.abc import Callable

from gpuplan.controller.status.source import StatusSource
from gpuplan.controller.status.views import PlannedRunView, PlanView, ServiceStep
from gpuplan.model.cluster import node_of
from gpuplan.model.units import Instant, iso
from gpuplan.storage.journal import CycleContext, StoredCycle

_STEP = r"\b(?P<word>In|at|before|from|to) step (?P<step>\d{1,7})\b"


def time_of(basis: CycleContext, step: int) -> Instant:
    return basis.step_start + step * basis.step_seconds


def steps_as_times(basis: CycleContext) -> Callable[[str], str]:
    """Rewrites the planner's sentences. A user's name that reads like a step stays as it is."""
    snapshot = basis.snapshot
    jobs = [*snapshot.waiting, *(attempt.job for attempt in snapshot.running)]
    names = {name for job in jobs for name in (job.id, job.team)} | {w.name for w in snapshot.maintenance}
    lookalikes = sorted((name for name in names if re.search(_STEP, name)), key=len, reverse=True)
    pattern = re.compile("|".join([*map(re.escape, lookalikes), _STEP]))

    def reworded(match: re.Match[str]) -> str:
        if not match["step"]:
            return match[0]
        return f"{match['word'].replace('In', 'At')} {iso(time_of(basis, int(match['step'])))}"

    return lambda text: pattern.sub(reworded, text)


def planned_runs(state: StoredCycle) -> list[PlannedRunView]:
    basis = state.context
    return [
        PlannedRunView(
            id=job.id,
            start=time_of(basis, job.start),
            end=time_of(basis, job.start + basis.run_steps[job.id]),
            nodes=Counter(map(node_of, job.gpus)),
            stopped=job.stop is not None,
        )
        for job in state.plan.jobs
    ]


def service_steps(source: StatusSource) -> dict[str, list[ServiceStep]]:
    """While others are applied, a service in shadow is planned at its peak. The shadow has its forecast."""
    shadow = source.states.get("shadow")
    steps = _service_steps(source.state)
    if (
        source.mode == "apply"
        and shadow
        and shadow.context.snapshot.time == source.state.context.snapshot.time
    ):
        applied = {service.name for service in source.settings.services if service.apply}
        steps |= {name: own for name, own in _service_steps(shadow).items() if name not in applied}
    return steps


def read_plan(source: StatusSource) -> PlanView:
    basis = source.state.context
    return PlanView(
        cycle=basis.snapshot.time,
        mode=source.mode,
        step_seconds=basis.step_seconds,
        nodes={node.name: node.gpus for node in basis.snapshot.nodes},
        jobs=planned_runs(source.state),
        unplaced=[job.id for job in source.state.plan.waiting],
        services=_service_steps(source.state),
    )


def _service_steps(state: StoredCycle) -> dict[str, list[ServiceStep]]:
    steps = {}
    for service in state.plan.services:
        band = state.context.bands[service.name]
        rows = enumerate(zip(service.gpus, band.floor, band.p10, band.p50, band.p90, strict=True))
        steps[service.name] = [
            ServiceStep(
                time=time_of(state.context, i), gpus=len(gpus), floor=floor, p10=p10, p50=p50, p90=p90
            )
            for i, (gpus, floor, p10, p50, p90) in rows
        ]
    return steps
