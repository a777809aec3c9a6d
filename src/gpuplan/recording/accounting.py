"""Reading Slurm's accounting into the history, beside the cycles."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Event, Thread
from typing import Any

from filelock import FileLock, Timeout
from sqlalchemy import Engine

from gpuplan.config.settings import Settings
from gpuplan.integrations.real_cluster import OVERLAP, RealCluster
from gpuplan.model.errors import OutageError
from gpuplan.model.units import HOUR, MINUTE, Instant, iso
from gpuplan.recording.records import store_records
from gpuplan.storage.history import History
from gpuplan.storage.journal import Journal

READ_EVERY = MINUTE

log = logging.getLogger(__name__)


class AccountingReader:
    """Brings the history up to date with Slurm's accounting, slice by slice and without the writer's lock.

    One reader works at a time, among all the processes that share the state folder.
    """

    def __init__(self, settings: Settings, engine: Engine, clock: Callable[[], Instant]) -> None:
        self._cluster, self._clock = RealCluster(settings, read_only=True), clock
        self._history, self._journal = History(engine, "real", settings.services), Journal(engine)
        self._lock = FileLock(settings.state_dir / "accounting.lock", mode=0o666)
        self._closed = Event()
        self._thread: Thread | None = None
        self._last_began = -math.inf

    def catch_up(self, most_seconds: float = math.inf, wait: bool = False) -> None:
        """Read up to now, or for about that long. Without `wait`, it leaves that to any reader at work."""
        with suppress(Timeout), self._lock.acquire(blocking=wait):
            self._read(time.monotonic() + most_seconds)

    def catch_up_in_background(self) -> None:
        """Begin to catch up, unless that was begun less than a minute ago. It returns at once."""
        if abs(self._clock() - self._last_began) >= READ_EVERY and not (
            self._thread and self._thread.is_alive()
        ):
            self._last_began, self._thread = self._clock(), Thread(target=self._catch_up_or_log, daemon=True)
            self._thread.start()

    def is_answering(self) -> bool:
        return not self._last_read().get("outage")

    def warnings(self) -> list[str]:
        """Of the latest read, by whichever process."""
        last, mark = self._last_read(), (self._journal.get("marks") or {}).get("slurm", math.inf)
        warnings: list[str] = last.get("warnings", [])
        if outage := last.get("outage"):
            warnings.append(f"Ended jobs will be read later. {outage}")
        elif mark < self._clock() - HOUR:
            warnings.append(
                f"Ended jobs have been read from Slurm's accounting up to {iso(round(mark))} so far."
            )
        return warnings

    def close(self) -> None:
        """Store nothing more. A query that is under way is not waited for."""
        self._closed.set()

    def _catch_up_or_log(self) -> None:
        try:
            self.catch_up()
        except Exception:  # Nobody waits for this thread, and the next one begins at the same mark.
            log.exception("Reading Slurm's accounting failed, and will be tried again.")

    def _read(self, deadline: float) -> None:
        now, warnings = self._clock(), list[str]()
        self._go_back_over_outage(now)
        try:
            for records in self._cluster.accounting(self._journal.get("marks") or {}, now):
                if self._closed.is_set():
                    return
                warnings += store_records(self._history, records, now)
                self._journal.put("accounting", {"warnings": warnings[:5]})
                if time.monotonic() >= deadline:
                    return
        except OutageError as error:
            if not self._closed.is_set():
                self._journal.put("accounting", {"outage": str(error)})
                if mark := (self._journal.get("marks") or {}).get("slurm"):
                    since = (self._journal.get("accounting gap") or {}).get("since", mark)
                    self._journal.put("accounting gap", {"since": since, "until": now})

    def _go_back_over_outage(self, now: Instant) -> None:
        """slurmctld delivers an outage's records some time after it, so that span is read once more."""
        if (gap := self._journal.get("accounting gap")) and now >= gap["until"] + OVERLAP:
            self._journal.update("marks", {"slurm": gap["since"]})
            self._journal.put("accounting gap", {})

    def _last_read(self) -> dict[str, Any]:
        return self._journal.get("accounting") or {}
