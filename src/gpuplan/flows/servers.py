"""The bundled Prefect and MLflow servers, on loopback, with their data in the state folder."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from gpuplan.domain.errors import GpuplanError
from gpuplan.flows.processes import POLL_SECONDS, Child, running

HOST = "127.0.0.1"
START_SECONDS = 180


@dataclass(frozen=True, slots=True)
class Server:
    child: Child
    url: str
    health_path: str

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        with httpx.Client(base_url=self.url, trust_env=False) as client:
            while not _answers(client, self.health_path):
                self.child.check()
                if time.monotonic() > deadline:
                    raise GpuplanError(
                        f"The {self.child.name} did not start in {START_SECONDS} s. See {self.child.log}"
                    )
                time.sleep(POLL_SECONDS)


@contextmanager
def prefect_server(state_dir: Path, port: int, *, for_up: bool) -> Iterator[Server]:
    """Start the server without waiting for it. Only the one for `up` has a UI and runs schedules."""
    url = f"http://{HOST}:{port}"
    use_prefect_at(url, state_dir)
    environment = {
        "PREFECT_SERVER_UI_ENABLED": str(for_up),
        "PREFECT_SERVER_SERVICES_SCHEDULER_ENABLED": str(for_up),
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(state_dir / "prefect" / "ui"),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        # By default, any web page open on this machine could call the API.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": url,
        # Leases kept in memory die with the server, which leaves their slots taken for good.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
    }
    command = ["prefect", "server", "start", "--host", HOST, "--port", str(port)]
    with running("Prefect server", command, state_dir / "logs" / "prefect.log", environment) as child:
        yield Server(child, url, "/api/health")


@contextmanager
def mlflow_server(state_dir: Path, port: int, tracking_uri: str) -> Iterator[Server]:
    command = ["mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", tracking_uri]
    command += ["--artifacts-destination", str(state_dir / "mlflow" / "uploads")]
    with running("MLflow server", command, state_dir / "logs" / "mlflow.log") as child:
        yield Server(child, f"http://{HOST}:{port}", "/health")


def use_prefect_at(url: str, state_dir: Path) -> None:
    """Point this process and its children at a server. Prefect reads this once, when it is imported."""
    no_proxy = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), HOST]))
    os.environ.update(
        PREFECT_HOME=str(state_dir / "prefect"),
        PREFECT_API_URL=f"{url}/api",
        PREFECT_SERVER_EPHEMERAL_ENABLED="false",
        NO_PROXY=no_proxy,
        no_proxy=no_proxy,
    )


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


def require_free(port: int, setting: str) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise GpuplanError(
            f"Port {port} is not free ({reason}). Stop what uses it, or change {setting}."
        ) from None


def _answers(client: httpx.Client, path: str) -> bool:
    try:
        return client.get(path).is_success
    except httpx.TransportError:
        return False
