"""Everything that `gpuplan up` runs: the event loop first, then the API, both servers and the schedules."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from uuid import uuid4

from filelock import FileLock, Timeout

from gpuplan.config.settings import Settings
from gpuplan.domain.errors import GpuplanError, InputError, OutageError
from gpuplan.flows import servers
from gpuplan.flows.connection import claim_server, sharing
from gpuplan.flows.keeper import keeping, warn
from gpuplan.flows.processes import POLL_SECONDS, Child, running
from gpuplan.storage.database import open_database
from gpuplan.storage.folder import writable_folder


@contextmanager
def start_all(config: Path, settings: Settings) -> Iterator[None]:
    """Enter once each bundled server answers or has failed. The schedules stop before their servers do."""
    parts = _Parts(config.absolute(), settings)
    with ExitStack() as started:
        started.enter_context(_sole_up(settings.state_dir))
        _check_ports(config, settings)
        _check_database(settings)
        if settings.prefect.url:
            servers.use_own_prefect(settings.prefect.url, settings.state_dir)
            parts.prefect_answers.set()
        else:
            servers.use_prefect_at(f"http://{servers.HOST}:{settings.prefect.port}", settings.state_dir)
        started.enter_context(keeping("event loop", parts.loop)).wait()
        tried = [started.enter_context(keeping("API", parts.api))]
        if not settings.prefect.url:
            tried.append(started.enter_context(keeping("Prefect server", parts.prefect)))
        if not settings.mlflow.url:
            tried.append(started.enter_context(keeping("MLflow server", parts.mlflow)))
        started.enter_context(keeping("flow runner", parts.schedules))
        for event in tried:
            event.wait()
        yield


@dataclass(frozen=True, slots=True)
class _Parts:
    """How each child is started."""

    config: Path
    settings: Settings
    prefect_answers: Event = field(default_factory=Event)
    start: str = field(default_factory=lambda: uuid4().hex)

    def loop(self, stopping: Event) -> AbstractContextManager[Child]:
        return running("event loop", ["gpuplan.runtime.loop", str(self.config)], self._log("loop"))

    def api(self, stopping: Event) -> AbstractContextManager[Child]:
        return running("API", ["gpuplan.web", str(self.config)], self._log("api"))

    @contextmanager
    def prefect(self, stopping: Event) -> Iterator[Child]:
        state_dir, port = self.settings.state_dir, self.settings.prefect.port
        servers.require_free(port, f"prefect.port in {self.config}")
        with claim_server(state_dir), servers.prefect_server(state_dir, port, for_up=True) as server:
            server.wait_until_ready(stopping)
            with sharing(state_dir, server.url):
                self.prefect_answers.set()
                try:
                    yield server.child
                finally:
                    self.prefect_answers.clear()

    @contextmanager
    def mlflow(self, stopping: Event) -> Iterator[Child]:
        from gpuplan.storage.tracking import open_mlflow, tracking_uri  # Slow, so not before the loop starts.

        state_dir, port = self.settings.state_dir, self.settings.mlflow.port
        servers.require_free(port, f"mlflow.port in {self.config}")
        with open_mlflow(self.settings):
            store = tracking_uri(state_dir)
        with servers.mlflow_server(state_dir, port, store) as server:
            server.wait_until_ready(stopping)
            yield server.child

    @contextmanager
    def schedules(self, stopping: Event) -> Iterator[Child]:
        while not self.prefect_answers.wait(POLL_SECONDS):
            if stopping.is_set():
                raise OutageError("Prefect never answered.")
        command = ["gpuplan.flows.schedules", str(self.config), self.start]
        with running("flow runner", command, self._log("flows")) as child:
            child.lower_priority()
            yield child

    def _log(self, name: str) -> Path:
        return self.settings.state_dir / "logs" / f"{name}.log"


def _sole_up(state_dir: Path) -> AbstractContextManager[object]:
    try:
        return FileLock(writable_folder(state_dir) / "up.lock").acquire(blocking=False)
    except Timeout:
        raise GpuplanError(f"gpuplan up already runs for {state_dir}. Stop that one first.") from None


def _check_ports(config: Path, settings: Settings) -> None:
    """Only the API's must be free now: the loop can do without the servers."""
    bundled = {"prefect": settings.prefect, "mlflow": settings.mlflow}
    keys = {settings.web.port: "web"}
    for name, server in bundled.items():
        if not server.url and (other := keys.setdefault(server.port, name)) != name:
            raise InputError(f"{config}: {other}.port and {name}.port are the same. Give each its own.")
    servers.require_free(settings.web.port, f"web.port or web.host in {config}", settings.web.host)


def _check_database(settings: Settings) -> None:
    """A newer schema or a wrong password ends the start. An outage will pass."""
    try:
        with open_database(settings):
            pass
    except OutageError as error:
        warn(f"{error} Planning begins when it answers.")
