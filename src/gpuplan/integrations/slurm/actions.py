"""Starting, stopping, holding and releasing Slurm's jobs with `scontrol`.

Each command follows from a job's state as just read, so exit 0 is never taken as proof. While slurmdbd hangs,
Slurm 22.05 may refuse to change a job that has just been submitted, whose start is then tried again later.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

from gpuplan.integrations.slurm.commands import CommandRefusedError, SlurmCommands
from gpuplan.integrations.slurm.jobs import SlurmJob, same_nodes, tasks_of
from gpuplan.integrations.slurm.notation import array_id
from gpuplan.integrations.slurm.notes import HoldNote, Notes, PinNote

# A verb of scontrol, and any fields to update, that bring a job nearer to a goal. It is empty once there.
Step: TypeAlias = tuple[str, ...]
Goal: TypeAlias = Callable[[SlurmJob], Step]

MOST_STEPS = 6
JOBS_IN_A_COMMAND = 100
PINS_AT_ONCE = 4
# Slurm puts a requeued job off for two minutes. Any later start is somebody's choice.
REQUEUE_DELAY_SECONDS = 125
# A node fails a job for good, as "Job credential revoked", if it returns in the second that it was killed.
RESTART = "StartTime=now+2"


def reach_goals(
    commands: SlurmCommands, jobs: Iterable[SlurmJob], goals: Mapping[str, Goal], last: Step = ()
) -> dict[str, str]:
    """Step each job towards its goal, in order. Returns the reason for each that did not get there.

    A job is not read back after the `last` step, for a caller whose next poll will show how it went.
    """
    failures: dict[str, str] = {}
    taken: dict[str, list[Step]] = {job_id: [] for job_id in goals}
    while taken:
        current = {job.id: job for job in jobs}
        if not taken.keys() <= current.keys():
            current |= {task.id: task for job in list(current.values()) for task in tasks_of(job)}
        steps: dict[str, Step] = {}
        for job_id in filter(current.__contains__, taken):
            try:
                if step := _unless_tried(goals[job_id](current[job_id]), taken[job_id]):
                    steps[job_id] = step
            except CommandRefusedError as error:
                failures[job_id] = str(error)
        failures |= run_steps(commands, steps)
        taken = {
            job_id: [*taken[job_id], step]
            for job_id, step in steps.items()
            if job_id not in failures and step != last
        }
        jobs = commands.jobs()[0] if taken else ()
    return failures


def run_steps(commands: SlurmCommands, steps: Mapping[str, Step]) -> dict[str, str]:
    """Jobs with the same step share a command. If it fails, each is tried alone, to learn which failed."""
    alike = defaultdict[Step, list[str]](list)
    for job_id, step in steps.items():
        alike[step].append(job_id)
    pins, failures = list[tuple[Step, list[str]]](), dict[str, str]()
    for step, ids in alike.items():
        # Given a ReqNodeList for several jobs, scontrol does nothing, and exits with 0.
        if any(field.startswith("ReqNodeList=") for field in step):
            pins += [(step, [job_id]) for job_id in ids]
        else:
            for first in range(0, len(ids), JOBS_IN_A_COMMAND):
                failures |= _failures_of(commands, step, ids[first : first + JOBS_IN_A_COMMAND])
    with ThreadPoolExecutor(PINS_AT_ONCE) as pool:
        for failed in pool.map(lambda pin: _failures_of(commands, *pin), pins):
            failures |= failed
    return failures


def _failures_of(commands: SlurmCommands, step: Step, ids: Sequence[str]) -> dict[str, str]:
    try:
        _run(commands, step, ids)
    except CommandRefusedError as error:
        if len(ids) == 1:
            return {ids[0]: str(error).rstrip(".")}
        return {job_id: why for one in ids for job_id, why in _failures_of(commands, step, [one]).items()}
    return {}


def _run(commands: SlurmCommands, step: Step, ids: Sequence[str]) -> None:
    """An array's tasks are named together, which takes one request."""
    named, tasks = [], defaultdict[str, list[int]](list)
    for job_id in ids:
        array, _, task = job_id.partition("_")
        if task.isdecimal():
            tasks[array].append(int(task))
        else:
            named.append(job_id)
    named += (array_id(array, each) if each[1:] else f"{array}_{each[0]}" for array, each in tasks.items())
    verb, *fields = step
    commands.run("scontrol", verb, *([f"JobId={','.join(named)}", *fields] if fields else named))


def _unless_tried(step: Step, taken: list[Step]) -> Step:
    if step in taken or (step and len(taken) == MOST_STEPS):
        raise CommandRefusedError(f"Slurm accepted 'scontrol {step[0]}', but the job did not change")
    return step


def write(job: SlurmJob, notes: Notes, *fields: str) -> Step:
    """The step that gives a job these notes, and sets any other fields."""
    if (comment := job.comment_with(notes)) is None:
        raise CommandRefusedError("its comment leaves no room for gpuplan's note")
    return ("update", *fields, f"Comment={comment}") if fields or notes != job.notes else ()


