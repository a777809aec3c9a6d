"""Learners: each forecaster with its history, behind one interface that retraining and drift checks use."""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import pandas as pd
from scipy.stats import CensoredData, ecdf

from gpuplan.config.settings import Settings
from gpuplan.forecast import demand, run_time
from gpuplan.forecast.priors.gpus import GpuTypes
from gpuplan.ingest.jobs import start_instants, to_instants
from gpuplan.installation import Installation
from gpuplan.model.units import Instant
from gpuplan.storage.directives import read_directives, with_events
from gpuplan.storage.history import History, Origin
from gpuplan.training.champions import origin_of

# Misses in the logarithm of the run time: from none to a factor of 400.
_MISSES = np.linspace(0, 6, 601)


class Trained(Protocol):
    """What retraining needs of a trained model."""

    def save(self, folder: Path) -> None: ...

    def parameters(self) -> Mapping[str, object]: ...

    def importance(self) -> Mapping[str, float]: ...


TrainedT = TypeVar("TrainedT", bound=Trained)


@dataclass(frozen=True, slots=True)
class BacktestScore:
    """How well a backtest went, in figures that can be compared between a long window and a short one.

    `evidence` counts the outcomes that are roughly independent, which are far fewer than the rows.
    """

    error: float
    p90_coverage: float
    evidence: int


NO_SCORE = BacktestScore(math.nan, math.nan, 0)


@dataclass(frozen=True, slots=True)
class ScoreFormat:
    """How a forecaster's scores are put into words for an operator.

    `rows` names what it forecasts, and `miss` describes an error. `margin` compares the candidate's loss with
    a baseline's, in a phrase that "than the ..." can follow.
    """

    rows: str
    miss: Callable[[float], str]
    margin: Callable[[float, float], str]


@dataclass(frozen=True, slots=True, eq=False)
class Learner(Generic[TrainedT]):
    """A forecaster, the history that it learns from, and the functions that train and score it.

    `times` date the rows of `table`, and `known_at` is when all of it was known. Both come from the history,
    not the clock, since an export may be years old. `error` names the main metric, and `naive` names the same
    metric for each naive forecast. `groups` are the backtest's columns to break it down by.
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
    score: Callable[[pd.DataFrame], BacktestScore]
    score_format: ScoreFormat
    error: str
    naive: Mapping[str, str]
    groups: tuple[str, ...]
    config: Mapping[str, object]

    def fingerprint(self) -> str:
        """A hash of the training data."""
        rows = pd.util.hash_pandas_object(self.table.sort_index(axis="columns"), index=False)
        return hashlib.sha256(rows.to_numpy().tobytes()).hexdigest()[:16]


def forecasters(settings: Settings) -> list[str]:
    return ["run-time", "demand"] if settings.services else ["run-time"]


def read_learners(installation: Installation) -> list[Learner[Any]]:
    """A learner for each forecaster. Real and simulated rows are stored apart, and none learns from both."""
    installation.observe()
    return [read_learner(installation, forecaster) for forecaster in forecasters(installation.settings)]


def read_learner(installation: Installation, forecaster: str, since: Instant | None = None) -> Learner[Any]:
    origin = origin_of(installation, forecaster)
    history = History(installation.engine, origin, installation.settings.services)
    if forecaster == "demand":
        settings = with_events(installation.settings, read_directives(installation.engine))
        return demand_learner(history.demand(since), origin, settings)
    is_observed = origin == installation.origin
    jobs = installation.jobs(installation.observe(), since) if is_observed else history.jobs(since)
    return run_time_learner(jobs, origin, installation.settings.gpu_types)


def run_time_learner(
    jobs: pd.DataFrame, origin: Origin, gpu_types: GpuTypes = ()
) -> Learner[run_time.RunTimeModel]:
    untrained = run_time.RunTimeModel.untrained(gpu_types)
    submitted = to_instants(jobs["submitted"])
    return Learner(
        forecaster="run-time",
        origin=origin,
        table=jobs,
        times=submitted,
        known_at=(start_instants(jobs) + jobs["run_seconds"]).fillna(submitted).max(),
        train=lambda now: run_time.train(jobs, now, gpu_types),
        backtest=lambda model, start, end: run_time.backtest(model or untrained, jobs, start, end),
        load=run_time.RunTimeModel.load,
        metrics=run_time.metrics,
        calibration=run_time.calibration,
        score=run_time_score,
        score_format=RUN_TIME_FORMAT,
        error="log_error",
        naive={"last three jobs": "log_error_of_last_three", "median of all": "log_error_of_history_median"},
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
        score=_demand_score,
        score_format=DEMAND_FORMAT,
        error="weighted_error",
        naive={"last week": "weighted_error_of_last_week"},
        groups=("service",),
        config={"step_seconds": step, "services": [service.model_dump(mode="json") for service in services]},
    )


def run_time_score(backtest: pd.DataFrame) -> BacktestScore:
    """Score a backtest of run times.

    The error is the median log error, by Kaplan-Meier, since in a short window only short jobs have ended.
    """
    ran = backtest.dropna(subset="run_seconds")
    ended = ran[~ran["lower_bound"]]
    if ended.empty:
        return NO_SCORE
    misses = np.log(ran["run_seconds"].clip(lower=1.0) / ran["p50_seconds"])
    below = ecdf(CensoredData.right_censored(misses, ran["lower_bound"])).cdf.evaluate
    error = (below(_MISSES) - below(-_MISSES) < 0.5).mean() * _MISSES[-1]
    # A sweep's jobs miss together, so a team's jobs of one hour count once.
    bursts = ended.groupby(["team", ended["submitted"].dt.floor("h")], dropna=False).ngroups
    return BacktestScore(float(error), run_time.metrics(backtest)["p90_coverage"], bursts)


def _demand_score(backtest: pd.DataFrame) -> BacktestScore:
    if backtest.empty:
        return NO_SCORE
    metrics = demand.metrics(backtest)
    # A surge lasts for hours, and may reach every service.
    periods = backtest["time"].dt.floor("2h").nunique()
    return BacktestScore(metrics["weighted_error"], metrics["p90_coverage"], periods)


def _likelihood_margin(loss: float, baseline: float) -> str:
    change = math.expm1(baseline - loss)
    return f"it gave the actual run times {abs(change):.1%} {'more' if change > 0 else 'less'} probability"


def _pinball_margin(loss: float, baseline: float) -> str:
    if not baseline:
        return "its ranges were no closer to the actual demand"
    change = loss / baseline - 1
    direction = "closer to" if change < 0 else "further from"
    return f"its ranges were {abs(change):.1%} {direction} the actual demand"


RUN_TIME_FORMAT = ScoreFormat("jobs", lambda error: f"a factor of {math.exp(error):.2f}", _likelihood_margin)
DEMAND_FORMAT = ScoreFormat("demand samples", lambda error: f"{error:.1%} of demand", _pinball_margin)
