"""The one file that configures an installation, and the checks between its sections."""

from pathlib import Path
from typing import Self, get_args

from pydantic import Field, PositiveFloat, field_validator, model_validator

from gpuplan.config import connections
from gpuplan.config.cluster import (
    BillingSettings,
    GpuTypeSettings,
    MaintenanceSettings,
    NodeGroup,
    PoolSettings,
    QueueSettings,
    TeamSettings,
)
from gpuplan.config.documents import Schema, require_unique, validate
from gpuplan.config.names import InstallationName, Names
from gpuplan.config.parsing import read_document
from gpuplan.config.replay import ReplaySettings
from gpuplan.config.services import ServiceSettings
from gpuplan.config.values import Name
from gpuplan.config.web import WebhookSettings, WebSettings
from gpuplan.model.cluster import Maintenance, Node
from gpuplan.model.errors import InputError
from gpuplan.model.jobs import JobSpec, ManagerName
from gpuplan.model.snapshot import ServiceState
from gpuplan.model.units import HOUR, MINUTE, Instant

FORMAT_VERSION = 2
FLOW_START_SECONDS = 60
MOST_NODES = 100_000


class ScheduleSettings(Schema):
    """How often gpuplan replans, retrains and looks at the cluster."""

    replan_minutes: float | None = Field(default=None, ge=0.1, le=24 * 60)
    """The time between replans, each of which solves the MILP. By default there is one in each step. The
    heuristic alone decides a step that has none.
    """
    retrain_hours: float = Field(default=24, ge=0.01, le=365 * 24)
    """The time between retrains of the forecasters. A daily one runs at midnight UTC."""
    poll_seconds: float = Field(default=3, ge=0.1, le=60)
    """The pause between looks at the cluster. On Kubernetes, any change ends the pause. On Slurm, it is
    shorter just after gpuplan has started or stopped a job, and up to twice as long otherwise.
    """
    watchdog_minutes: float = Field(default=5, ge=0.05, le=24 * 60)
    """How long the planner may be silent before the watchdog releases the cluster. If workers replan with no
    event loop, set it above the time between replans.
    """


class SimulationSettings(Schema):
    """The synthetic workload of the simulated cluster, which runs when no cluster manager is configured."""

    seed: int = Field(default=0, ge=0, lt=2**32)
    """Each seed gives another workload."""
    job_load: float = Field(default=0.95, gt=0, le=3)
    """The jobs ask for this share of the GPUs that the services' peaks leave."""


class PlanningSettings(Schema):
    """How far plans look, how long the solver may take, and when jobs may be stopped."""

    horizon_hours: float = Field(default=24, ge=4, le=72)
    """How far ahead a plan looks."""
    half_life_hours: PositiveFloat = 12
    """Work that is done this far ahead is worth half as much as work done now."""
    time_limit_seconds: PositiveFloat = 30
    """The limit on each solve of the MILP. A scheduled replan begins this time and one more minute before its
    step, but at most half a step before.
    """
    lost_work_minutes: float = Field(default=30, ge=0, le=24 * 60)
    """The work that a checkpointable job loses when it is stopped, if neither it nor its queue states a
    checkpoint interval. Its restart time is lost too.
    """
    preempt_for_jobs: bool = True
    """Whether a checkpointable job may be stopped for a more urgent job, or to restart on more GPUs. With
    `false`, jobs are stopped only for services, quotas and spot nodes that are about to be taken away. New in
    version 2.
    """
    max_stops_per_day: int = Field(default=4, ge=1)
    """A job that has been stopped this often for each day since its submission is no longer stopped for
    another job. The first day counts as a whole one. New in version 2.
    """
    usage_half_life_days: PositiveFloat = 7
    """GPU time that a team used this long ago counts half towards its fair share."""


class ApprovalSettings(Schema):
    """Which jobs wait until an operator runs `gpuplan approve`. By default, none does.

    A job is costed at its GPUs times its time limit, in the dearest pool that it may use. With no time limit,
    the 90th percentile of its forecast run time is taken.
    """

    above_gpu_hours: float | None = Field(default=None, ge=0)
    """A job waits if it may take more GPU-hours than this."""
    above_cost: float | None = Field(default=None, ge=0)
    """A job waits if it may cost more than this, in `currency`. Every pool then needs a `price`."""


