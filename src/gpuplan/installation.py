"""An installation: one configuration with its database and its cluster, opened together."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

import pandas as pd
from sqlalchemy import Engine

from gpuplan.config.settings import Settings
from gpuplan.ingest.jobs import job_table
from gpuplan.integrations.interface import Cluster
from gpuplan.integrations.real_cluster import RealCluster
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import Instant
from gpuplan.recording.accounting import AccountingReader
from gpuplan.recording.records import store_observed
from gpuplan.simulation.persistent_cluster import PersistentCluster
from gpuplan.storage import shared_state, state_folder
from gpuplan.storage.database import open_database
from gpuplan.storage.history import History, Origin
from gpuplan.storage.journal import Journal
from gpuplan.storage.presence import is_planner_present
from gpuplan.storage.renaming import Renaming, note_name, recent_renaming
from gpuplan.storage.state_folder import HeartbeatSource, Position


@dataclass(frozen=True, slots=True)
class Installation:
    """The open parts of an installation. What is observed on `cluster` enters the history of `origin`."""

    settings: Settings
    engine: Engine
    cluster: Cluster
    origin: Origin
    clock: Callable[[], Instant] = time.time
    accounting: AccountingReader | None = None

    @property
    def journal(self) -> Journal:
        return Journal(self.engine)

    @property
    def history(self) -> History:
        return History(self.engine, self.origin, self.settings.services)

    def renaming(self) -> Renaming | None:
        return recent_renaming(self.journal, self.settings.names, self.clock())

    def switch(self) -> Position:
        """The operator's switch, as it is now. The state folder then agrees with it."""
        return shared_state.switch_in_force(self.engine, self.settings)

    def beat(self, source: HeartbeatSource) -> None:
        """Record a heartbeat, for this machine and for any that shares the database."""
        state_folder.beat(self.settings.state_dir, source)
        shared_state.beat(self.engine, self.settings, source)

    def share_presence(self) -> None:
        """For the event loop: show other machines that it runs, and exchange the switch with them."""
        shared_state.beat(self.engine, self.settings, "loop")
        self.switch()

    def note_applied(self) -> None:
        """Record the queues and services that `release` must free."""
        shared_state.note_applied(self.engine, self.settings)

    def observe(self) -> Snapshot:
        """Take a snapshot of the cluster, and bring the whole history up to date. That may take minutes."""
        if self.accounting:
            self.accounting.catch_up(wait=True)
        return self.record(self.cluster.observe(self.clock()))

    def record(self, snapshot: Snapshot) -> Snapshot:
        """Store what is new up to this observation, and add any warnings to it. Repeating it is harmless.

        It leaves Slurm's accounting to `accounting`, so it is quick.
        """
        records = self.cluster.records(self.journal.get("marks") or {})
        warnings = store_observed(self.history, records, snapshot)
        warnings += self.accounting.warnings() if self.accounting else ()
        return replace(snapshot, warnings=(*snapshot.warnings, *warnings))

    def jobs(self, snapshot: Snapshot, since: Instant | None = None) -> pd.DataFrame:
        """The cluster's job table. Its unfinished jobs come from the snapshot, so none is ever stale."""
        unfinished = job_table(
            (a for a in snapshot.running if not a.terminating), snapshot.waiting, snapshot.time
        )
        stored = self.history.jobs(since)
        # A job that waits again has the number of its first attempt, whose record must not give way to it.
        waits, stopped = unfinished["outcome"] == "waiting", stored["outcome"] == "preempted"
        parts = [unfinished[~waits], stored[stopped], unfinished[waits], stored[~stopped]]
        jobs = pd.concat(parts).drop_duplicates(["id", "submitted", "attempt"])
        return jobs.sort_values(["submitted", "id", "attempt"], ignore_index=True)


@contextmanager
def open_installation(
    settings: Settings, clock: Callable[[], Instant] = time.time, read_only: bool = False
) -> Iterator[Installation]:
    """Open the database and the cluster, which is simulated if the settings name no manager.

    `read_only` forbids changes to the cluster. A caller that observes without the writer's lock must set it.
    """
    with open_database(settings) as engine:
        if not read_only:
            note_name(Journal(engine), settings.names, clock())
        if not settings.managers:
            yield Installation(settings, engine, PersistentCluster(settings), "synthetic", clock)
            return
        # With no event loop to come back to it soon, a manager must put nothing off.
        may_wait = not read_only and (
            is_planner_present(settings.state_dir) or shared_state.is_loop_beating(engine, settings)
        )
        with closing(RealCluster(settings, read_only, Journal(engine), may_wait)) as cluster:
            if not settings.slurm:
                yield Installation(settings, engine, cluster, "real", clock)
                return
            with closing(AccountingReader(settings, engine, clock)) as accounting:
                yield Installation(settings, engine, cluster, "real", clock, accounting)
