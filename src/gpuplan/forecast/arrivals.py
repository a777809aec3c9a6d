"""The jobs that are yet to arrive, forecast from the last two weeks' as classes of one size and length.

Each pool that jobs ask for has up to seven classes. A class arrives at the same rate at all hours.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpuplan.ingest.jobs import UNFINISHED, start_instants, to_instants
from gpuplan.model.forecasts import ArrivalClass
from gpuplan.model.units import DAY, HOUR, MINUTE, WEEK, Floats, Instant

WINDOW = 2 * WEEK
SHORTEST_HISTORY = DAY
FEWEST_JOBS = 20
BURST_SECONDS = 30 * MINUTE

# For each size, by its most GPUs, the hours at which one class ends and the next begins.
LENGTH_EDGES = {4: (1.0, 12.0), 16: (4.0,), math.inf: (4.0,)}
# A job that has outlived all others of its size is taken to be half done.
OUTLIVING = 2.0


class _Jobs(NamedTuple):
    """One entry for each job. Unless it has `ended`, its `hours` are only those that it has run so far."""

    submitted: Floats
    gpus: Floats
    priority: Floats
    pool: NDArray[np.str_]
    hours: Floats
    ended: NDArray[np.bool_]

    def where(self, chosen: NDArray[np.bool_]) -> "_Jobs":
        return _Jobs._make(column[chosen] for column in self)


def forecast_arrivals(jobs: pd.DataFrame, now: Instant) -> tuple[ArrivalClass, ...]:
    """Forecast from the job table as it stood at `now`. With too little history there are no classes."""
    submitted = to_instants(jobs["submitted"]).to_numpy()
    seconds = min(now - submitted.min(initial=now), WINDOW)
    seen = _jobs_as_of(jobs[(now - WINDOW <= submitted) & (submitted < now)], now)
    if seconds < SHORTEST_HISTORY or len(seen.gpus) < FEWEST_JOBS:
        return ()
    size = np.searchsorted(list(LENGTH_EDGES), seen.gpus)
    return tuple(
        arrivals
        for number, edges in enumerate(LENGTH_EDGES.values())
        if (size == number).any()
        for arrivals in _classes(seen.where(size == number), edges, seconds / HOUR)
    )


def _jobs_as_of(attempts: pd.DataFrame, now: Instant) -> _Jobs:
    """Each job, with its attempts added up. It has ended if one of them has, other than by being stopped."""
    age = now - start_instants(attempts).to_numpy()
    seconds = attempts["run_seconds"].to_numpy()
    ended = (seconds <= age) & ~attempts["outcome"].isin((*UNFINISHED, "preempted")).to_numpy()
    job, _ = pd.factorize(attempts["id"])
    first = np.unique(job, return_index=True)[1]
    return _Jobs(
        np.asarray(to_instants(attempts["submitted"]))[first],
        attempts["gpus"].to_numpy(float)[first],
        attempts["priority"].to_numpy(float, na_value=1.0)[first],
        attempts["pool"].fillna("").to_numpy(str)[first],
        np.bincount(job, np.nan_to_num(np.minimum(seconds, age)).clip(min=0.0)) / HOUR,
        np.bincount(job, ended) > 0,
    )


def _classes(jobs: _Jobs, edges: tuple[float, ...], hours_watched: float) -> Iterator[ArrivalClass]:
    """The classes of one size, for each pool. One that less than half a job falls in is left out."""
    shares, hours = _lengths(jobs, edges)
    for pool in np.unique(jobs.pool).tolist():
        own = jobs.pool == pool
        slot = np.unique(jobs.submitted[own] // BURST_SECONDS, return_inverse=True)[1]
        for share, length in zip(shares[own].T, hours[own].T, strict=True):
            if (count := float(share.sum())) >= 0.5:
                others = np.bincount(slot, share)[slot] - share
                yield ArrivalClass(
                    per_hour=count / hours_watched,
                    gpus=float(share @ jobs.gpus[own]) / count,
                    hours=float(length.sum()) / count or 1 / HOUR,  # Prices divide by it.
                    priority=float(share @ jobs.priority[own]) / count,
                    burst=1 + float(share @ others) / count,
                    pools=(pool,) if pool else (),
                )


def _lengths(jobs: _Jobs, edges: tuple[float, ...]) -> tuple[Floats, Floats]:
    """For each job and class of length, the chance that it is in the class, and its expected hours there.

    An unfinished job is spread over the lengths of the jobs that outlived it, by the Kaplan-Meier estimate.
    To count it at its age, or to leave it out, would make jobs seem shorter than they are.
    """
    order = np.lexsort((~jobs.ended, jobs.hours))
    hours, ended = jobs.hours[order], jobs.ended[order]
    if not hours[-1]:  # None has started, so nothing is known of their length.
        hours[-1] = edges[0]
    elif not ended[-1]:
        hours[-1] *= OUTLIVING
    ended[-1] = True
    hazard = ended / np.arange(len(hours), 0, -1)
    mass = hazard * np.append(1.0, (1 - hazard).cumprod()[:-1])
    in_class = np.eye(len(edges) + 1)[np.searchsorted(edges, hours)]
    own = np.stack([in_class, in_class * hours[:, None]])
    later = (own * mass[:, None])[:, ::-1].cumsum(axis=1)[:, ::-1] / mass[::-1].cumsum()[::-1, None]
    shares, expected_hours = np.where(ended[:, None], own, later)[:, np.argsort(order)]
    return shares, expected_hours
