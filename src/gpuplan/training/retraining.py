"""Retraining one forecaster: a trial of the candidate, its record in MLflow, and its promotion if it wins."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.model.units import WEEK, Instant, iso
from gpuplan.storage.database import registry_lock
from gpuplan.training.charts import save_charts
from gpuplan.training.learners import BacktestScore, Learner, Trained, TrainedT
from gpuplan.training.registry import BrokenModelError, Champion, Registry, package
from gpuplan.training.tracking import MlflowRun, RunKey, mark_killed, open_mlflow, start_run

# A trial's window is this share of the history, up to the longest.
LONGEST_WINDOW = WEEK
WINDOW_SHARE = 0.25
FEWEST_ROWS = 20
# A champion is outgrown once the period that it learned from holds this many times the rows that it saw.
OUTGROWN = 1.1


@dataclass(frozen=True, slots=True)
class Retrained:
    """The outcome of retraining one forecaster. `version` is None if there was nothing to train on.

    `run` is its record in MLflow, and `page` is the address at which MLflow shows that run.
    """

    name: str
    version: str | None
    promoted: bool
    reason: str
    scoreboard: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    run: RunKey | None = None
    page: str | None = None

    def verdict(self) -> str:
        if self.version is None:
            return f"{self.name} was not trained: {self.reason}."
        outcome = "is the new champion" if self.promoted else "is registered, but not promoted"
        return f"{self.name} version {self.version} {outcome}: {self.reason}."

    def summary(self) -> str:
        where = [f"Its run in MLflow: {self.page}"] if self.page else []
        return "\n  ".join([self.verdict(), *self.scoreboard, *where])


@dataclass(frozen=True, slots=True, eq=False)
class ModelTrial:
    """The backtests of a candidate, the priors and, if it could be judged, the champion, on one window.

    `scores` holds each one's metrics, and `summaries` the figures that later drift checks compare with.
    `winner` is None if the trial could not decide.
    """

    start: Instant
    end: Instant
    rows: int
    backtest: pd.DataFrame
    scores: dict[str, dict[str, float]]
    summaries: dict[str, BacktestScore]
    winner: str | None
    reason: str

    @property
    def promote(self) -> bool:
        return self.winner == "candidate"

    def warnings(self, forecaster: str) -> tuple[str, ...]:
        """Warn of a champion that is worse than the priors. It stays in use until it is rolled back."""
        if self.winner is None or self.promote or "champion" not in self.scores:
            return ()
        if self.scores["priors"]["loss"] < self.scores["champion"]["loss"]:
            return (
                f"The priors beat the {forecaster} champion, which stays in use. "
                f"To use them, run `gpuplan rollback {forecaster} --to priors`.",
            )
        return ()


def retrain_model(settings: Settings, learner: Learner[TrainedT]) -> Retrained:
    """Train and register a new version, and make it the champion if it wins its trial."""
    name = settings.names.model(learner.forecaster, learner.origin)
    experiment = settings.names.experiment("retrain")
    if learner.table.empty:
        return Retrained(name, None, False, f"the {learner.origin} history has nothing for it")
    with open_mlflow(settings) as client, registry_lock(settings):
        mark_killed(client, experiment)
        registry = Registry(client, name)
        try:
            champion, warnings = registry.champion(learner.load), []
        except BrokenModelError as error:
            champion, warnings = None, [f"{error} The candidate was judged against the priors."]
        fingerprint = learner.fingerprint()
        with start_run(client, experiment, name) as run:
            trial = hold_trial(learner, champion, registry.rolled_back_at())
            model = learner.train(learner.known_at)
            run.log({"fingerprint": fingerprint, "champion": champion.version if champion else "none"}, {})
            log_trial(run, learner, trial, model)
            save_charts(run.folder, learner, trial.backtest, model)
            package(run, learner.forecaster, model.save, learner.config)
        tags = {"fingerprint": fingerprint, "winner": trial.winner or "undecided", "reason": trial.reason}
        tags["readings"] = json.dumps({entrant: asdict(s) for entrant, s in trial.summaries.items()})
        version = registry.register(run, learner.known_at, len(learner.table), tags)
        if trial.promote:
            registry.promote(version)
    warnings += trial.warnings(learner.forecaster)
    scoreboard = _scoreboard(learner, trial)
    return Retrained(name, version, trial.promote, trial.reason, scoreboard, tuple(warnings), run.key)


def hold_trial(
    learner: Learner[TrainedT], champion: Champion[TrainedT] | None, rolled_back_at: Instant | None = None
) -> ModelTrial:
    """Judge a candidate on recent history that neither it nor the champion was trained on.

    The window is the last quarter of the history, or the last week if that is shorter. The candidate on trial
    is trained only up to the window, and the one that is registered sees everything. To win, its loss must be
    lower than both the priors' and the champion's, on at least `FEWEST_ROWS` jobs or samples.

    A champion is replaced without losing a trial in one case. If an import of older history has outgrown it,
    and too little history is newer than it, the candidate need only beat the priors.
    """
    end = learner.times.max() + 1
    start = end - min(LONGEST_WINDOW, WINDOW_SHARE * (end - learner.times.min()))
    baselines: dict[str, TrainedT | None] = {"priors": None}
    incumbent, obstacle = "champion" if champion else "priors", None
    if rolled_back_at is not None:
        # The evidence that an operator overruled cannot win again.
        if _rows_from(learner, rolled_back_at) >= FEWEST_ROWS:
            start = max(start, rolled_back_at)
        else:
            obstacle = "the rollback stands until there is enough new history for a trial"
    if champion:
        # The candidate learns from the first half of what the champion never saw, and both are judged on the
        # second. Cut off where the champion was, it would be the same model, and could never win.
        unseen_from = max(start, (champion.trained_until + end) / 2)
        if _rows_from(learner, unseen_from) >= FEWEST_ROWS:
            start, baselines["champion"] = unseen_from, champion.model
        elif rolled_back_at is None and _is_outgrown(learner, champion):
            # No window is fair to both, and waiting would not bring one.
            incumbent = "priors"
        else:
            obstacle = obstacle or "too little history is newer than the champion to compare them fairly"
    entrants = {"candidate": learner.train(start), **baselines}
    backtests = {name: learner.backtest(model, start, end) for name, model in entrants.items()}
    scores = {name: learner.metrics(backtest) for name, backtest in backtests.items()}
    summaries = {name: learner.score(backtest) for name, backtest in backtests.items()}
    rows = _rows_from(learner, start)
    verdict = (None, obstacle) if obstacle else _judge(learner, scores, incumbent, rows)
    return ModelTrial(start, end, rows, backtests["candidate"], scores, summaries, *verdict)


def _judge(
    learner: Learner[Any], scores: dict[str, dict[str, float]], incumbent: str, rows: int
) -> tuple[str | None, str]:
    baseline = "priors" if scores["priors"]["loss"] < scores[incumbent]["loss"] else incumbent
    loss, to_beat = scores["candidate"]["loss"], scores[baseline]["loss"]
    if rows < FEWEST_ROWS or math.isnan(loss):
        return None, "there is too little history to judge it"
    if loss == to_beat:
        return baseline, f"it did no better than the {baseline}"
    winner = "candidate" if loss < to_beat else baseline
    return winner, f"{learner.score_format.margin(loss, to_beat)} than the {baseline}"


def _is_outgrown(learner: Learner[Any], champion: Champion[Any]) -> bool:
    return bool((learner.times <= champion.trained_until).sum() >= OUTGROWN * champion.trained_rows)


def _rows_from(learner: Learner[Any], start: Instant) -> int:
    return int((learner.times >= start).sum())


def _scoreboard(learner: Learner[Any], trial: ModelTrial) -> tuple[str, ...]:
    """A line for each entrant's error. A naive forecast has no distribution, so it can never be champion."""
    errors = {entrant: scores[learner.error] for entrant, scores in trial.scores.items()}
    errors |= {naive: trial.scores["candidate"][metric] for naive, metric in learner.naive.items()}
    if math.isnan(errors["candidate"]):
        return ()
    lines = [f"Tried on the {trial.rows:,} {learner.score_format.rows} since {iso(round(trial.start))}:"]
    for name, error in errors.items():
        if name in trial.scores:
            note = f"{trial.scores[name]['p90_coverage']:.0%} stayed within its P90"
        else:
            is_closer = error < errors["candidate"]
            note = "a naive guess, yet closer than the candidate" if is_closer else "a naive guess"
        if not math.isnan(error):
            lines.append(f"  {name:<16} off by {learner.score_format.miss(error)} on average; {note}")
    return tuple(lines)


def log_trial(run: MlflowRun, learner: Learner[Any], trial: ModelTrial, model: Trained) -> None:
    """Log the trial's window and verdict, the model's parameters, and each entrant's metrics.

    A plain metric is the candidate's, and the others begin with `priors.` or `champion.`.

    - `loss` decides the trial, and lower is better. For run times it is the mean negative log likelihood,
      which rewards both a close median and an honest range. For demand it is the mean pinball loss of all the
      quantiles, as a share of demand.
    - `log_error` is the log of the factor by which the median forecast missed the jobs that ended.
    - `weighted_error` is the median forecast's mean error up to a day ahead, as a share of demand.
    - `p90_coverage` is the share of outcomes within their forecast's 90th percentile. Much less than 0.9
      means that plans are too hopeful.
    """
    facts = {
        "history": learner.origin,
        "history_rows": len(learner.table),
        "window_start": iso(round(trial.start)),
        "window_end": iso(round(trial.end)),
        "promoted": trial.promote,
    }
    metrics = {
        name if entrant == "candidate" else f"{entrant}.{name}": value
        for entrant, scores in trial.scores.items()
        for name, value in scores.items()
    }
    run.log(facts | {f"model.{name}": value for name, value in model.parameters().items()}, metrics)
