"""The settings that describe a cluster: its nodes and pools, teams, queues, maintenance and billing."""

import re
from typing import Any, Literal, Self

from pydantic import AwareDatetime, Field, PositiveFloat, model_validator

from gpuplan.config.documents import Schema
from gpuplan.config.values import Name, Zone
from gpuplan.model.cluster import DEFAULT_POOL, Node
from gpuplan.model.gpu_units import SLURM_SHARING, GpuUnit, unit_in
from gpuplan.model.jobs import ManagerName

Baseline = Literal["fifo", "first-fit", "backfill", "shortest-first", "night-window", "reactive"]


class NodeGroup(Schema):
    """`count` identical nodes, named `name-0`, `name-1`, ... unless their `names` are given."""

    name: Name
    names: tuple[Name, ...] = ()
    count: int = Field(default=1, ge=1, le=10_000)
    gpus: int = Field(ge=1, le=1024)
    pool: Name = DEFAULT_POOL
    island: str = ""
    cpus: PositiveFloat | None = None
    memory_gb: PositiveFloat | None = None

    @classmethod
    def _with_implied(cls, given: dict[str, Any]) -> dict[str, Any]:
        names = given.get("names")
        return {"count": len(names), **given} if isinstance(names, list | tuple) and names else given

    def nodes(self) -> list[Node]:
        """The group's nodes. Any beyond its `names`, as when a larger cluster is tried, are numbered."""
        names = [*self.names, *(f"{self.name}-{n}" for n in range(len(self.names), self.count))][: self.count]
        return [Node(name, self.gpus, self.pool, self.island, self.cpus, self.memory_gb) for name in names]


class EarlierPrice(Schema):
    """What a GPU-hour of a pool cost until a given time."""

    until: AwareDatetime
    price: float = Field(ge=0, le=1e6)


class GpuTypeSettings(Schema):
    """A type of GPU, by its maker's figures for one GPU. Teraflops are dense, and `teraflops` is at 16 bits.

    `link_gb_per_second` is to the node's other GPUs, in both directions together. The default is PCIe 4's.
    """

    name: Name
    memory_gb: float = Field(ge=1, le=10_000)
    teraflops: float = Field(ge=1, le=1e6)
    memory_gb_per_second: float = Field(ge=30, le=1e6)
    link_gb_per_second: float = Field(default=64, ge=4, le=1e6)
    fp8_teraflops: float | None = Field(default=None, ge=1, le=1e6)
    fp4_teraflops: float | None = Field(default=None, ge=1, le=1e6)


