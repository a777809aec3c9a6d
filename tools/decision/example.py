"""One step of a small synthetic cluster, decided by the real cycle with and without the MILP."""

from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
from scipy.special import ndtri

from gpuplan.config.settings import Settings
from gpuplan.model.forecasts import QUANTILE_LEVELS, DemandForecast, Forecasts, SurvivalCurve
from gpuplan.model.jobs import JobSpec
from gpuplan.model.runs import PlannedRun, runs_of
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import HOUR, WEEK
from gpuplan.scheduler.cycle import cycle, propose
from gpuplan.scheduler.state import Decision, Proposal, SchedulerState

NOW = datetime(2026, 3, 2, 22, tzinfo=UTC).timestamp()
SETTINGS = Settings.model_validate(
    {
        "nodes": [{"name": "node", "count": 2, "gpus": 8}],
        "services": [{"name": "chat", "min_gpus": 2, "max_gpus": 12, "swap_cap": 4}],
    }
)
SNAPSHOT = Snapshot(
    NOW,
    SETTINGS.cluster_nodes(),
    waiting=[
        JobSpec("eval", 4, submitted=NOW),
        JobSpec("embed", 2, submitted=NOW),
        JobSpec("finetune", 1, max_gpus=4, submitted=NOW),
        JobSpec("train", 8, submitted=NOW),
    ],
    running=[],
    holdings={"chat": {"node-1": 8}},
)


def _demand() -> DemandForecast:
    """A median of 2 GPUs at night and 9 by day."""
    hours = np.arange(NOW, NOW + WEEK, SETTINGS.step_seconds) / HOUR % 24
    median = np.interp(hours, [0, 6, 10, 18, 22, 24], [2, 2, 9, 9, 3, 2])
    return DemandForecast(NOW, SETTINGS.step_seconds, np.outer(median, np.exp(0.15 * ndtri(QUANTILE_LEVELS))))


FORECASTS = Forecasts(
    run_times={
        "eval": SurvivalCurve.log_normal(3 * HOUR, spread=0.25),
        "embed": SurvivalCurve.log_normal(5 * HOUR, spread=0.8),
        "finetune": SurvivalCurve.log_normal(16 * HOUR, spread=0.25),
        "train": SurvivalCurve.log_normal(5 * HOUR, spread=0.15),
    },
    demand={"chat": _demand()},
)


@dataclass(frozen=True)
class Outcome:
    """What the cycle decides in fast mode, the MILP's proposal, and what the cycle decides with that."""

    fast: Decision
    proposal: Proposal
    full: Decision


def decide() -> Outcome:
    inputs = SETTINGS, SNAPSHOT, FORECASTS, SchedulerState()
    proposal = propose(*inputs)
    return Outcome(cycle(*inputs, publish=True), proposal, cycle(*inputs, proposal, publish=True))


def runs(decision: Decision) -> dict[str, PlannedRun]:
    return {run.job.id: run for run in runs_of(decision.drawing.problem, decision.drawing.plan.jobs)}


def clock(hours_from_now: float) -> str:
    return f"{datetime.fromtimestamp(NOW + hours_from_now * HOUR, UTC):%H:%M}"
