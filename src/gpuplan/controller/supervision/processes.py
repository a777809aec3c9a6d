"""Child processes that never outlive the command that started them.

Keeping a child process running. Each has a thread of its own, so that none waits for another.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event, Thread
from typing import TypeAlias

from gpuplan.controller.supervision.parent_watch import STOP_SECONDS
from gpuplan.model.errors import GpuplanError
from gpuplan.storage.state_folder import writable_folder

POLL_SECONDS = 0.2
NICENESS = 5
MOST_LOG_BYTES = 10_000_000

FIRST_PAUSE_SECONDS = 1
LONGEST_PAUSE_SECONDS = 60


@dataclass(frozen=True, slots=True)
class ChildProcess:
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
) -> Iterator[ChildProcess]:
    """Run `python -m COMMAND` in a process group of its own. The last run's log is kept as `.previous`."""
    writable_folder(log.parent)
    if log.exists():
        log.replace(log.with_suffix(".previous"))
    with (
        log.open("ab") as output,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "gpuplan.controller.supervision.parent_watch", *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=log.parent,
            env={**os.environ, **(environment or {})},
            # Not a session of its own: Linux shares the CPU equally between those, whatever their niceness.
            process_group=0,
        ) as process,
    ):
        child = ChildProcess(name, process, log)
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


# Starts a child and gives it once it is ready, or sooner if the event says that gpuplan is stopping.
Start: TypeAlias = Callable[[Event], AbstractContextManager[ChildProcess]]


@contextmanager
def supervised(name: str, start: Start) -> Iterator[Event]:
    """Gives an event that is set once the child has started, or has failed to."""
    tried, stopping = Event(), Event()
    thread = Thread(target=_keep, args=(name, start, tried, stopping), daemon=True)
    thread.start()
    try:
        yield tried
    finally:
        stopping.set()
        thread.join(2 * STOP_SECONDS)


def warn(message: str) -> None:
    with suppress(OSError):  # A closed terminal must not end the restarts.
        sys.stderr.write(f"warning: {message}\n")


def _keep(name: str, start: Start, tried: Event, stopping: Event) -> None:
    pause = FIRST_PAUSE_SECONDS
    while not stopping.is_set():
        began = time.monotonic()
        try:
            with start(stopping) as child:
                tried.set()
                while not stopping.wait(POLL_SECONDS):
                    child.check()
                    child.trim_log()
        except Exception as error:
            if stopping.is_set():
                return
            if time.monotonic() - began > 5 * LONGEST_PAUSE_SECONDS:
                pause = FIRST_PAUSE_SECONDS
            warn(f"Starting the {name} again in {pause:g} s. {error}")
            tried.set()
            stopping.wait(pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
