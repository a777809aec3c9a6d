"""What directives change in a cycle's snapshot: priorities, drained nodes, and jobs that may not start."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from sqlalchemy import Engine

from gpuplan.config.settings import Settings
from gpuplan.controller.directives.approval import unapproved
from gpuplan.controller.stand_ins import followers_of
from gpuplan.model.cluster import Maintenance
from gpuplan.model.directives import Directive, Directives, Drain, JobInstruction
from gpuplan.model.forecasts import Forecasts
from gpuplan.model.jobs import JobSpec
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import WEEK, Instant
from gpuplan.model.wording import named
from gpuplan.storage.directives import update_directives

# A job may be missing only because its manager is out of reach, or because its owner holds it.
LAPSE_AFTER = WEEK


def directed(
    settings: Settings, snapshot: Snapshot, forecasts: Forecasts, given: Directives, last: Snapshot | None
) -> Snapshot:
    """The snapshot as the directives have it. `last` is the one that the cycle before began from."""
    priorities, approvals, held = dict[str, float](), defaultdict[str, list[JobInstruction]](list), {}
    for directive, instruction, job in _covered(given.standing, _jobs_in(snapshot)):
        if instruction.priority:
            priorities[job.id] = instruction.priority
        elif instruction.kind == "approve":
            approvals[job.id].append(instruction)
        elif settings.controls_start(job):
            held[job.id] = f"{directive.actor} holds it. {directive.note}".strip()
    reasons = unapproved(settings, snapshot, forecasts, approvals)
    reasons |= {job.id: held[job.id] for job in snapshot.waiting if job.id in held} if held else {}
    snapshot = _taking_turns_without(snapshot, reasons)
    for job_id, other in followers_of(snapshot, reasons).items() if reasons else ():
        reasons[job_id] = f"It depends on job {other}, which waits for an operator."
    snapshot = _with_priorities(snapshot, priorities)
    running = (attempt.job.id for attempt in snapshot.running if not attempt.terminating)
    bypassed = [job_id for job_id in running if job_id in last.withheld] if last else []
    warning = f"The cluster manager has started {named('job', bypassed)}, which waited for an operator."
    drains = [w.on_whole_machines(snapshot.nodes) for w, _ in drain_windows(settings, given, snapshot.time)]
    # A drain that closes nodes is also among Slurm's reservations.
    others = [window for window in snapshot.maintenance if all(window.name != own.name for own in drains)]
    return replace(
        snapshot,
        waiting=[job for job in snapshot.waiting if job.id not in reasons],
        maintenance=[*others, *drains],
        unplanned={**snapshot.unplanned, **reasons},
        revision=given.revision,
        withheld=frozenset((*reasons, *bypassed)),
        warnings=(*snapshot.warnings, warning) if bypassed else snapshot.warnings,
    )


def drain_windows(settings: Settings, given: Directives, now: Instant) -> Iterator[tuple[Maintenance, Drain]]:
    """Each drain that is not over, and its window. Its name is also its mark in the cluster manager."""
    for directive in given.standing:
        if isinstance(drain := directive.instruction, Drain) and drain.end > now:
            name = f"{settings.names.deployment}-drain-{directive.id}"
            yield Maintenance(name, drain.start, drain.end, drain.nodes), drain


def note_missing_jobs(engine: Engine, given: Directives, snapshot: Snapshot) -> None:
    """Record which directives' jobs are gone or back, and let those of long-gone jobs lapse."""
    present = {directive.id for directive, _, _ in _covered(given.standing, _jobs_in(snapshot))}
    changes: dict[int, dict[str, Instant | None]] = {}
    for each in given.standing:
        is_missing = isinstance(each.instruction, JobInstruction) and each.id not in present
        if is_missing != (each.missing_since is not None):
            changes[each.id] = {"missing_since": snapshot.time if is_missing else None}
        elif each.missing_since is not None and snapshot.time > each.missing_since + LAPSE_AFTER:
            changes[each.id] = {"lapsed": snapshot.time}
    if changes:
        update_directives(engine, changes)


def _jobs_in(snapshot: Snapshot) -> Iterator[JobSpec]:
    yield from snapshot.waiting
    yield from (attempt.job for attempt in snapshot.running)


def _covered(
    directives: Sequence[Directive], jobs: Iterable[JobSpec]
) -> Iterator[tuple[Directive, JobInstruction, JobSpec]]:
    """Each job with each directive that is for it. One for a task comes after any for its whole array."""
    by_id = defaultdict[str, list[tuple[Directive, JobInstruction]]](list)
    for directive in directives:
        if isinstance(directive.instruction, JobInstruction):
            by_id[directive.instruction.job_id].append((directive, directive.instruction))
    for job in jobs if by_id else ():
        for name in dict.fromkeys((job.family, job.id)):
            yield from ((*each, job) for each in by_id.get(name, ()) if each[1].covers(job))


def _taking_turns_without(snapshot: Snapshot, withheld: Collection[str]) -> Snapshot:
    """In a throttled array each task waits for an earlier one. That of a withheld task takes its turn."""
    tasks = {job.id: job for job in snapshot.waiting if job.id in withheld and job.family != job.id}

    def awaited(job: JobSpec) -> Iterator[str]:
        queue = list(job.after)
        for earlier in queue:
            if earlier in tasks and tasks[earlier].family == job.family:
                queue += tasks[earlier].after
            else:
                yield earlier

    def changed(job: JobSpec) -> JobSpec:
        return job if job.id in withheld else replace(job, after=tuple(dict.fromkeys(awaited(job))))

    return replace(snapshot, waiting=list(map(changed, snapshot.waiting))) if tasks else snapshot


def _with_priorities(snapshot: Snapshot, priorities: dict[str, float]) -> Snapshot:
    def changed(job: JobSpec) -> JobSpec:
        return replace(job, priority=priorities[job.id]) if job.id in priorities else job

    return snapshot.with_each_job(changed) if priorities else snapshot
