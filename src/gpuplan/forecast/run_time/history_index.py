"""The job history, indexed to find a job's peers and what they had shown by a given time.

Training, backtests and live forecasts all read the history through `JobHistoryIndex.evidence`.
"""

import math
import re
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from gpuplan.forecast.priors.description import Description
from gpuplan.forecast.priors.run_time import Prior, prior_of
from gpuplan.ingest.jobs import JOB_COLUMNS, UNFINISHED, job_specs, start_instants, to_instants
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.units import Floats, Instant

_COLUMNS = ("team", "kind", "gpus", "limit_seconds", "user", "name", *(f.name for f in fields(Description)))

# An attempt that ended in any other way was cut short, so its run time is only a lower bound.
RAN_ITS_COURSE = ("completed", "failed", "cancelled")
MOST_JOBS_READ = 150_000

# How many starts ago each sampled peer started: all of the latest, and ever fewer of the older.
LAGS: list[int] = np.unique(np.geomspace(1, 2000, 56).round().astype(int)).tolist()
SIBLINGS_EACH_WAY = 16
ENDINGS = 8
FAR_APART = 1e9
_WIDTHS = (len(LAGS), len(LAGS), 2 * SIBLINGS_EACH_WAY, ENDINGS)
_PARTS = [slice(*edges) for edges in pairwise(accumulate(_WIDTHS, initial=0))]

# Rows of the index, in the order of an event's time.
Timeline: TypeAlias = list[tuple[Instant, int]]

# The index has a row for each attempt, after one that pads short lists of peers. What has not happened yet
# happens at infinity.
_NOBODY = 0
_SUBMITTED, _STARTED, _ENDED, _EXACT, _SCALE, _JOB = range(6)
_EMPTY_ROW = np.array([math.inf, math.inf, math.inf, 0.0, 1.0, -1.0])


@dataclass(frozen=True, slots=True)
class JobProfile:
    """All that the forecaster reads from a job, and by which it tells the job's peers."""

    team: str
    kind: str | None
    gpus: int
    limit_seconds: float | None
    description: Description
    prior: Prior
    # Three ever closer circles of peers. Jobs are in the same circle when these are equal.
    team_circle: Hashable
    size_circle: Hashable
    sibling_circle: Hashable

    @classmethod
    def of(cls, job: JobSpec) -> "JobProfile":
        description = Description.read(job.description)
        prior = prior_of(job, description)
        limit = job.limit_seconds if job.limit_seconds and 0 < job.limit_seconds < math.inf else None
        # The runs of a sweep differ by a number in their name.
        name = re.sub(r"\d+", "", str(job.description.get("name", "")))
        team = (job.team, job.kind, prior.arithmetic)
        size = (*team, job.gpus)
        siblings = (*size, str(job.description.get("user", "")), name, limit)
        return cls(job.team, job.kind, job.gpus, limit, description, prior, team, size, siblings)

    @property
    def scale(self) -> float:
        """Peers' run times are compared as multiples of this, so a small job can teach about a large one."""
        return self.prior.median_seconds if self.prior.arithmetic else 1.0


def profiles(jobs: pd.DataFrame) -> list[JobProfile]:
    """One for each row. Most rows repeat an earlier one's, which is then read only once."""
    read = [column for column in _COLUMNS if column in jobs]
    alike = jobs.groupby(read, dropna=False, sort=False).ngroup()
    first = jobs.loc[~alike.duplicated().to_numpy(), list(dict.fromkeys([*JOB_COLUMNS, *read]))]
    distinct = dict(zip(alike.unique().tolist(), map(JobProfile.of, job_specs(first)), strict=True))
    return [distinct[number] for number in alike.tolist()]


class PeerQuery(NamedTuple):
    """A job to forecast, judging by what was known at `now`."""

    id: str
    submitted: Instant
    profile: JobProfile
    now: Instant


