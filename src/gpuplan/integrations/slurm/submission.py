"""The options that a job was submitted with, for those that Slurm does not show."""

import re
from collections.abc import Collection
from contextlib import suppress
from itertools import takewhile
from pathlib import PurePosixPath

from gpuplan.integrations.slurm.commands import CommandRefusedError, SlurmCommands
from gpuplan.integrations.slurm.jobs import SlurmJob

MOST_LINES_AT_ONCE = 1000


def submit_lines(commands: SlurmCommands, ids: Collection[str]) -> dict[str, str]:
    """By job or array, its command line. The accounting has it some seconds after it was submitted."""
    chosen = ",".join(list(ids)[:MOST_LINES_AT_ONCE])
    rows = commands.run("sacct", "--allocations", "-nP", "--format=JobID,SubmitLine", f"--jobs={chosen}")
    parts = re.split(r"(?m)^(\d+)(?:_[\d\[\],:%.-]+)?\|", rows)
    return {family: line for family, line in zip(parts[1::2], parts[2::2], strict=True) if line.strip()}


def submit_options(commands: SlurmCommands, job: SlurmJob, line: str) -> str:
    script = ""
    with suppress(CommandRefusedError):  # A job of srun or salloc has none.
        script = commands.run("scontrol", "write", "batch_script", str(job.number), "-")
    return options_in(line, script, job.command)


def options_in(submit_line: str, script: str, command: str) -> str:
    """The script's `#SBATCH` lines, and then the command line, which overrides them.

    `command` is the script's path. The words after it on the command line are the script's own.
    """
    name = PurePosixPath(command.partition(" ")[0]).name
    words = takewhile(lambda word: word[0] == "-" or PurePosixPath(word).name != name, submit_line.split())
    header = takewhile(lambda line: line.lstrip()[:1] in ("", "#"), script.splitlines())
    directives = (line.split("#")[1] for line in header if line.startswith("#SBATCH"))
    return " ".join([*directives, *words])
