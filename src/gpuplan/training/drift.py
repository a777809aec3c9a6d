"""Drift: whether the forecasts in use still do as well as they did in their trial.

Each replan backtests the champion, or the priors, on the latest history that it was not trained on. The
forecasts have drifted if their error has grown, or their P90 covers less, by more than chance explains.

Services are judged together, so a small one's drift can hide behind a large one. A model of imported history
is judged only on rows that join that history later.
"""

import json
import math
from contextlib import suppress
from dataclasses import asdict, dataclass

from gpuplan.forecast.refresh import LOOKBACK
from gpuplan.installation import Installation
from gpuplan.model.units import DAY, HOUR, Instant
from gpuplan.training.champions import Models, model_name
from gpuplan.training.learners import (
    NO_SCORE,
    BacktestScore,
    Learner,
    ScoreFormat,
    TrainedT,
    forecasters,
    read_learner,
)
from gpuplan.training.registry import Registry
from gpuplan.training.tracking import open_mlflow

WINDOW = 3 * DAY
MOST_ROWS = 5000
# With fewer independent outcomes there is no verdict. For demand, this is a day.
LEAST_EVIDENCE = 12
# Drift is a change that matters, and on top of it more than chance explains.
ERROR_GROWTH = 1.25
COVERAGE_DROP = 0.05
STANDARD_ERRORS = 3
COOL_DOWN = 6 * HOUR
LAST_RETRAIN = "last retrain"


@dataclass(frozen=True, slots=True)
class Drift:
    """One forecaster's score in its trial (`promised`), beside its recent score (`observed`).

    `has_new_history` says whether any of the history is newer than the last retrain.
    """

    forecaster: str
    score_format: ScoreFormat
    promised: BacktestScore
    observed: BacktestScore
    has_new_history: bool = True

    @property
    def judged(self) -> bool:
        """Whether both scores rest on enough evidence to be compared."""
        return min(self.promised.evidence, self.observed.evidence) >= LEAST_EVIDENCE

    @property
    def found(self) -> bool:
        if not self.judged:
            return False
        promised, observed = self.promised, self.observed
        noise = STANDARD_ERRORS * math.sqrt(1 / promised.evidence + 1 / observed.evidence)
        # Absolute errors spread about as widely as their mean, and a P90's hits by the root of 0.9 * 0.1.
        most_error = promised.error * (ERROR_GROWTH + noise)
        least_coverage = min(promised.p90_coverage, 0.9) - COVERAGE_DROP - 0.3 * noise
        return observed.error > most_error or observed.p90_coverage < least_coverage

    def metrics(self) -> dict[str, float]:
        figures = asdict(self.observed) | {f"promised_{k}": v for k, v in asdict(self.promised).items()}
        figures["found"] = float(self.found) if self.judged else math.nan
        return {f"drift.{self.forecaster}.{name}": value for name, value in figures.items()}

    def warning(self) -> str:
        promised, observed, miss = self.promised, self.observed, self.score_format.miss
        return (
            f"The {self.forecaster} forecasts have drifted. Lately they typically miss by "
            f"{miss(observed.error)}, and {observed.p90_coverage:.0%} of {self.score_format.rows} stay "
            f"within their P90. In their trial it was {miss(promised.error)}, "
            f"and {promised.p90_coverage:.0%}."
        )


def check_drift(installation: Installation, models: Models) -> list[Drift]:
    """Compare the two scores of each forecaster that has had a trial."""
    names = {each: model_name(installation, each) for each in forecasters(installation.settings)}
    results = []
    with open_mlflow(installation.settings) as client:
        for forecaster, name in names.items():
            choice = models.run_time if forecaster == "run-time" else models.demand
            registry = Registry(client, name)
            if not (latest := registry.tags()):
                continue
            # The priors have no version of their own, but they stand in every trial.
            tags = registry.tags(choice.version) if choice.version else latest
            entrant = "candidate" if choice.version else "priors"
            promised = BacktestScore(**json.loads(tags["readings"])[entrant])
            since = float(tags["trained_until"])
            learner = read_learner(installation, forecaster, since - LOOKBACK)
            has_new_history = bool(learner.known_at > float(latest["trained_until"]))
            observed = recent_score(learner, choice.model, since)
            results.append(Drift(forecaster, learner.score_format, promised, observed, has_new_history))
    return results


def recent_score(learner: Learner[TrainedT], model: TrainedT | None, since: Instant) -> BacktestScore:
    """Backtest a model on the last days of history, but on nothing before `since`."""
    end = learner.times.max() + 1
    start = max(since, end - WINDOW, learner.times.nlargest(MOST_ROWS).min())
    return learner.score(learner.backtest(model, start, end)) if start < end else NO_SCORE


def note_retrain(installation: Installation) -> None:
    """Start the cool-down. Called before a retrain, so that one that fails is not repeated either."""
    installation.journal.put(LAST_RETRAIN, installation.clock())


def cooling_down(installation: Installation) -> bool:
    """Whether a retrain began lately, on any machine. That one's clock may be ahead."""
    began = installation.journal.get(LAST_RETRAIN)
    if began is None:
        with suppress(FileNotFoundError, ValueError):  # Release 0.1 kept it in a file.
            began = float((installation.settings.state_dir / "last-retrain").read_text())
    return began is not None and bool(abs(installation.clock() - began) < COOL_DOWN)
