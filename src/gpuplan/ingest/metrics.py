"""Labelled time series, and the utilization table that DCGM's series make."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from gpuplan.ingest.jobs import to_times
from gpuplan.ingest.utilization import MEASURES, UTILIZATION_COLUMNS
from gpuplan.model.units import Instant


@dataclass(frozen=True, slots=True)
class MetricSeries:
    labels: Mapping[str, str]
    values: Mapping[Instant, float]


def labels_in(legend: str) -> dict[str, str]:
    """Of a series written like `name{label="value"}`."""
    name, brace, rest = legend.partition("{")
    return {"__name__": name.strip()} | dict(re.findall(r'(\w+)="([^"]*)"', rest)) if brace else {}


class DcgmMetric(NamedTuple):
    """DCGM marks a value that it lacks with a huge number, so `most` bounds the real ones."""

    column: str
    scale: float
    most: float


# Of two metrics for a column, the first that has a value counts. MIG slices have no GPU_UTIL.
DCGM_METRICS = {
    "DCGM_FI_DEV_GPU_UTIL": DcgmMetric("busy", 0.01, 100),
    "DCGM_FI_PROF_GR_ENGINE_ACTIVE": DcgmMetric("busy", 1, 1.01),
    "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE": DcgmMetric("tensor", 1, 1.01),
    "DCGM_FI_DEV_FB_USED": DcgmMetric("memory_gb", 1 / 1024, 1e7),
}


def utilization_table(metrics: Mapping[str, Sequence[MetricSeries]]) -> pd.DataFrame:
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
