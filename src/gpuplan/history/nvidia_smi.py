"""The output of `nvidia-smi --query-gpu=... --format=csv`, with or without units."""

from dataclasses import replace
from typing import Any

import pandas as pd

from gpuplan.domain.errors import InputError
from gpuplan.history import values
from gpuplan.history.jobs import TIME
from gpuplan.history.sheet import Sheet

QUERY = "nvidia-smi --query-gpu=timestamp,index,utilization.gpu,memory.used --format=csv -l 1"
IDENTITIES = ("index", "uuid", "pci.bus_id")


def is_nvidia_smi(sheet: Sheet) -> bool:
    return any(heading.startswith(("utilization.gpu", "memory.used")) for heading in sheet.cells.columns)


def nvidia_smi_samples(sheet: Sheet, zone: str | None) -> pd.DataFrame:
    """Its times are the node's local ones, and it names neither the node nor the job."""
    sheet = replace(sheet, cells=sheet.cells.rename(columns=lambda heading: heading.partition("_[")[0]))
    identity = next((column for column in IDENTITIES if column in sheet.cells), None)
    if identity is None or not {"timestamp", "utilization.gpu"} <= set(sheet.cells):
        raise InputError(f"{sheet.path}: needs timestamp, index and utilization.gpu. Record it with: {QUERY}")
    if zone is None:
        raise InputError(f"{sheet.path}: nvidia-smi writes local times. Give the node's --time-zone.")
    samples = pd.DataFrame(
        {
            "time": _times(sheet, zone, identity),
            "gpu": sheet.text(identity),
            "busy": _amounts(sheet, "utilization.gpu", "%", 100) / 100,
            "memory_gb": _amounts(sheet, "memory.used", "MiB", 1e7) / 1024,
        }
    )
    sheet.raise_faults()
    return samples


def _amounts(sheet: Sheet, column: str, unit: str, most: float) -> "pd.Series[float]":
    """What a GPU cannot report is a remark in brackets, such as [N/A]."""
    text = sheet.text(column).str.removesuffix(unit).str.strip()
    amounts = text.where(text.str.fullmatch(values.NUMBER)).astype("float64")
    unknown = text.str.fullmatch(r"\[.*\]") | values.missing(text)
    sheet.reject(column, ~unknown & ~amounts.between(0, most), f"must be from 0 to {most:,.0f} {unit}")
    return amounts


def _times(sheet: Sheet, zone: str, identity: str) -> "pd.Series[Any]":
    """An hour that the clocks repeat is summer time until the file's times step back."""
    local = pd.to_datetime(sheet.text("timestamp"), format="%Y/%m/%d %H:%M:%S.%f", errors="coerce")
    sheet.reject("timestamp", local.isna(), "is not a time like 2026/03/04 09:30:00.000")
    gpu = sheet.text(identity)
    stepped_back = local <= local.groupby(gpu).shift()
    is_summer = ~stepped_back.groupby([gpu, local.dt.date], dropna=False).cummax()
    times = local.dt.tz_localize(zone, ambiguous=is_summer.to_numpy(bool), nonexistent="NaT")
    sheet.reject("timestamp", times.isna(), f"is not a time in {zone}; check --time-zone")
    return times.dt.tz_convert("UTC").astype(TIME)
