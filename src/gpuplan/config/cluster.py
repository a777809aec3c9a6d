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
    """A group of identical nodes."""

    name: Name
    """The group's name. Its nodes are called `NAME-0`, `NAME-1` and so on, unless you give their `names`."""
    names: tuple[Name, ...] = ()
    """The nodes' real names, as the cluster manager knows them. A real node that is not named joins the pool
    of its GPU type. A machine's slices are a node of their own, named like `n1@1g.10gb` or `n1@shard`.
    """
    count: int = Field(default=1, ge=1, le=10_000)
    """How many nodes the group has. If you give `names`, the default is the number of those."""
    gpus: int = Field(ge=1, le=1024)
    """The GPUs in each node. In a pool of slices, it counts slices."""
    pool: Name = DEFAULT_POOL
    """The pool that the nodes are in. A pool holds one type of GPU, and a job or a service stays within one
    pool.
    """
    island: str = ""
    """The fabric that joins the nodes, such as one InfiniBand switch. A job's nodes all lie on one island."""
    cpus: PositiveFloat | None = None
    """The CPUs that each node has for jobs. If it is unset, there is no limit. On a live cluster, the
    manager's own figure is used.
    """
    memory_gb: PositiveFloat | None = None
    """The memory that each node has for jobs. If it is unset, there is no limit. On a live cluster, the
    manager's own figure is used.
    """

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
    """When this price ended."""
    price: float = Field(ge=0, le=1e6)
    """What an hour of a whole GPU cost until then."""


class GpuTypeSettings(Schema):
    """A type of GPU, described by its maker's figures for one GPU.

    A pool, a job or `gpuplan estimate` may name it. It takes the place of a built-in type of the same name.
    """

    name: Name
    """A name such as `MI325X`. It matches any name that holds these words, such as `AMD-Instinct-MI325X`."""
    memory_gb: float = Field(ge=1, le=10_000)
    """The memory of one GPU."""
    teraflops: float = Field(ge=1, le=1e6)
    """Its dense TFLOP/s at 16 bits. Makers often quote twice this figure, with sparsity."""
    memory_gb_per_second: float = Field(ge=30, le=1e6)
    """Its memory bandwidth."""
    link_gb_per_second: float = Field(default=64, ge=4, le=1e6)
    """Its bandwidth to the node's other GPUs, in both directions together. The default is that of PCIe 4."""
    fp8_teraflops: float | None = Field(default=None, ge=1, le=1e6)
    """Its dense TFLOP/s at 8 bits, if it computes in them."""
    fp4_teraflops: float | None = Field(default=None, ge=1, le=1e6)
    """Its dense TFLOP/s at 4 bits, if it computes in them."""


class PoolSettings(Schema):
    """What is known of a pool, which is the nodes that have one type of GPU.

    A pool needs an entry only if there is something to say of it. Each kind of slice is a pool of its own.
    """

    name: Name = DEFAULT_POOL
    """The pool's name, as in `nodes[].pool`. A MIG profile in it, as in `h100-1g.10gb`, makes it a pool of
    those slices.
    """
    manager: ManagerName | None = None
    """The cluster manager that runs the pool. It is needed only if both are configured. Nothing is lent from
    one manager's pools to the other's.
    """
    gpu_type: Name | None = None
    """The type of its GPUs, such as `H100`. Run-time estimates depend on it, and a real node that is not
    named in `nodes` joins the pool of its type.
    """
    gpu_memory_gb: PositiveFloat | None = None
    """The memory of each GPU. A job that needs more is kept off the pool. By default it is that of the MIG
    profile or of `gpu_type`.
    """
    gpu_resource: Name | None = None
    """The resource that its jobs ask for, such as `amd.com/gpu`. On Kubernetes the default is
    `kubernetes.gpu_resource`. On Slurm it is `shard` or `mps`, if anything, and those need a `gpu_share`. New
    in version 2.
    """
    gpu_share: float | None = Field(default=None, gt=0, le=1)
    """The part of a GPU that one of the pool's slices is, for the bill and the capacity. By default it comes
    from the MIG profile or the nodes' labels, or else it is 1. New in version 2.
    """
    spot: bool | None = None
    """Whether its nodes may be taken away. gpuplan starts only checkpointable jobs on such nodes. If it is
    unset, each Kubernetes node's labels decide. New in version 2.
    """
    speed: float = Field(default=1, ge=0.01, le=100)
    """How many times as fast as forecast a job runs here. Run times in the history are taken to be those at
    speed 1, wherever the job ran.
    """
    price: float | None = Field(default=None, ge=0, le=1e6)
    """What an hour of a whole GPU costs now, in `currency`, even in a pool of slices. A pool with no price
    costs nothing on the bill.
    """
    earlier_prices: tuple[EarlierPrice, ...] = ()
    """What it cost before, so that reports of the past stay right when `price` changes."""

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
    """What a team may spend in a calendar month of `billing.time_zone`.

    Give either `gpu_hours` or `money`. Nothing carries over to the next month, and a budget never refuses or
    holds a job.
    """

    gpu_hours: float | None = Field(default=None, ge=0.01, le=1e15)
    """The budget in GPU-hours."""
    money: float | None = Field(default=None, ge=0.01, le=1e15)
    """The budget in `currency`. Every pool then needs a `price`."""
    priority_factor: float = Field(default=1, ge=0.001, le=1)
    """Once the budget is spent, the priority of the team's jobs is multiplied by this. The priority comes
    back when the month turns or the budget is raised.
    """

    @model_validator(mode="after")
    def _in_one_unit(self) -> Self:
        if (self.gpu_hours is None) == (self.money is None):
            raise ValueError("give either gpu_hours or money, as in {gpu_hours: 5000}")
        return self


