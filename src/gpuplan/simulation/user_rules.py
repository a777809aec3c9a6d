"""The configuration's limits on users and chains of jobs, in the forms that every policy already obeys.

A limit becomes a `UsageLimit`, as one of Slurm's does, and a chain becomes each job's `after`.

A job that is held back blocks no other, even under FIFO. A user's small job may pass a larger one that
`max_gpus` holds back. Where a site keeps each user's jobs in order instead, the simulated waits are too
short, and a replay may suggest chains that do not exist.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Literal, NamedTuple, TypeAlias

import pandas as pd

from gpuplan.config.replay import Chain, ReplaySettings
from gpuplan.model.jobs import JobSpec
from gpuplan.model.snapshot import UsageLimit
from gpuplan.model.wording import counted

Unit: TypeAlias = Literal["job", "GPU"]


def user_of(job: JobSpec) -> str:
    """A job that names no user counts as its team's."""
    return str(job.description.get("user") or job.team)


def users_of(jobs: pd.DataFrame) -> "pd.Series[str]":
    """`user_of` for each row."""
    users = _text(jobs, "user")
    return users.where(users != "", _text(jobs, "team"))


def names_of(jobs: pd.DataFrame) -> "pd.Series[str]":
    return _text(jobs, "name")


class Allowance(NamedTuple):
    """The most jobs, or the most GPUs, that one user may have running."""

    user: str
    most: int
    unit: Unit

    def taken_by(self, job: JobSpec) -> int:
        """How much of it a job uses. A job larger than the limit takes all of it, and so runs alone."""
        return 1 if self.unit == "job" else min(job.gpus, self.most)


class UserLimits:
    """The limits of the `replay` section, as the simulator and sizing's backlog both apply them."""

    def __init__(self, stated: ReplaySettings) -> None:
        self._stated = stated
        self._of_user = cache(self._allowances_of)

    def allowances(self, job: JobSpec) -> tuple[Allowance, ...]:
        return self._of_user(user_of(job))

    def without_growth(self, job: JobSpec) -> JobSpec:
        """A usage limit counts a job at one size, so one under a limit on GPUs may not grow."""
        is_capped = job.max_gpus and any(each.unit == "GPU" for each in self.allowances(job))
        return replace(job, max_gpus=None) if is_capped else job

    def on(self, jobs: Iterable[JobSpec]) -> list[UsageLimit]:
        """The limits on the jobs that are present at one moment, in the form that a snapshot has."""
        amounts = defaultdict[Allowance, dict[str, int]](dict)
        for job in jobs:
            for allowance in self.allowances(job):
                amounts[allowance][job.id] = allowance.taken_by(job)
        return [
            UsageLimit(f"{user}'s limit of {counted(most, unit)}", most, by_job)
            for (user, most, unit), by_job in amounts.items()
            if unit == "GPU" or len(by_job) > most
        ]

    def _allowances_of(self, user: str) -> tuple[Allowance, ...]:
        limit = self._stated.limit_of(user)
        most: dict[Unit, int | None] = {"job": limit.max_jobs, "GPU": limit.max_gpus}
        return tuple(Allowance(user, count, unit) for unit, count in most.items() if count)


def chain_members(jobs: pd.DataFrame, chains: Sequence[Chain]) -> list[list[str]]:
    """The ids of each chain's jobs that are in the table, in order. A listed job is in no other chain."""
    known, listed = set(jobs["id"]), {job for chain in chains for job in chain.jobs}
    others = jobs[~jobs["id"].isin(listed)].drop_duplicates("id").sort_values("submitted", kind="stable")
    ids, rows = others["id"].to_numpy(), others.groupby([users_of(others), names_of(others)]).indices
    return [
        [job for job in chain.jobs if job in known] or ids[rows.get((chain.user, chain.name), [])].tolist()
        for chain in chains
    ]


def chained(jobs: pd.DataFrame, members: Iterable[Sequence[str]]) -> pd.DataFrame:
    """The table, with each member of a chain `after` the one before it."""
    before = jobs["id"].map({later: earlier for ids in members for earlier, later in pairwise(ids)})
    both = jobs["after"].fillna("") + " " + before.astype("str").fillna("")
    return jobs.assign(after=jobs["after"].where(before.isna(), both.str.strip()))


def _text(jobs: pd.DataFrame, column: str) -> "pd.Series[str]":
    return jobs[column].astype("str").fillna("") if column in jobs else pd.Series("", jobs.index, "str")
