"""Everything that happened in one replay."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.control.memory import Promise
from gpuplan.domain.outage import Outage
from gpuplan.domain.serving import Coverage, Holding, coverage
from gpuplan.domain.units import MINUTE, Instant
from gpuplan.domain.workloads import Attempt, DemandSample, Submission


@dataclass(frozen=True, slots=True)
class Trace:
    """Every attempt has its true end, even past `end`. `forecasts` and `promises` are each job's first.

    `jobs` are those submitted from `start` on. `attempts` also has those of jobs that were carried over.
    `queued_seconds` is the run time still ahead of each job that is in the queue at `end`.
    """

    settings: Settings
    start: Instant
    end: Instant
    jobs: Sequence[Submission]
    attempts: Sequence[Attempt]
    holdings: Mapping[str, Sequence[Holding]]
    demand: Mapping[str, Sequence[DemandSample]]
    forecasts: Mapping[str, tuple[float, float]]
    promises: Mapping[str, Promise]
    queued_seconds: Mapping[str, float]
    outages: Sequence[Outage] = ()

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.settings.cluster_nodes())

    def gpu_seconds(self, attempt: Attempt) -> float:
        """What an attempt used within the replay."""
        return attempt.gpus * (min(attempt.ended or self.end, self.end) - max(attempt.started, self.start))

    def saved_seconds(self, attempt: Attempt) -> float:
        """How much of a stopped attempt's run a checkpoint kept."""
        ran = (attempt.ended or self.end) - attempt.started
        return ran - self.settings.seconds_lost(attempt.job, ran)

    def useful_gpu_seconds(self, attempt: Attempt) -> float:
        if attempt.outcome != "preempted":
            return self.gpu_seconds(attempt)
        checkpoint = attempt.started + self.saved_seconds(attempt)
        return attempt.gpus * max(0.0, checkpoint - max(attempt.started, self.start))

    def coverage(self, service: ServiceSettings) -> Coverage:
        holdings, samples = self.holdings[service.name], self.demand.get(service.name, [])
        return coverage(holdings, samples, service.warmup_minutes * MINUTE, self.start, self.end)
