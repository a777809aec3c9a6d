"""Putting an earlier version of a model, or the priors, back in use."""

from collections.abc import Callable
from pathlib import Path

from gpuplan.installation import Installation
from gpuplan.model.errors import InputError
from gpuplan.storage.audit import add_audit_records, operator_record
from gpuplan.storage.database import registry_lock, writing
from gpuplan.training.champions import LOADERS, model_name
from gpuplan.training.registry import PRIORS, BrokenModelError, Registry
from gpuplan.training.tracking import open_mlflow


def roll_back(installation: Installation, forecaster: str, to: str | None = None) -> str:
    """Make a version the champion, or go back to the priors, and return a message that says what was done.

    By default, the champion gives way to what it replaced, so each rollback goes one champion further back.
    A version that does not load is refused. A retrain that is under way is waited for.
    """
    settings, name = installation.settings, model_name(installation, forecaster)
    with open_mlflow(settings) as client, registry_lock(settings):
        registry = Registry(client, name)
        current = registry.current()
        target = _previous(registry, current) if to is None else to
        if target == current:
            return f"{name} already uses {_label(current)}. Nothing was changed."
        if target != PRIORS:
            _require_working(registry, target, LOADERS[forecaster])
        registry.roll_back(target)
    change = f"{name} went from {_label(current)} to {_label(target)}"
    record = operator_record(installation.clock(), "rollback", name, f"{change}.")
    with writing(installation.engine) as connection:
        add_audit_records(connection, [record])
    return (
        f"{change}, starting with the next replan.\n"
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
