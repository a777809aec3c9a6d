"""The notice that Slurm would give a job before preempting it, which a requeue by a client skips.

It is the job's own `--signal`, or else SIGTERM if its partition or QOS has a GraceTime.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import PurePosixPath

from gpuplan.integrations.slurm.commands import SlurmCommands, SlurmJob, entries_in
from gpuplan.integrations.slurm.notation import seconds_in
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
    line = _answer(commands, "sacct", "--allocations", "-nP", "--format=SubmitLine", f"--jobs={job.id}")
    script = _answer(commands, "scontrol", "write", "batch_script", str(job.number), "-")
    grace = _grace_seconds(commands, job)
    if own := own_signal(line, script, job.command):
        return Notice(own.signal, max(min(own.seconds, most_seconds), grace), own.is_for_shell)
    return Notice("TERM", grace) if grace else None


def own_signal(submit_line: str, script: str, command: str) -> Notice | None:
    """The job's `--signal`. Slurm does not show it, so it is read from the command line, or else the script.

    `command` is the script's path. The words after it on the command line are the script's own.
    """
    name = PurePosixPath(command.partition(" ")[0]).name
    words = takewhile(lambda word: word[0] == "-" or PurePosixPath(word).name != name, submit_line.split())
    header = takewhile(lambda line: line.lstrip()[:1] in ("", "#"), script.splitlines())
    directives = (line.split("#")[1] for line in header if line.startswith("#SBATCH"))
    if not (found := _SIGNAL.findall(" ".join([*directives, *words]))):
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
