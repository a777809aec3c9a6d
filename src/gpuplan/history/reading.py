"""The one way in for a user's file. Its format is recognised by its content, never by its name."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.domain.errors import InputError
from gpuplan.history import values
from gpuplan.history.demand import DEMAND_COLUMNS
from gpuplan.history.export import Export, Hints
from gpuplan.history.sample_files import is_samples, labelled, sheet_samples
from gpuplan.history.schemas import check_demand
from gpuplan.history.sheet import Sheet
from gpuplan.history.tables.containers import read_binary, read_records, read_text
from gpuplan.history.tables.content import content_of, decode, json_in
from gpuplan.history.tables.job_columns import JOB_HEADINGS, is_jobs
from gpuplan.history.tables.job_table import jobs_export

# The header is the early row that has the most of these.
HEADINGS = {*JOB_HEADINGS, *DEMAND_COLUMNS, "timestamp"}


def read_file(path: Path, settings: Settings, hints: Hints) -> Export:
    content = content_of(path)
    if sheet := read_binary(path, content, HEADINGS, hints):
        return _sheet_export(sheet, settings)
    text = decode(path, content)
    del content
    if (document := json_in(path, text)) is not None:
        del text
        return _document_export(path, document, settings, hints)
    return _text_export(path, text, settings, hints)


def read_jobs(path: Path) -> pd.DataFrame:
    """A plain job table that needs no hints and has no bad row."""
    export = jobs_export(read_text(path, decode(path, content_of(path)), HEADINGS, Hints()))
    export.refuse_bad_rows(path)
    return export.table


def _document_export(path: Path, document: Any, settings: Settings, hints: Hints) -> Export:
    """JSON Lines come as a list of their values."""
    return _sheet_export(read_records(path, document, hints), settings)


def _text_export(path: Path, text: str, settings: Settings, hints: Hints) -> Export:
    return _sheet_export(read_text(path, text, HEADINGS, hints), settings)


def _sheet_export(sheet: Sheet, settings: Settings) -> Export:
    if is_jobs(sheet):
        return jobs_export(sheet)
    if is_samples(sheet):
        zone = sheet.hints.time_zone
        samples = sheet_samples(sheet, zone.key if zone else None)
        return sheet.export(
            "utilization", "samples", labelled(sheet.path, samples, sheet.hints.node, sheet.hints.job)
        )
    if "service" in sheet.cells:
        return sheet.export("demand", "a demand table", _demand(sheet, settings.services))
    found = ", ".join(repr(sheet.heading(column)[:30]) for column in sheet.cells.columns[:12])
    raise InputError(
        f"{sheet.path}: is not a table of jobs (submitted, gpus, run_seconds), of demand (time, service, gpus) "
        f"or of utilization (time, busy). It has {found}. Say which is which, like --column submitted=THEIRS."
    )


def _demand(sheet: Sheet, services: Sequence[ServiceSettings]) -> pd.DataFrame:
    unit = next((unit for unit in ("gpus", "requests", "tokens") if unit in sheet.cells), "gpus")
    demand = pd.DataFrame(
        {
            "time": values.times(sheet, "time"),
            "service": values.names(sheet, "service"),
            unit: values.numbers(sheet, unit),
        }
    )
    check_demand(sheet, demand, unit)
    if unit != "gpus":
        demand["gpus"] = demand.pop(unit) * _gpus_for_each(sheet, unit, services)
    sheet.raise_faults()
    demand = demand.drop_duplicates(["time", "service"]).astype(DEMAND_COLUMNS)
    return demand.sort_values("time", kind="stable", ignore_index=True)


def _gpus_for_each(sheet: Sheet, unit: str, services: Sequence[ServiceSettings]) -> "pd.Series[float]":
    setting = f"replica_{unit}_per_second"
    known = {s.name: s.replica_gpus / capacity for s in services if (capacity := getattr(s, setting))}
    gpus = sheet.text("service").map(known).astype("float64")
    sheet.reject("service", gpus.isna(), f"is given in {unit}; set its {setting} in the settings")
    return gpus
