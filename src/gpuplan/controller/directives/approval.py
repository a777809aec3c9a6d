"""Which waiting jobs may cost so much that an operator must approve them first."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

from gpuplan.config.settings import Settings
from gpuplan.model.directives import JobInstruction
from gpuplan.model.forecasts import Forecasts, SurvivalCurve
from gpuplan.model.jobs import JobSpec
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import HOUR

AWAITS_APPROVAL = "It waits for an operator's approval"
# A job with no time limit is costed at this quantile of its forecast run time.
QUANTILE = 0.9


def unapproved(
    settings: Settings,
    snapshot: Snapshot,
    forecasts: Forecasts,
    approvals: Mapping[str, Sequence[JobInstruction]],
) -> dict[str, str]:
    """Why each job waits for approval. The waiting tasks of an array are costed together."""
    rule = settings.approval
    if rule.above_gpu_hours is None and rule.above_cost is None:
        return {}
    jobs = [job for job in snapshot.waiting if settings.controls_start(job)]
    forecast_seconds = cache(SurvivalCurve.quantile)
    rates = cache(lambda pools: _dearest(settings, pools))
    gpu_hours, costs = defaultdict[str, float](float), defaultdict[str, float](float)
    for job in jobs:
        seconds = job.limit_seconds or forecast_seconds(forecasts.run_times[job.id], QUANTILE)
        gpus = (job.limit_seconds and job.max_gpus) or job.gpus  # A forecast shortens as the job grows.
        unit_hours = (1 + snapshot.unlisted.get(job.id, 0)) * gpus * seconds / HOUR
        share, price = rates(job.pools)
        gpu_hours[job.family] += unit_hours * share
        costs[job.family] += unit_hours * price
    reasons = {}
    for job in jobs:
        if any(_is_within(job, approval) for approval in approvals.get(job.id, ())):
            continue
        if rule.above_cost is not None and costs[job.family] > rule.above_cost:
            amount, most = f"cost {costs[job.family]:,.0f} {settings.currency}", rule.above_cost
        elif rule.above_gpu_hours is not None and gpu_hours[job.family] > rule.above_gpu_hours:
            amount, most = f"take {gpu_hours[job.family]:,.0f} GPU-hours", rule.above_gpu_hours
        else:
            continue
        who = "it" if job.family == job.id else "its array"
        basis = "time limit" if job.limit_seconds else "forecast"
        reasons[job.id] = f"{AWAITS_APPROVAL}: by its {basis}, {who} may {amount}, which is over {most:,g}."
    return reasons


def _dearest(settings: Settings, named: tuple[str, ...]) -> tuple[float, float]:
    """The largest part of a GPU that one unit is in any of these pools, and the highest price of its hour."""
    pools = [settings.pool(name) for name in named] or settings.cluster_pools()
    units = [(pool.gpu_share or pool.unit.share or 1.0, pool.price or 0.0) for pool in pools]
    return max(share for share, _ in units), max(share * price for share, price in units)


def _is_within(job: JobSpec, approval: JobInstruction) -> bool:
    """Whether it has not grown since it was approved."""
    has_longer = (job.limit_seconds or math.inf) > (approval.limit_seconds or math.inf)
    return job.gpus <= approval.gpus and not has_longer
