"""Running Slurm's commands: with no shell, and within a time limit."""

import contextlib
import json
import os
import re
import secrets
import signal
import subprocess
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from gpuplan.config.connections import SlurmSettings
from gpuplan.integrations.slurm.notation import local_zone
from gpuplan.integrations.slurm.replies import (
    SlurmJob,
    SlurmNode,
    SlurmReservation,
    read_jobs,
    read_nodes,
    read_reservations,
)
from gpuplan.integrations.slurm.sacct_records import COLUMNS, Accounting, read_text
from gpuplan.model.errors import OutageError

_FORMATS = {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}
_PERSONAL_DEFAULTS = ("SQUEUE_", "SINFO_", "SACCT_", "SCONTROL_", "SLURM_JSON")


class CommandRefusedError(OutageError):
    """The command ran, and failed."""


class SlurmCommands:
    """Runs Slurm's commands, and returns their output parsed."""

    def __init__(self, settings: SlurmSettings) -> None:
        self._settings = settings

    def run(self, *command: str) -> str:
        environment = {
            key: value for key, value in os.environ.items() if not key.startswith(_PERSONAL_DEFAULTS)
        }
        arguments, limit = [*self._settings.prefix, *command], self._settings.timeout_seconds
        try:
            process = subprocess.Popen(
                arguments,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=environment | _FORMATS,
                process_group=0,
            )
        except OSError as error:
            raise OutageError(f"Slurm: cannot run {arguments[0]} ({error.strerror}).") from None
        try:
            output, errors = process.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            # The whole group, or a command behind a prefix might still act much later.
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
                process.communicate()
            raise OutageError(f"Slurm: {command[0]} did not answer within {limit:g} s.") from None
        if process.returncode:
            said = " ".join((errors or output).decode(errors="replace").split())[:300]
            failure = OutageError if "Unable to contact" in said else CommandRefusedError
            raise failure(f"Slurm: {command[0]} failed: {said}")
        # Bytes that are not UTF-8 must go back into a comment unchanged.
        return output.decode(errors="surrogateescape")

    @cached_property
    def version(self) -> tuple[int, int]:
        if found := re.search(r"(\d+)\.(\d+)", self.run("sinfo", "--version")):
            return int(found[1]), int(found[2])
        raise OutageError("Slurm: sinfo --version names no version.")

    def jobs(self) -> tuple[list[SlurmJob], list[str]]:
        jobs, warnings = read_jobs(self._json("squeue", "--all", "--json")["jobs"])
        return [job for job in jobs if job.is_waiting or job.is_running], warnings

    def nodes(self) -> list[SlurmNode]:
        command = ("scontrol", "--all", "--json", "show", "node")
        document = self._json(*(command if self.version >= (23, 2) else ("sinfo", "--all", "--json")))
        # 22.05 may answer with empty lists when the controller is down.
        if not (nodes := read_nodes(document)):
            raise OutageError("Slurm: it lists no nodes.")
        return nodes

    def reservations(self) -> list[SlurmReservation]:
        return read_reservations(self.run("scontrol", "show", "reservation"))

    def accounting(self, *selection: str) -> Accounting:
        """Run sacct, with a delimiter that is drawn afresh so that no job's text can hold it."""
        delimiter = "\x1f" + "".join(secrets.choice("!#%+-./:=@^~") for _ in range(12))
        options = ("--allusers", "--allocations", "--duplicates", "--parsable2", f"--delimiter={delimiter}")
        text = readable(self.run("sacct", *options, f"--format={COLUMNS}", *selection))
        return read_text(text.split("\n"), local_zone())

    def names(self, *query: str) -> Sequence[str]:
        return self.run("sacctmgr", "--noheader", "--parsable2", "show", *query).split()

    def _json(self, *command: str) -> dict[str, Any]:
        try:
            document: dict[str, Any] = json.loads(self.run(*command), strict=False)
        except ValueError:
            raise OutageError(f"Slurm: {command[0]} --json did not print JSON.") from None
        if errors := document.get("errors"):
            raise OutageError(f"Slurm: {command[0]} failed: {json.dumps(errors[0])[:300]}")
        return document


def readable(text: str) -> str:
    """Text that can be stored and shown."""
    return text.encode(errors="replace").decode()
