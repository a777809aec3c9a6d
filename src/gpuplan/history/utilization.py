"""The utilization table, from DCGM's metrics: one row for each GPU or MIG slice, owner and time."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from gpuplan.history.jobs import TIME, to_times
from gpuplan.history.prometheus import Series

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


class Measure(NamedTuple):
    """DCGM marks a value that it lacks with a huge number, so `most` bounds the real ones."""

    column: str
    scale: float
    most: float


# Of two metrics for a column, the first that has a value counts. MIG slices have no GPU_UTIL.
DCGM_METRICS = {
    "DCGM_FI_DEV_GPU_UTIL": Measure("busy", 0.01, 100),
    "DCGM_FI_PROF_GR_ENGINE_ACTIVE": Measure("busy", 1, 1.01),
    "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE": Measure("tensor", 1, 1.01),
    "DCGM_FI_DEV_FB_USED": Measure("memory_gb", 1 / 1024, 1e7),
}


def utilization_table(metrics: Mapping[str, Sequence[Series]]) -> pd.DataFrame:
    """`metrics` holds the series of each of `DCGM_METRICS` that there is."""
    rows: dict[tuple[float | str, ...], dict[str, float]] = {}
    for name, measure in DCGM_METRICS.items():
        for series in metrics.get(name, ()):
            identity = _identity(series.labels)
            for time, value in series.values.items():
                if 0 <= value <= measure.most:
                    rows.setdefault((time, *identity), {}).setdefault(measure.column, value * measure.scale)
    records = [(*key, *map(rows[key].get, MEASURES)) for key in sorted(rows)]
    table = pd.DataFrame(records, columns=list(UTILIZATION_COLUMNS))
    return table.assign(time=to_times(table["time"])).astype(UTILIZATION_COLUMNS)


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


def node_of(labels: Mapping[str, str]) -> str:
    return _label(labels, "Hostname", "hostname", "node", "kubernetes_node", "instance")


def _identity(labels: Mapping[str, str]) -> tuple[str, ...]:
    pod = _label(labels, "exported_pod", "pod")
    namespace = labels.get("exported_namespace") or labels.get("namespace", "")
    gpu = _label(labels, "gpu", "UUID"), _label(labels, "GPU_I_ID")
    return node_of(labels), *gpu, namespace if pod else "", pod, _label(labels, "hpc_job")


def _label(labels: Mapping[str, str], *names: str) -> str:
    """The exporter's own pod, which a scrape may put in these labels, is neither a node nor an owner."""
    values = (labels.get(name, "") for name in names)
    return next((value for value in values if value and "dcgm-exporter" not in value), "")
