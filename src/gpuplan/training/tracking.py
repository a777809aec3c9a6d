"""MLflow's runs: on the user's server, or in a database and a folder of artifacts in the state folder."""

import math
import re
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Experiment, Metric, Param, RunInfo, ViewType
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from sqlalchemy.exc import SQLAlchemyError

from gpuplan.config.names import FLOWS, Names
from gpuplan.config.settings import Settings
from gpuplan.model.errors import GpuplanError, OutageError
from gpuplan.model.units import DAY, Instant
from gpuplan.storage.state_folder import writable_folder
from gpuplan.training.relocation import relocate

# Without this tag, MLflow's UI opens an experiment on its empty pages for language-model traces.
SHOW_RUNS = {"mlflow.experimentKind": "custom_model_development"}
REPLANS_KEPT = 14 * DAY
# So that frequent replans take no more room.
MOST_REPLANS = 700


class RunKey(NamedTuple):
    """The two ids by which MLflow's pages find a run."""

    experiment_id: str
    run_id: str


@dataclass(frozen=True, slots=True)
class MlflowRun:
    """A run that is being logged. What is put in `folder` becomes its artifacts."""

    client: MlflowClient
    experiment_id: str
    id: str
    folder: Path

    @property
    def key(self) -> RunKey:
        return RunKey(self.experiment_id, self.id)

    def log(self, parameters: Mapping[str, object], metrics: Mapping[str, float | None]) -> None:
        """Log parameters and metrics. A metric that could not be measured is left out."""
        now = round(time.time() * 1000)
        measured = {k: float(v) for k, v in metrics.items() if v is not None and math.isfinite(v)}
        self.client.log_batch(
            self.id,
            params=[Param(_allowed(name), str(value)) for name, value in parameters.items()],
            metrics=[Metric(_allowed(name), value, now, 0) for name, value in measured.items()],
        )


def tracking_uri(state_dir: Path) -> str:
    return _uri(state_dir / "mlflow" / "mlflow.db")


def open_mlflow(settings: Settings) -> AbstractContextManager[MlflowClient]:
    """A client for the user's server or the bundled store, whose errors say what to do."""
    if url := settings.mlflow.url:
        return _open_server(url)
    return _open_folder(writable_folder(settings.state_dir / "mlflow"), settings.names)


@contextmanager
def _open_server(url: str) -> Iterator[MlflowClient]:
    try:
        yield MlflowClient(url, url)
    except MlflowException as error:
        reason = str(error).partition("\n")[0][:300]
        raise OutageError(
            f"MLflow at {url} failed ({reason}). Check the server, mlflow.url and the login."
        ) from error


@contextmanager
def _open_folder(folder: Path, names: Names) -> Iterator[MlflowClient]:
    if "?" in str(folder):
        raise GpuplanError(f"{folder}: MLflow cannot use a path with a '?'. Choose another state_dir.")
    try:
        with FileLock(folder / "creation.lock"):
            if not (folder / "mlflow.db").exists():
                _create(folder)
            locations = {names.experiment(flow): (folder / "artifacts" / flow).as_uri() for flow in FLOWS}
            relocate(folder / "mlflow.db", locations)
            client = _client(folder / "mlflow.db")
            for name, location in locations.items():
                _experiment(client, name, location)
        yield client
    except (MlflowException, SQLAlchemyError, sqlite3.Error) as error:
        reason = str(error).partition("\n")[0]
        raise GpuplanError(
            f"MLflow failed in {folder} ({reason}). Restore that folder, or move it away and retrain."
        ) from error


@contextmanager
def start_run(client: MlflowClient, experiment: str, name: str) -> Iterator[MlflowRun]:
    """Log a run. It ends as FINISHED, or as FAILED if the block raises."""
    experiment_id = _active_experiment_id(client, experiment)
    run_id = client.create_run(experiment_id, run_name=name).info.run_id
    status = "FAILED"
    try:
        with TemporaryDirectory() as folder:
            yield MlflowRun(client, experiment_id, run_id, Path(folder))
            client.log_artifacts(run_id, folder)
        status = "FINISHED"
    finally:
        client.set_terminated(run_id, status)


def mark_killed(client: MlflowClient, experiment: str, begun_before: Instant = math.inf) -> None:
    """Mark as KILLED the runs that are still RUNNING. The caller knows that their processes have died."""
    if found := client.get_experiment_by_name(experiment):
        for run in client.search_runs([found.experiment_id], "attributes.status = 'RUNNING'"):
            if run.info.start_time / 1000 < begun_before:
                client.set_terminated(run.info.run_id, "KILLED")


def prune_replans(settings: Settings, now: Instant) -> int:
    """Delete the replan runs that are too old or too many, and return how many."""
    with open_mlflow(settings) as client:
        runs = list(experiment_runs(client, settings.names.experiment("replan")))
        recent = sum(run.start_time / 1000 >= now - REPLANS_KEPT for run in runs)
        old = runs[min(recent, MOST_REPLANS) :]
        for run in old:
            purge_run(settings, client, run)
    return len(old)


def experiment_runs(client: MlflowClient, experiment: str) -> Iterator[RunInfo]:
    """An experiment's runs, newest first. In the bundled store, those deleted in the UI are included."""
    found, token = client.get_experiment_by_name(experiment), None
    view = ViewType.ALL if client.tracking_uri.startswith("sqlite:") else ViewType.ACTIVE_ONLY
    while found:
        page = client.search_runs(
            [found.experiment_id], "", view, order_by=["start_time DESC"], page_token=token
        )
        yield from (run.info for run in page)
        if not (token := page.token):
            return


def purge_run(settings: Settings, client: MlflowClient, run: RunInfo) -> None:
    """Delete a run and its artifacts. On the user's own server, its rows stay until they run `mlflow gc`."""
    artifacts: Any = get_artifact_repository(run.artifact_uri, client.tracking_uri)
    artifacts.delete_artifacts()
    if settings.mlflow.url:
        client.delete_run(run.run_id)
        return
    # `delete_run` only hides a run. This is what `mlflow gc` calls, which would also purge experiments.
    store: Any = client._tracking_client.store
    store._hard_delete_run(run.run_id)


def _active_experiment_id(client: MlflowClient, name: str) -> str:
    if (found := _experiment(client, name)).lifecycle_stage != "active":
        raise GpuplanError(f"MLflow's experiment '{name}' was deleted. Restore it.")
    return str(found.experiment_id)


def _experiment(client: MlflowClient, name: str, artifact_location: str | None = None) -> Experiment:
    """The experiment of this name, which is created if need be. Another worker may be doing the same."""
    if found := client.get_experiment_by_name(name):
        return found
    try:
        return client.get_experiment(client.create_experiment(name, artifact_location, SHOW_RUNS))
    except MlflowException:
        if found := client.get_experiment_by_name(name):
            return found
        raise


def _create(folder: Path) -> None:
    """Build the database under another name, since MLflow cannot recover a half-made one."""
    with TemporaryDirectory(dir=folder) as scratch:
        _client(draft := Path(scratch, "mlflow.db"))
        draft.replace(folder / "mlflow.db")


def _client(database: Path) -> MlflowClient:
    return MlflowClient(_uri(database), _uri(database))


def _uri(database: Path) -> str:
    return f"sqlite:///{database}"


def _allowed(name: str) -> str:
    """MLflow refuses most punctuation in names, and users name their own services."""
    return re.sub(r"[^\w\-. ]", "_", name)[:250]
