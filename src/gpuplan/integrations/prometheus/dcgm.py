"""Reading the metrics of NVIDIA's DCGM exporter as utilization, from Prometheus or from a file.

A table has a time and a column for each metric and label, such as `DCGM_FI_DEV_GPU_UTIL`, `Hostname` and
`gpu`. Or it has a column for each series, headed like `DCGM_FI_DEV_GPU_UTIL{Hostname="n1",gpu="0"}`. A saved
reply must keep the metrics' names, so query them with no function around them.

The node is in the label `Hostname`, `hostname`, `node`, `kubernetes_node` or `instance`. The label `pod` or
`hpc_job` names the job, and a sample with neither counts only for its node. A GPU that two scrapes name
differently is known by its `UUID`, and counts once.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypeAlias

import pandas as pd

from gpuplan.ingest.export import Correction, Export, ReadOptions
from gpuplan.ingest.jobs import to_instants, to_times
from gpuplan.ingest.readers import utilization
from gpuplan.ingest.readers.demand_columns import labels_in
from gpuplan.ingest.readers.mapping import confirm
from gpuplan.ingest.sheets import values
from gpuplan.ingest.sheets.sheet import Sheet, without_repeats
from gpuplan.ingest.sheets.times import has_times, row_times
from gpuplan.ingest.utilization import KEY, MEASURES, UTILIZATION_COLUMNS
from gpuplan.integrations.prometheus.replies import MetricSeries
from gpuplan.model.errors import InputError

GpuName: TypeAlias = tuple[str, str]  # Its node and its index.


class DcgmMetric(NamedTuple):
    """The column that a metric fills, and the factor that gives its unit.

    DCGM marks a value that it lacks with a huge number, so `most` bounds the real ones.
    """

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

DCGM_LABELS = {
    "node": ("hostname", "host", "kubernetes_node", "instance"),
    "gpu": ("uuid",),
    "mig": ("gpu_i_id",),
    "job": ("hpc_job",),
}


def is_dcgm_sheet(sheet: Sheet) -> bool:
    return any(column.startswith("dcgm_fi_") for column in sheet.cells.columns)


def sheet_export(sheet: Sheet) -> Export:
    """Read a table that has a column for each metric, or one for each series, as Grafana exports it."""
    if utilization.is_nvidia_smi(sheet) or "busy" in sheet.cells or not has_times(sheet):
        # It prefers those columns, or says that the times are missing.
        return utilization.samples_export(sheet)
    if any(metric.lower() in sheet.cells for metric in DCGM_METRICS):
        exported = ("exported_pod", "exported_namespace")
        read = [*KEY, *exported, *chain(*DCGM_LABELS.values()), *map(str.lower, DCGM_METRICS)]
        return utilization.export_of(sheet, "DCGM's samples", _metric_columns(sheet), read)
    confirm(sheet, "DCGM's series", ["time"])
    series = series_export(sheet.path, _series_columns(sheet), sheet.options, sheet.format)
    sheet.understood.extend(series.understood)
    sheet.left_out.update(series.left_out)
    return sheet.export("utilization", "DCGM's series", series.table)


def series_export(path: Path, series: Sequence[MetricSeries], options: ReadOptions, source: str) -> Export:
    metrics = {name: [one for one in series if one.labels.get("__name__") == name] for name in DCGM_METRICS}
    table = utilization_table(metrics)
    if table.empty:
        raise InputError(
            f"{path}: has no values of {', '.join(DCGM_METRICS)}. "
            "Query them with no function around them, since that drops their names."
        )
    read = {name: own for name, own in metrics.items() if own}
    left_out = {
        "series of other metrics": len(series) - sum(map(len, read.values())),
        "values that DCGM marks as unknown": sum(
            not 0 <= value <= DCGM_METRICS[name].most
            for name, own in read.items()
            for one in own
            for value in one.values.values()
        ),
    }
    understood = [f"{name}: {len(own):,} series." for name, own in read.items()]
    names = _gpu_names(one.labels for one in series)
    distinct = sum(len({_identity(one.labels, names) for one in own}) for own in read.values())
    if copies := sum(map(len, read.values())) - distinct:
        understood.append(Correction(f"Series that repeat another of the same GPU count once: {copies:,}."))
    return Export(
        "utilization",
        f"DCGM's series in {source}",
        utilization.with_given_labels(path, table, options),
        understood=tuple(understood),
        left_out={reason: count for reason, count in left_out.items() if count},
    )


def utilization_table(metrics: Mapping[str, Sequence[MetricSeries]]) -> pd.DataFrame:
    """Build the table. `metrics` holds the series of each of `DCGM_METRICS` that there is."""
    rows: dict[tuple[float | str, ...], dict[str, float]] = {}
    names = _gpu_names(one.labels for own in metrics.values() for one in own)
    for name, measure in DCGM_METRICS.items():
        for series in metrics.get(name, ()):
            identity = _identity(series.labels, names)
            for time, value in series.values.items():
                if 0 <= value <= measure.most:
                    rows.setdefault((time, *identity), {}).setdefault(measure.column, value * measure.scale)
    records = [(*key, *map(rows[key].get, MEASURES)) for key in sorted(rows)]
    table = pd.DataFrame(records, columns=list(UTILIZATION_COLUMNS))
    return table.assign(time=to_times(table["time"])).astype(UTILIZATION_COLUMNS)


def node_of(labels: Mapping[str, str]) -> str:
    return _host(labels) or _label(labels, "instance")


def _gpu_names(series: Iterable[Mapping[str, str]]) -> dict[GpuName, GpuName]:
    """The better name of each GPU that two scrapes name differently, as its UUID shows.

    Under two host names in one scrape job, it is a card that was moved.
    """
    first: dict[str, Mapping[str, str]] = {}
    names = {}
    for labels in sorted(series, key=lambda own: (not _host(own), not own.get("gpu"), len(node_of(own)))):
        best = first.setdefault(labels["UUID"], labels) if labels.get("UUID") else labels
        host = _host(labels).partition(".")[0]
        if labels.get("job") != best.get("job") or host in ("", _host(best).partition(".")[0]):
            names[_gpu_name(labels)] = _gpu_name(best)
    return names


def _host(labels: Mapping[str, str]) -> str:
    return _label(labels, "Hostname", "hostname", "node", "kubernetes_node")


def _gpu_name(labels: Mapping[str, str]) -> GpuName:
    return node_of(labels), _label(labels, "gpu", "UUID")


def _identity(labels: Mapping[str, str], names: Mapping[GpuName, GpuName]) -> tuple[str, ...]:
    pod = _label(labels, "exported_pod", "pod")
    namespace = labels.get("exported_namespace") or labels.get("namespace", "")
    gpu = names.get(_gpu_name(labels), _gpu_name(labels))
    return *gpu, _label(labels, "GPU_I_ID"), namespace if pod else "", pod, _label(labels, "hpc_job")


def _label(labels: Mapping[str, str], *names: str) -> str:
    """The first of these labels that is set, skipping the exporter's own pod, which a scrape may add."""
    found = (labels.get(name, "") for name in names)
    return next((value for value in found if value and "dcgm-exporter" not in value), "")


