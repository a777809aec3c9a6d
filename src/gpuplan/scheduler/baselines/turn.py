"""What the baselines share: the cluster in one call, and the signature of the cycle."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.model.forecasts import Forecasts
from gpuplan.model.jobs import GpusByNode, JobSpec
from gpuplan.model.snapshot import Snapshot
from gpuplan.scheduler.cluster_state import ClusterState
from gpuplan.scheduler.parameters import DEFAULT_PARAMETERS, SchedulerParameters
from gpuplan.scheduler.state import Decision, Policy, Progress, SchedulerState


class Turn(ClusterState):
    """The cluster in one call of a baseline, with what the baseline may look at."""

    def __init__(
        self,
        settings: Settings,
        snapshot: Snapshot,
        forecasts: Forecasts,
        state: SchedulerState,
        parameters: SchedulerParameters,
    ) -> None:
        self.step_start = settings.step_start(snapshot.time)
        swaps_spent = state.swaps_spent if state.step_start == self.step_start else {}
        super().__init__(settings, snapshot, swaps_spent, {}, parameters)
        self.settings, self.snapshot, self.services = settings, snapshot, settings.services
        self.forecasts, self.parameters = forecasts, parameters
        self.progress = state.progress

    def scale_services(self, target: Callable[[ServiceSettings], int]) -> None:
        for scale in (self.shrink, self.grow):
            for service in self.services:
                scale(service, target(service))

    def nodes_in(self, pools: Iterable[str]) -> set[str]:
        return {node.name for pool in pools for node in self.pools.get(pool, ())}

    def pool_of(self, nodes: GpusByNode) -> str:
        return next(pool for pool, own in self.pools.items() if any(node.name in nodes for node in own))

    def usable_pools(self, job: JobSpec) -> set[str]:
        unfit = self.admission.unfit(job)
        return {pool for pool in self.pools_for(job) if any(n.name not in unfit for n in self.pools[pool])}

    def few_enough(self, jobs: Iterable[JobSpec]) -> list[JobSpec]:
        """Those that have a pool with enough free GPUs, which is quicker to tell than whether they fit."""
        idle = {pool: self.free_in(pool) for pool in self.pools}
        most = max(idle.values(), default=0)
        return [j for j in jobs if j.gpus <= (idle.get(j.pools[0], 0) if len(j.pools) == 1 else most)]

    def start_shortest_first(self) -> None:
        def cost(job: JobSpec) -> float:
            done = self.seconds_credited(job)
            return job.gpus * (self.forecasts.run_times[job.id].quantile(0.5, done) - done) / job.priority

        self.start_what_fits(sorted(self.few_enough(self.snapshot.waiting), key=cost))

    def seconds_credited(self, job: JobSpec) -> float:
        return self.progress[job.id].seconds if job.id in self.progress else 0.0

    def credit_stopped(self, less_lost_work: bool) -> None:
        """Remember how long the jobs that were stopped have run, and forget the jobs that have ended."""
        if not self.stopped:
            return
        now, present = self.snapshot.time, [*self.snapshot.waiting, *(a.job for a in self.snapshot.running)]
        progress = {job.id: self.progress[job.id] for job in present if job.id in self.progress}
        for attempt in self.stopped.values():
            ran = now - attempt.started
            lost = self.settings.seconds_lost(attempt.job, ran) if less_lost_work else 0.0
            progress[attempt.job.id] = Progress(self.seconds_credited(attempt.job) + ran - lost, now)
        self.progress = progress

    def forecast_limit(self, job: JobSpec, age: float = 0.0) -> float:
        """The time limit that a careful user would have asked for."""
        return self.forecasts.run_times[job.id].quantile(self.parameters.limit_quantile, age)


def baseline(decide: Callable[[Turn], None]) -> Policy:
    """Give a baseline the signature of the cycle."""

    def policy(
        settings: Settings,
        snapshot: Snapshot,
        forecasts: Forecasts,
        state: SchedulerState,
        parameters: SchedulerParameters = DEFAULT_PARAMETERS,
    ) -> Decision:
        decide(turn := Turn(settings, snapshot, forecasts, state, parameters))
        after = replace(
            state, step_start=turn.step_start, swaps_spent=turn.swaps_spent(), progress=turn.progress
        )
        return Decision(turn.actions(), after)

    return policy
