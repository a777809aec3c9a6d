"""When a history's jobs really waited and ran, user by user."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuplan.ingest.jobs import ready_instants, to_instants
from gpuplan.model.units import MINUTE, Floats, Ints
from gpuplan.simulation.case import Case
from gpuplan.simulation.user_rules import Unit, names_of, users_of

Mask: TypeAlias = NDArray[np.bool_]

# The time that a scheduler is allowed for starting a job that could start: more if the history shows it slow.
LEAST_LAG, MOST_LAG = 1.5 * MINUTE, 10 * MINUTE
LAG_OVER_USUAL_DELAY = 2.5


class Level:
    """The sum, at any time, of the amounts whose span covers it."""

    def __init__(self, begins: Floats, ends: Floats, amounts: Ints) -> None:
        times = np.concatenate([begins, ends])
        order = np.argsort(times, kind="stable")
        self._times = times[order]
        self._sums = np.append(0.0, np.concatenate([amounts, -amounts])[order].cumsum())

    def at(self, times: Floats) -> Floats:
        return self._sums[np.searchsorted(self._times, times, "right")]


class Timeline:
    """The real runs of the jobs that were present in a case's period, as arrays in order of start."""

    def __init__(self, case: Case) -> None:
        runs = case.runs
        ends = to_instants(runs["started"]) + runs["run_seconds"]
        runs = runs[(ends >= case.start) & (to_instants(runs["submitted"]) < case.end)]
        self.jobs = jobs = runs.sort_values("started", kind="stable", ignore_index=True)
        self.ids, self.gpus = jobs["id"].to_numpy(), jobs["gpus"].to_numpy()
        self.names, self.submitted = names_of(jobs).to_numpy(), to_instants(jobs["submitted"]).to_numpy()
        self.start: Floats = np.asarray(to_instants(jobs["started"]), np.float64)
        self.end: Floats = self.start + jobs["run_seconds"].to_numpy()
        # Outside the period, not all of the jobs that could have been in its way are here.
        self.ready = np.maximum(ready_instants(jobs).to_numpy(), self._dependencies_end()).clip(case.start)
        self.waited_until = self.start.clip(max=case.end)
        # Rounded times can make a job overlap the one whose place it took.
        self.rounding = MINUTE if len(np.unique(self.start % MINUTE)) == 1 else 2.0
        self.lag = max(LEAST_LAG + self.rounding, min(LAG_OVER_USUAL_DELAY * self._usual_delay(), MOST_LAG))
        self.waited: Mask = self.waited_until - self.ready > 2 * self.lag
        groups = jobs.groupby(users_of(jobs)).indices
        self.by_user = {str(user): np.asarray(own) for user, own in groups.items() if user}

    def previous_jobs(self, own: Ints) -> Ints:
        """For each of a user's jobs, the other one at whose end it started after a wait, or else -1."""
        by_end = own[np.argsort(self.end[own], kind="stable")]
        place = np.searchsorted(self.end[by_end], self.start[own] + self.rounding, "right") - 1
        place -= (place >= 0) & (by_end[place] == own)
        is_close = (place >= 0) & (self.end[by_end[place]] >= self.start[own] - self.lag)
        return np.where(is_close & self.waited[own], by_end[place], -1)

    def handovers(self) -> dict[str, str]:
        """By id, the jobs that have one of `previous_jobs`, and its id."""
        pairs = (
            pair for own in self.by_user.values() for pair in zip(own, self.previous_jobs(own), strict=True)
        )
        return {self.ids[job]: self.ids[previous] for job, previous in pairs if previous >= 0}

    def amounts(self, unit: Unit) -> Ints:
        return self.gpus if unit == "GPU" else np.ones_like(self.gpus)

    def levels(self, own: Ints, unit: Unit) -> Floats:
        """What a user had running just after each of their starts."""
        ends = np.maximum(self.end[own] - self.rounding, self.start[own])
        return Level(self.start[own], ends, self.amounts(unit)[own]).at(self.start[own])

    def _usual_delay(self) -> float:
        """The median time to a start from its last possible cause: the submission, or any job's end."""
        ends = np.append(-np.inf, np.sort(self.end))
        last_end = ends[np.searchsorted(ends, self.start + self.rounding, "right") - 1]
        delays = (self.start - np.maximum(last_end, self.ready))[self.start >= self.ready]
        return float(np.median(delays)) if len(delays) else 0.0

    def _dependencies_end(self) -> Floats:
        ends = dict(zip(self.ids, self.end, strict=True))
        after = self.jobs["after"].dropna().str.split().explode().map(ends).astype(float)
        return np.asarray(after.groupby(level=0).max().reindex(self.jobs.index).fillna(0))
