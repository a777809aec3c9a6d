import os
from dataclasses import dataclass, field, replace

from gpuplan.controller.writer import commit
from gpuplan.integrations.interface import ClusterRecords
from gpuplan.model.jobs import JobSpec
from gpuplan.model.snapshot import Refusal, Snapshot, StartJob
from gpuplan.model.units import HOUR
from gpuplan.training.champions import Models
from tests.installations import MONDAY_NOON

NOW = MONDAY_NOON


def job(id, gpus=8, **known):
    return JobSpec(id, **{"submitted": NOW - 60, "gpus": gpus, "limit_seconds": 2 * HOUR} | known)


@dataclass
class Scene:
    """A cluster that shows what a test puts on it."""

    nodes: tuple
    waiting: list = field(default_factory=list)
    running: list = field(default_factory=list)
    holdings: dict = field(default_factory=dict)
    stuck: dict = field(default_factory=dict)
    ended: list = field(default_factory=list)
    demand: list = field(default_factory=list)
    unlisted: dict = field(default_factory=dict)
    refusal: str | None = None

    def observe(self, now):
        more = {"stuck": self.stuck, "unlisted": self.unlisted}
        return Snapshot(now, self.nodes, self.waiting, self.running, self.holdings, **more)

    def records(self, marks):
        return ClusterRecords(self.ended, self.demand)

    def apply(self, actions):
        return [Refusal(a, self.refusal) for a in actions if self.refusal and isinstance(a, StartJob)]


def cycle_on(installation, **scene):
    commit(replace(installation, cluster=Scene(installation.settings.cluster_nodes(), **scene)), Models())
    now = installation.clock()
    os.utime(installation.settings.state_dir / "planner.heartbeat", (now, now))