def _metric_columns(sheet: Sheet) -> pd.DataFrame:
    """A column for each metric and label. As in a scrape, `job` is Prometheus's and not the GPU's."""
    if "job" in sheet.cells and "job" not in sheet.options.columns:
        sheet.cells = sheet.cells.drop(columns="scrape_job", errors="ignore").rename(
            columns={"job": "scrape_job"}
        )
    sheet.adopt(DCGM_LABELS)
    samples = utilization.key_columns(sheet).reindex(columns=[*KEY, *MEASURES])
    gpus = samples[["node", "gpu"]].assign(UUID=sheet.text("uuid"), job=sheet.text("scrape_job"))
    names = _gpu_names(dict(labels) for _, labels in gpus.drop_duplicates().iterrows())
    if renamed := {given: name for given, name in names.items() if given != name}:
        sheet.note(
            Correction(f"GPUs that it has under two names, with one UUID, count once: {len(renamed):,}.")
        )
        pairs = zip(samples["node"], samples["gpu"], strict=True)
        samples[["node", "gpu"]] = [renamed.get(pair, pair) for pair in pairs]
    for label in ("pod", "namespace"):
        exported = sheet.text(f"exported_{label}")
        samples[label] = exported.where(exported != "", samples[label])
    samples.loc[samples["pod"].str.contains("^$|dcgm-exporter"), ["pod", "namespace"]] = ""
    for metric, (column, scale, most) in DCGM_METRICS.items():
        numbers = values.numbers(sheet, metric.lower())
        samples[column] = samples[column].fillna(numbers.where(numbers.between(0, most)) * scale)
    unknown = samples[MEASURES].isna().all(axis="columns") & samples.index.isin(sheet.good(samples).index)
    return sheet.leave_out(samples, unknown, "rows in which DCGM has no value")


def _series_columns(sheet: Sheet) -> list[MetricSeries]:
    """A column for each series, headed like `DCGM_FI_DEV_GPU_UTIL{gpu="0"}`."""
    legends = {column: labels_in(sheet.heading(column)) for column in sheet.cells.columns}
    table = to_instants(row_times(sheet)).to_frame("time")
    table = table.assign(**{c: values.numbers(sheet, c) for c, labels in legends.items() if labels})
    table = without_repeats(sheet, table, ["time"], "keep one row for each time").set_index("time")
    known = {column: table[column].dropna() for column in table.columns}
    return [MetricSeries(legends[c], dict(zip(own.index, own, strict=True))) for c, own in known.items()]
