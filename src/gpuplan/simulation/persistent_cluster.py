"""The simulated cluster on the wall clock: kept in a file, and fed the synthetic workload."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError, with_config

from gpuplan.config.settings import Settings
from gpuplan.ingest.demand import samples
from gpuplan.ingest.jobs import job_specs
from gpuplan.integrations.interface import ClusterRecords
from gpuplan.model.errors import GpuplanError
from gpuplan.model.jobs import Attempt
from gpuplan.model.snapshot import Action, Refusal, Snapshot
from gpuplan.model.units import DAY, WEEK, Instant
from gpuplan.simulation.cluster import SimulatedCluster, SimulatedState
from gpuplan.simulation.synthetic.demand import synthetic_demand
from gpuplan.simulation.synthetic.jobs import synthetic_jobs
from gpuplan.storage.cycles import STORED_NAMES

# A new cluster comes with this much history, so that there is something to learn from.
PAST = 4 * WEEK
# Older jobs that came while nobody was planning are taken to have run at once, if they would be over by now.
BACKLOG = DAY


@with_config(STORED_NAMES)
@dataclass(frozen=True, slots=True)
class SavedCluster:
    """The file that keeps the simulated cluster between processes.

    Version 2 added each job's checkpoint interval and restart time. The jobs of version 1 state neither.
    """

    version: Literal[1, 2] = 2
    state: SimulatedState = field(default_factory=SimulatedState)


_SAVED = TypeAdapter(SavedCluster)


class PersistentCluster:
    """The simulated cluster that an installation plans when no manager is configured.

    Only `apply` writes the file, so any process may observe while the single writer commits.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._path = settings.state_dir / "simulated-cluster.json"
        self._cluster = SimulatedCluster(settings)
        self._unplanned: list[Attempt] = []

    def observe(self, now: Instant) -> Snapshot:
        self._cluster = SimulatedCluster(self._settings, self._load())
        self._unplanned = []
        fed_until = max(self._cluster.state.now, now - PAST)
        if fed_until < now:
            self._feed(fed_until, now)
        return self._cluster.observe(now)

    def records(self, marks: Mapping[str, Instant]) -> ClusterRecords:
        since = marks.get("simulated", 0.0)
        unplanned = [attempt for attempt in self._unplanned if attempt.ended and attempt.ended >= since]
        ended = [*unplanned, *self._cluster.ended_since(since)]
        demand = self._cluster.demand_since(since)
        return ClusterRecords(ended, demand, {"simulated": self._cluster.state.now})

    def apply(self, actions: Sequence[Action]) -> Sequence[Refusal]:
        self._cluster.apply(actions)
        self._cluster.forget_before(self._cluster.state.now - DAY)
        draft = self._path.with_suffix(".draft")
        draft.write_bytes(_SAVED.dump_json(SavedCluster(state=self._cluster.state)))
        draft.replace(self._path)
        return ()

    def _feed(self, start: Instant, now: Instant) -> None:
        settings, simulation = self._settings, self._settings.simulation
        self._cluster.report_demand(samples(synthetic_demand(settings, start, now, simulation.seed)))
        jobs = synthetic_jobs(settings, start, now, simulation.seed, simulation.job_load)
        for job, seconds, outcome in zip(job_specs(jobs), jobs["run_seconds"], jobs["outcome"], strict=True):
            end = job.submitted + seconds
            if job.submitted < now - BACKLOG and end <= now:
                self._unplanned.append(Attempt(job, job.submitted, ended=end, outcome=outcome))
            else:
                self._cluster.submit(job, seconds, outcome)

    def _load(self) -> SimulatedState:
        if not self._path.exists():
            return SimulatedState()
        try:
            state = _SAVED.validate_json(self._path.read_bytes()).state
        except ValidationError:
            raise _unusable(self._path, "is damaged, or from another version of gpuplan") from None
        configured = {service.name for service in self._settings.services}
        state.holdings = {name: held for name, held in state.holdings.items() if name in configured}
        if not self._fits(state):
            raise _unusable(self._path, "has work on GPUs that the configuration no longer has")
        return state

    def _fits(self, state: SimulatedState) -> bool:
        used: Counter[str] = Counter()
        for attempt in state.running.values():
            used.update(attempt.nodes)
        for holdings in state.holdings.values():
            used.update(holdings[-1].nodes)
        return used <= Counter({node.name: node.gpus for node in self._settings.cluster_nodes()})


def _unusable(path: Path, reason: str) -> GpuplanError:
    return GpuplanError(f"{path}: {reason}. Delete it to start the simulated cluster afresh.")
