"""Child processes that never outlive the command that started them."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gpuplan.domain.errors import GpuplanError
from gpuplan.flows.tether import STOP_SECONDS
from gpuplan.storage.folder import writable_folder

POLL_SECONDS = 0.2
NICENESS = 5
MOST_LOG_BYTES = 10_000_000


@dataclass(frozen=True, slots=True)
class Child:
    name: str
    process: subprocess.Popen[bytes]
    log: Path

    def check(self) -> None:
        if (code := self.process.poll()) is not None:
            how = f"was killed by signal {-code}" if code < 0 else f"stopped with exit code {code}"
            raise GpuplanError(f"The {self.name} {how}. Its log is {self.log}")

    def trim_log(self) -> None:
        """The child keeps its log open, so a full one is copied and emptied rather than renamed."""
        with suppress(OSError):
            if self.log.stat().st_size > MOST_LOG_BYTES:
                try:
                    shutil.copyfile(self.log, self.log.with_suffix(".previous"))
                finally:
                    os.truncate(self.log, 0)

    def lower_priority(self) -> None:
        """What it starts from now on inherits this."""
        with suppress(ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, self.process.pid, os.getpriority(os.PRIO_PROCESS, 0) + NICENESS)

    def stop(self) -> None:
        self._signal_group(signal.SIGTERM)
        try:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(STOP_SECONDS)
        finally:
            self._signal_group(signal.SIGKILL)
            self.process.wait()

    def _signal_group(self, number: int) -> None:
        # macOS answers with PermissionError for a group that holds only zombies.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)


@contextmanager
def running(
    name: str, command: Sequence[str], log: Path, environment: Mapping[str, str] | None = None
) -> Iterator[Child]:
    """Run `python -m COMMAND` in a process group of its own. The last run's log is kept as `.previous`."""
    writable_folder(log.parent)
    if log.exists():
        log.replace(log.with_suffix(".previous"))
    with (
        log.open("ab") as output,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "gpuplan.flows.tether", *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=log.parent,
            env={**os.environ, **(environment or {})},
            # Not a session of its own: Linux shares the CPU equally between those, whatever their niceness.
            process_group=0,
        ) as process,
    ):
        child = Child(name, process, log)
        try:
            yield child
        finally:
            child.stop()


def interrupt_on_termination() -> None:
    """Make SIGTERM and a closed terminal unwind the stack as Ctrl-C does."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
