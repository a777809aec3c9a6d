"""Starting, stopping and releasing Slurm's jobs with `scontrol`.

Each command follows from a job's state as just read, so exit 0 is never taken as proof.
"""

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import TypeAlias

from gpuplan.integrations.slurm.commands import CommandRefusedError, SlurmCommands, SlurmJob, tasks_of
from gpuplan.integrations.slurm.notation import PinNote, expand_hostlist, with_pin_note

# The arguments of scontrol that bring a job nearer to a goal. There are none once it is there.
Step: TypeAlias = tuple[str, ...]
Goal: TypeAlias = Callable[[SlurmJob], Step]

MOST_STEPS = 4
RELEASES_AT_ONCE = 100


def reach_goals(
    commands: SlurmCommands, jobs: Iterable[SlurmJob], goals: Mapping[str, Goal]
) -> dict[str, str]:
    """Step each job towards its goal, in order. Returns the reason for each that did not get there."""
    failures: dict[str, str] = {}
    taken: dict[str, list[Step]] = {job_id: [] for job_id in goals}
    while taken:
        current = {task.id: task for job in jobs for task in (job, *tasks_of(job))}
        steps: dict[str, Step] = {}
        for job_id in filter(current.__contains__, taken):
            try:
                if step := _unless_tried(goals[job_id](current[job_id]), taken[job_id]):
                    steps[job_id] = step
            except CommandRefusedError as error:
                failures[job_id] = str(error)
        failures |= _run_steps(commands, steps)
        taken = {job_id: [*taken[job_id], step] for job_id, step in steps.items() if job_id not in failures}
        jobs = commands.jobs()[0] if taken else ()
    return failures


def _unless_tried(step: Step, taken: list[Step]) -> Step:
    if step in taken or (step and len(taken) == MOST_STEPS):
        raise CommandRefusedError(f"Slurm accepted 'scontrol {step[0]}', but the job did not change")
    return step


def _run_steps(commands: SlurmCommands, steps: Mapping[str, Step]) -> dict[str, str]:
    """Releases go many to a command. If that fails, each is tried alone, to learn whose fault it was."""
    left, failures = dict(steps), {}
    releases = [job_id for job_id, step in steps.items() if step[0] == "release"]
    for first in range(0, len(releases), RELEASES_AT_ONCE):
        batch = releases[first : first + RELEASES_AT_ONCE]
        with suppress(CommandRefusedError):
            commands.run("scontrol", "release", *(steps[job_id][1] for job_id in batch))
            left = {job_id: step for job_id, step in left.items() if job_id not in batch}
    for job_id, step in left.items():
        try:
            commands.run("scontrol", *step)
        except CommandRefusedError as error:
            failures[job_id] = str(error).rstrip(".")
    return failures


def started_on(nodes: Collection[str]) -> Goal:
    """The goal of a held job that is to start: pinned to these nodes, and then released."""
    now = int(time.time())

    def step(job: SlurmJob) -> Step:
        is_pinned = job.pin_note is not None and set(expand_hostlist(job.required)) == set(nodes)
        if job.is_being_stopped:
            raise CommandRefusedError("its last attempt is still being stopped")
        if job.is_running:
            if set(job.nodes) != set(nodes):
                raise CommandRefusedError(f"it runs on {', '.join(job.nodes)}")
            return ()
        if is_pinned and job.priority != 0:
            return ()
        if not job.is_held or job.is_heterogeneous:
            raise CommandRefusedError(f"it does not wait for gpuplan ({job.reason})")
        if is_pinned and job.reason == "BadConstraints":
            raise CommandRefusedError("Slurm finds that those nodes do not suit it (BadConstraints)")
        if is_pinned:
            return "release", job.id
        # One update, so that no crash leaves a pin without the note of what it replaced.
        comment = with_pin_note(job.comment, PinNote(now, job.attempt, job.own_nodes))
        return "update", f"JobId={job.id}", f"ReqNodeList={','.join(nodes)}", f"Comment={comment}"

    return step


def withdrawn(job: SlurmJob) -> Step:
    """The goal of a start that is called off: held again, and unpinned.

    It is held first: on a job that has just started, a new ReqNodeList would take nodes away.
    """
    if job.is_running:
        raise CommandRefusedError("it has started after all")
    if job.pin_note is None:
        return ()
    if job.priority != 0 or job.reason not in ("JobHeldUser", "JobHeldAdmin"):
        return "uhold", job.id
    # A requeued job would otherwise wait two minutes.
    at_once = ("StartTime=now",) if job.attempt > job.pin_note.attempt else ()
    return "update", f"JobId={job.id}", f"ReqNodeList={job.own_nodes}", f"Comment={job.comment}", *at_once


def noted(pin_note: PinNote) -> Goal:
    """The goal of a pinned job whose note is to change."""

    def step(job: SlurmJob) -> Step:
        if job.pin_note in (None, pin_note):
            return ()
        return "update", f"JobId={job.id}", f"Comment={with_pin_note(job.comment, pin_note)}"

    return step


def stopped(job: SlurmJob) -> Step:
    """The goal of a preempted job: requeued, held and unpinned. That includes one that exited on notice."""
    # Until its processes have gone, it may prove to be cancelled, and Slurm would undo a new start time.
    if job.is_being_stopped and job.completing_on:
        return ()
    if job.is_waiting:
        return withdrawn(job)
    if job.pin_note is None:
        raise CommandRefusedError("gpuplan did not start it")
    if not job.may_requeue:
        raise CommandRefusedError("it cannot be requeued")
    return "requeuehold", job.id


def handed_back(job: SlurmJob) -> Step:
    """The goal of a job that is left to Slurm: unpinned and released.

    One that has had notice is requeued now, since nobody might be left to do that when it exits.
    """
    if job.is_being_stopped and not job.is_waiting:
        return stopped(job)
    if job.is_running:
        return ()
    if job.pin_note:
        return withdrawn(job)
    if job.is_held and job.reason == "JobHeldUser":
        return "release", str(job.number) if job.is_heterogeneous else job.id
    return ()
