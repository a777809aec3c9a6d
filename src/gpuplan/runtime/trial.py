"""A fair trial of a candidate: on recent history that neither it nor the champion was trained on."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from gpuplan.domain.units import WEEK, Instant
from gpuplan.runtime.learners import Learner, TrainedT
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
    backtest: pd.DataFrame
    scores: dict[str, dict[str, float]]
    winner: str | None
    reason: str

    @property
    def promote(self) -> bool:
        return self.winner == "candidate"


def hold_trial(learner: Learner[TrainedT], champion: Champion[TrainedT] | None) -> Trial:
    """The candidate on trial is trained only up to the window. The one that is registered sees everything."""
    end = learner.times.max() + 1
    start = end - min(LONGEST_WINDOW, WINDOW_SHARE * (end - learner.times.min()))
    rivals: dict[str, TrainedT | None] = {"priors": None}
    incumbent = "champion" if champion else "priors"
    if champion:
        # The candidate learns from the first half of what the champion never saw, and both are judged on the
        # second. Cut off where the champion was, it would be the same model, and could never win.
        unseen_from = max(start, (champion.trained_until + end) / 2)
        if _rows_from(learner, unseen_from) >= FEWEST_ROWS:
            start, rivals["champion"] = unseen_from, champion.model
        elif (learner.times <= champion.trained_until).sum() >= OUTGROWN * champion.trained_rows:
            # Older history was imported. No window is fair to both, and waiting would not bring one.
            incumbent = "priors"
    backtest = learner.backtest(learner.train(start), start, end)
    scores = {"candidate": learner.metrics(backtest)}
    scores |= {name: learner.metrics(learner.backtest(model, start, end)) for name, model in rivals.items()}
    verdict = _judge(scores, incumbent, _rows_from(learner, start))
    return Trial(start, end, backtest, scores, *verdict)


def _judge(scores: dict[str, dict[str, float]], incumbent: str, rows: int) -> tuple[str | None, str]:
    if incumbent not in scores:
        return None, "too little history is newer than the champion to compare them fairly"
    loss, to_beat = scores["candidate"]["loss"], scores[incumbent]["loss"]
    if rows < FEWEST_ROWS or math.isnan(loss):
        return None, "there is too little history to judge it"
    winner = "candidate" if loss < to_beat else incumbent
    return winner, f"its loss is {loss:.4g}, against {to_beat:.4g} for the {incumbent}"


def _rows_from(learner: Learner[Any], start: Instant) -> int:
    return int((learner.times >= start).sum())
