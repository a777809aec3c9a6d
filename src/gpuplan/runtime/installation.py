"""An installation's parts, opened together, and the observation that keeps its history up to date."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pandas as pd
from sqlalchemy import Engine

from gpuplan.clusters.persistent import PersistentCluster
from gpuplan.clusters.protocol import Cluster
from gpuplan.config.settings import Settings
from gpuplan.control.memory import Memory
from gpuplan.domain.snapshot import Snapshot
from gpuplan.domain.units import Instant
from gpuplan.history.demand import demand_table
from gpuplan.history.jobs import job_table
from gpuplan.storage.database import open_database
from gpuplan.storage.history import History, Origin
from gpuplan.storage.journal import Journal


@dataclass(frozen=True, slots=True)
class Installation:
    """What is observed on `cluster` enters the history of `origin`."""

    settings: Settings
    engine: Engine
    cluster: Cluster
    origin: Origin
    clock: Callable[[], Instant] = time.time

    @property
    def journal(self) -> Journal:
        return Journal(self.engine)

    @property
    def history(self) -> History:
        return History(self.engine, self.origin)

    def memory(self) -> Memory:
        last = self.journal.last_commitment()
        return last.memory if last else Memory()

    def observe(self) -> Snapshot:
        """Look at the cluster, and store what is new since the last commitment. Repeating it is harmless."""
        last = self.journal.last_commitment()
        since = last.time if last else 0.0
        snapshot = self.cluster.observe(self.clock())
        self.history.add_jobs(job_table(self.cluster.ended_since(since), (), snapshot.time))
        self.history.add_demand(demand_table(self.cluster.demand_since(since)))
        return snapshot

    def jobs(self, snapshot: Snapshot, since: Instant | None = None) -> pd.DataFrame:
        """The cluster's job table. Its unfinished jobs come from the snapshot, so none is ever stale."""
        unfinished = job_table(snapshot.running, snapshot.waiting, snapshot.time)
        jobs = pd.concat([unfinished, self.history.jobs(since)]).drop_duplicates(
            ["id", "submitted", "attempt"]
        )
        return jobs.sort_values(["submitted", "id", "attempt"], ignore_index=True)


@contextmanager
def open_installation(settings: Settings, clock: Callable[[], Instant] = time.time) -> Iterator[Installation]:
    with open_database(settings.state_dir) as engine:
        yield Installation(settings, engine, PersistentCluster(settings), "synthetic", clock)
