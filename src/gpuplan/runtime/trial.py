"""A fair trial of a candidate: on recent history that neither it nor the champion was trained on."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from gpuplan.domain.units import WEEK, Instant
from gpuplan.runtime.learners import Learner, TrainedT
from gpuplan.runtime.readings import Reading
from gpuplan.storage.registry import Champion

LONGEST_WINDOW = WEEK
WINDOW_SHARE = 0.25
FEWEST_ROWS = 20
# A champion has missed its past once that holds this many times the rows that it was trained on.
OUTGROWN = 1.1


@dataclass(frozen=True, slots=True, eq=False)
class Trial:
    """`scores` are the metrics of the candidate, the priors and, if it could be judged, the champion."""

    start: Instant
    end: Instant
    rows: int
    backtest: pd.DataFrame
    scores: dict[str, dict[str, float]]
    readings: dict[str, Reading]
    winner: str | None
    reason: str

    @property
    def promote(self) -> bool:
        return self.winner == "candidate"

    def warnings(self, forecaster: str) -> tuple[str, ...]:
        """A champion that is worse than the priors stays in use until the operator says otherwise."""
        if self.winner is None or self.promote or "champion" not in self.scores:
            return ()
        if self.scores["priors"]["loss"] < self.scores["champion"]["loss"]:
            return (
                f"The priors beat the {forecaster} champion, which stays in use. "
                f"To use them, run `gpuplan rollback {forecaster} --to priors`.",
            )
        return ()


def hold_trial(
    learner: Learner[TrainedT], champion: Champion[TrainedT] | None, rolled_back_at: Instant | None = None
) -> Trial:
    """The candidate on trial is trained only up to the window. The one that is registered sees everything."""
    end = learner.times.max() + 1
    start = end - min(LONGEST_WINDOW, WINDOW_SHARE * (end - learner.times.min()))
    rivals: dict[str, TrainedT | None] = {"priors": None}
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
            start, rivals["champion"] = unseen_from, champion.model
        elif rolled_back_at is None and _has_missed_its_past(learner, champion):
            # No window is fair to both, and waiting would not bring one.
            incumbent = "priors"
        else:
            obstacle = obstacle or "too little history is newer than the champion to compare them fairly"
    entrants = {"candidate": learner.train(start), **rivals}
    backtests = {name: learner.backtest(model, start, end) for name, model in entrants.items()}
    scores = {name: learner.metrics(backtest) for name, backtest in backtests.items()}
    readings = {name: learner.reading(backtest) for name, backtest in backtests.items()}
    rows = _rows_from(learner, start)
    verdict = (None, obstacle) if obstacle else _judge(learner, scores, incumbent, rows)
    return Trial(start, end, rows, backtests["candidate"], scores, readings, *verdict)


def _judge(
    learner: Learner[Any], scores: dict[str, dict[str, float]], incumbent: str, rows: int
) -> tuple[str | None, str]:
    rival = "priors" if scores["priors"]["loss"] < scores[incumbent]["loss"] else incumbent
    loss, to_beat = scores["candidate"]["loss"], scores[rival]["loss"]
    if rows < FEWEST_ROWS or math.isnan(loss):
        return None, "there is too little history to judge it"
    if loss == to_beat:
        return rival, f"it did no better than the {rival}"
    winner = "candidate" if loss < to_beat else rival
    return winner, f"{learner.wording.margin(loss, to_beat)} than the {rival}"


def _has_missed_its_past(learner: Learner[Any], champion: Champion[Any]) -> bool:
    return bool((learner.times <= champion.trained_until).sum() >= OUTGROWN * champion.trained_rows)


def _rows_from(learner: Learner[Any], start: Instant) -> int:
    return int((learner.times >= start).sum())
