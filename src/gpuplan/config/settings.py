"""The one file that configures an installation."""

from pathlib import Path
from typing import Self, get_args

from pydantic import Field, PositiveFloat, field_validator, model_validator

from gpuplan.config.billing import BillingSettings
from gpuplan.config.consistency import check_consistency
from gpuplan.config.database import DatabaseSettings
from gpuplan.config.documents import Section, validate
from gpuplan.config.hardware import NodeGroup, PoolSettings
from gpuplan.config.kubernetes import KubernetesSettings
from gpuplan.config.operation import MlflowSettings, PrefectSettings, ScheduleSettings, SimulationSettings
from gpuplan.config.parsing import read_document
from gpuplan.config.prometheus import PrometheusSettings
from gpuplan.config.services import Name, ServiceSettings
from gpuplan.config.sharing import MaintenanceSettings, QueueSettings, TeamSettings
from gpuplan.config.slurm import SlurmSettings
from gpuplan.config.web import WebSettings
from gpuplan.domain.cluster import Node
from gpuplan.domain.errors import InputError
from gpuplan.domain.outage import Maintenance
from gpuplan.domain.units import HOUR, MINUTE, Instant
from gpuplan.domain.workloads import ManagerName, Submission

FORMAT_VERSION = 1
MOST_NODES = 100_000


class PlanningSettings(Section):
    horizon_hours: float = Field(default=24, ge=4, le=72)
    half_life_hours: PositiveFloat = 12
    time_limit_seconds: PositiveFloat = 30
    lost_work_minutes: float = Field(default=30, ge=0, le=24 * 60)
    usage_half_life_days: PositiveFloat = 7


class Settings(Section):
    version: int = FORMAT_VERSION
    state_dir: Path = Path(".gpuplan")
    step_minutes: int = Field(default=30, ge=5, le=240)
    nodes: tuple[NodeGroup, ...] = Field(min_length=1)
    pools: tuple[PoolSettings, ...] = ()
    currency: Name = "USD"
    billing: BillingSettings = BillingSettings()
    services: tuple[ServiceSettings, ...] = ()
    teams: tuple[TeamSettings, ...] = ()
    queues: tuple[QueueSettings, ...] = ()
    maintenance: tuple[MaintenanceSettings, ...] = ()
    slurm: SlurmSettings | None = None
    kubernetes: KubernetesSettings | None = None
    prometheus: PrometheusSettings | None = None
    database: DatabaseSettings = DatabaseSettings()
    web: WebSettings = WebSettings()
    planning: PlanningSettings = PlanningSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    prefect: PrefectSettings = PrefectSettings()
    mlflow: MlflowSettings = MlflowSettings()
    simulation: SimulationSettings = SimulationSettings()

    @classmethod
    def load(cls, path: Path) -> Self:
        """A relative path lies beside the file, wherever the command is run."""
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
        every_node = tuple(node.name for node in self.cluster_nodes())
        return tuple(
            Maintenance(w.name, w.start.timestamp(), w.end.timestamp(), w.nodes or every_node)
            for w in self.maintenance
        )

    def may_stop(self, job: Submission) -> bool:
        queue = self.queue(job.queue)
        return job.managed and (job.checkpointable or (queue is not None and queue.checkpointable))

    def queue(self, name: str) -> QueueSettings | None:
        return next((queue for queue in self.queues if queue.name == name), None)

    @property
    def managers(self) -> tuple[ManagerName, ...]:
        """With none, the cluster is the simulated one."""
        return tuple(name for name in get_args(ManagerName) if getattr(self, name) is not None)

    def pools_of(self, manager: ManagerName) -> tuple[str, ...]:
        sole = self.managers[0] if len(self.managers) == 1 else None
        return tuple(pool.name for pool in self.cluster_pools() if (pool.manager or sole) == manager)

    def seconds_lost(self, job: Submission, run_seconds: float) -> float:
        """What stopping it after that long throws away."""
        since_checkpoint = self.planning.lost_work_minutes * MINUTE
        return min(run_seconds, since_checkpoint) if self.may_stop(job) else run_seconds

    def cluster_pools(self) -> tuple[PoolSettings, ...]:
        """Every pool that has a node, described or not."""
        return tuple(map(self.pool, dict.fromkeys(group.pool for group in self.nodes)))

    def pool(self, name: str) -> PoolSettings:
        return next((pool for pool in self.pools if pool.name == name), None) or PoolSettings(name=name)

    @field_validator("version")
    @classmethod
    def _readable_version(cls, version: int) -> int:
        if version != FORMAT_VERSION:
            raise ValueError(f"this gpuplan reads version {FORMAT_VERSION}; upgrade it to read a newer file")
        return version

    @field_validator("nodes")
    @classmethod
    def _within_the_limit(cls, groups: tuple[NodeGroup, ...]) -> tuple[NodeGroup, ...]:
        if (count := sum(group.count for group in groups)) > MOST_NODES:
            raise ValueError(f"{count:,} nodes is over the limit of {MOST_NODES:,}; check each count")
        return groups

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        check_consistency(self)
        return self


def _beside(file: Path, key: str, given: Path) -> Path:
    try:
        return (file.parent / given.expanduser()).resolve()
    except (OSError, RuntimeError, ValueError):
        raise InputError(f"{file}: {key}: {str(given)!r} is not a usable path; write it in full") from None
