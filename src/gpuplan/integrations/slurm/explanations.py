"""Telling each held job's owner, in its comment, when it should start and why it waits."""

from collections.abc import Callable, Iterable

from gpuplan.integrations.slurm.actions import Step, write
from gpuplan.integrations.slurm.jobs import SlurmJob
from gpuplan.integrations.slurm.notation import tasks_in
from gpuplan.integrations.slurm.notes import HoldNote, Notes, room_after
from gpuplan.model.wording import printable

# Each is a request to slurmctld.
MOST_AT_ONCE = 50
MOST_CHARACTERS = 300


def to_explain(jobs: Iterable[SlurmJob], refresh: bool) -> list[SlurmJob]:
    """The held jobs whose notes have no words yet, and with `refresh` then the rest.

    The first plugin, which left no mark, lets no owner edit a comment that has a note.
    """
    held = (job for job in jobs if job.waits_for_gpuplan and job.mark and not job.notes.pin)
    return sorted((job for job in held if refresh or not _has_words(job)), key=_has_words)


def steps_to_explain(jobs: Iterable[SlurmJob], explain: Callable[[str], str]) -> dict[str, Step]:
    """The steps that bring notes up to date. An array has its next task's. A long comment gets none."""
    steps = {}
    for job in jobs:
        words = printable(explain(tasks_in(job.id)[0])).replace("#", "")[:MOST_CHARACTERS].strip()
        notes = Notes(hold=HoldNote("waits", job.attempt, words))
        if words and room_after(f"{job.comment}{notes}") >= 0 and (step := write(job, notes)):
            steps[job.id] = step
        if len(steps) == MOST_AT_ONCE:
            break
    return steps


def _has_words(job: SlurmJob) -> bool:
    """The plugin's own word, after an owner's release, says nothing of the plan."""
    hold = job.notes.hold
    return hold is not None and hold.state == "waits" and hold.words not in ("", "Released.")
