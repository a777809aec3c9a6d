"""Which process runs a state folder's Prefect server. There is one at a time, and `up` shares its own."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from gpuplan.flows.processes import POLL_SECONDS
from gpuplan.flows.servers import free_port, prefect_server, require_prefect, use_own_prefect, use_prefect_at
from gpuplan.storage.folder import writable_folder


@contextmanager
def claim_server(state_dir: Path) -> Iterator[str | None]:
    """The address of a running `up`'s server; or None, with the sole right to start one.

    While another command runs a server for itself, this waits for it to finish.
    """
    lock = FileLock(writable_folder(state_dir / "prefect") / "server.lock")
    while not _acquired(lock):
        with suppress(FileNotFoundError):
            if url := _address_file(state_dir).read_text():
                break
        time.sleep(POLL_SECONDS)
    else:
        url = None
        _address_file(state_dir).unlink(missing_ok=True)
    try:
        yield url
    finally:
        lock.release()


@contextmanager
def sharing(state_dir: Path, url: str) -> Iterator[None]:
    _address_file(state_dir).write_text(url)
    try:
        yield
    finally:
        _address_file(state_dir).unlink(missing_ok=True)


@contextmanager
def connect(state_dir: Path, own_url: str | None = None) -> Iterator[Callable[[], None]]:
    """Let this process run flows, on the user's server, that of a running `up`, or else one started for it.

    Import the flows inside the block, do any other work while the server starts, then call what this yields
    to wait for it.
    """
    # The command reports for itself. The flow's log still goes to the server.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    if own_url:
        use_own_prefect(own_url, state_dir)
        yield require_prefect
        return
    with claim_server(state_dir) as shared_url:
        if shared_url:
            use_prefect_at(shared_url, state_dir)
            yield lambda: None
            return
        with prefect_server(state_dir, free_port(), for_up=False) as server:
            try:
                yield server.wait_until_ready
            finally:
                _deliver_records()


def _deliver_records() -> None:
    """Prefect sends logs and task runs in the background, and would find the server gone at exit."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=10)
    EventsWorker.drain_all(timeout=10)


def _acquired(lock: FileLock) -> bool:
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return False
    return True


def _address_file(state_dir: Path) -> Path:
    return state_dir / "prefect" / "server.url"