@dataclass(frozen=True, slots=True)
class Peers:
    """One circle of peers, with a row for each query and a column for each peer.

    `seconds` is 0 where there is nothing to see.
    """

    seconds: Floats  # run so far, rescaled to the job asked about
    exact: NDArray[np.bool_]  # False where `seconds` is a lower bound
    apart: Floats  # seconds between the peer's submission and the job's; `FAR_APART` if there is no peer


@dataclass(frozen=True, slots=True)
class PeerEvidence:
    """What each circle of some jobs' peers has shown: the team's, those of the same size, and siblings."""

    team: Peers  # by start, latest first
    size: Peers  # by start, latest first
    siblings: Peers  # those submitted before the job, nearest first, then those after it
    endings: Peers  # of the size circle, latest first


class JobHistoryIndex:
    """Every attempt so far, grouped into circles of peers.

    It may hold events later than a query's time, as it does in training. `evidence` hides them.
    """

    def __init__(self, jobs: pd.DataFrame) -> None:
        self.profiles = profiles(jobs)
        self._team_starts: dict[Hashable, Timeline] = defaultdict(list)
        self._size_starts: dict[Hashable, Timeline] = defaultdict(list)
        self._size_endings: dict[Hashable, Timeline] = defaultdict(list)
        self._arrivals: dict[Hashable, Timeline] = defaultdict(list)
        ids, rows = jobs["id"].tolist(), range(1, len(jobs) + 1)
        self._rows = dict(zip(zip(ids, jobs["attempt"].tolist(), strict=True), rows, strict=True))
        self._first_rows = dict(zip(reversed(ids), reversed(rows), strict=True))
        started = start_instants(jobs)
        columns: list[ArrayLike] = [
            to_instants(jobs["submitted"]),
            started.fillna(math.inf),
            (started + jobs["run_seconds"]).mask(jobs["outcome"].isin(UNFINISHED)).fillna(math.inf),
            jobs["outcome"].isin(RAN_ITS_COURSE),
            [profile.scale for profile in self.profiles],
            [self._first_rows[job] for job in ids],
        ]
        self._facts = np.vstack([_EMPTY_ROW, np.column_stack(columns).astype(np.float64)])
        self._file_all(first_attempts=(jobs["attempt"] == 0).to_numpy())

    def submit(self, job: JobSpec) -> None:
        if job.id not in self._first_rows:
            self._add(job, attempt=0)

    def record(self, attempt: Attempt) -> None:
        """Note its start and, if it has one, its end. Saying the same again changes nothing."""
        job = replace(attempt.job, gpus=attempt.gpus)
        row = self._rows.get((job.id, attempt.number)) or self._add(job, attempt.number)
        if self._facts[row, _STARTED] == math.inf:
            if attempt.number == 0 and job.gpus != self.profiles[row - 1].gpus:
                self._resize(row, job)
            self._facts[row, _STARTED] = attempt.started
            insort(self._team_starts[self.profiles[row - 1].team_circle], (attempt.started, row))
            insort(self._size_starts[self.profiles[row - 1].size_circle], (attempt.started, row))
        if attempt.ended is not None and self._facts[row, _ENDED] == math.inf:
            self._facts[row, [_ENDED, _EXACT]] = attempt.ended, attempt.outcome in RAN_ITS_COURSE
            if attempt.outcome in RAN_ITS_COURSE:
                insort(self._size_endings[self.profiles[row - 1].size_circle], (attempt.ended, row))

    def evidence(self, queries: Sequence[PeerQuery]) -> PeerEvidence:
        """What each job's peers had shown by its query's `now`. No job is its own peer."""
        chosen = np.array([self._peer_rows(query) for query in queries])
        asked = [(q.now, q.submitted, q.profile.scale, self._first_rows.get(q.id, 0)) for q in queries]
        now, submitted, scale, job = np.array(asked).T[:, :, None]
        peer = np.moveaxis(self._facts[chosen], -1, 0)
        visible = (peer[_SUBMITTED] <= now) & (peer[_JOB] != job)
        ran = np.maximum(np.minimum(peer[_ENDED], now) - peer[_STARTED], 0.0)
        exact = visible & (peer[_ENDED] <= now) & (peer[_EXACT] > 0)
        seconds = np.maximum(ran, exact) * visible * scale / peer[_SCALE]
        apart = np.where(visible, np.abs(peer[_SUBMITTED] - submitted), FAR_APART)
        return PeerEvidence(*(Peers(seconds[:, part], exact[:, part], apart[:, part]) for part in _PARTS))

    def _peer_rows(self, query: PeerQuery) -> list[int]:
        profile, now = query.profile, query.now
        arrivals = self._arrivals.get(profile.sibling_circle, [])
        own = (query.submitted, self._first_rows.get(query.id, math.inf))
        before, after = bisect_left(arrivals, own), bisect_right(arrivals, own)
        endings = self._size_endings.get(profile.size_circle, [])
        ended = bisect_right(endings, (now, math.inf))
        return [
            *_lagged(self._team_starts.get(profile.team_circle, []), now),
            *_lagged(self._size_starts.get(profile.size_circle, []), now),
            *_padded(arrivals[max(before - SIBLINGS_EACH_WAY, 0) : before][::-1], SIBLINGS_EACH_WAY),
            *_padded(arrivals[after : after + SIBLINGS_EACH_WAY], SIBLINGS_EACH_WAY),
            *_padded(endings[max(ended - ENDINGS, 0) : ended][::-1], ENDINGS),
        ]

    def _file_all(self, first_attempts: NDArray[np.bool_]) -> None:
        facts = self._facts[1:]
        started, ended = np.isfinite(facts[:, _STARTED]), facts[:, _EXACT] > 0
        for timelines, circle, event, happened in (
            (self._team_starts, "team_circle", _STARTED, started),
            (self._size_starts, "size_circle", _STARTED, started),
            (self._size_endings, "size_circle", _ENDED, ended),
            (self._arrivals, "sibling_circle", _SUBMITTED, first_attempts),
        ):
            order = np.argsort(facts[:, event], kind="stable")
            order = order[happened[order]]
            for entry in zip(facts[order, event].tolist(), (order + 1).tolist(), strict=True):
                timelines[getattr(self.profiles[entry[1] - 1], circle)].append(entry)

    def _add(self, job: JobSpec, attempt: int) -> int:
        profile = JobProfile.of(job)
        self.profiles.append(profile)
        row = self._rows[job.id, attempt] = len(self.profiles)
        if row == len(self._facts):
            self._facts = np.vstack([self._facts, np.tile(_EMPTY_ROW, (row, 1))])
        first_row = self._first_rows.setdefault(job.id, row)
        self._facts[row, [_SUBMITTED, _SCALE, _JOB]] = job.submitted, profile.scale, first_row
        if attempt == 0:
            insort(self._arrivals[profile.sibling_circle], (job.submitted, row))
        return row

    def _resize(self, row: int, job: JobSpec) -> None:
        """The job table keeps only the size that a job ran on, so the index does the same."""
        arrival, resized = (self._facts[row, _SUBMITTED], row), JobProfile.of(job)
        self._arrivals[self.profiles[row - 1].sibling_circle].remove(arrival)
        insort(self._arrivals[resized.sibling_circle], arrival)
        self.profiles[row - 1], self._facts[row, _SCALE] = resized, resized.scale


def recent(jobs: pd.DataFrame) -> pd.DataFrame:
    """The latest jobs in order of submission, and any older ones that have not ended."""
    jobs = jobs.sort_values("submitted", kind="stable")
    latest = np.arange(len(jobs)) >= len(jobs) - MOST_JOBS_READ
    return jobs[latest | jobs["outcome"].isin(UNFINISHED)]


def _lagged(starts: Timeline, now: Instant) -> list[int]:
    count = bisect_left(starts, (now, _NOBODY))
    return [starts[count - lag][1] if lag <= count else _NOBODY for lag in LAGS]


def _padded(entries: Timeline, length: int) -> list[int]:
    return [row for _, row in entries] + [_NOBODY] * (length - len(entries))
