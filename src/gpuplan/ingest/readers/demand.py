"""Reading a sheet as the demand table."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.ingest.demand import REQUESTS, ordered
from gpuplan.ingest.export import Export
from gpuplan.ingest.readers.demand_columns import (
    GAP_REASON,
    SERVICE_HEADINGS,
    SHORT_FORMS,
    UNIT_NAMES,
    DemandUnit,
    amounts,
    are_gaps,
    configured_name,
    how_to_name_units,
    in_our_unit,
    labels_in,
    row_services,
    unit_columns,
    unit_of,
)
from gpuplan.ingest.readers.request_log import is_request_log, log_export
from gpuplan.ingest.sheets import values
from gpuplan.ingest.sheets.sheet import Sheet, without_repeats
from gpuplan.ingest.sheets.times import TIME_HEADINGS, has_times, row_times
from gpuplan.model.errors import InputError

DEMAND_HEADINGS = {*TIME_HEADINGS, *SERVICE_HEADINGS, *UNIT_NAMES, *SHORT_FORMS, "rate", "requests", "tokens"}
ONE_SAMPLE = "keep one sample for each service and time"

# Whole numbers that reach this are not one service's GPUs.
TOO_MANY_FOR_GPUS = 5000
WITH_UNIT = r"^([0-9][0-9.,]*(?:e3)?) ?([A-Za-z][A-Za-z/]*)$"


def is_demand(sheet: Sheet) -> bool:
    return has_times(sheet)


def demand_export(sheet: Sheet, services: Sequence[ServiceSettings]) -> Export:
    """Read a time series, a request log, or a table with a column for each service."""
    sheet.adopt({"service": SERVICE_HEADINGS})
    times = row_times(sheet)
    # A log's `request` is its URL, and its `gpu` may be a model's name.
    worded = [
        c for c in sheet.cells.columns if c in ("request", "req", "gpu") and not _holds_numbers(sheet, c)
    ]
    units = unit_columns(sheet.cells.columns.drop(worded), sheet.options.columns)
    if not sheet.cells.empty and is_request_log(sheet, units, times):
        return log_export(sheet, row_services(sheet, services).to_frame("service").assign(time=times))
    others = [column for column in _number_columns(sheet) if column not in units]
    if not units and len(others) > 1 and "service" not in sheet.cells:
        return _wide_export(sheet, times.to_frame("time"), others, services)
    if not units and len(others) != 1:
        raise InputError(
            f"{sheet.path}: has times, but no column that is clearly demand. {sheet.list_headings()} "
            f"Name one with {how_to_name_units('THEIRS')}."
        )
    units = units or {others[0]: _unit_in(sheet, others[0], others)}
    rows = _services(sheet, units, others, services).to_frame("service").assign(time=times)
    samples = _measured(sheet, units, rows)
    measures = samples.drop(columns=["time", "service"])
    for column in units:
        sheet.reject(column, measures.isna().all(axis="columns") & _is_blank(sheet, units), "needs a value")
    samples = without_repeats(sheet, samples, ["time", "service"], ONE_SAMPLE)
    last = samples[measures.columns].isna().all(axis="columns")
    return _export(
        sheet, "a demand table", sheet.leave_out(samples, last, "readings that end a running total")
    )


def _services(
    sheet: Sheet, units: dict[str, DemandUnit], others: list[str], services: Sequence[ServiceSettings]
) -> "pd.Series[str]":
    """A lone series may be named after its service."""
    if len(units) == 1 and "service" not in sheet.cells and not sheet.options.service:
        (column,) = units
        name = _service_of(sheet, column, services)
        was_chosen_among_others = column in sheet.options.columns and others and len(services) != 1
        if was_chosen_among_others or any(service.name == name for service in services):
            sheet.note(f"Service: {name}, from its column's heading.")
            return pd.Series(name, index=sheet.cells.index, dtype="str")
    return row_services(sheet, services)


def _measured(sheet: Sheet, units: dict[str, DemandUnit], rows: pd.DataFrame) -> pd.DataFrame:
    samples = rows.copy()
    for column, unit in units.items():
        samples[unit.measure] = in_our_unit(sheet, column, unit, rows) + samples.get(unit.measure, 0)
    return samples


def _is_blank(sheet: Sheet, units: dict[str, DemandUnit]) -> "pd.Series[bool]":
    return pd.concat([values.missing(sheet.text(column)) for column in units], axis="columns").any(
        axis="columns"
    )


def _wide_export(
    sheet: Sheet, rows: pd.DataFrame, columns: list[str], services: Sequence[ServiceSettings]
) -> Export:
    """Read a table with a column for each service, as Grafana exports it."""
    owners = _service_columns(sheet, columns, services)
    units = {column: _unit_in(sheet, column, columns) for column in owners}
    table = rows.assign(
        **{c: in_our_unit(sheet, c, units[c], rows.assign(service=owners[c])) for c in owners}
    )
    table = without_repeats(sheet, table, ["time"], ONE_SAMPLE)
    series = [
        pd.DataFrame({"time": table["time"], "service": name, units[column].measure: table[column]}).dropna()
        for column, name in owners.items()
    ]
    samples = pd.concat(series, ignore_index=True)
    if empty := len(table) * len(owners) - len(samples):
        sheet.left_out["cells with no value"] = empty
    sheet.note(f"{len(table):,} rows of {len(owners):,} series.")
    return replace(_export(sheet, "a demand table", samples), good_rows=len(table))


def _export(sheet: Sheet, what: str, samples: pd.DataFrame) -> Export:
    if count := int((gaps := are_gaps(samples)).sum()):
        sheet.left_out[GAP_REASON] = count
        sheet.note(f"Of {len(samples):,} samples, {count:,} are 0 amid traffic that is never near 0.")
    return sheet.export("demand", what, ordered(samples[~gaps]))


def _holds_numbers(sheet: Sheet, column: str) -> bool:
    text = sheet.text(column)
    given = text[~values.missing(text)].head(1000)
    return bool(given.str.fullmatch(r"[+-]?[0-9][0-9.,' eE+-]*(?:K? ?[A-Za-z/]+)?").mean() > 0.5)


def _number_columns(sheet: Sheet) -> list[str]:
    return [
        c for c in sheet.cells.columns if c not in (*TIME_HEADINGS, "service") and _holds_numbers(sheet, c)
    ]


def _service_of(sheet: Sheet, column: str, services: Sequence[ServiceSettings]) -> str:
    """From a heading like `chat`, `chat (req/s)` or `{model_name="chat"}`."""
    heading = sheet.heading(column).strip()
    labels, unit = labels_in(heading), unit_of(heading)
    name = next((labels[label] for label in SERVICE_HEADINGS if labels.get(label)), None)
    if name is None and unit and unit.subject:
        name = re.sub(
            r"(?i)[\s_]*[(\[].*[)\]]$|[\s_-]+(?:rps|qps|gpus|replicas|requests|tokens)$", "", heading
        )
    return configured_name(name or heading, services)


def _service_columns(sheet: Sheet, columns: list[str], services: Sequence[ServiceSettings]) -> dict[str, str]:
    """The service of each column that counts."""
    owners = {column: _service_of(sheet, column, services) for column in columns}
    total, given = _total(sheet, columns), sheet.options.service
    if given:
        own = next((column for column in columns if owners[column] == given), total)
        if own is None:
            raise InputError(
                f"{sheet.path}: has several series, and none is named {given}. "
                f"Choose one with {how_to_name_units(sheet.heading(columns[0]))}."
            )
        sheet.note(f"Service: {given}, from {sheet.heading(own)!r}. The other series are not read.")
        return {own: given}
    if total:
        sheet.note(f"{sheet.heading(total)!r} is the sum of the other series, and is not read.")
        del owners[total]
    if len(set(owners.values())) < len(owners):
        fix = how_to_name_units(sheet.heading(columns[0]))
        raise InputError(
            f"{sheet.path}: has several series of one service. Sum them, or choose one with {fix}."
        )
    sheet.note(f"Services, one in each column: {', '.join(owners.values())}.")
    return owners


def _unit_in(sheet: Sheet, column: str, columns: list[str]) -> DemandUnit:
    """From its heading, from `--column UNIT=*`, from its cells, or from the size of all `columns`."""
    told = next((ours for ours, theirs in sheet.options.columns.items() if theirs == "*"), "")
    shown = _strip_unit(sheet, column)
    if unit := unit_of(told) or shown or unit_of(sheet.heading(column).partition("{")[0]):
        return unit
    numbers = pd.concat([_peek(sheet, other) for other in columns]).dropna()
    if numbers.max() >= TOO_MANY_FOR_GPUS and not (numbers % 1).any():
        return DemandUnit(REQUESTS, "interval")
    heading = sheet.heading(column)
    every = " UNIT=* names the unit of every series." if len(columns) > 1 else ""
    raise InputError(
        f"{sheet.path}: does not say whether {heading!r} is GPUs, a rate or a count. "
        f"Give {how_to_name_units(heading)}.{every}"
    )


def _strip_unit(sheet: Sheet, column: str) -> DemandUnit | None:
    """Grafana's formatted data has cells like `5.2 req/s` and `1.20K req/s`."""
    text = sheet.text(column).str.replace(r"^([0-9.]+) ?K ", r"\1e3 ", regex=True)
    suffixes = text.str.extract(WITH_UNIT)[1].dropna().unique()
    unit = unit_of(suffixes[0]) if len(suffixes) == 1 else None
    if unit is None or unit.subject:
        return None
    sheet.cells[column] = text.str.replace(WITH_UNIT, r"\1", regex=True)
    return unit


def _total(sheet: Sheet, columns: list[str]) -> str | None:
    if len(columns) < 3:
        return None
    numbers = pd.DataFrame({column: _peek(sheet, column) for column in columns}).dropna()
    halves = numbers.sum(axis="columns") / 2
    totals = [
        column
        for column in columns
        if np.isclose(numbers[column], halves, rtol=1e-3).sum() > 0.95 * len(numbers)
    ]
    return totals[0] if len(totals) == 1 else None


def _peek(sheet: Sheet, column: str) -> "pd.Series[float]":
    """A column that may not be read must leave no faults."""
    return amounts(
        Sheet(sheet.path, sheet.cells, dot_may_group_thousands=sheet.dot_may_group_thousands), column
    )
