"""Noticing that a child process hangs: it stays suspended, or gives no sign of life."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from gpuplan.storage.state_folder import HeartbeatSource, own_beat

LOOK_SECONDS = 5.0
SUSPENDED_SECONDS = 15.0
ANSWER_SECONDS = 5.0
UNANSWERED_SECONDS = 120.0


@dataclass(frozen=True, slots=True)
class SignOfLife:
    """How a child shows that it works, and for how many seconds it may fail to."""

    is_given: Callable[[], bool]
    patience: float


def answers(url: str) -> SignOfLife:
    """A server's sign: any answer, even an error."""

    def is_given() -> bool:
        try:
            # It is plain HTTP, and loading the certificates would take longer than the call.
            httpx.get(url, timeout=ANSWER_SECONDS, trust_env=False, verify=False)
        except httpx.HTTPError:
            return False
        return True

    return SignOfLife(is_given, UNANSWERED_SECONDS)


def beats(state_dir: Path, source: HeartbeatSource, patience: float) -> SignOfLife:
    """A loop's sign: a heartbeat since the last look."""
    seen = own_beat(state_dir, source)

    def is_given() -> bool:
        nonlocal seen
        before, seen = seen, own_beat(state_dir, source)
        return seen != before

    return SignOfLife(is_given, patience)


class HangWatch:
    """Watches some processes and all that they start.

    It counts its looks and not the time, so that nothing is blamed for a while in which `up` was suspended.
    """

    def __init__(self, pids: Sequence[int], sign: SignOfLife | None) -> None:
        self._pids, self._sign = pids, sign
        self._due = time.monotonic() + LOOK_SECONDS
        self._suspended = self._silent = 0.0

    def symptom(self) -> str | None:
        """What shows that they hang, if anything does. It may be asked often, and looks only when due."""
        if time.monotonic() < self._due:
            return None
        self._due = time.monotonic() + LOOK_SECONDS
        pid = next(filter(None, map(_suspended, self._pids)), None)
        self._suspended = self._suspended + LOOK_SECONDS if pid else 0
        if self._suspended >= SUSPENDED_SECONDS:
            return f"process {pid} is suspended"
        if self._sign:
            self._silent = 0 if self._sign.is_given() else self._silent + LOOK_SECONDS
            if self._silent >= self._sign.patience:
                return f"it has given no sign of life for {self._silent:.0f} s"
        return None


def _suspended(pid: int) -> int | None:
    """The id of the process, or of a descendant, that is suspended."""
    with suppress(psutil.Error):  # One has just ended.
        process = psutil.Process(pid)
        for member in (process, *process.children(recursive=True)):
            if member.status() == psutil.STATUS_STOPPED:
                return int(member.pid)
    return None
