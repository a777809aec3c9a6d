"""The champions, which are the models that planning uses: loading them, and forecasting with them."""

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
from gpuplan.model.forecasts import DemandForecast, Forecasts
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import Instant
from gpuplan.storage.history import History, Origin
from gpuplan.training.registry import ModelT, Registry
from gpuplan.training.tracking import open_mlflow

LOADERS: dict[str, Callable[[Path], object]] = {"run-time": RunTimeModel.load, "demand": DemandModel.load}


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
            if champion := registry.champion(LOADERS[forecaster]):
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
