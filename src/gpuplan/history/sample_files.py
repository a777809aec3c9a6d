"""Utilization samples from a file: nvidia-smi's CSV, a saved Prometheus reply, or a plain table."""

from pathlib import Path
from zoneinfo import ZoneInfo

import pandas as pd

from gpuplan.domain.errors import InputError
from gpuplan.history import values
from gpuplan.history.nvidia_smi import is_nvidia_smi, nvidia_smi_samples
from gpuplan.history.prometheus import read_reply
from gpuplan.history.sheet import Sheet
from gpuplan.history.utilization import DCGM_METRICS, KEY, MEASURES, completed, utilization_table

SHARES = ("busy", "tensor", "cpu")


def is_samples(sheet: Sheet) -> bool:
    return is_nvidia_smi(sheet) or ("busy" in sheet.cells and not {"submitted", "service"} & set(sheet.cells))


def sheet_samples(sheet: Sheet, zone: str | None) -> pd.DataFrame:
    if zone is not None:
        try:
            ZoneInfo(zone)
        except (KeyError, ValueError, OSError):
            raise InputError(
                f"--time-zone: {zone!r} is not a time zone. Write it like Europe/Berlin."
            ) from None
    return completed(nvidia_smi_samples(sheet, zone) if is_nvidia_smi(sheet) else _plain(sheet))


def reply_samples(path: Path, content: bytes) -> pd.DataFrame:
    series = read_reply(content, str(path))
    table = utilization_table({m: [s for s in series if s.labels.get("__name__") == m] for m in DCGM_METRICS})
    if table.empty:
        raise InputError(
            f"{path}: has no values of {', '.join(DCGM_METRICS)}. "
            "Query them with no function around them, since that drops their names."
        )
    return table


def labelled(path: Path, samples: pd.DataFrame, node: str | None, job: str | None) -> pd.DataFrame:
    """`node` and `job` are for the samples that name none."""
    given = {"node": node or "", "job": job or ""}
    samples = samples.assign(**{name: samples[name].replace("", label) for name, label in given.items()})
    if ((samples["node"] == "") & (samples["job"] == "")).any():
        raise InputError(f"{path}: has samples that name no node and no job. Give --node, --job or both.")
    return samples.drop_duplicates(KEY).sort_values("time", kind="stable", ignore_index=True)


def _plain(sheet: Sheet) -> pd.DataFrame:
    if "time" not in sheet.cells:
        raise InputError(f"{sheet.path}: the header lacks time; a table of samples needs time and busy.")
    samples = pd.DataFrame(
        {"time": values.times(sheet, "time")}
        | {label: sheet.text(label) for label in KEY[1:]}
        | {measure: values.numbers(sheet, measure) for measure in MEASURES}
    )
    sheet.reject("time", samples["time"].isna(), "must be a time")
    for measure in MEASURES:
        sheet.reject(measure, samples[measure] < 0, "must not be negative")
    for share in SHARES:
        sheet.reject(share, samples[share] > 1, "must be a share from 0 to 1; divide a percentage by 100")
    differs = samples.duplicated(KEY) & ~samples.duplicated()
    sheet.reject("time", differs, "has another sample of the same GPU; tell them apart in a column `gpu`")
    sheet.raise_faults()
    return samples