class PoolSettings(Schema):
    """What is known of a pool's GPUs.

    `price` is for an hour of a whole GPU, since the last of `earlier_prices`. One unit of the pool is
    `gpu_share` of a GPU, and jobs ask for it as `gpu_resource`. If `spot` is unset, nodes' labels decide.
    """

    name: Name = DEFAULT_POOL
    manager: ManagerName | None = None
    gpu_type: Name | None = None
    gpu_memory_gb: PositiveFloat | None = None
    gpu_resource: Name | None = None
    gpu_share: float | None = Field(default=None, gt=0, le=1)
    spot: bool | None = None
    speed: float = Field(default=1, ge=0.01, le=100)
    price: float | None = Field(default=None, ge=0, le=1e6)
    earlier_prices: tuple[EarlierPrice, ...] = ()

    @classmethod
    def _with_implied(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A MIG profile's name gives its memory."""
        names = (given.get(key) for key in ("gpu_resource", "gpu_type", "name"))
        sizes = (unit_in(name).memory_gb for name in names if isinstance(name, str))
        memory_gb = next(filter(None, sizes), None)
        return {"gpu_memory_gb": memory_gb, **given} if memory_gb else given

    @property
    def unit(self) -> GpuUnit:
        """The unit that its resource, its type or its own name tells of."""
        resource, typed = unit_in(self.gpu_resource), unit_in(self.gpu_type)
        profile = resource.profile or typed.profile or unit_in(self.name).profile
        return GpuUnit(profile, resource.sharing or typed.sharing)

    @model_validator(mode="after")
    def _a_known_resource(self) -> Self:
        resource = self.gpu_resource
        if resource in SLURM_SHARING and self.gpu_share is None:
            raise ValueError(f"{resource} needs a gpu_share; with 4 of them on each GPU, write 0.25")
        if resource not in (None, *SLURM_SHARING) and not re.fullmatch(
            r"[a-z0-9.-]+/[\w.-]+", resource or ""
        ):
            raise ValueError("gpu_resource is not understood; write one like amd.com/gpu, or shard or mps")
        return self

    @model_validator(mode="after")
    def _one_price_at_a_time(self) -> Self:
        if self.earlier_prices and self.price is None:
            raise ValueError("earlier_prices needs a price to follow them; give the current one as price")
        if len({earlier.until for earlier in self.earlier_prices}) < len(self.earlier_prices):
            raise ValueError("two earlier_prices have the same until; remove one")
        return self


class BudgetSettings(Schema):
    """What a team may spend in a calendar month, in `gpu_hours` or in `money`.

    Once that is spent, the priority of its jobs is multiplied by `priority_factor`.
    """

    gpu_hours: float | None = Field(default=None, ge=0.01, le=1e15)
    money: float | None = Field(default=None, ge=0.01, le=1e15)
    priority_factor: float = Field(default=1, ge=0.001, le=1)

    @model_validator(mode="after")
    def _in_one_unit(self) -> Self:
        if (self.gpu_hours is None) == (self.money is None):
            raise ValueError("give either gpu_hours or money, as in {gpu_hours: 5000}")
        return self


class TeamSettings(Schema):
    """A team: its quota, fair share and budget, and the accounts or namespaces that belong to it."""

    name: Name
    quota: int | None = Field(default=None, ge=0)
    borrow: int = Field(default=0, ge=0)
    share: PositiveFloat = 1
    accounts: tuple[Name, ...] = ()
    namespaces: tuple[Name, ...] = ()
    max_priority: PositiveFloat = 1
    budget: BudgetSettings | None = None

    @model_validator(mode="after")
    def _borrows_beyond_a_quota(self) -> Self:
        if self.borrow and self.quota is None:
            raise ValueError("borrow counts GPUs above a quota; give a quota, or remove it")
        return self


class QueueSettings(Schema):
    """A queue of jobs, and whether gpuplan applies its decisions to it.

    With `control: hold`, its jobs wait until gpuplan starts them. With `priority`, Slurm starts them, and
    gpuplan only sets their order. The checkpoint interval and the restart time are for jobs that state none.
    """

    name: Name
    apply: bool = False
    control: Literal["hold", "priority"] = "hold"
    checkpointable: bool = False
    checkpoint_interval_minutes: float | None = Field(default=None, ge=0, le=24 * 60)
    restart_minutes: float = Field(default=0, ge=0, le=24 * 60)


class MaintenanceSettings(Schema):
    """A maintenance window. With no `nodes`, it covers them all."""

    name: Name
    start: AwareDatetime
    end: AwareDatetime
    nodes: tuple[Name, ...] = ()

    @model_validator(mode="after")
    def _takes_time(self) -> Self:
        if self.end <= self.start:
            raise ValueError("end must be after start")
        return self


class BillingSettings(Schema):
    """Who pays for what, in the usage report.

    `headroom` and `lost_work` name who pays: the `team` that held the GPUs, or the `cluster`. `baseline`
    is the policy that the site would run without gpuplan: by default backfill on Slurm, and else first fit.
    """

    time_zone: Zone = "UTC"
    headroom: Literal["team", "cluster"] = "team"
    lost_work: Literal["team", "cluster"] = "cluster"
    baseline: Baseline | None = None
