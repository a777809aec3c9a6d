"""What a command would change: the next cycle with it and without it. Neither is stored or applied.

What it shows for now is what the next cycle does, unless the cluster changes first. Later starts rest on
median run times, and assume that no other job arrives.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpuplan.controller import set_aside
from gpuplan.controller.directives import closing
from gpuplan.controller.planning import plan_cycle
from gpuplan.controller.status.overview import LiveJobs
from gpuplan.controller.status.source import steps_as_times
from gpuplan.controller.status.views import JobView
from gpuplan.installation import Installation
from gpuplan.integrations.interface import Closable
from gpuplan.model.directives import Directives
from gpuplan.model.score import serving_gpus
from gpuplan.model.snapshot import Action, Snapshot, StopJob
from gpuplan.model.units import HOUR, Instant
from gpuplan.reports.formatting import TextTable, clock, span
from gpuplan.scheduler.risk import expected_unmet
from gpuplan.scheduler.state import Drawing
from gpuplan.storage.state_folder import OperatingMode, operating_modes
from gpuplan.training.champions import Models

MOST_SHOWN = 15


@dataclass(frozen=True, slots=True)
class JobMove:
    """A waiting job whose expected start would change. With no start, it would not be planned at all."""

    id: str
    gpus: int
    before: Instant | None
    after: Instant | None

    @property
    def delay(self) -> float:
        return (self.after or np.inf) - (self.before or np.inf)


@dataclass(frozen=True, slots=True)
class ServiceRisk:
    """What a plan gives a service now and at most, and the GPU-hours that it expects to leave unserved."""

    gpus: int
    most_gpus: int
    unserved_gpu_hours: float


@dataclass(frozen=True, slots=True)
class Preview:
    """What the next cycle would do with a change. `services` has each one's risk before and after.

    `stopped` are the running jobs that it would stop only because of the change, and `warnings` are the
    cycle's.
    """

    time: Instant
    moves: list[JobMove]
    stopped: list[str]
    services: dict[str, tuple[ServiceRisk, ServiceRisk]]
    warnings: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class _Outcome:
    actions: tuple[Action, ...]
    starts: dict[str, Instant | None]
    risks: dict[str, ServiceRisk]
    warnings: tuple[str, ...]


def preview(installation: Installation, models: Models, before: Directives, after: Directives) -> Preview:
    settings, journal, cluster = installation.settings, installation.journal, installation.cluster
    now, mode = installation.clock(), operating_modes(settings)[0]
    observed = would_observe = installation.record(cluster.observe(now))
    wanted = closing.closures(settings, after, now)
    if isinstance(cluster, Closable) and wanted != closing.closures(settings, before, now):
        would_observe = cluster.observe_if_closed(wanted, closing.withdrawn_closures(journal, wanted), now)
    old = _outcome(installation, models, mode, observed, before)
    new = _outcome(installation, models, mode, would_observe, after)
    moves = [
        JobMove(job.id, job.gpus, old.starts.get(job.id), new.starts.get(job.id))
        for job in observed.waiting
        if old.starts.get(job.id) != new.starts.get(job.id)
    ]
    stopped = [a.job_id for a in new.actions if isinstance(a, StopJob) and a not in old.actions]
    services = {name: (old.risks[name], risk) for name, risk in new.risks.items() if name in old.risks}
    return Preview(now, sorted(moves, key=lambda move: move.delay), stopped, services, new.warnings)


def _outcome(
    installation: Installation, models: Models, mode: OperatingMode, observed: Snapshot, given: Directives
) -> _Outcome:
    journal = installation.journal
    decision, stored, _ = plan_cycle(
        mode, installation, models, observed, journal.last_cycle(mode), given, set_aside.load(journal, mode)
    )
    assert decision.drawing
    starts = {job.id: _start(job) for job in LiveJobs(stored, mode, installation.settings).all()}
    warnings = tuple(map(steps_as_times(stored.context), stored.context.warnings))
    return _Outcome(decision.actions, starts, dict(_risks(decision.drawing)), warnings)


def _start(job: JobView) -> Instant | None:
    return job.start.expected if job.start else job.started


def _risks(drawing: Drawing) -> Iterator[tuple[str, ServiceRisk]]:
    for holding in drawing.plan.services:
        held, forecast = serving_gpus(drawing.problem, holding), drawing.demand[holding.name]
        steps = zip(forecast.quantiles, held, strict=False)
        unserved = sum(float(expected_unmet(quantiles, np.array([gpus]))[0]) for quantiles, gpus in steps)
        yield holding.name, ServiceRisk(held[0], max(held), unserved * forecast.step_seconds / HOUR)


def preview_tables(found: Preview) -> list[TextTable]:
    """The largest moves in each direction, the stops, and each service's risk."""
    sooner = [move for move in found.moves if move.delay < 0]
    later = [move for move in reversed(found.moves) if move.delay > 0]
    risks = [
        (
            name,
            _from_to(old.gpus, new.gpus),
            _from_to(old.most_gpus, new.most_gpus),
            _from_to(f"{old.unserved_gpu_hours:,.1f}", f"{new.unserved_gpu_hours:,.1f}"),
        )
        for name, (old, new) in found.services.items()
    ]
    header = ("Service", "GPUs now", "Most GPUs", "Expected unserved GPU-hours")
    tables = [
        _moves_table("Would start sooner", sooner, found.time),
        _moves_table("Would start later", later, found.time),
        TextTable("Would be stopped now", ("Job",), [(job_id,) for job_id in found.stopped]),
        TextTable("Services, over the plan's horizon", header, risks),
    ]
    return [table for table in tables if table.rows]


def _moves_table(title: str, moves: list[JobMove], now: Instant) -> TextTable:
    def shown(start: Instant | None) -> str:
        return "not planned" if start is None else "now" if start <= now else clock(start, now)

    rows = [
        (
            m.id,
            str(m.gpus),
            shown(m.before),
            shown(m.after),
            span(abs(m.delay)) if m.before and m.after else "-",
        )
        for m in moves[:MOST_SHOWN]
    ]
    note = f"The {MOST_SHOWN} that move most are shown." * (len(moves) > MOST_SHOWN)
    return TextTable(f"{title}: {len(moves):,}", ("Job", "GPUs", "Without it", "With it", "By"), rows, note)


def _from_to(old: object, new: object) -> str:
    return str(old) if old == new else f"{old} -> {new}"
