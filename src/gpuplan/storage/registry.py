"""Registered models. Each version is the forecaster's own files in an MLflow wrapper, and never a pickle."""

import platform
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import version as installed_version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Generic, TypeVar

import mlflow.pyfunc
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema

from gpuplan.domain.errors import GpuplanError
from gpuplan.domain.units import Instant
from gpuplan.forecasting.demand.backtesting import QUANTILE_COLUMNS
from gpuplan.storage.tracking import Run

CHAMPION = "champion"
WRAPPER = Path(__file__).with_name("wrapper.py")
# What MLflow answers for a missing alias, and for a missing model.
ABSENT = ("INVALID_PARAMETER_VALUE", "RESOURCE_DOES_NOT_EXIST")
# Inputs have no signature: any column may describe a job, and MLflow would drop those that it did not know.
OUTPUTS = {
    "run-time": [ColSpec("string", "id"), ColSpec("double", "p50_seconds"), ColSpec("double", "p90_seconds")],
    "demand": [
        ColSpec("datetime", "time"),
        ColSpec("string", "service"),
        *(ColSpec("double", column) for column in QUANTILE_COLUMNS.values()),
    ],
}

ModelT = TypeVar("ModelT")


class BrokenModelError(GpuplanError):
    """The champion is registered, but its files are missing, damaged or in a format that is not read."""


@dataclass(frozen=True, slots=True)
class Champion(Generic[ModelT]):
    version: str
    trained_until: Instant
    trained_rows: int
    model: ModelT


@dataclass(frozen=True, slots=True)
class Registry:
    """The versions of the one model called `name`."""

    client: MlflowClient
    name: str

    def champion(self, load: Callable[[Path], ModelT]) -> Champion[ModelT] | None:
        try:
            found = self.client.get_model_version_by_alias(self.name, CHAMPION)
        except MlflowException as error:
            if error.error_code in ABSENT:
                return None
            raise
        try:
            with TemporaryDirectory() as scratch:
                files = self.client.download_artifacts(str(found.run_id), "model/artifacts/files", scratch)
                until, rows = float(found.tags["trained_until"]), int(found.tags["trained_rows"])
                return Champion(str(found.version), until, rows, load(Path(files)))
        except (GpuplanError, MlflowException, OSError, KeyError, ValueError) as error:
            reason = str(error).replace(scratch, "its artifacts").rstrip(".")
            raise BrokenModelError(
                f"{self.name} version {found.version} cannot be loaded ({reason})."
            ) from error

    def register(self, run: Run, trained_until: Instant, trained_rows: int, tags: Mapping[str, str]) -> str:
        """Register the model that `package` put in a run that has since finished, and return its version."""
        try:
            self.client.create_registered_model(self.name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        source = f"{self.client.get_run(run.id).info.artifact_uri}/model"
        tags = {**tags, "trained_until": str(float(trained_until)), "trained_rows": str(trained_rows)}
        return str(self.client.create_model_version(self.name, source, run.id, tags).version)

    def last_winner(self) -> str | None:
        """Who won the latest version's trial."""
        latest = self.client.search_model_versions(f"name = '{self.name}'", 1, ["version_number DESC"])
        return latest[0].tags.get("winner") if latest else None

    def promote(self, version: str) -> None:
        self.client.set_registered_model_alias(self.name, CHAMPION, version)


def package(run: Run, forecaster: str, save: Callable[[Path], None], config: Mapping[str, object]) -> None:
    """Put a model among the run's artifacts, in the form that `mlflow.pyfunc.load_model` reads."""
    with TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*An input example was not provided")
        files = Path(scratch, "files")
        save(files)
        mlflow.pyfunc.save_model(
            path=str(run.folder / "model"),
            python_model=str(WRAPPER),
            artifacts={"files": str(files)},
            model_config={"forecaster": forecaster, **config},
            signature=ModelSignature(outputs=Schema(list(OUTPUTS[forecaster]))),
            conda_env=_environment(),
        )


def _environment() -> dict[str, object]:
    """Left to infer this, MLflow takes many seconds, and warns where pip is not installed, as under uv."""
    packages = {"pip": [f"gpuplan=={installed_version('gpuplan')}"]}
    return {
        "channels": ["conda-forge"],
        "dependencies": [f"python={platform.python_version()}", "pip", packages],
    }