class Settings(Schema):
    """One YAML file configures an installation, and only `nodes` is required.

    Commands read `./gpuplan.yaml`, or the file that `--config` or `GPUPLAN_CONFIG` names. A running
    `gpuplan up` follows an edit within seconds, and keeps the last good configuration if the edit is invalid.
    Restart it after you change `name`, `state_dir`, `step_minutes`, the flows' schedules, `web` or a port, or
    remove `slurm` or `kubernetes`.
    """

    version: int = FORMAT_VERSION
    """The version of this file's format. A file of version 1, or with no version, opens as it is, and gpuplan
    never rewrites it. You may add the keys of version 2 to such a file, but release 0.1 refuses them.
    """
    name: InstallationName | None = None
    """The installation's name, such as `staging`, in up to 40 lower-case letters, digits and hyphens. It
    keeps installations apart on a shared Prefect or MLflow. Change it only while gpuplan is stopped. Models
    stay under the old name, so retrain afterwards. New in version 2.
    """
    state_dir: Path = Path(".gpuplan")
    """The folder for the database, the models and the logs. A relative path lies beside the configuration
    file. Keep it on a local disk, since the locks are file locks.
    """
    step_minutes: int = Field(default=30, ge=5, le=240)
    """The length of a step, which is the unit of time in a plan. Steps align to the clock, in UTC."""
    nodes: tuple[NodeGroup, ...] = Field(min_length=1)
    """The cluster's nodes, in groups of identical ones. There may be 100,000 nodes in all."""
    pools: tuple[PoolSettings, ...] = ()
    """The type, price and other facts of each pool's GPUs."""
    gpu_types: tuple[GpuTypeSettings, ...] = ()
    """Types of GPU that gpuplan does not know, or whose figures you want to correct. New in version 2."""
    currency: Name = "USD"
    """The label on prices and costs."""
    billing: BillingSettings = BillingSettings()
    """Who pays for what in the usage report."""
    services: tuple[ServiceSettings, ...] = ()
    """The real-time inference services."""
    teams: tuple[TeamSettings, ...] = ()
    """The teams that share the cluster."""
    queues: tuple[QueueSettings, ...] = ()
    """The queues of jobs, and whether gpuplan acts on each."""
    approval: ApprovalSettings = ApprovalSettings()
    """Which costly jobs wait for an operator. New in version 2."""
    maintenance: tuple[MaintenanceSettings, ...] = ()
    """Times in which nodes take no work."""
    slurm: connections.SlurmSettings | None = None
    """How to reach Slurm. With neither this nor `kubernetes`, the cluster is simulated."""
    kubernetes: connections.KubernetesSettings | None = None
    """How to reach Kubernetes."""
    prometheus: connections.PrometheusSettings | None = None
    """Where services' demand and GPUs' utilization come from. Without it, no service on a real cluster lends
    GPUs.
    """
    database: connections.DatabaseSettings = connections.DatabaseSettings()
    """Your own PostgreSQL, in place of SQLite."""
    web: WebSettings = WebSettings()
    """Where the dashboard and the API listen."""
    webhook: WebhookSettings = WebhookSettings()
    """What the webhook reports. New in version 2."""
    planning: PlanningSettings = PlanningSettings()
    """How far plans look, and when jobs may be stopped."""
    schedule: ScheduleSettings = ScheduleSettings()
    """How often gpuplan replans, retrains and looks at the cluster."""
    prefect: connections.PrefectSettings = connections.PrefectSettings()
    """The bundled Prefect server, or your own."""
    mlflow: connections.MlflowSettings = connections.MlflowSettings()
    """The bundled MLflow server, or your own."""
    simulation: SimulationSettings = SimulationSettings()
    """The simulated cluster's workload."""
    replay: ReplaySettings = ReplaySettings()
    """Limits and chains that bind only simulations. New in version 2."""

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a configuration file. A relative path in it lies beside the file, wherever a command runs."""
        document = read_document(path)
        # A bare `slurm:` must not quietly mean the simulated cluster.
        document |= {
            k: {} for k, v in document.items() if v is None and str(k).lower() in get_args(ManagerName)
        }
        settings = validate(cls, document, source=str(path))
        found: dict[str, object] = {"state_dir": _beside(path, "state_dir", settings.state_dir)}
        if (kubernetes := settings.kubernetes) and kubernetes.kubeconfig:
            kubeconfig = _beside(path, "kubernetes.kubeconfig", kubernetes.kubeconfig)
            found["kubernetes"] = kubernetes.model_copy(update={"kubeconfig": kubeconfig})
        return settings.model_copy(update=found)

    @property
    def names(self) -> Names:
        return Names(self.name)

    @property
    def step_seconds(self) -> float:
        return self.step_minutes * MINUTE

    @property
    def replan_seconds(self) -> float:
        return (self.schedule.replan_minutes or self.step_minutes) * MINUTE

    @property
    def retrain_seconds(self) -> float:
        return self.schedule.retrain_hours * HOUR

    @property
    def horizon_steps(self) -> int:
        return round(self.planning.horizon_hours * 60 / self.step_minutes)

    def step_start(self, time: Instant) -> Instant:
        """The start of the step that `time` lies in. Steps align to the clock."""
        return time - time % self.step_seconds

    def cluster_nodes(self) -> tuple[Node, ...]:
        return tuple(node for group in self.nodes for node in group.nodes())

    def windows(self) -> tuple[Maintenance, ...]:
        """The maintenance windows, each with the names of all the nodes that it covers."""
        every_node = tuple(node.name for node in self.cluster_nodes())
        return tuple(
            Maintenance(w.name, w.start.timestamp(), w.end.timestamp(), w.nodes or every_node)
            for w in self.maintenance
        )

    @property
    def solve_lead_seconds(self) -> float:
        """How long before a step its MILP is begun: time for the flow to start, and for the solver."""
        return min(FLOW_START_SECONDS + self.planning.time_limit_seconds, self.step_seconds / 2)

    def may_stop(self, job: JobSpec) -> bool:
        """Whether gpuplan manages the job, and it or its queue is checkpointable."""
        if job.checkpointable or not job.managed:
            return job.managed
        queue = self.queue(job.queue)
        return queue is not None and queue.checkpointable

    def controls_start(self, job: JobSpec) -> bool:
        """Whether the job is in a queue where nothing starts until gpuplan says so."""
        queue = self.queue(job.queue)
        return job.manager is None or (queue is not None and queue.apply and queue.control == "hold")

    def pod_gpus(self, service: ServiceSettings, state: ServiceState | None = None) -> int:
        """The GPUs in one pod of a service. Unless `state` says, a replica spans as few nodes as it can."""
        if state and state.pod_gpus:
            return state.pod_gpus
        if service.kind != "LeaderWorkerSet":
            return service.replica_gpus
        largest = max(group.gpus for group in self.nodes if group.pool == service.pool)
        return next(gpus for gpus in range(largest, 0, -1) if not service.replica_gpus % gpus)

    def queue(self, name: str) -> QueueSettings | None:
        for queue in self.queues:  # A generator would take several times as long, and the solvers ask often.
            if queue.name == name:
                return queue
        return None

    @property
    def applied_queues(self) -> set[str]:
        return {queue.name for queue in self.queues if queue.apply}

    @property
    def held_queues(self) -> set[str]:
        """The applied queues whose jobs gpuplan starts."""
        return {queue.name for queue in self.queues if queue.apply and queue.control == "hold"}

    @property
    def ranked_queues(self) -> set[str]:
        """The applied queues whose jobs gpuplan only puts in order."""
        return self.applied_queues - self.held_queues

    @property
    def managers(self) -> tuple[ManagerName, ...]:
        """The cluster managers that are configured. With none, the cluster is the simulated one."""
        return tuple(name for name in get_args(ManagerName) if getattr(self, name) is not None)

    def pools_of(self, manager: ManagerName) -> tuple[str, ...]:
        """The names of a manager's pools. With only one manager, a pool need not name it."""
        sole = self.managers[0] if len(self.managers) == 1 else None
        return tuple(pool.name for pool in self.cluster_pools() if (pool.manager or sole) == manager)

    def seconds_lost(self, job: JobSpec, run_seconds: float) -> float:
        """The work that a job loses if it is stopped after running for `run_seconds`.

        That is a checkpoint interval and the time to restart, or the whole run if it is not checkpointable.
        """
        if not self.may_stop(job):
            return run_seconds
        interval, restart = self.checkpoint_defaults(job.queue)
        if job.checkpoint_interval_seconds is not None:
            interval = job.checkpoint_interval_seconds
        if job.restart_seconds is not None:
            restart = job.restart_seconds
        return min(run_seconds, interval + restart)

    def checkpoint_defaults(self, queue_name: str) -> tuple[float, float]:
        """The checkpoint interval and the restart time, in seconds, of a queue's jobs that state none."""
        interval, restart = self.planning.lost_work_minutes, 0.0
        if queue := self.queue(queue_name):
            restart = queue.restart_minutes
            if queue.checkpoint_interval_minutes is not None:
                interval = queue.checkpoint_interval_minutes
        return interval * MINUTE, restart * MINUTE

    def cluster_pools(self) -> tuple[PoolSettings, ...]:
        """Every pool that has a node, described or not."""
        return tuple(map(self.pool, dict.fromkeys(group.pool for group in self.nodes)))

    def pool(self, name: str) -> PoolSettings:
        return next((pool for pool in self.pools if pool.name == name), None) or PoolSettings(name=name)

    @field_validator("version")
    @classmethod
    def _migrated(cls, version: int) -> int:
        """Version 2 only added keys that have defaults, so a file of version 1 needs no other change."""
        if not 1 <= version <= FORMAT_VERSION:
            raise ValueError(
                f"this gpuplan reads versions 1 to {FORMAT_VERSION}; upgrade it to read a newer file"
            )
        return FORMAT_VERSION

    @field_validator("nodes")
    @classmethod
    def _within_the_limit(cls, groups: tuple[NodeGroup, ...]) -> tuple[NodeGroup, ...]:
        if (count := sum(group.count for group in groups)) > MOST_NODES:
            raise ValueError(f"{count:,} nodes is over the limit of {MOST_NODES:,}; check each count")
        return groups

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _check_consistency(self)
        return self


