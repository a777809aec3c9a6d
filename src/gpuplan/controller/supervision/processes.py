"""Child processes that are restarted when they fail or hang, and never outlive their parent."""

import os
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

from gpuplan.controller.supervision.hangs import HangWatch, SignOfLife
from gpuplan.controller.supervision.parent_watch import STOP_SECONDS
from gpuplan.model.errors import GpuplanError
from gpuplan.storage.state_folder import writable_folder

POLL_SECONDS = 0.2
NICENESS = 5
MOST_LOG_BYTES = 10_000_000
# The pause before a restart doubles with each failure.
FIRST_PAUSE_SECONDS = 1
LONGEST_PAUSE_SECONDS = 60


@dataclass(frozen=True, slots=True)
class ChildProcess:
    """A running child. It leads a process group, which holds whatever it starts."""

    name: str
    process: subprocess.Popen[bytes]
    log: Path
    log_writer: subprocess.Popen[bytes]

    def check(self) -> None:
        """Raise an error that names the log, if the child has ended or can no longer write to it."""
        if (code := self.process.poll()) is not None:
            how = f"was killed by signal {-code}" if code < 0 else f"stopped with exit code {code}"
            raise GpuplanError(f"The {self.name} {how}. Its log is {self.log}")
        if self.log_writer.poll() is not None:
            raise GpuplanError(f"The process that writes {self.log} has ended.")

    def lower_priority(self) -> None:
        """Raise its niceness. The processes that it starts afterwards inherit that."""
        with suppress(ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, self.process.pid, os.getpriority(os.PRIO_PROCESS, 0) + NICENESS)

    def stop(self) -> None:
        """Send its group SIGTERM, and SIGKILL once the child has ended or run out of time."""
        self._signal_group(signal.SIGTERM)
        self._signal_group(signal.SIGCONT)  # A suspended process takes no other signal but SIGKILL.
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
    """Run `python -m COMMAND` until the block ends. The last run's log is kept as `.previous`."""
    writable_folder(log.parent)
    with (
        _log_writer(log) as writer,
        subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.parent_watch", *command],
            stdin=subprocess.PIPE,
            stdout=writer.stdin,
            stderr=subprocess.STDOUT,
            cwd=log.parent,
            env={**os.environ, **(environment or {})},
            # Not a session of its own: Linux shares the CPU equally between those, whatever their niceness.
            process_group=0,
        ) as process,
    ):
        child = ChildProcess(name, process, log, writer)
        try:
            yield child
        finally:
            child.stop()


@contextmanager
def _log_writer(log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Yield a process whose input goes into the log. Leaving waits until all that was sent is written."""
    with subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.log_writer", log, str(MOST_LOG_BYTES)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        process_group=0,  # Out of reach of Ctrl-C and Ctrl-Z.
    ) as writer:
        assert writer.stdin
        try:
            yield writer
        finally:
            writer.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                writer.wait(STOP_SECONDS)
            writer.kill()


def interrupt_on_termination() -> None:
    """Make SIGTERM and a closed terminal unwind the stack as Ctrl-C does."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        signal.signal(signal.SIGHUP, signal.default_int_handler)


# Starts a child and gives it once it is ready, or sooner if the event says that gpuplan is stopping.
Start: TypeAlias = Callable[[Event], AbstractContextManager[ChildProcess]]


@contextmanager
def supervised(name: str, start: Start, sign: SignOfLife | None = None) -> Iterator[Event]:
    """Keep a child running until the block ends, from a thread of its own so that no child waits for another.

    It is restarted if it ends, stays suspended, or no longer gives its `sign` of life. Yields an event that
    is set once the child has first started, or has failed to.
    """
    tried, stopping = Event(), Event()
    thread = Thread(target=_restart_until_stopped, args=(name, start, sign, tried, stopping), daemon=True)
    thread.start()
    try:
        yield tried
    finally:
        stopping.set()
        thread.join(2 * STOP_SECONDS)


def warn(message: str) -> None:
    with suppress(OSError):  # A closed terminal must not end the restarts.
        sys.stderr.write(f"warning: {message}\n")


def _restart_until_stopped(
    name: str, start: Start, sign: SignOfLife | None, tried: Event, stopping: Event
) -> None:
    pause = FIRST_PAUSE_SECONDS
    while not stopping.is_set():
        began = time.monotonic()
        try:
            with start(stopping) as child:
                tried.set()
                watch = HangWatch([child.process.pid, child.log_writer.pid], sign)
                while not stopping.wait(POLL_SECONDS):
                    child.check()
                    if symptom := watch.symptom():
                        raise GpuplanError(f"The {name} hangs: {symptom}. Its log is {child.log}")
        except Exception as error:
            if stopping.is_set():
                return
            if time.monotonic() - began > 5 * LONGEST_PAUSE_SECONDS:
                pause = FIRST_PAUSE_SECONDS
            warn(f"Starting the {name} again in {pause:g} s. {error}")
            tried.set()
            stopping.wait(pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
