"""Running Slurm's commands. Everything that gpuplan asks of Slurm goes through here."""

import contextlib
import json
import os
import re
import secrets
import signal
import subprocess
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from gpuplan.config.connections import SlurmSettings
from gpuplan.integrations.slurm.jobs import SlurmJob, is_over, read_jobs
from gpuplan.integrations.slurm.nodes import SlurmNode, SlurmReservation, read_nodes, read_reservations
from gpuplan.integrations.slurm.notation import (
    local_zone,
)
from gpuplan.integrations.slurm.sacct_records import COLUMNS, Accounting, read_text
from gpuplan.model.errors import OutageError

_FORMATS = {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}
_USER_DEFAULTS = ("SQUEUE_", "SINFO_", "SACCT_", "SCONTROL_", "SPRIO_", "SLURM_JSON")

_OF_SLURMDBD = re.compile(r"slurmdb|database|db_conn|db_query|qos|assoc", re.IGNORECASE)


class CommandRefusedError(OutageError):
    """The command ran, and failed. It may still have printed some `output`."""

    output = ""


class SlurmCommands:
    """Runs Slurm's commands with no shell and within a time limit, and returns their output parsed."""

    def __init__(self, settings: SlurmSettings) -> None:
        self._settings = settings

    def run(self, *command: str) -> str:
        environment = {name: os.environ[name] for name in os.environ if not name.startswith(_USER_DEFAULTS)}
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
        # Bytes that are not UTF-8 must go back into a comment unchanged.
        printed = output.decode(errors="surrogateescape")
        if process.returncode:
            said = " ".join((errors or output).decode(errors="replace").split())[:300]
            if "Unable to contact" in said:
                raise OutageError(f"Slurm: {command[0]} failed: {said}")
            refusal = CommandRefusedError(f"Slurm: {command[0]} failed: {said}")
            refusal.output = printed
            raise refusal
        return printed

    @cached_property
    def version(self) -> tuple[int, int]:
        if found := re.search(r"(\d+)\.(\d+)", self.run("sinfo", "--version")):
            return int(found[1]), int(found[2])
        raise OutageError("Slurm: sinfo --version names no version.")

    def jobs(self, sharing: Collection[str] = ()) -> tuple[list[SlurmJob], list[str]]:
        """`sharing` are those of `shard` and `mps` that are to be read as a job's GPUs."""
        entries = self._json("squeue", "--all", "--states=all", "--json")["jobs"]
        jobs, warnings = read_jobs((entry for entry in entries if not is_over(entry)), sharing)
        return [job for job in jobs if job.is_waiting or job.is_running or job.is_being_stopped], warnings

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
        """The words that `sacctmgr show` prints for the query."""
        return self.run("sacctmgr", "--noheader", "--parsable2", "show", *query).split()

    def _json(self, *command: str) -> dict[str, Any]:
        """While slurmdbd is down, 23.02 to 24.05 report errors beside a whole answer, and may exit with 1."""
        try:
            printed = self.run(*command)
        except CommandRefusedError as error:
            if not _OF_SLURMDBD.search((printed := error.output).rpartition('"errors"')[2]):
                raise
        try:
            document: dict[str, Any] = json.loads(printed, strict=False)
        except ValueError:
            raise OutageError(f"Slurm: {command[0]} --json did not print JSON.") from None
        for said in map(json.dumps, document.get("errors") or ()):
            if not _OF_SLURMDBD.search(said):
                raise OutageError(f"Slurm: {command[0]} failed: {said[:300]}")
        return document


def readable(text: str) -> str:
    """Text that can be stored and shown."""
    return text.encode(errors="replace").decode()
