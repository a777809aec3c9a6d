"""How the cluster is shared: its teams, its queues and its maintenance."""

from typing import Self

from pydantic import AwareDatetime, Field, PositiveFloat, model_validator

from gpuplan.config.documents import Section
from gpuplan.config.services import Name


class TeamSettings(Section):
    name: Name
    quota: int | None = Field(default=None, ge=0)
    borrow: int = Field(default=0, ge=0)
    share: PositiveFloat = 1
    accounts: tuple[Name, ...] = ()
    namespaces: tuple[Name, ...] = ()
    max_priority: PositiveFloat = 1

    @model_validator(mode="after")
    def _borrows_beyond_a_quota(self) -> Self:
        if self.borrow and self.quota is None:
            raise ValueError("borrow counts GPUs above a quota; give a quota, or remove it")
        return self


class QueueSettings(Section):
    name: Name
    apply: bool = False
    checkpointable: bool = False


class MaintenanceSettings(Section):
    """With no `nodes`, it covers them all."""

    name: Name
    start: AwareDatetime
    end: AwareDatetime
    nodes: tuple[Name, ...] = ()

    @model_validator(mode="after")
    def _takes_time(self) -> Self:
        if self.end <= self.start:
            raise ValueError("end must be after start")
        return self
