"""The utilization table: one row for each GPU or MIG slice, owner and time."""

import pandas as pd

from gpuplan.ingest.jobs import RAW_ID, TIME

# `mig` is a slice's instance id. Labels that do not apply are "", and measures that are unknown are NaN.
# `busy` and `tensor` are shares of the time, from 0 to 1, and `cpu` is the share of its job's CPUs in use.
UTILIZATION_COLUMNS = {
    "time": TIME,
    "node": "str",
    "gpu": "str",
    "mig": "str",
    "namespace": "str",
    "pod": "str",
    "job": "str",
    "busy": "float64",
    "tensor": "float64",
    "memory_gb": "float64",
    "cpu": "float64",
    "step_seconds": "float64",
}
KEY = list(UTILIZATION_COLUMNS)[:7]
MEASURES = list(UTILIZATION_COLUMNS)[7:]


def completed(samples: pd.DataFrame) -> pd.DataFrame:
    """The whole table, from samples that have only some of its columns."""
    table = samples.reindex(columns=list(UTILIZATION_COLUMNS))
    labels = {label: table[label].astype("str").fillna("") for label in KEY[1:]}
    return table.assign(**labels).astype(UTILIZATION_COLUMNS).reset_index(drop=True)


def with_task_ids(samples: pd.DataFrame, jobs: pd.DataFrame) -> pd.DataFrame:
    """Where `job` is the raw id of an array's task or of a component, put the id that the job table has."""
    if RAW_ID not in jobs:
        return samples
    tasks = jobs[jobs[RAW_ID].notna() & jobs["id"].str.contains("[_+]") & ~jobs[RAW_ID].isin(jobs["id"])]
    ids = dict(zip(tasks[RAW_ID], tasks["id"], strict=True))
    return samples.assign(job=samples["job"].map(ids).fillna(samples["job"]).astype("str"))
