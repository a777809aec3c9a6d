"""All that the forecaster reads from a submission, and which other jobs it counts as the job's peers."""

import math
import re
from collections.abc import Hashable
from dataclasses import dataclass, fields

import pandas as pd

from gpuplan.domain.workloads import Submission
from gpuplan.forecasting.priors import Description, Prior, prior_of
from gpuplan.history.jobs import JOB_COLUMNS, submissions

_COLUMNS = ("team", "kind", "gpus", "limit_seconds", "user", "name", *(f.name for f in fields(Description)))


@dataclass(frozen=True, slots=True)
class Profile:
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
    def of(cls, job: Submission) -> "Profile":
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


def profiles(jobs: pd.DataFrame) -> list[Profile]:
    """One for each row. Most rows repeat an earlier one's, which is then read only once."""
    read = [column for column in _COLUMNS if column in jobs]
    alike = jobs.groupby(read, dropna=False, sort=False).ngroup()
    first = jobs.loc[~alike.duplicated().to_numpy(), list(dict.fromkeys([*JOB_COLUMNS, *read]))]
    distinct = dict(zip(alike.unique().tolist(), map(Profile.of, submissions(first)), strict=True))
    return [distinct[number] for number in alike.tolist()]
