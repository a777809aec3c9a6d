"""Why a job is left waiting, in plain words."""

from collections import Counter
from collections.abc import Mapping, Sequence

from gpuplan.domain.plan import PlacedJob, ServiceHolding
from gpuplan.domain.problem import Job, Problem
from gpuplan.planning.kernels.arrays import RISK, SHORTFALL
from gpuplan.planning.layout import Layout

MOST_NAMED = 2


def explain(
    problem: Problem,
    layout: Layout,
    placed: Sequence[PlacedJob],
    services: Sequence[ServiceHolding],
    blockers: Mapping[str, int],
) -> dict[str, str]:
    """`blockers` has what stopped each job that the planner tried, in the order in which it tried them."""
    started = {entry.id for entry in placed}
    waiting = {job.id: job for job in problem.jobs if job.id not in started}
    if not waiting:
        return {}
    explainer = _Explainer(problem, layout, placed, services)
    order = dict.fromkeys([*(job_id for job_id in blockers if job_id in waiting), *waiting])
    return {job_id: explainer.reason(waiting[job_id], blockers.get(job_id)) for job_id in order}


class _Explainer:
    def __init__(
        self,
        problem: Problem,
        layout: Layout,
        placed: Sequence[PlacedJob],
        services: Sequence[ServiceHolding],
    ) -> None:
        self._problem, self._layout = problem, layout
        self._reasons: dict[object, str] = {}
        self._use: dict[str, Counter[str]] = {pool: Counter() for pool in layout.pools}
        jobs = {job.id: job for job in problem.jobs}
        for entry in placed:
            if (gpu := layout.number.get(entry.gpus[0])) is not None:
                size = len(entry.gpus)
                steps = min(problem.run_steps(jobs[entry.id], size), problem.horizon_steps - entry.start)
                self._use[layout.nodes[layout.node[gpu]].pool][f"job {entry.id}"] = size * steps
        for service, holding in zip(problem.services, services, strict=True):
            self._use[service.pool][f"service {service.name}"] = sum(map(len, holding.gpus))

    def reason(self, job: Job, blocker: int | None) -> str:
        is_late = job.release_step >= self._problem.horizon_steps
        key = job.gpus, job.max_gpus, job.gpus_per_node, job.pools, blocker, is_late and job.release_step
        if key not in self._reasons:
            self._reasons[key] = self._reason(job, blocker, is_late)
        return self._reasons[key]

    def _reason(self, job: Job, blocker: int | None, is_late: bool) -> str:
        layout = self._layout
        pools = [
            pool
            for number, pool in enumerate(layout.pools)
            if any(layout.fits(job, size, number) for size in job.sizes())
        ]
        if not pools:
            return f"It can never fit: {self._misfit(job)}."
        if is_late:
            return f"It is not released until step {job.release_step}, after this plan ends."
        services = _one_of([service.name for service in self._problem.services if service.pool in pools])
        if blocker == RISK:
            return f"It may still be running when {services} needs the GPUs, and is not worth that risk."
        if blocker == SHORTFALL:
            return (
                f"The only room for it is on GPUs that {services} needs, and it is not worth the shortfall."
            )
        use = sum((self._use[pool] for pool in pools), Counter[str]())
        holders = " and ".join(name for name, _ in use.most_common(MOST_NAMED))
        lack = "No GPU is" if job.gpus == 1 else f"No block of {job.gpus} GPUs is"
        return f"{lack} free for long enough. The most is held by {holders}."

    def _misfit(self, job: Job) -> str:
        sizes = Counter[str]()
        for node in self._layout.nodes:
            if job.may_use(node.pool):
                sizes[node.pool] += node.gpus
        if not sizes:
            return f"no node is in pool {' or '.join(job.pools)}" if job.pools else "there are no nodes"
        if job.gpus > max(sizes.values()):
            where = "the cluster" if len(self._layout.pools) == 1 else "the largest pool that it may use"
            return f"it needs {job.gpus} GPUs, and {where} has {max(sizes.values())}"
        if job.gpus_per_node:
            return f"no set of nodes gives {job.gpus} GPUs at {job.gpus_per_node} on each"
        return f"no node has {job.gpus} GPUs, and no whole nodes add up to {job.gpus}"


def _one_of(services: list[str]) -> str:
    if len(services) > MOST_NAMED:
        return f"one of {len(services)} services ({', '.join(services[:MOST_NAMED])}, ...)"
    return f"service {' or '.join(services)}" if services else "other work"
