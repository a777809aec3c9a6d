"""Which team's job an entry of the audit log is about. The log has only ids, and managers reuse those."""

import math
from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import func, select

from gpuplan.model.jobs import JobSpec
from gpuplan.model.units import Instant
from gpuplan.storage.history import History
from gpuplan.storage.schema import jobs

# Cluster managers record whole seconds, so a job may seem to end just before it was stopped.
ROUNDING_SECONDS = 1


class _Life(NamedTuple):
    submitted: Instant
    last_seen: Instant
    is_own: bool


class TeamJobs:
    """The times at which each id belonged to one team. With `only`, it knows just that id."""

    def __init__(self, history: History, live: Iterable[JobSpec], team: str, only: str | None = None) -> None:
        self._lives: dict[str, list[_Life]] = defaultdict(list)
        own_ids = select(jobs.c.id).filter_by(origin=history.origin, team=team)
        end = func.coalesce(jobs.c.started, jobs.c.submitted) + func.coalesce(jobs.c.run_seconds, 0)
        query = select(jobs.c.id, jobs.c.submitted, end, jobs.c.team).where(
            jobs.c.origin == history.origin, jobs.c.id.in_(own_ids) if only is None else jobs.c.id == only
        )
        with history.engine.connect() as connection:
            for job_id, submitted, ended, owner in connection.execute(query):
                insort(self._lives[job_id], _Life(submitted, ended + ROUNDING_SECONDS, owner == team))
        for job in live:
            insort(self._lives[job.id], _Life(job.submitted, math.inf, job.team == team))

    def owned(self, job_id: str, time: Instant) -> bool:
        """Whether the latest job with that id was the team's then, and had not gone."""
        lives = self._lives.get(job_id, [])
        latest = bisect_right(lives, time, key=lambda life: life.submitted) - 1
        return latest >= 0 and lives[latest].is_own and time <= lives[latest].last_seen
