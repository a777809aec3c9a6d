"""The priority mode in a replay: the cycle puts the jobs in order, and the manager's backfill starts them.

The simulated backfill is simpler than Slurm's. It books nodes for one job in each pool, acts at once on the
whole order, and knows nothing of fair share, or of QOS limits that the `replay` section does not state.
"""

from dataclasses import replace

from gpuplan.config.cluster import QueueSettings
from gpuplan.config.settings import Settings
from gpuplan.model.forecasts import Forecasts
from gpuplan.model.jobs import JobSpec
from gpuplan.model.snapshot import Snapshot
from gpuplan.scheduler.baselines import backfill_in
from gpuplan.scheduler.cycle import cycle
from gpuplan.scheduler.parameters import SchedulerParameters
from gpuplan.scheduler.safeguards import at_peak
from gpuplan.scheduler.state import Decision, SchedulerState

_QUEUE = QueueSettings(name="ranked", apply=True, control="priority")


class PriorityMode:
    """A policy with every job in a ranked queue, and every service at its peak.

    The cycle sees the cluster as a live one would, with no job to start and no service to move.
    """

    def __init__(self) -> None:
        self._manager_state = SchedulerState()
        self._ranked_jobs: dict[str, JobSpec] = {}

    def __call__(
        self,
        settings: Settings,
        snapshot: Snapshot,
        forecasts: Forecasts,
        state: SchedulerState,
        *,
        parameters: SchedulerParameters,
    ) -> Decision:
        fixed = tuple(service.model_copy(update={"swap_cap": 0}) for service in settings.services)
        running = [replace(attempt, job=self._ranked(attempt.job)) for attempt in snapshot.running]
        planned = cycle(
            settings.model_copy(update={"queues": (_QUEUE,), "services": fixed}),
            replace(snapshot, waiting=list(map(self._ranked, snapshot.waiting)), running=running),
            replace(forecasts, demand={service.name: at_peak(service, forecasts) for service in fixed}),
            state,
            parameters=parameters,
        )
        manager = backfill_in(planned.order)
        done = manager(settings, snapshot, forecasts, self._manager_state, parameters=parameters)
        self._manager_state = done.state
        return replace(planned, actions=done.actions)

    def _ranked(self, job: JobSpec) -> JobSpec:
        """Copying each job at every event would take longer than the cycle."""
        if job.id not in self._ranked_jobs:
            self._ranked_jobs[job.id] = replace(job, queue=_QUEUE.name, managed=False)
        return self._ranked_jobs[job.id]
