"""Utilization samples from nvidia-smi's CSV, DCGM's series or a plain table."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from gpuplan.domain.errors import InputError
from gpuplan.history import values
from gpuplan.history.export import Export, Hints, UnsettledError
from gpuplan.history.jobs import to_instants
from gpuplan.history.prometheus import Series, labels_in
from gpuplan.history.series.clock import has_times, row_times
from gpuplan.history.series.nvidia_smi import is_nvidia_smi, nvidia_smi_samples
from gpuplan.history.series.repeats import without_repeats
from gpuplan.history.sheet import Sheet
from gpuplan.history.utilization import DCGM_METRICS, KEY, MEASURES, completed, utilization_table

SHARES = ("busy", "tensor", "cpu")
SAMPLE_HEADINGS = {"busy", "index", "utilization.gpu", "utilization.gpu_[%]", *map(str.lower, DCGM_METRICS)}
DCGM_LABELS = {
    "node": ("hostname", "host", "kubernetes_node", "instance"),
    "gpu": ("uuid",),
    "mig": ("gpu_i_id",),
    "job": ("hpc_job",),
}


def is_samples(sheet: Sheet) -> bool:
    is_plain = "busy" in sheet.cells and not {"submitted", "service"} & set(sheet.cells)
    return is_nvidia_smi(sheet) or is_plain or any(c.startswith("dcgm_fi_") for c in sheet.cells.columns)


def samples_export(sheet: Sheet) -> Export:
    if is_nvidia_smi(sheet):
        what, samples = "nvidia-smi's samples", nvidia_smi_samples(sheet)
    elif not has_times(sheet):
        raise InputError(
            f"{sheet.path}: the header lacks time, which samples need. Give --column time=THEIRS."
        )
    elif "busy" in sheet.cells:
        what, samples = "utilization samples", _plain(sheet)
    elif any(metric.lower() in sheet.cells for metric in DCGM_METRICS):
        what, samples = "DCGM's samples", _dcgm_columns(sheet)
    else:
        series = dcgm_export(sheet.path, _dcgm_legends(sheet), sheet.hints, sheet.format)
        sheet.understood.extend(series.understood)
        sheet.left_out.update(series.left_out)
        return sheet.export("utilization", "DCGM's series", series.table)
    samples = completed(samples).set_axis(samples.index)
    samples = without_repeats(sheet, samples, KEY, "tell the GPUs apart in a column named gpu")
    return sheet.export("utilization", what, _labelled(sheet.path, samples, sheet.hints))


def dcgm_export(path: Path, series: Sequence[Series], hints: Hints, source: str) -> Export:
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
    return Export(
        "utilization",
        f"DCGM's series in {source}",
        _labelled(path, table, hints),
        understood=tuple(f"{name}: {len(own):,} series." for name, own in read.items()),
        left_out={reason: count for reason, count in left_out.items() if count},
    )


def _labelled(path: Path, samples: pd.DataFrame, hints: Hints) -> pd.DataFrame:
    given = {"node": hints.node or "", "job": hints.job or ""}
    samples = samples.assign(**{name: samples[name].replace("", label) for name, label in given.items()})
    if ((samples["node"] == "") & (samples["job"] == "")).any():
        raise UnsettledError(
            f"{path}: has samples that name no node and no job. Give --node, --job or both.", "node"
        )
    return samples.drop_duplicates(KEY).sort_values("time", kind="stable", ignore_index=True)


def _identities(sheet: Sheet) -> pd.DataFrame:
    return pd.DataFrame({"time": row_times(sheet)} | {label: sheet.text(label) for label in KEY[1:]})


def _plain(sheet: Sheet) -> pd.DataFrame:
    samples = _identities(sheet).assign(**{measure: values.numbers(sheet, measure) for measure in MEASURES})
    for measure in MEASURES:
        sheet.reject(measure, samples[measure] < 0, "must not be negative")
    for share in SHARES:
        sheet.reject(share, samples[share] > 1, "must be a share from 0 to 1; divide a percentage by 100")
    return samples


def _dcgm_columns(sheet: Sheet) -> pd.DataFrame:
    """A column for each metric and label. As in a scrape, `job` is Prometheus's and not the GPU's."""
    if "job" not in sheet.hints.columns:
        sheet.cells = sheet.cells.drop(columns="job", errors="ignore")
    sheet.adopt(DCGM_LABELS)
    samples = _identities(sheet).reindex(columns=[*KEY, *MEASURES])
    for label in ("pod", "namespace"):
        exported = sheet.text(f"exported_{label}")
        samples[label] = exported.where(exported != "", samples[label])
    samples.loc[samples["pod"].str.contains("^$|dcgm-exporter"), ["pod", "namespace"]] = ""
    for metric, (column, scale, most) in DCGM_METRICS.items():
        numbers = values.numbers(sheet, metric.lower())
        samples[column] = samples[column].fillna(numbers.where(numbers.between(0, most)) * scale)
    unknown = samples[MEASURES].isna().all(axis="columns") & samples.index.isin(sheet.good(samples).index)
    return sheet.leave_out(samples, unknown, "rows in which DCGM has no value")


def _dcgm_legends(sheet: Sheet) -> list[Series]:
    """A column for each series, headed like `DCGM_FI_DEV_GPU_UTIL{gpu="0"}`."""
    legends = {column: labels_in(sheet.heading(column)) for column in sheet.cells.columns}
    table = to_instants(row_times(sheet)).to_frame("time")
    table = table.assign(**{c: values.numbers(sheet, c) for c, labels in legends.items() if labels})
    table = without_repeats(sheet, table, ["time"], "keep one row for each time").set_index("time")
    known = {column: table[column].dropna() for column in table.columns}
    return [Series(legends[c], dict(zip(own.index, own, strict=True))) for c, own in known.items()]
