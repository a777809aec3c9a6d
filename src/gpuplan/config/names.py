"""An installation's name, and the names that it gives to what it keeps in Prefect and MLflow."""

import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator

FLOWS = ("replan", "retrain")
LONGEST_NAME = 40
# On a shared server, this keeps pruning away from another team's `staging-retrain`.
PREFIX = "gpuplan"
TAG_PREFIX = f"installation:{PREFIX}"


def _fit_for_both_servers(name: str) -> str:
    if len(name) > LONGEST_NAME or not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name):
        raise ValueError(
            f"takes up to {LONGEST_NAME} lower-case letters, digits and hyphens; write it like eu-staging"
        )
    return name


InstallationName = Annotated[str, AfterValidator(_fit_for_both_servers)]


@dataclass(frozen=True, slots=True)
class Names:
    """What one installation's deployments, experiments and registered models are called."""

    installation: str | None = None

    @property
    def deployment(self) -> str:
        """The name of each flow's deployment, when `gpuplan up` makes it."""
        return PREFIX + self._suffix

    @property
    def tag(self) -> str:
        """The Prefect tag of the installation's deployments and flow runs, whoever made them."""
        return TAG_PREFIX + self._suffix

    def experiment(self, flow: str) -> str:
        """The MLflow experiment of `replan` or `retrain`."""
        return f"{PREFIX}{self._suffix}-{flow}"

    def model(self, forecaster: str, origin: str) -> str:
        """A model's registered name. One of synthetic data has its own, so it is never taken for real."""
        return f"{PREFIX}{self._suffix}-{forecaster}" + ("" if origin == "real" else "-synthetic")

    @property
    def _suffix(self) -> str:
        return f"-{self.installation}" if self.installation else ""