class TeamSettings(Schema):
    """A group of users who share a quota, a fair share and a budget.

    A team that is not listed has no limit and no fair share. Quotas and shares count a slice as one GPU.
    """

    name: Name
    """The team's name, as in a job's `team`."""
    quota: int | None = Field(default=None, ge=0)
    """The GPUs that it is owed. Jobs within their team's quota are offered free GPUs before any that would
    borrow. If it is unset, the team has no limit.
    """
    borrow: int = Field(default=0, ge=0)
    """The GPUs that it may hold beyond its `quota`. A checkpointable job that borrows may be stopped for one
    that is within its own team's quota.
    """
    share: PositiveFloat = 1
    """Its fair share of the listed teams' use, relative to their shares. A team that has used less than its
    share goes sooner, and one that has used more goes later.
    """
    accounts: tuple[Name, ...] = ()
    """The Slurm accounts whose jobs are the team's. By default it is the account with the team's name."""
    namespaces: tuple[Name, ...] = ()
    """The Kubernetes namespaces whose jobs are the team's. By default it is the namespace with the team's
    name.
    """
    max_priority: PositiveFloat = 1
    """The highest priority that its jobs may claim for themselves. It does not limit `gpuplan priority`."""
    budget: BudgetSettings | None = None
    """What it may spend in a month. New in version 2."""

    @model_validator(mode="after")
    def _borrows_beyond_a_quota(self) -> Self:
        if self.borrow and self.quota is None:
            raise ValueError("borrow counts GPUs above a quota; give a quota, or remove it")
        return self


class QueueSettings(Schema):
    """A queue of jobs, and whether gpuplan applies its decisions to it."""

    name: Name
    """A Slurm partition, a value of the Kubernetes label `gpuplan/queue`, or one of Kueue's AdmissionChecks.
    In a job table, it is the `queue` column.
    """
    apply: bool = False
    """Whether gpuplan acts on the queue's jobs. With `false` the queue is in shadow mode, where gpuplan only
    records what it would do. Switching it off hands nothing back, so follow that with `gpuplan release` and
    `gpuplan resume`.
    """
    control: Literal["hold", "priority"] = "hold"
    """How gpuplan acts. With `hold`, jobs wait until gpuplan starts them. With `priority`, which only Slurm
    has, gpuplan sets their order and Slurm starts them. In a held Slurm partition, users may not change a
    job's partition or node list, or give it a new comment of over 600 bytes. New in version 2.
    """
    checkpointable: bool = False
    """Whether all of its jobs can resume from a checkpoint, and so may be stopped. A job can also say that
    for itself.
    """
    checkpoint_interval_minutes: float | None = Field(default=None, ge=0, le=24 * 60)
    """The time between the checkpoints of a job that states none. The default is
    `planning.lost_work_minutes`. New in version 2.
    """
    restart_minutes: float = Field(default=0, ge=0, le=24 * 60)
    """How long a job that states no restart time takes to resume from a checkpoint. New in version 2."""


class MaintenanceSettings(Schema):
    """A time in which some nodes take no work.

    gpuplan starts a job there only if it is likely to end first, and moves services away beforehand. It stops
    no job for maintenance.
    """

    name: Name
    """What the window is called in the reasons why jobs wait."""
    start: AwareDatetime
    """When the nodes close."""
    end: AwareDatetime
    """When they open again."""
    nodes: tuple[Name, ...] = ()
    """The nodes that close. If none is named, all of them do."""

    @model_validator(mode="after")
    def _takes_time(self) -> Self:
        if self.end <= self.start:
            raise ValueError("end must be after start")
        return self


class BillingSettings(Schema):
    """Who pays for what in the usage report, and what savings are compared with."""

    time_zone: Zone = "UTC"
    """The zone in which the months of bills, budgets and savings begin, such as `Europe/Berlin`."""
    headroom: Literal["team", "cluster"] = "team"
    """Who pays for the GPUs that a service holds above its demand: its team, or the cluster as a whole."""
    lost_work: Literal["team", "cluster"] = "cluster"
    """Who pays for the work that is lost when a job is stopped: its team, or the cluster as a whole."""
    baseline: Baseline | None = None
    """The policy that you would run without gpuplan. The default is `backfill` on Slurm, and otherwise
    `first-fit`. New in version 2.
    """
