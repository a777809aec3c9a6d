"""Which held jobs are better left to Slurm, and the holds of the first submit plugin, which left no mark."""

import math
import re
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from gpuplan.config.settings import Settings
from gpuplan.integrations.slurm.actions import Goal, handed_back, held_again, left_to_slurm, taken_back
from gpuplan.integrations.slurm.commands import SlurmCommands, SlurmNode
from gpuplan.integrations.slurm.fit import rivals_of, suitable
from gpuplan.integrations.slurm.history import ASK_AGAIN_SECONDS
from gpuplan.integrations.slurm.jobs import SlurmJob
from gpuplan.integrations.slurm.submission import submit_lines, submit_options
from gpuplan.model.errors import OutageError
from gpuplan.model.units import Instant
from gpuplan.model.wording import named

# A job that Slurm is about to start may wait for a moment too.
RIVAL_AFTER_SECONDS = 10

# Slurm keeps a command line without its quotes, so a short -H after --wrap may be the wrapped command's.
_HOLD = re.compile(r"(?<!\S)--hold?(?!\S)|^(?:(?!--wrap).)*(?<!\S)-[kOQsvW]*H")


@dataclass(frozen=True, slots=True)
class Handovers:
    """The jobs that are to pass from gpuplan's hold to Slurm's queue, or back, by id."""

    to_slurm: Mapping[str, Goal]
    to_gpuplan: Mapping[str, Goal]
    warnings: Sequence[str]


def handovers(
    settings: Settings,
    jobs: Sequence[SlurmJob],
    nodes: Sequence[SlurmNode],
    now: Instant,
    kept: Collection[str] = (),
) -> Handovers:
    """Slurm gives each freed GPU to a job that it may start, so a held job would never get its turn.

    While such rivals wait for its nodes, a job waits in Slurm's queue too. One that may also run in a
    partition that is not held is Slurm's for good. The jobs and arrays that are `kept` stay held,
    or are held again.
    """
    held, applied = settings.held_queues, settings.applied_queues
    nodes = [node for node in nodes if node.gpus]
    rivals = rivals_of(held, jobs, nodes)
    wanted = _nodes_of(rivals, nodes)
    long_wanted = _nodes_of((job for job in rivals if now - job.eligible >= RIVAL_AFTER_SECONDS), nodes)
    others = named("job", (job.family for job in rivals))
    to_slurm, to_gpuplan, is_shared = dict[str, Goal](), dict[str, Goal](), False
    for job in jobs:
        if job.family in kept and job.is_in(held):
            is_loose = job.is_waiting and not (job.is_held or job.pin or job.is_heterogeneous)
            to_gpuplan |= {job.id: taken_back if job.is_left_to_slurm else held_again} if is_loose else {}
            continue
        if not job.is_in(applied) or not (job.waits_for_gpuplan or job.is_left_to_slurm):
            continue
        if job.notes.pin and not job.notes.hold:  # It is about to start, or is being stopped.
            continue
        elsewhere = tuple(name for name in job.partitions if name not in held)
        if elsewhere and suitable(replace(job, partitions=elsewhere), nodes):
            to_slurm[job.id] = handed_back
        elif job.is_left_to_slurm:
            if wanted.isdisjoint(_nodes_of([job], nodes)):
                to_gpuplan[job.id] = taken_back
            else:
                is_shared = True
        elif long_wanted and not long_wanted.isdisjoint(_nodes_of([job], nodes)):
            to_slurm[job.id], is_shared = left_to_slurm(f"Slurm schedules it, in turn with {others}."), True
    warning = f"Slurm schedules gpuplan's jobs in turn with {others}, for the same nodes."
    return Handovers(to_slurm, to_gpuplan, [warning] if is_shared else [])


def _nodes_of(jobs: Iterable[SlurmJob], nodes: Sequence[SlurmNode]) -> set[str]:
    return {node.name for job in jobs for node in suitable(job, nodes)}


class FirstPluginHolds:
    """Recognises the holds of release 0.1's plugin, and of jobs that it took before it was replaced.

    It held each GPU job as it was submitted, and let no user hold one later. So a hold is that plugin's if
    Slurm has never tried to start the job, and it was not submitted with `--hold`.
    """

    def __init__(self, commands: SlurmCommands) -> None:
        self._commands = commands
        self._verdicts: dict[str, bool] = {}  # By job or array. They only save asking again.
        self._due = -math.inf

    def recognised(
        self, jobs: Sequence[SlurmJob], queues: Collection[str]
    ) -> tuple[list[SlurmJob], list[str]]:
        """The jobs, with those holds marked, and the ids of any whose command line cannot be read."""
        doubtful = {job.id: job for job in jobs if _is_unmarked(job) and job.is_in(queues)}
        verdicts = {
            job.family: self._verdicts[job.family]
            for job in doubtful.values()
            if job.family in self._verdicts
        }
        if new := {job.family: job for job in doubtful.values() if job.family not in verdicts}:
            try:
                lines = submit_lines(self._commands, new) if time.monotonic() >= self._due else {}
            except OutageError:  # A slurmdbd that hangs must not hold up every poll.
                lines, self._due = {}, time.monotonic() + ASK_AGAIN_SECONDS
            for family in new.keys() & lines.keys():
                options = submit_options(self._commands, new[family], lines[family])
                verdicts[family] = not _HOLD.search(options)
        self._verdicts = verdicts
        ours = {job.id for job in doubtful.values() if verdicts.get(job.family)}
        marked = [replace(job, is_held_by_first_plugin=True) if job.id in ours else job for job in jobs]
        return marked, [job.id for job in doubtful.values() if job.family not in verdicts]


def _is_unmarked(job: SlurmJob) -> bool:
    is_plain = job.gpus > 0 and job.attempt == 0 and not (job.is_heterogeneous or job.was_tried)
    return is_plain and job.is_held and job.reason == "JobHeldUser" and not (job.mark or any(job.notes))