def started_on(nodes: Collection[str]) -> Goal:
    """The goal of a held job that is to start: pinned to these nodes, and then released."""
    now, hostlist = int(time.time()), ",".join(nodes)

    def step(job: SlurmJob) -> Step:
        pin, notes = job.notes.pin, Notes(PinNote(now, job.attempt, job.own_nodes))
        is_pinned = pin is not None and pin.attempt == job.attempt and same_nodes(job.required, hostlist)
        if job.is_being_stopped:
            raise CommandRefusedError("its last attempt is still being stopped")
        if job.comment_with(notes) is None:  # A pin that is not noted could not be undone.
            return ("release",) if job.waits_for_gpuplan else ()
        if job.is_running:
            if set(job.nodes) != set(nodes):
                raise CommandRefusedError(f"it runs on {', '.join(job.nodes)}")
            return ()
        if is_pinned and job.priority != 0:
            return ()
        if not job.waits_for_gpuplan:
            raise CommandRefusedError(f"it does not wait for gpuplan ({job.reason})")
        if is_pinned and job.reason == "BadConstraints":
            raise CommandRefusedError("Slurm finds that those nodes do not suit it (BadConstraints)")
        if is_pinned and not job.notes.hold:
            return ("release",)
        # One update, so that no crash leaves a pin without the note of what it replaced.
        return write(job, notes, f"ReqNodeList={hostlist}")

    return step


def withdrawn(job: SlurmJob) -> Step:
    """The goal of a start that is called off: held again, and unpinned. Someone else's hold stays theirs.

    It is held first: on a job that has just started, a new ReqNodeList would take nodes away.
    """
    if job.is_running:
        raise CommandRefusedError("it has started after all")
    if job.pin is None:
        return ()
    unpinned, waits = f"ReqNodeList={job.own_nodes}", HoldNote("waits", job.attempt)
    if job.is_held_by_others:
        return write(job, Notes(hold=job.notes.hold), unpinned)
    if not job.is_held:  # The note goes first, to prove whose hold it is.
        return write(job, Notes(job.notes.pin, waits)) or ("uhold",)
    if job.reason != "JobHeldUser":
        return ("uhold",)
    is_delayed_by_slurm = job.is_being_stopped or job.eligible - job.submitted <= REQUEUE_DELAY_SECONDS
    soon = (RESTART,) if job.attempt > job.pin.attempt and is_delayed_by_slurm else ()
    return write(job, Notes(hold=None if job.mark and not job.attempt else waits), unpinned, *soon)


def noted(pin: PinNote) -> Goal:
    """The goal of a pinned job whose note is to change."""
    return lambda job: write(job, Notes(pin, job.notes.hold)) if job.pin else ()


def tidied(job: SlurmJob) -> Step:
    """The goal of a running job: its own comment back, but for a note that nothing else could stand for."""
    pin, hold = job.notes
    if not job.is_running or job.is_being_stopped:
        return ()
    is_in_mark = pin and job.mark and same_nodes(pin.own_nodes, job.mark.own_nodes)
    return write(job, Notes(None if is_in_mark else pin, hold if job.priority == 0 else None))


def stopped(job: SlurmJob) -> Step:
    """The goal of a preempted job: requeued, held and unpinned. That includes one that exited on notice."""
    # Until its processes have gone, it may prove to be cancelled, and Slurm would undo a new start time.
    if job.is_being_stopped and job.completing_on:
        return ()
    if job.is_waiting:
        return withdrawn(job)
    if job.pin is None:
        raise CommandRefusedError("gpuplan did not start it")
    if not job.may_requeue:
        raise CommandRefusedError("it cannot be requeued")
    return ("requeuehold",)


def handed_back(job: SlurmJob) -> Step:
    """The goal of a job that is given back to Slurm: unpinned, released, and with its own comment.

    One that has had notice is requeued now, since nobody might be left to do that when it exits.
    """
    if job.is_being_stopped and not job.is_waiting:
        return stopped(job)
    if job.is_running:
        return tidied(job)
    if job.pin:
        return withdrawn(job)
    if job.is_held:
        return ("release",) if job.waits_for_gpuplan else ()
    return write(job, Notes())


def left_to_slurm(why: str) -> Goal:
    """The goal of a held job that Slurm is to schedule for now. Its note lets it be `taken_back`."""

    def step(job: SlurmJob) -> Step:
        if not job.waits_for_gpuplan:
            return ()
        if job.pin:
            return withdrawn(job)
        notes = Notes(hold=HoldNote("left", job.attempt, why))
        has_room = job.comment_with(notes) is not None
        return write(job, notes) if has_room and notes != job.notes else ("release",)

    return step


def taken_back(job: SlurmJob) -> Step:
    return ("uhold",) if job.is_left_to_slurm else ()


def held_again(job: SlurmJob) -> Step:
    """The goal of a waiting job that a release has let go. The note goes first, to prove whose hold it is."""
    if job.is_held or not job.is_waiting:
        return ()
    return write(job, Notes(hold=HoldNote("waits", job.attempt))) or ("uhold",)