def _beside(file: Path, key: str, given: Path) -> Path:
    try:
        return (file.parent / given.expanduser()).resolve()
    except (OSError, RuntimeError, ValueError):
        raise InputError(f"{file}: {key}: {str(given)!r} is not a usable path; write it in full") from None


def _check_consistency(settings: Settings) -> None:
    """Check the sections against each other. Each message begins with the key to change."""
    require_unique("gpu_types", (gpu.name.lower() for gpu in settings.gpu_types))
    _pools_have_nodes(settings)
    _each_pool_has_one_manager(settings)
    _names_are_unique_and_known(settings)
    _services_fit(settings)
    _money_has_prices(settings)


def _money_has_prices(settings: Settings) -> None:
    """A limit in money needs a price for every pool, since one with no price would count as free."""
    if not (pool := next((pool.name for pool in settings.cluster_pools() if pool.price is None), None)):
        return
    fix = f"the pool '{pool}' has no price; give it one, which may be 0, or count GPU-hours"
    if settings.approval.above_cost is not None:
        raise ValueError(f"approval.above_cost: {fix}")
    for index, team in enumerate(settings.teams):
        if team.budget and team.budget.money:
            raise ValueError(f"teams[{index}].budget.money: {fix}")


def _pools_have_nodes(settings: Settings) -> None:
    require_unique("pools", (pool.name for pool in settings.pools))
    for index, pool in enumerate(settings.pools):
        if all(group.pool != pool.name for group in settings.nodes):
            raise ValueError(f"pools[{index}].name: no node is in '{pool.name}'; name a node's pool")


