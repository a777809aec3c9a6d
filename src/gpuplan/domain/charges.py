"""What the optional rules add to the score. A problem that uses none of them is charged nothing."""

from collections.abc import Sequence

from gpuplan.domain.problem import Job, Problem
from gpuplan.domain.runs import Run, late_jobs, team_loads
from gpuplan.domain.teams import fair_weights

# A missed deadline costs the job's own work, and this many hours of the whole cluster's.
DEADLINE_HOURS = 4
# A GPU-hour in the dearest pool costs this share of the work done in it: enough to break ties, and no more.
PRICE_SHARE = 0.001
# A GPU-hour above a team's quota costs this share of the humblest job's, so that a team within its own wins.
BORROWING_SHARE = 0.5


def charges(problem: Problem, runs: Sequence[Run]) -> float:
    """All that a plan pays for stops, missed deadlines and borrowing."""
    total = sum(stop_cost(run.job) for run in runs if run.is_stopped)
    if late := [job for job, _ in late_jobs(problem, runs) if not job.holding]:
        cluster_gpus = sum(node.gpus for node in problem.nodes)
        total += sum(late_cost(job, cluster_gpus) for job in late)
    if loads := team_loads(problem, runs):
        decay = problem.decay
        total += borrowing_cost(problem) * sum(
            decay**step * team.borrowed(gpus)
            for team in problem.teams
            for step, gpus in enumerate(loads.get(team.name, ()))
        )
    return total


def late_cost(job: Job, cluster_gpus: int) -> float:
    """Paid once by a job that was waiting and is to end after its deadline."""
    return job.priority * (job.gpus * job.hours + cluster_gpus * DEADLINE_HOURS)


def stop_cost(job: Job) -> float:
    return job.priority * len(job.holding) * job.lost_hours


def price_shares(problem: Problem) -> dict[str, float]:
    """By pool: the share of a new job's value that running there costs."""
    dearest = max((pool.price / pool.speed for pool in problem.pools), default=0) or 1
    return {pool.name: PRICE_SHARE * pool.price / pool.speed / dearest for pool in problem.pools}


def borrowing_cost(problem: Problem) -> float:
    """For one GPU above a team's quota in step 0. It decays with the step, as work does."""
    weights = fair_weights(problem.teams)
    humblest = min((job.priority * weights.get(job.team, 1.0) for job in problem.jobs), default=0)
    return BORROWING_SHARE * humblest * problem.step_hours
