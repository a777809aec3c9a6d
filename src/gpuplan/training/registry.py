"""The forecasters' versions in MLflow's model registry.

Each version is the forecaster's own files in an MLflow wrapper, and never a pickle.
"""

import platform
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version as installed_version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Generic, TypeVar

import mlflow.pyfunc
from mlflow import MlflowClient
from mlflow.entities.model_registry import RegisteredModel
from mlflow.exceptions import MlflowException

from gpuplan.config.settings import Settings
from gpuplan.model.errors import GpuplanError
from gpuplan.model.units import DAY, MINUTE, Instant
from gpuplan.storage.database import registry_lock
from gpuplan.training.signatures import SIGNATURES, input_example
from gpuplan.training.tracking import MlflowRun, experiment_runs, mark_killed, open_mlflow, purge_run

CHAMPION = "champion"
PRIORS = "priors"
# On a model, from a rollback until the next promotion: how far the history had been trained on by then.
ROLLED_BACK = "rolled_back_at"
RETRAINS_KEPT = 30 * DAY
# Logging a replan takes seconds, so a run that is older and still open was killed.
LONGEST_LOGGING = 10 * MINUTE
MODEL_SCRIPT = Path(__file__).with_name("model_script.py")

ModelT = TypeVar("ModelT")


class BrokenModelError(GpuplanError):
    """A version is registered, but its files are missing, damaged or in a format that is not read."""


@dataclass(frozen=True, slots=True)
class Champion(Generic[ModelT]):
    """A loaded version of a model, with how much history it was trained on."""

    version: str
    trained_until: Instant
    trained_rows: int
    model: ModelT


@dataclass(frozen=True, slots=True)
class Registry:
    """The versions of the one model called `name`."""

    client: MlflowClient
    name: str

    def current(self) -> str:
        """The champion's version, or `PRIORS`."""
        found = self._registered()
        return str(found.aliases.get(CHAMPION, PRIORS)) if found else PRIORS

    def champion(self, load: Callable[[Path], ModelT]) -> Champion[ModelT] | None:
        version = self.current()
        return None if version == PRIORS else self.load(version, load)

    def load(self, version: str, load: Callable[[Path], ModelT]) -> Champion[ModelT]:
        found = self.client.get_model_version(self.name, version)
        with TemporaryDirectory() as scratch:
            try:
                files = self.client.download_artifacts(str(found.run_id), "model/artifacts/files", scratch)
                until, rows = float(found.tags["trained_until"]), int(found.tags["trained_rows"])
                return Champion(version, until, rows, load(Path(files)))
            except Exception as error:  # Damaged files can fail in any way.
                reason = str(error).replace(scratch, "its artifacts").rstrip(".")
                message = f"{self.name} version {version} cannot be loaded ({reason})."
                raise BrokenModelError(message) from error

    def register(
        self, run: MlflowRun, trained_until: Instant, trained_rows: int, tags: Mapping[str, str]
    ) -> str:
        """Register the model that `package` put in a run that has since finished, and return its version."""
        try:
            self.client.create_registered_model(self.name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        source = f"{self.client.get_run(run.id).info.artifact_uri}/model"
        tags = {**tags, "trained_until": str(float(trained_until)), "trained_rows": str(trained_rows)}
        return str(self.client.create_model_version(self.name, source, run.id, tags).version)

    def versions(self, most: int = 10_000) -> list[str]:
        """The version numbers, newest first."""
        found = self.client.search_model_versions(f"name = '{self.name}'", most, ["version_number DESC"])
        return [str(each.version) for each in found]

    def tags(self, version: str | None = None) -> dict[str, str]:
        """The tags of a version, by default the latest. Empty if nothing is registered."""
        version = version or next(iter(self.versions(1)), None)
        return dict(self.client.get_model_version(self.name, version).tags) if version else {}

    def needed(self) -> set[str]:
        """The versions to keep: the latest, any with an alias, and the one that a rollback would take."""
        found, current = self._registered(), self.current()
        needed = {*self.versions(1), *map(str, found.aliases.values() if found else ())}
        return needed if current == PRIORS else {*needed, self.tags(current).get("replaced", current)}

    def priors_were_chosen(self) -> bool:
        """Whether a trial or a rollback is the reason that there is no champion."""
        return self.tags().get("winner") == PRIORS or self.rolled_back_at() is not None

    def rolled_back_at(self) -> Instant | None:
        found = self._registered()
        return float(found.tags[ROLLED_BACK]) if found and ROLLED_BACK in found.tags else None

    def promote(self, version: str) -> None:
        self._set_champion(version)
        if self.rolled_back_at() is not None:
            self.client.delete_registered_model_tag(self.name, ROLLED_BACK)

    def roll_back(self, version: str) -> None:
        self.client.set_registered_model_tag(self.name, ROLLED_BACK, self.tags()["trained_until"])
        if version == PRIORS:
            self.client.delete_registered_model_alias(self.name, CHAMPION)
        else:
            self._set_champion(version)

    def _set_champion(self, version: str) -> None:
        # A returning champion keeps its first predecessor, so that each rollback goes further back.
        if "replaced" not in self.tags(version):
            self.client.set_model_version_tag(self.name, version, "replaced", self.current())
        self.client.set_registered_model_alias(self.name, CHAMPION, version)

    def _registered(self) -> RegisteredModel | None:
        try:
            return self.client.get_registered_model(self.name)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise


def end_killed_runs(settings: Settings) -> None:
    """Mark the runs of flows that died as KILLED. A retrain that lives holds the registry's lock."""
    with open_mlflow(settings) as client:
        mark_killed(client, settings.names.experiment("replan"), time.time() - LONGEST_LOGGING)
        with suppress(TimeoutError), registry_lock(settings, wait=False):
            mark_killed(client, settings.names.experiment("retrain"))


def package(run: MlflowRun, forecaster: str, save: Callable[[Path], None], config: Mapping[str, Any]) -> None:
    """Put a model among the run's artifacts, in the form that `mlflow.pyfunc.load_model` reads."""
    # To infer the requirements, MLflow takes many seconds, and warns if pip is missing.
    packages = {"pip": [f"gpuplan=={installed_version('gpuplan')}"]}
    dependencies = [f"python={platform.python_version()}", "pip", packages]
    with TemporaryDirectory() as scratch:
        files = Path(scratch, "files")
        save(files)
        mlflow.pyfunc.save_model(
            path=str(run.folder / "model"),
            python_model=str(MODEL_SCRIPT),
            artifacts={"files": str(files)},
            model_config={"forecaster": forecaster, **config},
            signature=SIGNATURES[forecaster],
            input_example=input_example(forecaster, config),
            conda_env={"channels": ["conda-forge"], "dependencies": dependencies},
        )


def prune_retrains(settings: Settings, now: Instant) -> int:
    """Delete the old retrain runs with their model versions, and return how many.

    A run stays if one of its versions is needed, or was registered by someone else.
    """
    with open_mlflow(settings) as client, registry_lock(settings):
        deleted = 0
        for run in list(experiment_runs(client, settings.names.experiment("retrain"))):
            if run.start_time / 1000 >= now - RETRAINS_KEPT:
                continue
            versions = client.search_model_versions(f"run_id = '{run.run_id}'")
            # A retrain's run is named after its model.
            registry = Registry(client, run.run_name)
            if any(v.name != registry.name or str(v.version) in registry.needed() for v in versions):
                continue
            for version in versions:
                client.delete_model_version(version.name, version.version)
            purge_run(settings, client, run)
            deleted += 1
    return deleted
