"""An operator's command: checking it against the cluster, and then storing it or only trying it out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Literal, get_args

from gpuplan.controller.directives import closing
from gpuplan.installation import Installation
from gpuplan.integrations.slurm.notation import expand_hostlist
from gpuplan.model.directives import DemandEvent, Directive, Directives, Drain, Instruction, JobInstruction
from gpuplan.model.errors import GpuplanError, InputError
from gpuplan.model.gpu_units import machine_of
from gpuplan.model.jobs import JobSpec
from gpuplan.model.units import DAY, Instant, iso
from gpuplan.model.wording import listed, printable
from gpuplan.storage import directives as stored
from gpuplan.storage.audit import actor
from gpuplan.storage.database import writer_lock
from gpuplan.storage.state_folder import OperatingMode

MOST_PRIORITY, MOST_FACTOR, MOST_GPUS = 1000, 1000, 1_000_000
FURTHEST_DAYS, LONGEST_NOTE = 366, 200
_OWN_HOLD = {"slurm": "`scontrol hold`", "kubernetes": "its own `suspend` field"}


@dataclass(frozen=True, slots=True)
class Change:
    """What a command does to the directives. A new one may take the place of older ones."""

    given: Directive | None = None
    undone: tuple[Directive, ...] = ()

    def applied_to(self, before: Directives) -> Directives:
        kept = (each for each in before.standing if each not in self.undone)
        return Directives(before.revision + 1, (*kept, *filter(None, [self.given])))


class Operator:
    """Turns each command into a `Change`, or raises an `InputError` that says why it cannot be made."""

    def __init__(self, installation: Installation, note: str = "") -> None:
        if len(note) > LONGEST_NOTE:
            raise InputError(f"--note: has {len(note):,} characters. Keep it to {LONGEST_NOTE}.")
        self._installation, self._settings = installation, installation.settings
        self.note, self.now = printable(note.strip()), installation.clock()
        self.before = stored.read_directives(installation.engine)

    def prioritize(self, job_id: str, priority: float) -> Change:
        if not 1 / MOST_PRIORITY <= priority <= MOST_PRIORITY:
            raise InputError(f"PRIORITY: must be from {1 / MOST_PRIORITY} to {MOST_PRIORITY}. 1 is usual.")
        job = self._find(job_id)[0]
        if self._settings.managers and not self._settings.queue(job.queue):
            raise InputError(
                f"Job {job_id} is in no queue that gpuplan plans, so a priority changes nothing."
            )
        return self._for_job(job, self._instruction("priority", job_id, job, priority=priority))

    def hold(self, job_id: str) -> Change:
        job = self._waiting(job_id)
        if not job.managed and job.manager:
            raise InputError(f"gpuplan does not start job {job_id}. Hold it with {_OWN_HOLD[job.manager]}.")
        return self._for_job(job, self._instruction("hold", job_id, job))

    def unhold(self, job_id: str) -> Change:
        if holds := self._about("hold", job_id):
            return Change(undone=holds)
        held = [e.instruction.subject for e in self.before.standing if e.instruction.kind == "hold"]
        hint = f"The holds are on {listed(held, 10)}." if held else "No job has one."
        raise InputError(f"No hold of gpuplan's is on {job_id!r}. {hint}")

    def approve(self, job_id: str) -> Change:
        if (rule := self._settings.approval).above_cost is None and rule.above_gpu_hours is None:
            raise InputError("No job needs approval: the configuration sets no `approval`.")
        job = self._waiting(job_id)
        if job_id != job.family:
            raise InputError(f"An array is costed and approved whole. Run: gpuplan approve {job.family}")
        size = self._instruction("approve", job_id, job)
        return self._for_job(job, replace(size, gpus=job.gpus, limit_seconds=job.limit_seconds))

    def drain(self, patterns: Sequence[str], start: Instant, end: Instant, close: bool) -> Change:
        if close and not self._settings.managers:
            raise InputError("--close: the simulated cluster has no manager to close nodes in. Leave it out.")
        return self._giving(Drain("drain", self._nodes(patterns, close), *self._window(start, end), close))

    def announce(self, name: str, start: Instant, end: Instant, factor: float, gpus: float) -> Change:
        services = {service.name: service for service in self._settings.services}
        if name not in services:
            raise InputError(f"No service is called {name!r}. There are: {listed(services, 10) or 'none'}.")
        if not (0 < factor <= MOST_FACTOR and 0 <= gpus <= MOST_GPUS):
            raise InputError(
                f"--factor must be above 0 and at most {MOST_FACTOR}, and --gpus from 0 to {MOST_GPUS:,}."
            )
        if factor == 1 and not gpus:
            raise InputError("The event changes nothing. Give --factor, such as 2, or extra --gpus.")
        event = DemandEvent("announce", name, *self._window(start, end), factor, gpus)
        for earlier in self._about("announce", name):
            other = earlier.instruction
            # A command that is run again must not multiply the demand again.
            if isinstance(other, DemandEvent) and max(other.start, start, self.now) < min(other.end, end):
                raise InputError(
                    f"Directive {earlier.id} already announces an event for that time. "
                    f"Take it back with `gpuplan undo {earlier.id}`, and announce the two as one."
                )
        return self._giving(event, services[name].team or "")

    def undo(self, directive_id: int) -> Change:
        if found := tuple(each for each in self.before.standing if each.id == directive_id):
            return Change(undone=found)
        raise InputError(f"No directive {directive_id} is in force. `gpuplan status` lists those that are.")

    def _giving(self, instruction: Instruction, team: str = "") -> Change:
        for earlier in self.before.standing:
            if earlier.instruction == instruction:
                raise InputError(f"Directive {earlier.id} already says so.")
        directive_id = stored.next_id(self._installation.engine)
        return Change(Directive(directive_id, instruction, self.now, actor(), self.note, team))

    def _for_job(self, job: JobSpec, instruction: JobInstruction) -> Change:
        return replace(
            self._giving(instruction, job.team), undone=self._about(instruction.kind, instruction.job_id)
        )

    def _about(self, kind: str, subject: str) -> tuple[Directive, ...]:
        standing = self.before.standing
        return tuple(e for e in standing if (e.instruction.kind, e.instruction.subject) == (kind, subject))

    @staticmethod
    def _instruction(
        kind: Literal["priority", "hold", "approve"], job_id: str, job: JobSpec, priority: float | None = None
    ) -> JobInstruction:
        """Slurm gives a requeued job a new time of submission, and does not reuse ids."""
        return JobInstruction(kind, job_id, None if job.manager == "slurm" else job.submitted, priority)

    def _find(self, job_id: str) -> tuple[JobSpec, bool]:
        """The job, or a task of the array, and whether it waits."""
        snapshot = self._installation.cluster.observe(self.now)
        jobs = [(job, True) for job in snapshot.waiting]
        jobs += [(attempt.job, False) for attempt in snapshot.running if not attempt.terminating]
        if found := next((each for each in jobs if job_id in (each[0].id, each[0].family)), None):
            return found
        ids = [job.id for job, _ in jobs]
        nearest = [each for each in ids if each.endswith(f"/{job_id}")] or get_close_matches(
            job_id[:200], ids
        )
        hint = f"The nearest: {listed(nearest)}." if nearest else "`gpuplan status` lists those that do."
        raise InputError(f"No job with the id {job_id!r} runs or waits. {hint}")

    def _waiting(self, job_id: str) -> JobSpec:
        job, waits = self._find(job_id)
        if not waits:
            raise InputError(f"Job {job_id} has already started.")
        if job.manager and not self._settings.controls_start(job):
            raise InputError(
                f"gpuplan does not start job {job_id}, whose queue is not applied by holding. "
                f"To keep it waiting, use {_OWN_HOLD[job.manager]}."
            )
        return job

    def _nodes(self, patterns: Sequence[str], close: bool) -> tuple[str, ...]:
        """A manager closes a machine whole, with all its slices."""
        last = filter(None, map(self._installation.journal.last_cycle, get_args(OperatingMode)))
        nodes = [
            *self._settings.cluster_nodes(),
            *(n for cycle in last for n in cycle.context.snapshot.nodes),
        ]
        known = {name for node in nodes for name in (node.name, machine_of(node.name))}
        try:
            names = [name for pattern in patterns for name in expand_hostlist(pattern) or [pattern]]
        except ValueError:
            raise InputError("NODE: write names like node-1, or ranges like 'node-[1-4]'.") from None
        if unknown := [name for name in names if name not in known]:
            like = get_close_matches(unknown[0][:200], known, 1, 0)[0]
            raise InputError(f"No node is called {unknown[0]!r}. Write one like {like!r}.")
        return tuple(dict.fromkeys(map(machine_of, names) if close else names))

    def _window(self, start: Instant, end: Instant) -> tuple[Instant, Instant]:
        if not end <= self.now + FURTHEST_DAYS * DAY:
            raise InputError(f"The window must end within {FURTHEST_DAYS} days.")
        if end <= start:
            raise InputError("The window must end after it begins. Check --from and --until or --hours.")
        if end <= self.now:
            raise InputError(f"The window ended at {iso(round(end))}, which is past.")
        return math.floor(start), math.ceil(end)


def carry_out(
    installation: Installation, note: str, command: Callable[[Operator], Change]
) -> tuple[Change, str | None]:
    """Make a command's change, and return it with the reason if nodes could not be closed or opened.

    It holds the writer's lock, so no cycle starts a job between its check and its hold.
    """
    engine = installation.engine
    with writer_lock(engine, installation.settings.state_dir):
        change = command(operator := Operator(installation, note))
        if change.given:
            stored.add_directive(engine, change.given, change.undone)
        for each in () if change.given else change.undone:
            stored.undo_directive(engine, each, operator.now, actor(), operator.note)
        touched = (each.instruction for each in (*change.undone, *filter(None, [change.given])))
        try:
            if any(isinstance(instruction, Drain) and instruction.close for instruction in touched):
                closing.tell_managers(installation, stored.read_directives(engine), installation.clock())
        except GpuplanError as error:
            return change, str(error)
    return change, None
