"""The last cycle that the writer stored, opened for reading, with times in place of its steps."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

from sqlalchemy import Engine

from gpuplan.config.settings import Settings
from gpuplan.controller.status.views import PlannedRunView, PlanView, ServiceStep
from gpuplan.model.cluster import node_of
from gpuplan.model.errors import GpuplanError
from gpuplan.model.units import Instant, iso
from gpuplan.storage.cycles import CycleContext, CycleDigest, OtherJobs, StoredCycle
from gpuplan.storage.database import open_database
from gpuplan.storage.history import History
from gpuplan.storage.journal import Journal
from gpuplan.storage.losses import FILE, require_unused
from gpuplan.storage.state_folder import OperatingMode, operating_modes

_STEP = r"\b(?P<word>In|at|before|from|to) step (?P<step>\d{1,7})\b"


class NotStartedError(GpuplanError):
    def __init__(self) -> None:
        super().__init__("No cycle has run yet. Start the planner with `gpuplan up`.")


@dataclass(frozen=True)
class StatusSource:
    """Read access to the database at one moment. Every view of the status is read from one."""

    settings: Settings
    engine: Engine
    now: Instant

    @property
    def journal(self) -> Journal:
        return Journal(self.engine)

    @property
    def history(self) -> History:
        return History(self.engine, "real" if self.settings.managers else "synthetic", self.settings.services)

    @cached_property
    def states(self) -> dict[OperatingMode, StoredCycle]:
        return {mode: state for mode in get_args(OperatingMode) if (state := self.journal.last_cycle(mode))}

    @cached_property
    def mode(self) -> OperatingMode:
        """The mode whose state is shown. Just after a switch, the previous mode still has the newest."""
        if not self.states:
            raise NotStartedError
        first = operating_modes(self.settings)[0]
        return max(self.states, key=lambda mode: (self.states[mode].context.snapshot.time, mode == first))

    @property
    def state(self) -> StoredCycle:
        return self.states[self.mode]

    @property
    def left_out(self) -> OtherJobs:
        """The waiting jobs that `state` does not have."""
        return OtherJobs()

    @cached_property
    def in_brief(self) -> "DigestSource":
        return DigestSource(self.settings, self.engine, self.now)


class DigestSource(StatusSource):
    """A source whose cycles lack most of a long queue, so that reading it costs the same with any queue."""

    @cached_property
    def digests(self) -> dict[OperatingMode, CycleDigest]:
        return {mode: digest for mode in get_args(OperatingMode) if (digest := self.journal.digest(mode))}

    @cached_property
    def states(self) -> dict[OperatingMode, StoredCycle]:
        return {mode: digest.cycle for mode, digest in self.digests.items()}

    @property
    def left_out(self) -> OtherJobs:
        return self.digests[self.mode].others


@contextmanager
def open_source(settings: Settings, now: Instant) -> Iterator[StatusSource]:
    """Open the database for reading. It is not created if it is missing."""
    if not (settings.database.url or (settings.state_dir / FILE).exists()):
        require_unused(settings)
        raise NotStartedError
    with open_database(settings) as engine:
        yield StatusSource(settings, engine, now)


def read_plan(source: StatusSource) -> PlanView:
    context = source.state.context
    return PlanView(
        cycle=context.snapshot.time,
        mode=source.mode,
        step_seconds=context.step_seconds,
        nodes={node.name: node.gpus for node in context.snapshot.nodes},
        jobs=planned_runs(source.state),
        unplaced=[job.id for job in source.state.plan.waiting],
        services=_service_steps(source.state),
    )


def time_of(context: CycleContext, step: int) -> Instant:
    return context.step_start + step * context.step_seconds


def steps_as_times(context: CycleContext) -> Callable[[str], str]:
    """A function that rewrites "at step 3" in the planner's sentences as a time.

    A user's name that reads like a step stays as it is.
    """
    snapshot = context.snapshot
    jobs = [*snapshot.waiting, *(attempt.job for attempt in snapshot.running)]
    names = {name for job in jobs for name in (job.id, job.team)} | {w.name for w in snapshot.maintenance}
    lookalikes = sorted((name for name in names if re.search(_STEP, name)), key=len, reverse=True)
    pattern = re.compile("|".join([*map(re.escape, lookalikes), _STEP]))

    def reworded(match: re.Match[str]) -> str:
        if not match["step"]:
            return match[0]
        return f"{match['word'].replace('In', 'At')} {iso(time_of(context, int(match['step'])))}"

    return lambda text: pattern.sub(reworded, text)


def planned_runs(state: StoredCycle) -> list[PlannedRunView]:
    context = state.context
    return [
        PlannedRunView(
            id=job.id,
            start=time_of(context, job.start),
            end=time_of(context, job.start + context.run_steps[job.id]),
            nodes=Counter(map(node_of, job.gpus)),
            stopped=job.stop is not None,
        )
        for job in state.plan.jobs
    ]


def service_steps(source: StatusSource) -> dict[str, list[ServiceStep]]:
    """Each service's planned GPUs and forecast, step by step.

    While others are applied, a service in shadow is planned at its peak, so its steps come from the shadow
    plan.
    """
    shadow, cycle = source.states.get("shadow"), source.state.context.snapshot.time
    steps = _service_steps(source.state)
    if source.mode == "apply" and shadow and shadow.context.snapshot.time == cycle:
        applied = {service.name for service in source.settings.services if service.apply}
        steps |= {name: own for name, own in _service_steps(shadow).items() if name not in applied}
    return steps


def _service_steps(state: StoredCycle) -> dict[str, list[ServiceStep]]:
    context, steps = state.context, {}
    for service in state.plan.services:
        band = context.bands[service.name]
        rows = enumerate(zip(service.gpus, band.floor, band.p10, band.p50, band.p90, strict=True))
        steps[service.name] = [
            ServiceStep(time=time_of(context, i), gpus=len(gpus), floor=floor, p10=p10, p50=p50, p90=p90)
            for i, (gpus, floor, p10, p50, p90) in rows
        ]
    return steps
