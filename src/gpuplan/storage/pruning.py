"""Deleting old records from the database and MLflow. Job history, demand and holdings are kept."""

from collections.abc import Iterator
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import RunInfo, ViewType
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from gpuplan.config.settings import Settings
from gpuplan.domain.units import DAY, Instant
from gpuplan.storage.database import open_database, writing
from gpuplan.storage.registry import Registry, registry_lock
from gpuplan.storage.schema import audit
from gpuplan.storage.tracking import EXPERIMENTS, open_mlflow
from gpuplan.storage.utilization import Utilization

AUDIT_KEPT = 400 * DAY
REPLANS_KEPT = 14 * DAY
# So that frequent replans take no more room.
MOST_REPLANS = 700
RETRAINS_KEPT = 30 * DAY


def prune_audit(settings: Settings, now: Instant) -> int:
    with open_database(settings) as engine, writing(engine) as connection:
        return connection.execute(audit.delete().where(audit.c.time < now - AUDIT_KEPT)).rowcount


def prune_samples(settings: Settings, now: Instant) -> int:
    """Their means are kept. Synthetic samples are few, and stay as they are."""
    with open_database(settings) as engine:
        return Utilization(engine, "real").fold(now)


def prune_replans(settings: Settings, now: Instant) -> int:
    with open_mlflow(settings) as client:
        runs = list(_runs(client, "replan"))
        recent = sum(run.start_time / 1000 >= now - REPLANS_KEPT for run in runs)
        old = runs[min(recent, MOST_REPLANS) :]
        for run in old:
            _delete(settings, client, run)
    return len(old)


def prune_retrains(settings: Settings, now: Instant) -> int:
    """A version goes with its run. A run stays if a version is needed, or was registered by someone else."""
    with open_mlflow(settings) as client, registry_lock(settings.state_dir):
        deleted = 0
        for run in list(_runs(client, "retrain")):
            if run.start_time / 1000 >= now - RETRAINS_KEPT:
                continue
            versions = client.search_model_versions(f"run_id = '{run.run_id}'")
            # A retrain's run is named after its model.
            if any(
                v.name != run.run_name or str(v.version) in Registry(client, v.name).needed()
                for v in versions
            ):
                continue
            for version in versions:
                client.delete_model_version(version.name, version.version)
            _delete(settings, client, run)
            deleted += 1
    return deleted


def _runs(client: MlflowClient, experiment: str) -> Iterator[RunInfo]:
    """Newest first. In the bundled store, runs that were deleted in the UI are gpuplan's to purge too."""
    found, token = client.get_experiment_by_name(EXPERIMENTS[experiment]), None
    view = ViewType.ALL if client.tracking_uri.startswith("sqlite:") else ViewType.ACTIVE_ONLY
    while found:
        page = client.search_runs(
            [found.experiment_id], "", view, order_by=["start_time DESC"], page_token=token
        )
        yield from (run.info for run in page)
        if not (token := page.token):
            return


def _delete(settings: Settings, client: MlflowClient, run: RunInfo) -> None:
    artifacts: Any = get_artifact_repository(run.artifact_uri, client.tracking_uri)
    artifacts.delete_artifacts()
    if settings.mlflow.url:
        client.delete_run(run.run_id)
        return
    # `delete_run` only hides a run. This is what `mlflow gc` calls, which would also purge experiments.
    store: Any = client._tracking_client.store
    store._hard_delete_run(run.run_id)
