"""Keeping a child process running. Each has a thread of its own, so that none waits for another."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from threading import Event, Thread
from typing import TypeAlias

from gpuplan.flows.processes import POLL_SECONDS, Child
from gpuplan.flows.tether import STOP_SECONDS

FIRST_PAUSE_SECONDS = 1
LONGEST_PAUSE_SECONDS = 60

# Starts a child and gives it once it is ready, or sooner if the event says that gpuplan is stopping.
Start: TypeAlias = Callable[[Event], AbstractContextManager[Child]]


@contextmanager
def keeping(name: str, start: Start) -> Iterator[Event]:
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
