"""Reading a sheet as the utilization table: a plain table, or the CSV of `nvidia-smi --query-gpu`.

A plain table needs `time` and `busy`. nvidia-smi's CSV needs its header, with `timestamp`, `utilization.gpu`,
and `index`, `uuid` or `pci.bus_id`, and the node's `--time-zone`. `--node` and `--job` label the samples that
name none, so with `--job`, record only that job's GPUs. Under MIG, nvidia-smi reports no utilization, and
DCGM is needed.
"""

import io
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pandas as pd

from gpuplan.ingest.export import Export, MissingOptionError, ReadOptions
from gpuplan.ingest.jobs import TIME, to_times
from gpuplan.ingest.readers.mapping import confirm
from gpuplan.ingest.readers.series import RECORDERS
from gpuplan.ingest.sheets import values
from gpuplan.ingest.sheets.sheet import Sheet, column_name, without_repeats
from gpuplan.ingest.sheets.times import TIME_HEADINGS, has_times, row_times
from gpuplan.ingest.utilization import KEY, MEASURES, completed
from gpuplan.model.errors import InputError

SHARES = ("busy", "tensor", "cpu")
SAMPLE_HEADINGS = {"busy", "index", "utilization.gpu", "utilization.gpu_[%]"}

QUERY = "nvidia-smi --query-gpu=timestamp,index,utilization.gpu,memory.used --format=csv -l 1"
IDENTITIES = ("index", "uuid", "pci.bus_id")
NVIDIA_SMI_COLUMNS = (*IDENTITIES, "time", "node", "utilization.gpu", "memory.used")
HEADING = re.compile(r"\s*[\w.]+(?: \[[^\]]*\])?\s*")
READING = re.compile(r"(?:[^\n]*, )?(?:\d{4}/\d\d/\d\d \d\d:\d\d:\d\d\.\d{3}|\d+ (?:%|MiB))(?:, |\r?\n)")


def is_samples(sheet: Sheet) -> bool:
    is_plain = "busy" in sheet.cells and not {"submitted", "service"} & set(sheet.cells)
    return is_nvidia_smi(sheet) or is_plain


def samples_export(sheet: Sheet) -> Export:
    """Read a sheet of nvidia-smi's output, or one with gpuplan's own column names."""
    if is_nvidia_smi(sheet):
        return export_of(sheet, "nvidia-smi's samples", _nvidia_smi_samples(sheet), NVIDIA_SMI_COLUMNS)
    if not has_times(sheet):
        raise InputError(
            f"{sheet.path}: the header lacks time, which samples need. Give --column time=THEIRS."
        )
    return export_of(sheet, "utilization samples", _plain(sheet), [*KEY, *MEASURES])


def export_of(sheet: Sheet, what: str, samples: pd.DataFrame, read: Collection[str]) -> Export:
    """The export of `samples`, which is indexed by line and has some of the utilization table's columns.

    `read` are the sheet's columns that such samples come from.
    """
    confirm(sheet, what, [*read, *TIME_HEADINGS], [*read, *TIME_HEADINGS])
    samples = completed(samples).set_axis(samples.index)
    told = column_name(sheet.options.columns.get("copy", ""))
    if told in sheet.cells:
        sheet.options.use("--column copy")
    recorders = [c for c in sheet.cells.columns if c == told or (RECORDERS.fullmatch(c) and c not in read)]
    if recorders:
        # The fullest copy comes first, and counts.
        gaps = sheet.good(samples)[MEASURES].isna().sum(axis="columns")
        samples = samples.loc[gaps.sort_values(kind="stable").index]
        recorder = sheet.cells.groupby(recorders).ngroup()[samples.index]
        is_copy = recorder != recorder.groupby([samples[column] for column in KEY]).transform("first")
        samples = sheet.leave_out(samples, is_copy, "copies of a sample from another recorder").sort_index()
    samples = without_repeats(sheet, samples, KEY, "tell the GPUs apart in a column named gpu")
    return sheet.export("utilization", what, with_given_labels(sheet.path, samples, sheet.options))


def with_given_labels(path: Path, samples: pd.DataFrame, options: ReadOptions) -> pd.DataFrame:
    """Fill in `--node` and `--job` where a sample names none, and put the samples in order of time."""
    given = {"node": options.node or "", "job": options.job or ""}
    for name in given:
        if (samples[name] == "").any():
            options.use(f"--{name}")
    samples = samples.assign(**{name: samples[name].replace("", label) for name, label in given.items()})
    if ((samples["node"] == "") & (samples["job"] == "")).any():
        raise MissingOptionError(
            f"{path}: has samples that name no node and no job. Give --node, --job or both.", "node"
        )
    return samples.drop_duplicates(KEY).sort_values("time", kind="stable", ignore_index=True)


def key_columns(sheet: Sheet) -> pd.DataFrame:
    return pd.DataFrame({"time": row_times(sheet)} | {label: sheet.text(label) for label in KEY[1:]})


def _plain(sheet: Sheet) -> pd.DataFrame:
    samples = key_columns(sheet).assign(**{measure: values.numbers(sheet, measure) for measure in MEASURES})
    for measure in MEASURES:
        sheet.reject(measure, samples[measure] < 0, "must not be negative")
    for share in SHARES:
        sheet.reject(share, samples[share] > 1, "must be a share from 0 to 1; divide a percentage by 100")
    return samples


