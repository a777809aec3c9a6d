"""Judging a model on jobs that came after it was trained, beside two naive forecasts."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import fmean

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.stats import CensoredData, ecdf
from sklearn.metrics import mean_absolute_error

from gpuplan.forecast.run_time.baseline import cell, chances, share_lived
from gpuplan.forecast.run_time.history_index import RAN_ITS_COURSE, JobHistoryIndex, PeerQuery, recent
from gpuplan.forecast.run_time.model import RunTimeModel
from gpuplan.ingest.jobs import as_of, start_instants, to_instants
from gpuplan.model.forecasts import SurvivalCurve, chances_at
from gpuplan.model.units import HOUR, Floats, Instant

LEVELS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_GUESSES = {
    "log_error": "p50_seconds",
    "log_error_of_last_three": "last_three_seconds",
    "log_error_of_history_median": "history_median_seconds",
}
_JUDGED = ["p50_seconds", "p90_seconds", "level", "loss"]
_AT_ONCE = 4096


def backtest(model: RunTimeModel | None, jobs: pd.DataFrame, start: Instant, end: Instant) -> pd.DataFrame:
    """A row for each job submitted from `start` until `end`, forecast as of its submission.

    The outcome is its first attempt's, as far as `jobs` knows it. `level` is the quantile of the forecast at
    which the run time fell, and `loss` is its negative log likelihood.
    """
    submitted = to_instants(jobs["submitted"])
    window = jobs[(start <= submitted) & (submitted < end)].sort_values("submitted", kind="stable")
    known = pd.concat([recent(jobs[submitted < start]), window], ignore_index=True)
    judged = known.iloc[len(known) - len(window) :].query("attempt == 0")
    index, times = JobHistoryIndex(known), to_instants(judged["submitted"])
    queries = [
        PeerQuery(job, time, index.profiles[row], time)
        for row, job, time in zip(judged.index, judged["id"], times, strict=True)
    ]
    seconds, exact = judged["run_seconds"].to_numpy(), judged["outcome"].isin(RAN_ITS_COURSE).to_numpy()
    scores = np.empty((len(judged), len(_JUDGED)))
    for part in (slice(first, first + _AT_ONCE) for first in range(0, len(judged), _AT_ONCE)):
        scores[part] = _judge(model or RunTimeModel(), index, queries[part], seconds[part], exact[part])
    typical = _history_median(jobs, start)
    table = judged[["id", "submitted", "team", "kind", "gpus", "run_seconds"]].assign(
        lower_bound=~exact,
        **dict(zip(_JUDGED, scores.T, strict=True)),
        last_three_seconds=_last_three(known, judged, typical),
        history_median_seconds=typical,
    )
    return table.reset_index(drop=True)


def metrics(backtest: pd.DataFrame) -> dict[str, float]:
    """A backtest's log errors, its coverage and its `loss`, which is the mean negative log likelihood.

    Log errors are over the jobs that ended, while `loss` and coverage also count the lower bounds. Losses can
    be compared only on the same window. A figure that no job supports is NaN.
    """
    ended = backtest[~backtest["lower_bound"]]
    truth = np.log(ended["run_seconds"].clip(lower=1.0))
    errors = {
        name: float(mean_absolute_error(truth, np.log(ended[guess]))) if len(ended) else math.nan
        for name, guess in _GUESSES.items()
    }
    p50, p90 = _observed(backtest, (0.5, 0.9)).tolist()
    counts = {"jobs": float(len(backtest)), "endings": float(len(ended))}
    loss = float(backtest["loss"].mean())
    return errors | {"p50_coverage": p50, "p90_coverage": p90, "loss": loss} | counts


def calibration(backtest: pd.DataFrame) -> pd.DataFrame:
    """The share of jobs that ended by each quantile of their forecast."""
    return pd.DataFrame({"level": LEVELS, "observed": _observed(backtest, LEVELS)})


def _observed(backtest: pd.DataFrame, levels: Sequence[float]) -> Floats:
    """The share of jobs that ended by each level. It is by Kaplan-Meier, so that running jobs count too."""
    ran = backtest.dropna(subset="level")
    if ran["lower_bound"].all():
        return np.full(len(levels), math.nan)
    outcomes = CensoredData.right_censored(ran["level"], ran["lower_bound"])
    return np.asarray(ecdf(outcomes).cdf.evaluate(levels))


def _judge(
    model: RunTimeModel,
    index: JobHistoryIndex,
    queries: Sequence[PeerQuery],
    seconds: Floats,
    exact: NDArray[np.bool_],
) -> Floats:
    profiles = [query.profile for query in queries]
    hazards = model.hazards(index, queries)
    limits = np.array([profile.limit_seconds or math.inf for profile in profiles])
    curves = map(SurvivalCurve, chances(hazards, limits))
    quantiles = np.array([(curve.quantile(0.5), curve.quantile(0.9)) for curve in curves])
    # A job stopped at its limit is a lower bound on the curve without that limit, so that curve is judged.
    unlimited = [SurvivalCurve(row) for row in chances(hazards, limits + math.inf)]
    ran = np.fmax(seconds, 1.0)
    level = 1 - chances_at(unlimited, ran[:, None])[:, 0]
    last_hazard = hazards[np.arange(len(ran)), cell(ran)]
    loss = (hazards * share_lived(ran)).sum(axis=1) - exact * np.log(last_hazard)
    outcomes = np.where(np.isnan(seconds), math.nan, [level, loss])
    return np.column_stack([np.minimum(quantiles, limits[:, None]), *outcomes])


def _history_median(jobs: pd.DataFrame, start: Instant) -> float:
    history = as_of(jobs[["submitted", "started", "attempt", "run_seconds", "outcome"]], start)
    seconds = history.loc[history["outcome"].isin(RAN_ITS_COURSE), "run_seconds"]
    return max(float(seconds.median()), 1.0) if len(seconds) else HOUR


def _last_three(known: pd.DataFrame, judged: pd.DataFrame, typical: float) -> list[float]:
    """The geometric mean of the last three run times of the same team and size."""
    ended = known[known["outcome"].isin(RAN_ITS_COURSE)]
    ended = ended.assign(end=start_instants(ended) + ended["run_seconds"]).sort_values("end", kind="stable")
    logs = np.log(ended["run_seconds"].clip(lower=1.0))
    endings = deque(zip(ended["end"], _groups(ended), logs, strict=True))
    latest: dict[tuple[str, int], deque[float]] = defaultdict(lambda: deque(maxlen=3))
    guesses = []
    for submitted, group in zip(to_instants(judged["submitted"]), _groups(judged), strict=True):
        while endings and endings[0][0] <= submitted:
            _, ended_group, log_seconds = endings.popleft()
            latest[ended_group].append(log_seconds)
        guesses.append(math.exp(fmean(latest[group])) if latest[group] else typical)
    return guesses


def _groups(jobs: pd.DataFrame) -> list[tuple[str, int]]:
    return list(zip(jobs["team"].fillna("").tolist(), jobs["gpus"].tolist(), strict=True))
