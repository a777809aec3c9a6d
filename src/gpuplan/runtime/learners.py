"""Each forecaster bound to the history that it learns from, so that retraining can treat both alike."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.domain.units import Instant
from gpuplan.forecasting import demand, run_time
from gpuplan.history.jobs import start_instants, to_instants
from gpuplan.runtime import wording
from gpuplan.runtime.installation import Installation
from gpuplan.runtime.models import demand_origin, job_origin, model_name
from gpuplan.runtime.readings import Reading, demand_reading, run_time_reading
from gpuplan.runtime.wording import Wording
from gpuplan.storage.history import History, Origin


class Trained(Protocol):
    def save(self, folder: Path) -> None: ...

    def parameters(self) -> Mapping[str, object]: ...

    def importance(self) -> Mapping[str, float]: ...


TrainedT = TypeVar("TrainedT", bound=Trained)


@dataclass(frozen=True, slots=True, eq=False)
class Learner(Generic[TrainedT]):
    """`times` date the rows of `table`, and `known_at` is when all of it was known.

    Both come from the history, not the clock: an export may be years old. `error` names the metric that
    `naive` names for each naive forecast, and `groups` are the backtest's columns to break it down by.
    """

    forecaster: str
    origin: Origin
    table: pd.DataFrame
    times: "pd.Series[float]"
    known_at: Instant
    train: Callable[[Instant], TrainedT]
    backtest: Callable[[TrainedT | None, Instant, Instant], pd.DataFrame]
    load: Callable[[Path], TrainedT]
    metrics: Callable[[pd.DataFrame], dict[str, float]]
    calibration: Callable[[pd.DataFrame], pd.DataFrame]
    reading: Callable[[pd.DataFrame], Reading]
    wording: Wording
    error: str
    naive: Mapping[str, str]
    groups: tuple[str, ...]
    config: Mapping[str, object]

    @property
    def name(self) -> str:
        return model_name(self.forecaster, self.origin)

    def fingerprint(self) -> str:
        rows = pd.util.hash_pandas_object(self.table.sort_index(axis="columns"), index=False)
        return hashlib.sha256(rows.to_numpy().tobytes()).hexdigest()[:16]


def read_learners(installation: Installation) -> list[Learner[Any]]:
    installation.observe()
    learners: list[Learner[Any]] = [read_run_time_learner(installation)]
    if installation.settings.services:
        learners.append(read_demand_learner(installation))
    return learners


def read_run_time_learner(
    installation: Installation, since: Instant | None = None
) -> Learner[run_time.RunTimeModel]:
    origin = job_origin(installation)
    if origin == installation.origin:
        return run_time_learner(installation.jobs(installation.observe(), since), origin)
    return run_time_learner(History(installation.engine, origin).jobs(since), origin)


def read_demand_learner(
    installation: Installation, since: Instant | None = None
) -> Learner[demand.DemandModel]:
    origin = demand_origin(installation)
    history = History(installation.engine, origin, installation.settings.services)
    return demand_learner(history.demand(since), origin, installation.settings)


def run_time_learner(jobs: pd.DataFrame, origin: Origin) -> Learner[run_time.RunTimeModel]:
    submitted = to_instants(jobs["submitted"])
    return Learner(
        forecaster="run-time",
        origin=origin,
        table=jobs,
        times=submitted,
        known_at=(start_instants(jobs) + jobs["run_seconds"]).fillna(submitted).max(),
        train=lambda now: run_time.train(jobs, now),
        backtest=lambda model, start, end: run_time.backtest(model, jobs, start, end),
        load=run_time.RunTimeModel.load,
        metrics=run_time.metrics,
        calibration=run_time.calibration,
        reading=run_time_reading,
        wording=wording.RUN_TIME,
        error="log_error",
        naive={
            "last three jobs": "log_error_of_last_three",
            "median of all": "log_error_of_history_median",
        },
        groups=("team", "kind"),
        config={},
    )


def demand_learner(samples: pd.DataFrame, origin: Origin, settings: Settings) -> Learner[demand.DemandModel]:
    services, step = settings.services, settings.step_seconds
    samples = samples[samples["service"].isin([service.name for service in services])]
    times = to_instants(samples["time"])
    return Learner(
        forecaster="demand",
        origin=origin,
        table=samples,
        times=times,
        known_at=times.max() + step,
        train=lambda now: demand.train(samples, services, now, step),
        backtest=lambda model, start, end: demand.backtest(model, samples, services, start, end, step),
        load=demand.DemandModel.load,
        metrics=demand.metrics,
        calibration=demand.calibration,
        reading=demand_reading,
        wording=wording.DEMAND,
        error="weighted_error",
        naive={"last week": "weighted_error_of_last_week"},
        groups=("service",),
        config={"step_seconds": step, "services": [service.model_dump(mode="json") for service in services]},
    )
