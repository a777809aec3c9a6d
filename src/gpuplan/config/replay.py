"""The `replay` section: limits on users, and chains of jobs, that a history does not record.

They bind only simulations of a history. Live, the cluster manager's own limits and dependencies are read.
"""

from typing import Self

from pydantic import Field, model_validator

from gpuplan.config.documents import Schema, require_unique


class UserLimit(Schema):
    """The most that one user may have running at once."""

    user: str | None = Field(default=None, min_length=1)
    """The user. An entry with no `user` is for everyone who is not named, and a user's own entry replaces it
    whole. A job with no user counts as its team's.
    """
    max_jobs: int | None = Field(default=None, ge=1, le=10**9)
    """The most jobs that the user may run at once."""
    max_gpus: int | None = Field(default=None, ge=1, le=10**9)
    """The most GPUs that the user's jobs may hold at once. A job under this limit is never grown. One that is
    larger than the limit runs when its user has no other job running.
    """


class Chain(Schema):
    """Jobs that run one after another. Give either `jobs`, or both `user` and `name`."""

    jobs: tuple[str, ...] = ()
    """Two or more job ids, in the order in which they run."""
    user: str | None = Field(default=None, min_length=1)
    """The user whose jobs with this `name` run one at a time, in order of submission."""
    name: str | None = Field(default=None, min_length=1)
    """The name that those jobs have."""

    @model_validator(mode="after")
    def _in_one_form(self) -> Self:
        is_listed = len(self.jobs) > 1 and not (self.user or self.name)
        if not (is_listed or (self.user and self.name and not self.jobs)):
            raise ValueError("give two or more ids, as in {jobs: [41, 42]}, or else both a user and a name")
        return self


class ReplaySettings(Schema):
    """Limits on users, and chains of jobs, that a history does not record.

    Every policy obeys them in a replay, in sizing, and in the baseline that savings are measured against. On
    a live cluster, gpuplan ignores this section and reads the manager's own limits and dependencies.
    """

    limits: tuple[UserLimit, ...] = ()
    """Limits on each user's running jobs."""
    chains: tuple[Chain, ...] = ()
    """Jobs that run one after another."""

    def __bool__(self) -> bool:
        return bool(self.limits or self.chains)

    def limit_of(self, user: str) -> UserLimit:
        """A user's own entry takes the place of the one for everybody. A job of nobody has no limit."""
        entries = {limit.user: limit for limit in self.limits} if user else {}
        return entries.get(user) or entries.get(None) or UserLimit()

    @model_validator(mode="after")
    def _each_once(self) -> Self:
        if sum(limit.user is None for limit in self.limits) > 1:
            raise ValueError("two limits name no user; join them, as in {max_jobs: 4, max_gpus: 16}")
        require_unique("limits[].user", (limit.user for limit in self.limits if limit.user))
        require_unique("chains[].jobs", (job for chain in self.chains for job in chain.jobs))
        return self
