"""Moving a forecaster's champion alias back, by an operator's decision."""

from collections.abc import Callable
from pathlib import Path

from gpuplan.domain.errors import InputError
from gpuplan.forecasting.demand import DemandModel
from gpuplan.forecasting.run_time import RunTimeModel
from gpuplan.runtime.installation import Installation
from gpuplan.runtime.models import demand_origin, job_origin, model_name
from gpuplan.storage.registry import PRIORS, BrokenModelError, Registry, registry_lock
from gpuplan.storage.tracking import open_mlflow


def roll_back(installation: Installation, forecaster: str, to: str | None = None) -> str:
    """Go to a version, to the priors, or by default to what the champion replaced. Returns what was done."""
    load: Callable[[Path], object]
    if forecaster == "run-time":
        origin, load = job_origin(installation), RunTimeModel.load
    else:
        origin, load = demand_origin(installation), DemandModel.load
    state_dir, name = installation.settings.state_dir, model_name(forecaster, origin)
    with open_mlflow(installation.settings) as client, registry_lock(state_dir):
        registry = Registry(client, name)
        current = registry.current()
        target = _previous(registry, current) if to is None else to
        if target == current:
            return f"{name} already uses {_label(current)}. Nothing was changed."
        if target != PRIORS:
            _require_working(registry, target, load)
        registry.roll_back(target)
    return (
        f"{name} went from {_label(current)} to {_label(target)}, starting with the next replan.\n"
        "A retrain changes that only if its candidate wins on history newer than the last retrain.\n"
        f"To undo it:  gpuplan rollback {forecaster} --to {current}"
    )


def _previous(registry: Registry, current: str) -> str:
    if current == PRIORS:
        raise InputError(f"{registry.name} has no champion to roll back: the priors already forecast.")
    if previous := registry.tags(current).get("replaced"):
        return previous
    raise InputError(
        f"{registry.name} version {current} was made champion outside gpuplan, so what it replaced is "
        f"unknown. {_choices(registry)}"
    )


def _require_working(registry: Registry, version: str, load: Callable[[Path], object]) -> None:
    if version not in registry.versions():
        raise InputError(f"{registry.name} has no version {version!r}. {_choices(registry)}")
    try:
        registry.load(version, load)
    except BrokenModelError as error:
        raise InputError(f"{error} Nothing was changed. {_choices(registry)}") from error


def _choices(registry: Registry) -> str:
    return f"Give --to one of: {', '.join([*registry.versions()[:10], PRIORS])}."


def _label(version: str) -> str:
    return "the priors" if version == PRIORS else f"version {version}"
