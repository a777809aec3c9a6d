"""Retraining one forecaster: the trial, the record in MLflow, and the champion's alias."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.domain.units import iso
from gpuplan.reporting.forecast_charts import save_bar_chart, save_calibration_chart
from gpuplan.runtime.learners import Learner, Trained, TrainedT
from gpuplan.runtime.trial import Trial, hold_trial
from gpuplan.storage.registry import BrokenModelError, Champion, Registry, package, registry_lock
from gpuplan.storage.tracking import Run, open_mlflow, start_run

MOST_GROUPS = 30


@dataclass(frozen=True, slots=True)
class Retrained:
    """`version` is None if there was nothing to train on."""

    name: str
    version: str | None
    promoted: bool
    reason: str
    scoreboard: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def verdict(self) -> str:
        if self.version is None:
            return f"{self.name} was not trained: {self.reason}."
        outcome = "is the new champion" if self.promoted else "is registered, but not promoted"
        return f"{self.name} version {self.version} {outcome}: {self.reason}."

    def summary(self) -> str:
        return "\n  ".join([self.verdict(), *self.scoreboard])


def retrain_model(settings: Settings, learner: Learner[TrainedT]) -> Retrained:
    if learner.table.empty:
        return Retrained(learner.name, None, False, f"the {learner.origin} history has nothing for it")
    with open_mlflow(settings) as client, registry_lock(settings.state_dir):
        registry = Registry(client, learner.name)
        champion, warnings = _working_champion(registry, learner)
        fingerprint = learner.fingerprint()
        with start_run(client, "retrain", learner.name) as run:
            trial = hold_trial(learner, champion, registry.rolled_back_at())
            model = learner.train(learner.known_at)
            run.log({"fingerprint": fingerprint, "champion": champion.version if champion else "none"}, {})
            _log_trial(run, learner, trial, model)
            _draw_charts(run, learner, trial, model)
            package(run, learner.forecaster, model.save, learner.config)
        tags = {"fingerprint": fingerprint, "winner": trial.winner or "undecided", "reason": trial.reason}
        tags["readings"] = json.dumps({name: asdict(reading) for name, reading in trial.readings.items()})
        version = registry.register(run, learner.known_at, len(learner.table), tags)
        if trial.promote:
            registry.promote(version)
    warnings += trial.warnings(learner.forecaster)
    return Retrained(
        learner.name, version, trial.promote, trial.reason, _scoreboard(learner, trial), warnings
    )


def _working_champion(
    registry: Registry, learner: Learner[TrainedT]
) -> tuple[Champion[TrainedT] | None, tuple[str, ...]]:
    try:
        return registry.champion(learner.load), ()
    except BrokenModelError as error:
        return None, (f"{error} The candidate was judged against the priors.",)


def _scoreboard(learner: Learner[Any], trial: Trial) -> tuple[str, ...]:
    """A naive forecast has no distribution to plan with, so it is compared but can never be champion."""
    errors = {rival: scores[learner.error] for rival, scores in trial.scores.items()}
    errors |= {naive: trial.scores["candidate"][metric] for naive, metric in learner.naive.items()}
    if math.isnan(errors["candidate"]):
        return ()
    lines = [f"Tried on the {trial.rows:,} {learner.wording.rows} since {iso(round(trial.start))}:"]
    for name, error in errors.items():
        if name in trial.scores:
            note = f"{trial.scores[name]['p90_coverage']:.0%} stayed within its P90"
        else:
            note = "a naive guess" + (
                ", yet closer than the candidate" if error < errors["candidate"] else ""
            )
        if not math.isnan(error):
            lines.append(f"  {name:<16} off by {learner.wording.miss(error)} on average; {note}")
    return tuple(lines)


def _log_trial(run: Run, learner: Learner[Any], trial: Trial, model: Trained) -> None:
    facts = {
        "history": learner.origin,
        "history_rows": len(learner.table),
        "window_start": iso(round(trial.start)),
        "window_end": iso(round(trial.end)),
        "promoted": trial.promote,
    }
    metrics = {
        name if rival == "candidate" else f"{rival}.{name}": value
        for rival, scores in trial.scores.items()
        for name, value in scores.items()
    }
    run.log(facts | {f"model.{name}": value for name, value in model.parameters().items()}, metrics)


def _draw_charts(run: Run, learner: Learner[Any], trial: Trial, model: Trained) -> None:
    subject = f"{learner.forecaster.capitalize()} forecasts, {learner.origin} history"
    calibration = learner.calibration(trial.backtest)
    save_calibration_chart(calibration, subject, run.folder / "calibration.png")
    save_bar_chart(model.importance(), subject, "share of the gain", run.folder / "importance.png")
    for column in learner.groups:
        table = _metrics_by(column, learner, trial.backtest)
        table.reset_index().to_json(run.folder / f"error-by-{column}.json", orient="records", indent=1)
        errors = {str(name): row[learner.error] for name, row in table.iterrows()}
        save_bar_chart(
            errors, subject, learner.error.replace("_", " "), run.folder / f"error-by-{column}.png"
        )


def _metrics_by(column: str, learner: Learner[Any], backtest: pd.DataFrame) -> pd.DataFrame:
    names = backtest[column].fillna("").replace("", "(not stated)")
    largest = names.value_counts().index[:MOST_GROUPS]
    return pd.DataFrame([learner.metrics(backtest[names == name]) for name in largest], index=largest)
