"""What `gpuplan up` runs and prints: the event loop first, then the API, both servers and the flow runner."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from uuid import uuid4

from filelock import FileLock, Timeout

from gpuplan.config.settings import Settings
from gpuplan.controller.status.links import mlflow_page, prefect_page
from gpuplan.controller.supervision import servers
from gpuplan.controller.supervision.hangs import answers, beats
from gpuplan.controller.supervision.processes import POLL_SECONDS, ChildProcess, running, supervised, warn
from gpuplan.controller.supervision.servers import HOST, claim_server, publish_address
from gpuplan.model.errors import GpuplanError, InputError, OutageError
from gpuplan.model.units import MINUTE
from gpuplan.storage.database import open_database
from gpuplan.storage.journal import Journal
from gpuplan.storage.presence import planner_present
from gpuplan.storage.renaming import Renaming, recent_renaming
from gpuplan.storage.state_folder import position, writable_folder

# A first cycle compiles the heuristic and reads weeks of history, which must not be taken for a hang.
LONGEST_CYCLE = 5 * MINUTE


@contextmanager
def start_all(config: Path, settings: Settings) -> Iterator[None]:
    """Keep every child of `up` running until the block ends.

    The block is entered once each bundled server answers or has failed. The flow runner stops before its
    servers.
    """
    launcher = _Launcher(config.absolute(), settings)
    with ExitStack() as started:
        started.enter_context(_lock_out_other_ups(settings.state_dir))
        _check_ports(config, settings)
        started.enter_context(planner_present(settings.state_dir))
        if renaming := _check_database(settings):
            warn(str(renaming))
        if settings.prefect.url:
            servers.use_own_prefect(settings.prefect.url, settings.state_dir)
            launcher.prefect_answers.set()
        else:
            servers.use_prefect_at(f"http://{HOST}:{settings.prefect.port}", settings.state_dir)
        patience = max(LONGEST_CYCLE, settings.schedule.watchdog_minutes * MINUTE)
        loop_beats = beats(settings.state_dir, "loop", patience)
        started.enter_context(supervised("event loop", launcher.loop, loop_beats)).wait()
        # The API's /health waits for the database, whose faults a restart would not cure.
        api_answers = answers(f"{_dashboard(settings)}/static/refresh.js")
        tried = [started.enter_context(supervised("API", launcher.api, api_answers))]
        if not settings.prefect.url:
            sign = answers(f"http://{HOST}:{settings.prefect.port}/api/health")
            tried.append(started.enter_context(supervised("Prefect server", launcher.prefect, sign)))
        if not settings.mlflow.url:
            sign = answers(f"http://{HOST}:{settings.mlflow.port}/health")
            tried.append(started.enter_context(supervised("MLflow server", launcher.mlflow, sign)))
        if settings.prefect.schedules:
            runner_beats = beats(settings.state_dir, "flows", patience)
            started.enter_context(supervised("flow runner", launcher.schedules, runner_beats))
        for event in tried:
            event.wait()
        if launcher.prefect_answers.is_set() and (settings.prefect.url or renaming):
            _check_schedules(config, settings, renaming)
        yield


@dataclass(frozen=True, slots=True)
class _Launcher:
    """Starts each child. Every public method is a `Start`, which is called again for each restart."""

    config: Path
    settings: Settings
    prefect_answers: Event = field(default_factory=Event)
    start_id: str = field(default_factory=lambda: uuid4().hex)

    def loop(self, stopping: Event) -> AbstractContextManager[ChildProcess]:
        return running("event loop", ["gpuplan.controller.loop", str(self.config)], self._log("loop"))

    def api(self, stopping: Event) -> AbstractContextManager[ChildProcess]:
        """It is given its address, which is where it is looked for even if the file has changed since."""
        address = [self.settings.web.host, str(self.settings.web.port)]
        return running("API", ["gpuplan.web", str(self.config), *address], self._log("api"))

    @contextmanager
    def prefect(self, stopping: Event) -> Iterator[ChildProcess]:
        state_dir, port = self.settings.state_dir, self.settings.prefect.port
        servers.require_free(port, f"prefect.port in {self.config}")
        with claim_server(state_dir), servers.prefect_server(state_dir, port, for_up=True) as server:
            server.wait_until_ready(stopping)
            with publish_address(state_dir, server.url):
                self.prefect_answers.set()
                try:
                    yield server.child
                finally:
                    self.prefect_answers.clear()

    @contextmanager
    def mlflow(self, stopping: Event) -> Iterator[ChildProcess]:
        # This import is slow, and must not delay the event loop's start.
        from gpuplan.training.tracking import open_mlflow, tracking_uri

        state_dir, port = self.settings.state_dir, self.settings.mlflow.port
        servers.require_free(port, f"mlflow.port in {self.config}")
        with open_mlflow(self.settings):
            store = tracking_uri(state_dir)
        with servers.mlflow_server(state_dir, port, store) as server:
            server.wait_until_ready(stopping)
            yield server.child

    @contextmanager
    def schedules(self, stopping: Event) -> Iterator[ChildProcess]:
        while not self.prefect_answers.wait(POLL_SECONDS):
            if stopping.is_set():
                raise OutageError("Prefect never answered.")
        command = ["gpuplan.flows.schedules", str(self.config), self.start_id]
        with running("flow runner", command, self._log("flows")) as child:
            child.lower_priority()
            yield child

    def _log(self, name: str) -> Path:
        return self.settings.state_dir / "logs" / f"{name}.log"


def _lock_out_other_ups(state_dir: Path) -> AbstractContextManager[object]:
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


def _check_database(settings: Settings) -> Renaming | None:
    """A newer schema or a wrong password ends the start. An outage will pass."""
    try:
        with open_database(settings) as engine:
            return recent_renaming(Journal(engine), settings.names, time.time())
    except OutageError as error:
        warn(f"{error} Planning begins when it answers.")
        return None


def _check_schedules(config: Path, settings: Settings, renaming: Renaming | None) -> None:
    """Warn of a flow that is scheduled twice, or not at all."""
    # Prefect is slow to import, and must first be given its server.
    from gpuplan.controller.supervision import deployments

    try:
        found = list(deployments.check_schedules(settings, config))
        found += deployments.check_former_schedules(renaming.former, config) if renaming else ()
    except Exception as error:  # Planning does not depend on Prefect.
        warn(f"Prefect's deployments were not checked ({error!r:.200}). Run `gpuplan doctor`.")
        return
    for each in found:
        if each.level != "ok":
            warn(f"{each.what} {each.fix}")


def cluster_name(settings: Settings) -> str:
    return " and ".join(name.capitalize() for name in settings.managers) or "the simulated cluster"


def banner(settings: Settings) -> str:
    """What `up` prints once it has started: the cluster, the mode, the addresses and the schedule."""
    lines = {"Name": settings.name} if settings.name else {}
    lines |= {
        "Cluster": cluster_name(settings),
        "Mode": _mode(settings),
        "Dashboard": _dashboard(settings),
        "Prefect": prefect_page(settings),
        "MLflow": mlflow_page(settings),
        "Logs": str(settings.state_dir / "logs"),
    }
    schedules = (
        f"Replanning every {settings.replan_seconds / 60:g} min, "
        f"and retraining every {settings.schedule.retrain_hours:g} h. Ctrl-C stops everything."
        if settings.prefect.schedules
        else "Replans and retrains are left to your own deployments. Ctrl-C stops everything else."
    )
    return "\n".join([*(f"{name:<10} {text}" for name, text in lines.items()), schedules])


def _dashboard(settings: Settings) -> str:
    host = f"[{settings.web.host}]" if ":" in settings.web.host else settings.web.host
    return f"http://{host}:{settings.web.port}"


def _mode(settings: Settings) -> str:
    if (switch := position(settings.state_dir)) != "running":
        return f"shadow: {switch} until `gpuplan resume`"
    if not settings.managers:
        return "apply"
    parts = {f"queue {q.name}" + " by priority" * (q.control == "priority"): q.apply for q in settings.queues}
    parts |= {f"service {service.name}": service.apply for service in settings.services}
    if not (applied := [name for name, applies in parts.items() if applies]):
        return "shadow: nothing on the cluster is changed"
    return f"apply to {', '.join(applied)}" + ("" if all(parts.values()) else "; shadow for the rest")
