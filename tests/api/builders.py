"""A small problem and a small case, both synthetic, whose answers can be worked out by hand."""

import pandas as pd

START = pd.Timestamp("2026-03-02", tz="UTC")
CONFIG = {"nodes": [{"name": "node", "count": 1, "gpus": 8}], "start": START, "end": "2026-03-03T00:00Z"}
CHAT = {"name": "chat", "min_gpus": 1, "max_gpus": 4, "swap_cap": 4}


def content(**changes):
    """The service needs 2 of 8 GPUs for two hours, and then 6."""
    return {
        "step_minutes": 60,
        "horizon_steps": 4,
        "nodes": [{"name": "n", "gpus": 8}],
        "services": [{"name": "chat", "min_gpus": 0, "max_gpus": 6, "swap_cap": 4, "demand": [2, 2, 6, 6]}],
        "jobs": [{"id": "night", "gpus": 4, "hours": 2}, {"id": "big", "gpus": 16, "hours": 1}],
    } | changes


def job_frame(**more):
    """Each job takes the whole node. `first` holds it for two hours, while `long` and `short` arrive."""
    return pd.DataFrame(
        {
            "id": ["first", "long", "short"],
            "submitted": START + pd.to_timedelta([0, 30, 60], unit="min"),
            "gpus": 8,
            "run_seconds": [7200, 14400, 3600],
        }
        | more
    )
