"""Everything that `gpuplan up` runs: both servers, and the process that runs the schedules."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from gpuplan.config.settings import Settings
from gpuplan.domain.errors import GpuplanError, InputError
from gpuplan.flows.connection import claim_server, sharing
from gpuplan.flows.processes import Child, running
from gpuplan.flows.servers import mlflow_server, prefect_server, require_free


@dataclass(frozen=True, slots=True)
class Stack:
    prefect_url: str
    mlflow_url: str
    children: tuple[Child, ...]


@contextmanager
def start_all(config: Path, settings: Settings) -> Iterator[Stack]:
    """Enter once both servers answer. Leaving stops the schedules first, so that no run loses its server."""
    state_dir = settings.state_dir
    with ExitStack() as started:
        if url := started.enter_context(claim_server(state_dir)):
            raise GpuplanError(f"gpuplan up already runs for {state_dir}, at {url}. Stop that one first.")
        _check_ports(config, settings)
        prefect = started.enter_context(prefect_server(state_dir, settings.prefect.port, for_up=True))
        mlflow = started.enter_context(mlflow_server(state_dir, settings.mlflow.port, _prepare(settings)))
        prefect.wait_until_ready()
        started.enter_context(sharing(state_dir, prefect.url))
        command = ["gpuplan.flows.schedules", str(config.absolute())]
        runner = started.enter_context(running("flow runner", command, state_dir / "logs" / "flows.log"))
        mlflow.wait_until_ready()
        yield Stack(prefect.url, mlflow.url, (prefect.child, mlflow.child, runner))


def _check_ports(config: Path, settings: Settings) -> None:
    if settings.prefect.port == settings.mlflow.port:
        raise InputError(f"{config}: prefect.port and mlflow.port are the same. Give each its own.")
    require_free(settings.prefect.port, f"prefect.port in {config}")
    require_free(settings.mlflow.port, f"mlflow.port in {config}")


def _prepare(settings: Settings) -> str:
    """Check or create both databases, and return MLflow's. The slow imports overlap Prefect's start."""
    from gpuplan.storage.database import open_database
    from gpuplan.storage.tracking import open_mlflow, tracking_uri

    with open_database(settings), open_mlflow(settings):
        return tracking_uri(settings.state_dir)
