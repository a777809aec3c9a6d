"""The utilization table, from DCGM's metrics: one row for each GPU or MIG slice, owner and time."""

import re
from collections.abc import Iterable

import pandas as pd

from gpuplan.ingest.jobs import TIME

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
    """The table, from some of its columns."""
    table = samples.reindex(columns=list(UTILIZATION_COLUMNS))
    labels = {label: table[label].astype("str").fillna("") for label in KEY[1:]}
    return table.assign(**labels).astype(UTILIZATION_COLUMNS).reset_index(drop=True)


def with_owners(samples: pd.DataFrame, job_ids: Iterable[str]) -> pd.DataFrame:
    """Fill in `job` for pods. A Job's pod has its name, perhaps an index, and five random characters."""
    unowned = samples.loc[(samples["job"] == "") & (samples["pod"] != ""), ["namespace", "pod"]]
    if unowned.empty:
        return samples
    known, pods = set(job_ids), unowned["namespace"] + "/" + unowned["pod"]

    def owner(pod: str) -> str:
        stem = re.sub(r"-[a-z0-9]{5}$", "", pod)
        candidates = pod.replace("/", "/pod/", 1), stem, re.sub(r"-[0-9]+$", "", stem)
        return next((job for job in candidates if job in known), "")

    owners = pods.map({pod: owner(pod) for pod in pods.unique()})
    return samples.assign(job=owners.reindex(samples.index).fillna(samples["job"]).astype("str"))
