"""Demand from a table: a time series, a column for each service, or a request log."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.domain.errors import InputError
from gpuplan.history import values
from gpuplan.history.demand import ordered
from gpuplan.history.export import Export
from gpuplan.history.series import wide
from gpuplan.history.series.amounts import in_our_unit
from gpuplan.history.series.clock import TIME_HEADINGS, has_times, row_times
from gpuplan.history.series.rates import GAP_REASON, are_gaps
from gpuplan.history.series.repeats import without_repeats
from gpuplan.history.series.request_log import is_request_log, log_export
from gpuplan.history.series.services import SERVICE_HEADINGS, row_services
from gpuplan.history.series.units import SHORT_FORMS, UNIT_NAMES, Unit, how_to_name_units, unit_columns
from gpuplan.history.sheet import Sheet

DEMAND_HEADINGS = {*TIME_HEADINGS, *SERVICE_HEADINGS, *UNIT_NAMES, *SHORT_FORMS, "rate", "requests", "tokens"}
ONE_SAMPLE = "keep one sample for each service and time"


def is_demand(sheet: Sheet) -> bool:
    return has_times(sheet)


def demand_export(sheet: Sheet, services: Sequence[ServiceSettings]) -> Export:
    sheet.adopt({"service": SERVICE_HEADINGS})
    times = row_times(sheet)
    # A log's `request` is its URL, and its `gpu` may be a model's name.
    worded = [
        c for c in sheet.cells.columns if c in ("request", "req", "gpu") and not wide.holds_numbers(sheet, c)
    ]
    units = unit_columns(sheet.cells.columns.drop(worded), sheet.hints.columns)
    if not sheet.cells.empty and is_request_log(sheet, units, times):
        return log_export(sheet, row_services(sheet, services).to_frame("service").assign(time=times))
    others = [column for column in wide.number_columns(sheet) if column not in units]
    if not units and len(others) > 1 and "service" not in sheet.cells:
        return _wide_export(sheet, times.to_frame("time"), others, services)
    if not units and len(others) != 1:
        raise InputError(
            f"{sheet.path}: has times, but no column that is clearly demand. {sheet.list_headings()} "
            f"Name one with {how_to_name_units('THEIRS')}."
        )
    units = units or {others[0]: wide.unit_in(sheet, others[0], others)}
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
    sheet: Sheet, units: dict[str, Unit], others: list[str], services: Sequence[ServiceSettings]
) -> "pd.Series[str]":
    """A lone series may be named after its service."""
    if len(units) == 1 and "service" not in sheet.cells and not sheet.hints.service:
        (column,) = units
        name = wide.service_of(sheet, column, services)
        was_chosen_among_others = column in sheet.hints.columns and others and len(services) != 1
        if was_chosen_among_others or any(service.name == name for service in services):
            sheet.note(f"Service: {name}, from its column's heading.")
            return pd.Series(name, index=sheet.cells.index, dtype="str")
    return row_services(sheet, services)


def _measured(sheet: Sheet, units: dict[str, Unit], rows: pd.DataFrame) -> pd.DataFrame:
    samples = rows.copy()
    for column, unit in units.items():
        samples[unit.measure] = in_our_unit(sheet, column, unit, rows) + samples.get(unit.measure, 0)
    return samples


def _is_blank(sheet: Sheet, units: dict[str, Unit]) -> "pd.Series[bool]":
    return pd.concat([values.missing(sheet.text(column)) for column in units], axis="columns").any(
        axis="columns"
    )


def _wide_export(
    sheet: Sheet, rows: pd.DataFrame, columns: list[str], services: Sequence[ServiceSettings]
) -> Export:
    owners = wide.service_columns(sheet, columns, services)
    units = {column: wide.unit_in(sheet, column, columns) for column in owners}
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
