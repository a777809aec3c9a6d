"""The notice that Slurm would give a job before preempting it, which a requeue by a client skips.

It is the job's own `--signal`, or else SIGTERM if its partition or QOS has a GraceTime. Slurm does not show
a job's `--signal`, so it is read from the command line in the accounting, or from the script's `#SBATCH`
lines. SBATCH_SIGNAL is never seen, nor is the command line while slurmdbd is down.
"""

import re
from contextlib import suppress
from dataclasses import dataclass

from gpuplan.integrations.slurm.commands import SlurmCommands
from gpuplan.integrations.slurm.jobs import SlurmJob
from gpuplan.integrations.slurm.notation import entries_in, seconds_in
from gpuplan.integrations.slurm.submission import submit_lines, submit_options
from gpuplan.model.errors import OutageError

DEFAULT_SIGNAL_SECONDS = 60  # Slurm's own, for a --signal with no time.

_SIGNAL = re.compile(
    r"""(?<!\S)--signal[= ]\s*["']?(?:([BR]{1,2}):)?(?:SIG|0+)?([A-Z0-9]{1,8})(?:@(\d{1,5}))?["']?(?!\S)""",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Notice:
    """A signal, and how long the job may run on after it. It goes to the batch shell, or to the steps."""

    signal: str
    seconds: float
    is_for_shell: bool = False

    def send(self, commands: SlurmCommands, job_id: str) -> None:
        commands.run(
            "scancel", f"--signal={self.signal}", *(["--batch"] if self.is_for_shell else []), job_id
        )


def notice_for(commands: SlurmCommands, job: SlurmJob, most_seconds: float) -> Notice | None:
    """`most_seconds` bounds what the job asks for itself. A GraceTime is the site's choice, and is kept."""
    lines: dict[str, str] = {}
    with suppress(OutageError):
        lines = submit_lines(commands, [job.id])
    grace = _grace_seconds(commands, job)
    if own := own_signal(submit_options(commands, job, lines.get(job.family, ""))):
        return Notice(own.signal, max(min(own.seconds, most_seconds), grace), own.is_for_shell)
    return Notice("TERM", grace) if grace else None


def own_signal(options: str) -> Notice | None:
    """The `--signal` among a job's options."""
    if not (found := _SIGNAL.findall(options)):
        return None
    flags, signal, seconds = (part.upper() for part in found[-1])
    if signal in ("KILL", "9"):  # To scancel, this means cancelling the job.
        return None
    return Notice(signal, int(seconds or DEFAULT_SIGNAL_SECONDS), "B" in flags)


def _grace_seconds(commands: SlurmCommands, job: SlurmJob) -> float:
    """The longer of its partition's GraceTime and its QOS's."""
    partition = _answer(commands, "scontrol", "--all", "show", "partition", job.partitions[0])
    found = [0.0]
    with suppress(ValueError):
        found += [float(entry.get("GraceTime", 0)) for entry in entries_in(partition, "PartitionName")]
        if job.qos:
            qos = _answer(commands, "sacctmgr", "-nP", "show", "qos", f"name={job.qos}", "format=GraceTime")
            found.append(seconds_in(qos.strip()) or 0.0)
    return max(found)


def _answer(commands: SlurmCommands, *command: str) -> str:
    """A job can be stopped while the accounting is down, with what notice is known without it."""
    try:
        return commands.run(*command)
    except OutageError:
        return ""
