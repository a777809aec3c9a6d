"""The champions, which are the models that planning uses: their loading, forecasts and rollback."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic

from gpuplan.config.services import ServiceSettings
from gpuplan.forecast import demand
from gpuplan.forecast.demand.model import DemandModel
from gpuplan.forecast.refresh import LOOKBACK, CurrentArrivals, RefreshSchedule, RunTimeCurves
from gpuplan.forecast.run_time.model import RunTimeModel
from gpuplan.ingest.jobs import ended_attempts
from gpuplan.installation import Installation
from gpuplan.model.errors import InputError
from gpuplan.model.forecasts import DemandForecast, Forecasts
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import Instant
from gpuplan.storage.audit import add_audit_records, operator_record
from gpuplan.storage.database import registry_lock, writing
from gpuplan.storage.history import History, Origin
from gpuplan.training.registry import PRIORS, BrokenModelError, ModelT, Registry
from gpuplan.training.tracking import open_mlflow

_LOADERS: dict[str, Callable[[Path], object]] = {"run-time": RunTimeModel.load, "demand": DemandModel.load}


@dataclass(frozen=True, slots=True)
class ChosenModel(Generic[ModelT]):
    """The model that one forecaster uses: a champion, or None for the priors.

    `warning` says why the priors stand in, unless they won their trial. `failed` means that loading went
    wrong.
    """

    model: ModelT | None = None
    label: str = "priors"
    warning: str | None = None
    version: str | None = None
    failed: bool = False


@dataclass(slots=True)
class _Cache:
    """What is kept between forecasts. Reading the history is slow, so it is done once in each step."""

    schedule: RefreshSchedule
    curves: RunTimeCurves
    arrivals: CurrentArrivals = field(default_factory=CurrentArrivals)
    step_start: Instant | None = None
    services: tuple[ServiceSettings, ...] = ()
    demand: dict[str, DemandForecast] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Models:
    """The model in use for each forecaster, with a cache of the forecasts for the current step."""

    run_time: ChosenModel[RunTimeModel] = field(default_factory=ChosenModel)
    demand: ChosenModel[DemandModel] = field(default_factory=ChosenModel)
    _caches: dict[Origin, _Cache] = field(default_factory=dict, compare=False, repr=False)

    @property
    def warnings(self) -> list[str]:
        return [warning for warning in (self.run_time.warning, self.demand.warning) if warning]

    def without_cache(self) -> "Models":
        return Models(self.run_time, self.demand)

    @property
    def failures(self) -> list[str]:
        return [choice.warning for choice in (self.run_time, self.demand) if choice.failed and choice.warning]

    def updated_with(self, loaded: "Models") -> "Models":
        """The models that were just loaded. Where loading failed, the champion in hand is kept."""
        run_time = self.run_time if loaded.run_time.failed and self.run_time.model else loaded.run_time
        demand = self.demand if loaded.demand.failed and self.demand.model else loaded.demand
        is_same = (run_time.label, demand.label) == (self.run_time.label, self.demand.label)
        return Models(run_time, demand, self._caches if is_same else {})

    def forecast(self, installation: Installation, snapshot: Snapshot) -> Forecasts:
        """Forecast each job's run time and each service's demand. The priors do it if a champion fails."""
        if self.run_time.model is None and self.demand.model is None:
            return self._forecast(installation, snapshot)
        try:
            return self._forecast(installation, snapshot)
        except Exception as error:  # A model may load and still fail. Planning goes on.
            warning = f"A champion failed to forecast ({error}), so the priors did. Run `gpuplan rollback`."
            return replace(Models().forecast(installation, snapshot), warnings=(warning,))

    def _forecast(self, installation: Installation, snapshot: Snapshot) -> Forecasts:
        settings, now, history = installation.settings, snapshot.time, installation.history
        # It is put back only at the end, since a forecast that fails may leave it half changed.
        if not (cache := self._caches.pop(installation.origin, None)):
            schedule = RefreshSchedule(settings, _first_forecast(installation, now))
            cache = _Cache(schedule, RunTimeCurves(schedule))
        cache.curves.forget_edited(snapshot)
        jobs = functools.cache(lambda: installation.jobs(snapshot, now - LOOKBACK))
        step_start = settings.step_start(now)
        # An operator may announce an event in the middle of a step.
        if (step_start, settings.services) != (cache.step_start, cache.services):
            samples, as_of = history.demand(now - LOOKBACK), cache.schedule.demand_as_of(now)
            cache.demand = {
                service.name: demand.forecast(
                    self.demand.model, samples, service, as_of, settings.step_seconds
                )
                for service in settings.services
            }
            cache.services = settings.services
        if step_start != cache.step_start:
            cache.curves.read(self.run_time.model, jobs(), now)
            cache.step_start = step_start
        elif cache.curves.new_jobs(snapshot):
            cache.curves.add_ended(ended_attempts(history.ended_jobs(now - LOOKBACK, step_start)))
            for attempt in (running for running in snapshot.running if not running.terminating):
                cache.curves.forecaster.started(attempt)
        forecasts = Forecasts(cache.curves.of(snapshot), cache.demand, arrivals=cache.arrivals.at(now, jobs))
        self._caches[installation.origin] = cache
        return forecasts


def _first_forecast(installation: Installation, now: Instant) -> Instant:
    """When this cluster was first forecast. It is stored, so that all processes follow one schedule."""
    key = f"forecast {installation.origin}"
    if (stored := installation.journal.get(key)) and stored["since"] <= now:
        return float(stored["since"])
    installation.journal.put(key, {"since": now})
    return now


def load_models(installation: Installation) -> Models:
    """Load each champion from MLflow. A failure leaves the priors in its place, with a warning."""
    run_time = _load_champion(installation, "run-time")
    if not installation.settings.services:
        return Models(run_time)
    return Models(run_time, _load_champion(installation, "demand"))


def _load_champion(installation: Installation, forecaster: str) -> ChosenModel[Any]:
    name = model_name(installation, forecaster)
    try:
        with open_mlflow(installation.settings) as client:
            registry = Registry(client, name)
            if champion := registry.champion(_LOADERS[forecaster]):
                return ChosenModel(champion.model, f"{name}/{champion.version}", version=champion.version)
            if registry.priors_were_chosen():
                return ChosenModel()
    except Exception as error:  # Whatever is wrong with MLflow or a model, planning goes on.
        return ChosenModel(warning=f"The priors forecast in place of {name}. {error}", failed=True)
    return ChosenModel(warning=f"{name} has no champion yet, so the priors forecast. See `gpuplan retrain`.")


def model_name(installation: Installation, forecaster: str) -> str:
    """The registered model that the installation uses for a forecaster."""
    return installation.settings.names.model(forecaster, origin_of(installation, forecaster))


def origin_of(installation: Installation, forecaster: str) -> Origin:
    """The history that it learns from: the real one if there is any, or else the simulated cluster's."""
    real = History(installation.engine, "real", installation.settings.services)
    has_real = real.has_jobs() if forecaster == "run-time" else real.has_demand()
    return "real" if has_real else installation.origin


def roll_back(installation: Installation, forecaster: str, to: str | None = None) -> str:
    """Make a version the champion, or go back to the priors, and return a message that says what was done.

    By default, the champion gives way to what it replaced.
    """
    settings, name = installation.settings, model_name(installation, forecaster)
    with open_mlflow(settings) as client, registry_lock(settings):
        registry = Registry(client, name)
        current = registry.current()
        target = _previous(registry, current) if to is None else to
        if target == current:
            return f"{name} already uses {_label(current)}. Nothing was changed."
        if target != PRIORS:
            _require_working(registry, target, _LOADERS[forecaster])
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
