"""Recognising the holds of release 0.1's submit plugin, which left no mark on a job.

The command line comes from the accounting, so such a job starts some seconds later, and a new one waits while
slurmdbd is down. It is told no expected start. An administrator must hold it with `scontrol hold`, since
`uhold` leaves no trace.
"""

import math
import re
import time
from collections.abc import Collection, Sequence
from dataclasses import replace

from gpuplan.integrations.slurm.commands import SlurmCommands
from gpuplan.integrations.slurm.history import ASK_AGAIN_SECONDS
from gpuplan.integrations.slurm.jobs import SlurmJob
from gpuplan.integrations.slurm.submission import submit_lines, submit_options
from gpuplan.model.errors import OutageError

# Slurm keeps a command line without its quotes, so a short -H after --wrap may be the wrapped command's.
_HOLD = re.compile(r"(?<!\S)--hold?(?!\S)|^(?:(?!--wrap).)*(?<!\S)-[kOQsvW]*H")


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