def _each_pool_has_one_manager(settings: Settings) -> None:
    managed = {pool for manager in settings.managers for pool in settings.pools_of(manager)}
    for pool in settings.cluster_pools() if settings.managers else ():
        if pool.name not in managed:
            raise ValueError(f"pools: give '{pool.name}' a manager: {' or '.join(settings.managers)}")
    for index, queue in enumerate(settings.queues):
        if queue.control == "priority" and settings.managers == ("kubernetes",):
            raise ValueError(f"queues[{index}].control: only Slurm can be steered by priority; remove it")
    for index, service in enumerate(settings.services):
        if settings.managers and not (service.deployment and service.pool in settings.pools_of("kubernetes")):
            raise ValueError(
                f"services[{index}]: needs a deployment, in a pool of Kubernetes. Slurm has nothing "
                "to scale: keep GPUs that serve there in a job or a reservation"
            )


def _names_are_unique_and_known(settings: Settings) -> None:
    require_unique("teams", (team.name for team in settings.teams))
    require_unique("queues", (queue.name for queue in settings.queues))
    require_unique("teams[].accounts", (account for team in settings.teams for account in team.accounts))
    require_unique("teams[].namespaces", (space for team in settings.teams for space in team.namespaces))
    names = [node.name for node in settings.cluster_nodes()]
    require_unique("nodes[].names", names)
    for index, window in enumerate(settings.maintenance):
        if unknown := sorted(set(window.nodes) - set(names)):
            raise ValueError(
                f"maintenance[{index}].nodes: '{unknown[0]}' is no node; write one like '{names[0]}'"
            )


def _services_fit(settings: Settings) -> None:
    require_unique("nodes", (group.name for group in settings.nodes))
    require_unique("services", (service.name for service in settings.services))
    for index, service in enumerate(settings.services):
        groups = [group for group in settings.nodes if group.pool == service.pool]
        if not groups:
            raise ValueError(f"services[{index}].pool: no node is in '{service.pool}'; name a node's pool")
        if (pod := settings.pod_gpus(service)) > (largest := max(group.gpus for group in groups)):
            raise ValueError(
                f"services[{index}].replica_gpus: the largest node of pool '{service.pool}' has {largest} "
                "GPUs; lower it, or write kind: LeaderWorkerSet for replicas that span nodes"
            )
        room = sum(g.count * (g.gpus - g.gpus % pod) for g in groups)
        floor = sum(other.min_gpus for other in settings.services if other.pool == service.pool)
        if (wanted := max(floor, service.max_gpus)) > room:
            raise ValueError(
                f"services[{index}]: needs room for {wanted} GPUs in pool '{service.pool}', which has "
                f"{room} for its replicas; lower min_gpus or max_gpus, or add nodes"
            )
