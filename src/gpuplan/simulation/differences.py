"""Where a replay's waits differ from the real ones: by team, size and percentile, and job by job."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpuplan.ingest.jobs import to_instants
from gpuplan.simulation.case import Case
from gpuplan.simulation.fidelity import paired_waits
from gpuplan.simulation.metrics import Trace, percentile, size_bands
from gpuplan.simulation.timeline import Timeline
from gpuplan.simulation.user_rules import users_of

PERCENTILES = {"median": 0.5, "p90": 0.9, "p99": 0.99, "longest": 1.0}
EXPLAINED_SHARE = 0.9
# Mean waits that differ by no more than this share of the real one, or by a minute, need no explaining.
SMALL_SHARE, SMALL_HOURS = 0.05, 1 / 60

_DESCRIBING = ["user", "team", "gpus", "submitted", "started"]


@dataclass(frozen=True, slots=True)
class GroupWaits:
    """One figure of some jobs' waits, as it really was and as it was simulated."""

    jobs: int
    real_hours: float
    simulated_hours: float


@dataclass(frozen=True, slots=True, eq=False)
class Differences:
    """The real waits beside those of one replay.

    `explaining` has the fewest jobs that make `EXPLAINED_SHARE` of the differences that point the same way as
    the mean's, the largest first. Its `started_as_ended` is the user's own job at whose end each started.
    """

    jobs: int
    by_percentile: dict[str, GroupWaits]
    by_team: dict[str, GroupWaits]
    by_gpus: dict[str, GroupWaits]
    real_is_longer: bool
    explaining: pd.DataFrame
    share_of_difference: float
    share_of_real_wait: float


def differences(case: Case, trace: Trace) -> Differences:
    jobs = paired_waits(case, trace).join(case.judged.set_index("id").filter(_DESCRIBING))
    real, simulated = jobs["real"], jobs["simulated"]
    error = float((real - simulated).mean())
    gaps = ((real - simulated) * np.sign(error)).clip(lower=0).sort_values(ascending=False, kind="stable")
    is_small = abs(error) <= max(SMALL_SHARE * real.mean(), SMALL_HOURS)
    largest = gaps.iloc[: 0 if is_small else gaps.cumsum().searchsorted(EXPLAINED_SHARE * gaps.sum()) + 1]
    at = {
        name: GroupWaits(len(jobs), percentile(real, q), percentile(simulated, q))
        for name, q in PERCENTILES.items()
    }
    bands = size_bands(jobs["gpus"].tolist())
    return Differences(
        jobs=len(jobs),
        by_percentile={"mean": _means(jobs), **at},
        by_team={str(team): _means(own) for team, own in jobs.groupby(jobs["team"].fillna(""))},
        by_gpus={name: _means(jobs[jobs["gpus"].isin(sizes)]) for name, sizes in bands.items()},
        real_is_longer=error > 0,
        explaining=_described(case, jobs.loc[largest.index]),
        share_of_difference=float(largest.sum() / (gaps.sum() or 1)),
        share_of_real_wait=float(real[largest.index].sum() / (real.sum() or 1)),
    )


def _means(jobs: pd.DataFrame) -> GroupWaits:
    return GroupWaits(len(jobs), float(jobs["real"].mean()), float(jobs["simulated"].mean()))


def _described(case: Case, jobs: pd.DataFrame) -> pd.DataFrame:
    previous = Timeline(case).handovers() if len(jobs) else {}
    columns = {
        "user": users_of(jobs),
        "team": jobs["team"],
        "gpus": jobs["gpus"],
        "submitted": to_instants(jobs["submitted"]),
        "started": to_instants(jobs["started"]),
        "real_wait_hours": jobs["real"],
        "simulated_wait_hours": jobs["simulated"],
        "started_as_ended": pd.Series(previous, dtype="str").reindex(jobs.index),
    }
    return pd.DataFrame(columns).rename_axis("id").reset_index()
