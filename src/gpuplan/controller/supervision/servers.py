"""The bundled Prefect and MLflow servers, and how a command finds the Prefect server that it should use.

They listen on loopback, and keep their data in the state folder. A state folder has one Prefect server at a
time: `up` shares its own, and any other command starts one only for itself.
"""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from urllib.parse import urlsplit

import httpx
from filelock import FileLock, Timeout

from gpuplan.controller.supervision.processes import POLL_SECONDS, ChildProcess, running
from gpuplan.model.errors import GpuplanError, OutageError
from gpuplan.storage.state_folder import writable_folder

HOST = "127.0.0.1"
START_SECONDS = 180


@dataclass(frozen=True, slots=True)
class Server:
    """A bundled server that has been started, and may not answer yet."""

    child: ChildProcess
    url: str
    ready_paths: tuple[str, ...]

    def wait_until_ready(self, stopping: Event | None = None) -> None:
        deadline = time.monotonic() + START_SECONDS
        with httpx.Client(base_url=self.url, trust_env=False) as client:
            while not (stopping and stopping.is_set()):
                if all(_answers(client, path) for path in self.ready_paths):
                    return
                self.child.check()
                if time.monotonic() > deadline:
                    raise GpuplanError(
                        f"The {self.child.name} did not start in {START_SECONDS} s. See {self.child.log}"
                    )
                time.sleep(POLL_SECONDS)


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


@contextmanager
def claim_server(state_dir: Path) -> Iterator[str | None]:
    """Yield the address of a running `up`'s Prefect server, or else None and the sole right to start one.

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
def publish_address(state_dir: Path, url: str) -> Iterator[None]:
    """Let other commands find this server through `claim_server`, until the block ends."""
    _address_file(state_dir).write_text(url)
    try:
        yield
    finally:
        _address_file(state_dir).unlink(missing_ok=True)


@contextmanager
def prefect_server(state_dir: Path, port: int, *, for_up: bool) -> Iterator[Server]:
    """Start a Prefect server without waiting for it. Only the one for `up` has a UI and runs schedules."""
    url = f"http://{HOST}:{port}"
    use_prefect_at(url, state_dir)
    environment = {
        "PREFECT_SERVER_UI_ENABLED": str(for_up),
        "PREFECT_SERVER_SERVICES_SCHEDULER_ENABLED": str(for_up),
        # The flows use neither automations nor blocks, which only slow the start of a command's own server.
        "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": str(for_up),
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": str(for_up),
        "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": str(for_up),
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(state_dir / "prefect" / "ui"),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        # By default, any web page open on this machine could call the API.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": url,
        # The logs of a pruned run are deleted in the background, which a stop can cut short.
        "PREFECT_SERVER_SERVICES_DB_VACUUM_ENABLED": "events,orphans",
        # Leases kept in memory die with the server, which leaves their slots taken for good.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
    }
    command = ["prefect", "server", "start", "--host", HOST, "--port", str(port)]
    with running("Prefect server", command, state_dir / "logs" / "prefect.log", environment) as child:
        yield Server(child, url, ("/api/health",))


@contextmanager
def mlflow_server(state_dir: Path, port: int, tracking_uri: str) -> Iterator[Server]:
    command = ["mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", tracking_uri]
    command += ["--artifacts-destination", str(state_dir / "mlflow" / "uploads")]
    with running("MLflow server", command, state_dir / "logs" / "mlflow.log") as child:
        # MLflow opens each store at its first use. If that coincides with the import that a run's page sets
        # off, the server fails until it is restarted. So both stores are used before anybody is sent there.
        stores = [
            f"/api/2.0/mlflow/{kind}/search?max_results=1" for kind in ("experiments", "registered-models")
        ]
        yield Server(child, f"http://{HOST}:{port}", tuple(stores))


def use_prefect_at(url: str, state_dir: Path) -> None:
    """Point this process and its children at a server. Prefect reads this once, when it is imported."""
    no_proxy = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), HOST]))
    os.environ.update(
        PREFECT_HOME=str(state_dir / "prefect"),
        PREFECT_API_URL=url if "api" in urlsplit(url).path.split("/") else f"{url.rstrip('/')}/api",
        PREFECT_SERVER_EPHEMERAL_ENABLED="false",
        NO_PROXY=no_proxy,
        no_proxy=no_proxy,
    )


def use_own_prefect(url: str, state_dir: Path) -> None:
    """Point this process at the user's Prefect server, with short timeouts.

    By default, Prefect waits a minute for each answer, and tries six times.
    """
    writable_folder(state_dir / "prefect")
    use_prefect_at(url, state_dir)
    os.environ.setdefault("PREFECT_API_REQUEST_TIMEOUT", "10")
    os.environ.setdefault("PREFECT_CLIENT_MAX_RETRIES", "1")


def require_prefect() -> None:
    """Raise `OutageError` unless Prefect answers. Its own client knows the login and the certificates."""
    from prefect import get_client

    try:
        with get_client(sync_client=True) as client:
            client.read_flows(limit=1)
    except Exception as error:  # Whatever else is at that address can answer anything.
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise OutageError(
            f"Prefect at {os.environ['PREFECT_API_URL']} failed ({reason}). "
            "Check the server, prefect.url and the login."
        ) from error


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


def require_free(port: int, setting: str, host: str = HOST) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise GpuplanError(
            f"Port {port} is not free ({reason}). Stop what uses it, or change {setting}."
        ) from None


def _deliver_records() -> None:
    """Flush the logs and task runs that Prefect sends in the background, while the server is still there."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=10)
    EventsWorker.drain_all(timeout=10)


def _answers(client: httpx.Client, path: str) -> bool:
    try:
        return client.get(path).is_success
    except httpx.TransportError:
        return False


def _acquired(lock: FileLock) -> bool:
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return False
    return True


def _address_file(state_dir: Path) -> Path:
    return state_dir / "prefect" / "server.url"
