"""Jobs that failed, or ran into their time limit."""

import pandas as pd

from gpuplan.reporting.usage.parts import Table
from gpuplan.reporting.usage.waste.result import IMPORT_JOBS, Result, Unknown, counted, measured, totals

REMEDIES = {
    "failed": "Try each job briefly on one GPU before its full run, and have long jobs save checkpoints.",
    "timeout": "Ask for longer time limits (`gpuplan estimate` gives a range), and save checkpoints.",
}


def find(attempts: pd.DataFrame) -> Result:
    if attempts.empty:
        return Unknown(IMPORT_JOBS)
    lost = attempts.loc[attempts["outcome"].isin(list(REMEDIES)), ["team", "outcome", "gpu_hours", "cost"]]
    rows = totals(lost.assign(runs=1), ["team", "outcome"], ["runs", "gpu_hours", "cost"])
    note = "The whole of each run counts, though one that saved checkpoints lost less."
    worst = max(REMEDIES, key=lambda outcome: rows["gpu_hours"][rows["outcome"] == outcome].sum())
    return measured(
        Table("waste-failures", "Failed jobs", rows, {"runs": "count"}, note),
        f"Of {counted(len(attempts), 'job run')}, {len(lost):,} failed or hit the time limit.",
        REMEDIES[worst],
    )