def refuse_headless(path: Path, text: str) -> None:
    """Refuse nvidia-smi's output with no header, since the order of its columns is unknown."""
    if READING.match(text[:1000]) and "utilization.gpu" not in text:
        raise InputError(
            f"{path}: looks like nvidia-smi's output with no header. Put the fields of its --query-gpu "
            f"on the first line, or record it with: {QUERY}"
        )


def is_nvidia_smi(sheet: Sheet) -> bool:
    return any(heading.startswith(("utilization.gpu", "memory.used")) for heading in sheet.cells.columns)


def gpu_sections(text: str) -> str:
    """Of a capture of several commands, each under a `#` comment, only the GPU tables, on their own lines.

    Any other text comes back as it is.
    """
    if "utilization.gpu" not in text or not re.search(r"(?m)^#", text):
        return text
    kept, inside = [], False
    for line in io.StringIO(text, newline=None):
        if line.startswith("#"):
            kept.append("\n")
            inside = inside and not re.search("###|nvidia-smi", line)  # A mere remark ends no table.
        else:
            inside = inside or _is_header(line)
            kept.append(line if inside else "\n")
    tables = "".join(kept)
    return tables if tables.strip() else text


def _nvidia_smi_samples(sheet: Sheet) -> pd.DataFrame:
    """Read nvidia-smi's rows, with or without units. They have local times, and name no node or job."""
    for column in sheet.cells.columns:
        name = column.partition("_[")[0]
        if name in ("utilization.gpu", "memory.used") and name not in sheet.cells:
            sheet.cells = sheet.cells.rename(columns={column: name})
    identity = next((column for column in IDENTITIES if column in sheet.cells), None)
    if identity is None or "utilization.gpu" not in sheet.cells:
        raise InputError(f"{sheet.path}: needs timestamp, index and utilization.gpu. Record it with: {QUERY}")
    gpu = sheet.text("node") + "/" + sheet.text(identity)
    is_timed = "timestamp" in sheet.cells or "time" in sheet.cells
    times = _times(sheet, gpu) if is_timed else _times_from_origin(sheet, gpu)
    samples = pd.DataFrame({"time": times, "node": sheet.text("node"), "gpu": sheet.text(identity)})
    samples["busy"] = _amounts(sheet, "utilization.gpu", "%", 100) / 100
    samples["memory_gb"] = _amounts(sheet, "memory.used", "MiB", 1e7) / 1024
    if unknown := sheet.good(samples)["busy"].isna().sum():
        sheet.note(f"Samples with no utilization: {unknown:,}. Under MIG, only DCGM reports it.")
    return samples


def _is_header(line: str) -> bool:
    headings = line.split(",")
    return "utilization.gpu" in line and len(headings) > 1 and all(map(HEADING.fullmatch, headings))


def _amounts(sheet: Sheet, column: str, unit: str, most: float) -> "pd.Series[float]":
    """What a GPU cannot report is a remark in brackets, such as [N/A]."""
    text = sheet.text(column).str.replace(f"(?i) *{unit}$", "", regex=True)
    text = text.str.replace(r",(?=[0-9]{3}$)", "", regex=True)
    amounts = text.where(text.str.fullmatch(values.NUMBER)).astype("float64")
    unknown = text.str.fullmatch(r"\[.*\]") | values.missing(text)
    sheet.reject(column, ~unknown & ~amounts.between(0, most), f"must be from 0 to {most:,.0f} {unit}")
    return amounts


def _times_from_origin(sheet: Sheet, gpu: "pd.Series[str]") -> "pd.Series[Any]":
    if gpu.duplicated().any():
        raise InputError(
            f"{sheet.path}: has several readings of a GPU, but no times. Record it with: {QUERY}"
        )
    if sheet.options.origin is None:
        fix = "Say when it was taken, like --origin 2026-03-02T09:30Z."
        raise MissingOptionError(f"{sheet.path}: has no timestamp. {fix}", "origin")
    sheet.options.use("--origin")
    return to_times(pd.Series(sheet.options.origin.timestamp(), index=gpu.index))


def _times(sheet: Sheet, gpu: "pd.Series[str]") -> "pd.Series[Any]":
    """An hour that the clocks repeat is summer time until the GPU's times step back."""
    text, zone = sheet.text("timestamp"), sheet.options.time_zone
    local = pd.to_datetime(text, format="%Y/%m/%d %H:%M:%S.%f", errors="coerce")
    if local.notna().mean() < 0.5:  # A spreadsheet has rewritten them.
        return row_times(sheet)
    if zone is None:
        raise MissingOptionError(
            f"{sheet.path}: nvidia-smi writes local times. Give the node's --time-zone.", "time_zone"
        )
    sheet.cells = sheet.cells.assign(time=text)
    local = local.where(local.dt.year.between(1970, 2200))
    sheet.reject("timestamp", local.isna(), "is not a time like 2026/03/04 09:30:00.000")
    stepped_back = local < local.groupby(gpu).shift()
    is_summer = ~stepped_back.groupby([gpu, local.dt.date], dropna=False).cummax()
    times = local.dt.tz_localize(zone, ambiguous=is_summer.to_numpy(bool), nonexistent="NaT")
    sheet.reject("timestamp", times.isna(), f"is not a time in {zone}; check --time-zone")
    sheet.options.use("--time-zone")
    sheet.note(f"Times are in {zone}.")
    return times.dt.tz_convert("UTC").astype(TIME)
