"""Long jobs that could run on spot capacity, which can be taken away at any time, if they checkpointed."""

from dataclasses import replace

import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.domain.units import HOUR
from gpuplan.reporting.usage.parts import Table
from gpuplan.reporting.usage.waste.owners import is_notebook
from gpuplan.reporting.usage.waste.result import IMPORT_JOBS, Result, Unknown, counted, measured, totals

LONG_HOURS = 4


def find(attempts: pd.DataFrame, settings: Settings) -> Result:
    if attempts.empty:
        return Unknown(IMPORT_JOBS)
    long = attempts[attempts["run_seconds"] >= LONG_HOURS * HOUR]
    stoppable = [queue.name for queue in settings.queues if queue.checkpointable]
    checkpoints = long["checkpointable"].fillna(False).astype(bool) | long["queue"].isin(stoppable)
    eligible = long[~checkpoints & long["deadline"].isna() & ~is_notebook(long)]
    rows = totals(eligible.assign(runs=1), ["team"], ["runs", "gpu_hours", "cost"])
    note = (
        f"Runs of {LONG_HOURS} hours or more that are not marked `checkpointable`, have no deadline and are "
        "not notebooks. The cost is what they spent: the saving depends on your provider's discount."
    )
    found = measured(
        Table("waste-spot", "Long jobs that could run on spot capacity", rows, {"runs": "count"}, note),
        f"{counted(len(eligible), 'long job run')} could have used spot (interruptible) GPUs, with "
        "checkpoints. The figure is what they spent, not a saving.",
        "Have them save checkpoints and mark them `checkpointable`, then compare your provider's spot price.",
    )
    return replace(found, finding=found.finding and replace(found.finding, is_waste=False))
