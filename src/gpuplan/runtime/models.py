"""The champions that planning uses, and their forecasts for a snapshot."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Generic

from gpuplan.config.settings import Settings
from gpuplan.domain.forecasts import DemandForecast, Forecasts
from gpuplan.domain.snapshot import Snapshot
from gpuplan.domain.survival import SurvivalCurve
from gpuplan.domain.units import WEEK, Instant
from gpuplan.forecasting import demand
from gpuplan.forecasting.demand import DemandModel
from gpuplan.forecasting.run_time import RunTimeForecaster, RunTimeModel
from gpuplan.runtime.installation import Installation
from gpuplan.storage.history import History, Origin
from gpuplan.storage.registry import ModelT, Registry
from gpuplan.storage.tracking import open_mlflow

# How much of the cluster's own past a forecast is shown.
CONTEXT = 12 * WEEK


@dataclass(frozen=True, slots=True)
class Choice(Generic[ModelT]):
    """A champion and its name and version, or None for the priors. They need no warning if they won."""

    model: ModelT | None = None
    label: str = "priors"
    warning: str | None = None
    version: str | None = None
    failed: bool = False


@dataclass(frozen=True, slots=True)
class _StepForecasts:
    """Reading the history is slow, so it is done once in a step, and later arrivals are added."""

    forecaster: RunTimeForecaster
    curves: dict[str, SurvivalCurve]
    demand: dict[str, DemandForecast]


@dataclass(frozen=True, slots=True)
class Models:
    run_time: Choice[RunTimeModel] = field(default_factory=Choice)
    demand: Choice[DemandModel] = field(default_factory=Choice)
    _steps: dict[Instant, _StepForecasts] = field(default_factory=dict, compare=False, repr=False)

    @property
    def warnings(self) -> list[str]:
        return [warning for warning in (self.run_time.warning, self.demand.warning) if warning]

    def afresh(self) -> "Models":
        return Models(self.run_time, self.demand)

    @property
    def failures(self) -> list[str]:
        return [choice.warning for choice in (self.run_time, self.demand) if choice.failed and choice.warning]

    def or_better(self, loaded: "Models") -> "Models":
        """What was just loaded, but a champion in hand outlasts a failure to load it again."""
        run_time = self.run_time if loaded.run_time.failed and self.run_time.model else loaded.run_time
        demand = self.demand if loaded.demand.failed and self.demand.model else loaded.demand
        is_same = (run_time.label, demand.label) == (self.run_time.label, self.demand.label)
        return Models(run_time, demand, self._steps if is_same else {})

    def forecast(self, installation: Installation, snapshot: Snapshot) -> Forecasts:
        if self.run_time.model is None and self.demand.model is None:
            return self._forecast(installation, snapshot)
        try:
            return self._forecast(installation, snapshot)
        except Exception as error:  # A model may load and still fail. Planning goes on.
            warning = f"A champion failed to forecast ({error}), so the priors did. Run `gpuplan rollback`."
            return replace(Models().forecast(installation, snapshot), warnings=(warning,))

    def _forecast(self, installation: Installation, snapshot: Snapshot) -> Forecasts:
        step_start = installation.settings.step_start(snapshot.time)
        if is_new_step := step_start not in self._steps:
            self._steps.clear()
            self._steps[step_start] = self._read_history(installation, snapshot)
        known = self._steps[step_start]
        jobs = [*snapshot.waiting, *(attempt.job for attempt in snapshot.running)]
        new = [job for job in jobs if job.id not in known.curves]
        for job in () if is_new_step else new:
            known.forecaster.submitted(job)
        known.curves.update(
            zip((job.id for job in new), known.forecaster.forecast(new, snapshot.time), strict=True)
        )
        return Forecasts(known.curves, known.demand)

    def _read_history(self, installation: Installation, snapshot: Snapshot) -> _StepForecasts:
        settings, now = installation.settings, snapshot.time
        samples = installation.history.demand(now - CONTEXT)
        return _StepForecasts(
            RunTimeForecaster(self.run_time.model, installation.jobs(snapshot, now - CONTEXT), now),
            {},
            {
                service.name: demand.forecast(self.demand.model, samples, service, now, settings.step_seconds)
                for service in settings.services
            },
        )


def model_name(forecaster: str, origin: Origin) -> str:
    """A model of synthetic data has a name of its own, so it can never be taken for a real champion."""
    return f"gpuplan-{forecaster}" if origin == "real" else f"gpuplan-{forecaster}-synthetic"


def job_origin(installation: Installation) -> Origin:
    """Models learn from real history if there is any, and only otherwise from the simulated cluster's."""
    return "real" if History(installation.engine, "real").has_jobs() else installation.origin


def demand_origin(installation: Installation) -> Origin:
    real = History(installation.engine, "real", installation.settings.services)
    return "real" if real.has_demand() else installation.origin


def load_models(installation: Installation) -> Models:
    settings = installation.settings
    run_time = _choose(settings, model_name("run-time", job_origin(installation)), RunTimeModel.load)
    if not settings.services:
        return Models(run_time)
    name = model_name("demand", demand_origin(installation))
    return Models(run_time, _choose(settings, name, DemandModel.load))


def _choose(settings: Settings, name: str, load: Callable[[Path], ModelT]) -> Choice[ModelT]:
    try:
        with open_mlflow(settings) as client:
            registry = Registry(client, name)
            if champion := registry.champion(load):
                return Choice(champion.model, f"{name}/{champion.version}", version=champion.version)
            if registry.priors_were_chosen():
                return Choice()
    except Exception as error:  # Whatever is wrong with MLflow or a model, planning goes on.
        return Choice(warning=f"The priors forecast in place of {name}. {error}", failed=True)
    return Choice(warning=f"{name} has no champion yet, so the priors forecast. See `gpuplan retrain`.")
