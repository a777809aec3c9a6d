"""The utilization table: one row for each GPU or MIG slice, owner and time."""

import pandas as pd

from gpuplan.ingest.jobs import RAW_ID, TIME


class UtilizationColumns:
    """The table's columns, each with its type. A label that does not apply is "", and an unknown is NaN."""

    time = TIME
    """When the sample was taken."""
    node = "str"
    """The node's name."""
    gpu = "str"
    """The GPU's index or UUID."""
    mig = "str"
    """A MIG slice's instance id."""
    namespace = "str"
    """The namespace of the pod that used it."""
    pod = "str"
    """The pod that used it."""
    job = "str"
    """The id of the job that used it."""
    busy = "float64"
    """The share of the time for which it was busy, from 0 to 1."""
    tensor = "float64"
    """The share of the time for which its tensor cores were active."""
    memory_gb = "float64"
    """Its memory in use."""
    cpu = "float64"
    """The share of its job's CPUs in use."""
    step_seconds = "float64"
    """How long one of the job's training steps took."""


UTILIZATION_COLUMNS: dict[str, str] = {
    name: dtype for name, dtype in vars(UtilizationColumns).items() if name[0] != "_"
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
