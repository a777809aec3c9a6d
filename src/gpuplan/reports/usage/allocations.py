"""What each attempt held, where and when. The bill, the hours and the waste are all sums over this.

A job counts for the GPUs that it held at each moment, on each node, at the price that the node's pool had
then. For example, three pods of two GPUs that end after 0.5, 1 and 10 hours have held 23 GPU-hours. A gap
between retries is free, and each attempt or resized part counts at its own size. A job whose pods are not on
record holds all of its GPUs from its start to its end.
"""

import pandas as pd

from gpuplan.ingest.jobs import held_spans, start_instants
from gpuplan.model.units import HOUR
from gpuplan.reports.usage.gpu_shares import gpu_shares
from gpuplan.reports.usage.inputs import ReportData, cost_of


def allocations(data: ReportData) -> pd.DataFrame:
    """A row for each span of the period in which an attempt held the same GPUs, under the attempt's index.

    It has `start` and `end` in seconds, `ran_on`, `gpu_hours` and `cost`. `pool` is "" where it is not known.
    `gpus` is in whole GPUs, since each of a job's own may be only `gpu_share` of one.
    """
    jobs, began = data.jobs, start_instants(data.jobs)
    runs = jobs[["pool", "ran_on", "gpus"]].assign(start=began, end=began + jobs["run_seconds"])
    runs = runs[(runs["end"] > data.start) & (runs["start"] < data.end)]
    spans = held_spans(jobs.loc[runs.index, ["held_spans"]])
    whole = runs.loc[spans.index]
    parts = whole.assign(
        ran_on=(spans["node"] + "=" + spans["gpus"].astype("str")).where(spans["node"] != ""),
        gpus=spans["gpus"],
        start=whole["start"] + spans["since"],
        end=(whole["start"] + spans["until"]).clip(upper=whole["end"]),
    )
    held = pd.concat([runs.drop(spans.index), parts]).sort_index(kind="stable")
    held = held.assign(start=held["start"].clip(lower=data.start), end=held["end"].clip(upper=data.end))
    # Slurm records how long a job was suspended but not when, so that time is spread over its run.
    active = 1 - (jobs["suspended_seconds"] / jobs["run_seconds"]).fillna(0).clip(0, 1)
    held = held.assign(gpus=held["gpus"] * active.loc[held.index]).query("end > start and gpus > 0")
    rows, held = held.index, held.reset_index(drop=True)
    billed = gpu_shares(data.settings).of_attempts(held)
    gpus = held["gpus"] * billed["gpu_share"]
    return held.assign(
        pool=billed["pool"],
        gpu_share=billed["gpu_share"],
        gpus=gpus,
        gpu_hours=gpus * (held["end"] - held["start"]) / HOUR,
        cost=gpus * cost_of(data.settings, billed["pool"], held["start"], held["end"]),
    ).set_axis(rows)
