"""The real cluster, made of Slurm, Kubernetes or both, and Prometheus."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

from gpuplan.config.settings import Settings
from gpuplan.integrations.chunked_reads import read_in_chunks
from gpuplan.integrations.interface import (
    ClusterManager,
    ClusterRecords,
    Documents,
    ReleaseResult,
    Steerable,
    SteeringResult,
    Watchable,
)
from gpuplan.integrations.prometheus.source import Prometheus, ServiceHealth
from gpuplan.model.cluster import Maintenance
from gpuplan.model.errors import GpuplanError, OutageError
from gpuplan.model.jobs import Attempt, ManagerName
from gpuplan.model.services import DemandSample
from gpuplan.model.snapshot import Action, Refusal, ScaleService, Snapshot
from gpuplan.model.units import MINUTE, WEEK, Instant

# A new installation reads this far back.
PAST = 4 * WEEK
# Accounting and metrics arrive late, so each read overlaps the last.
OVERLAP = 10 * MINUTE


class RealCluster:
    """A `Cluster` that merges its managers and its metrics. While one is out, the rest carry on."""

    def __init__(
        self,
        settings: Settings,
        read_only: bool = False,
        journal: Documents | None = None,
        may_wait: bool = False,
    ) -> None:
        self._settings, self._read_only = settings, read_only
        self._journal, self._may_wait = journal, may_wait
        self._managers: dict[ManagerName, ClusterManager] = {}
        self._prometheus = Prometheus(settings) if settings.prometheus else None
        self._seen: dict[ManagerName, Snapshot] = {}
        self._metrics_stale: frozenset[str] = frozenset()
        self._wakes_on_changes = False
        self._health: tuple[Instant, object, ServiceHealth] | None = None

    def observe(self, now: Instant) -> Snapshot:
        return self._merged(lambda manager: manager.observe(now), now)

    def observe_if_closed(
        self, wanted: Sequence[Maintenance], withdrawn: Sequence[Maintenance], now: Instant
    ) -> Snapshot:
        return self._merged(lambda manager: manager.observe_if_closed(wanted, withdrawn, now), now)

    def close_nodes(
        self, wanted: Sequence[Maintenance], withdrawn: Sequence[Maintenance], now: Instant
    ) -> None:
        failures = []
        for name in self._settings.managers:
            try:
                self._manager(name).close_nodes(wanted, withdrawn, now)
            except GpuplanError as error:
                failures.append(str(error))
        if failures:
            raise OutageError(" ".join(failures))

    def records(self, marks: Mapping[str, Instant]) -> ClusterRecords:
        now = next(iter(self._seen.values())).time
        ended: list[Attempt] = []
        demand: list[DemandSample] = []
        read, warnings = [], []

        def since(source: str) -> Instant:
            return marks.get(source, now - PAST) - OVERLAP

        if "kubernetes" in self._seen:  # It may delete a Job soon after its end, so this cannot wait.
            try:
                ended += self._manager("kubernetes").ended_since(since("kubernetes"))
                read.append("kubernetes")
            except OutageError as error:
                warnings.append(f"Ended jobs will be read later. {error}")
        for service in self._settings.services if self._prometheus else ():
            assert self._prometheus
            if service.name in self._metrics_stale:  # A Prometheus that hangs would hold up the jobs.
                continue
            try:
                demand += self._prometheus.demand(service, since(f"demand of {service.name}"), now)
                read.append(f"demand of {service.name}")
            except OutageError as error:
                warnings.append(f"The demand of {service.name} will be read later. {error}")
        return ClusterRecords(ended, demand, dict.fromkeys(read, now), warnings)

    def accounting(self, marks: Mapping[str, Instant], now: Instant) -> Iterator[ClusterRecords]:
        """Slurm's ended jobs since its mark, one chunk of time after another. This may take minutes."""
        read = self._manager("slurm").ended_since
        for until, ended in read_in_chunks(read, min(marks.get("slurm", now - PAST), now), now, OVERLAP):
            yield ClusterRecords(ended, marks={"slurm": until})

    def apply(self, actions: Sequence[Action]) -> Sequence[Refusal]:
        refusals: list[Refusal] = []
        for name, seen in self._seen.items():
            jobs = {job.id for job in seen.waiting} | {attempt.job.id for attempt in seen.running}
            own = [
                a
                for a in actions
                if (a.service in seen.holdings if isinstance(a, ScaleService) else a.job_id in jobs)
            ]
            try:
                refusals += self._manager(name).apply(own) if own else ()
            except OutageError as error:
                refusals += (Refusal(action, str(error)) for action in own)
        return refusals

    def steer(
        self, order: Sequence[str], explain: Callable[[str], str], kept: Collection[str] = ()
    ) -> SteeringResult:
        done: dict[str, str] = {}
        warnings, is_unfinished = list[str](), False
        for manager in map(self._manager, self._seen):
            try:
                steered = (
                    manager.steer(order, explain, kept)
                    if isinstance(manager, Steerable)
                    else SteeringResult()
                )
            except OutageError as error:
                steered = SteeringResult(warnings=[str(error)])
            done |= steered.done
            warnings += steered.warnings
            is_unfinished |= steered.is_unfinished
        return SteeringResult(done, warnings, is_unfinished)

    def wait(self, least: float, most: float) -> None:
        """Each poll is a request to slurmctld, so with Slurm no change cuts the wait short."""
        if isinstance(kubernetes := self._managers.get("kubernetes"), Watchable):
            kubernetes.wait(most if self._settings.slurm else least, most)
            self._wakes_on_changes = True
        else:
            time.sleep(most)

    def close(self) -> None:
        if isinstance(kubernetes := self._managers.get("kubernetes"), Watchable):
            kubernetes.close()

    def release(self) -> ReleaseResult:
        done: list[str] = []
        failed: list[str] = []
        left: list[str] = []
        for name in self._settings.managers:
            try:
                released = self._manager(name).release()
            except Exception as error:  # Whatever fails here, the other manager must still be released.
                released = ReleaseResult(failed=[f"Everything on {name.title()}: {error}"])
            done += released.done
            failed += released.failed
            left += released.left
        return ReleaseResult(done, failed, left)

    def _merged(self, look: Callable[[ClusterManager], Snapshot], now: Instant) -> Snapshot:
        self._seen, outages = {}, []
        for name in self._settings.managers:
            try:
                self._seen[name] = look(self._manager(name))
            except OutageError as error:
                outages.append(str(error))
        if not self._seen:
            raise OutageError(" ".join(outages))
        parts = self._seen.values()
        nodes = [node for part in parts for node in part.nodes]
        announced = [
            window.on_whole_machines(nodes) for window in self._settings.windows() if window.end > now
        ]
        merged = Snapshot(
            now,
            nodes=nodes,
            waiting=sorted((job for part in parts for job in part.waiting), key=attrgetter("submitted")),
            running=[attempt for part in parts for attempt in part.running],
            holdings={service: held for part in parts for service, held in part.holdings.items()},
            maintenance=[*announced, *(window for part in parts for window in part.maintenance)],
            stuck={job_id: reason for part in parts for job_id, reason in part.stuck.items()},
            warnings=[*outages, *(warning for part in parts for warning in part.warnings)],
            limits=[limit for part in parts for limit in part.limits],
            unlisted={job_id: more for part in parts for job_id, more in part.unlisted.items()},
            same_cause={job_id: jobs for part in parts for job_id, jobs in part.same_cause.items()},
            unplanned={job_id: why for part in parts for job_id, why in part.unplanned.items()},
            services={name: state for part in parts for name, state in part.services.items()},
            pending=[pod for part in parts for pod in part.pending],
            priorities={job_id: rank for part in parts for job_id, rank in part.priorities.items()},
            spot=frozenset(node for part in parts for node in part.spot),
            interrupted=frozenset(node for part in parts for node in part.interrupted),
        )
        return self._with_health(merged)

    def _with_health(self, snapshot: Snapshot) -> Snapshot:
        if not (self._prometheus and snapshot.holdings):
            return snapshot
        asked, holdings, health = self._health or (0, None, None)
        # Changes on Kubernetes may bring many polls a second, which Prometheus is spared.
        is_recent = (
            self._wakes_on_changes and 0 <= snapshot.time - asked < self._settings.schedule.poll_seconds
        )
        if not (health and is_recent and holdings == snapshot.holdings):
            health = self._prometheus.health(snapshot.time, snapshot.holdings)
            self._health = snapshot.time, snapshot.holdings, health
        self._metrics_stale = health.metrics_stale
        return replace(
            snapshot,
            readings=health.readings,
            saturated=health.saturated,
            metrics_stale=health.metrics_stale,
            warnings=[*snapshot.warnings, *health.warnings],
        )

    def _manager(self, name: ManagerName) -> ClusterManager:
        """Each is imported only if it is used, since the Kubernetes client takes a second to load."""
        if name not in self._managers:
            if name == "slurm":
                from gpuplan.integrations.slurm.manager import Slurm

                self._managers[name] = Slurm(self._settings, self._read_only)
            else:
                from gpuplan.integrations.kubernetes.manager import Kubernetes

                self._managers[name] = Kubernetes(
                    self._settings, self._read_only, self._journal, self._may_wait
                )
        return self._managers[name]
