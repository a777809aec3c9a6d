"""A table with a column for each service, as Grafana exports it."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.domain.errors import InputError
from gpuplan.history import values
from gpuplan.history.demand import REQUESTS
from gpuplan.history.prometheus import labels_in
from gpuplan.history.series.amounts import amounts
from gpuplan.history.series.clock import TIME_HEADINGS
from gpuplan.history.series.services import SERVICE_HEADINGS, configured_name
from gpuplan.history.series.units import Unit, how_to_name_units, unit_of
from gpuplan.history.sheet import Sheet

# Whole numbers that reach this are not one service's GPUs.
TOO_MANY_FOR_GPUS = 5000
WITH_UNIT = r"^([0-9][0-9.,]*(?:e3)?) ?([A-Za-z][A-Za-z/]*)$"


def holds_numbers(sheet: Sheet, column: str) -> bool:
    text = sheet.text(column)
    given = text[~values.missing(text)].head(1000)
    return bool(given.str.fullmatch(r"[+-]?[0-9][0-9.,' eE+-]*(?:K? ?[A-Za-z/]+)?").mean() > 0.5)


def number_columns(sheet: Sheet) -> list[str]:
    return [
        c for c in sheet.cells.columns if c not in (*TIME_HEADINGS, "service") and holds_numbers(sheet, c)
    ]


def service_of(sheet: Sheet, column: str, services: Sequence[ServiceSettings]) -> str:
    """From a heading like `chat`, `chat (req/s)` or `{model_name="chat"}`."""
    heading = sheet.heading(column).strip()
    labels, unit = labels_in(heading), unit_of(heading)
    name = next((labels[label] for label in SERVICE_HEADINGS if labels.get(label)), None)
    if name is None and unit and unit.subject:
        name = re.sub(
            r"(?i)[\s_]*[(\[].*[)\]]$|[\s_-]+(?:rps|qps|gpus|replicas|requests|tokens)$", "", heading
        )
    return configured_name(name or heading, services)


def service_columns(sheet: Sheet, columns: list[str], services: Sequence[ServiceSettings]) -> dict[str, str]:
    """The service of each column that counts."""
    owners = {column: service_of(sheet, column, services) for column in columns}
    total, given = _total(sheet, columns), sheet.hints.service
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


def unit_in(sheet: Sheet, column: str, columns: list[str]) -> Unit:
    """From its heading, from `--column UNIT=*`, from its cells, or from the size of all `columns`."""
    told = next((ours for ours, theirs in sheet.hints.columns.items() if theirs == "*"), "")
    shown = _strip_unit(sheet, column)
    if unit := unit_of(told) or shown or unit_of(sheet.heading(column).partition("{")[0]):
        return unit
    numbers = pd.concat([_peek(sheet, other) for other in columns]).dropna()
    if numbers.max() >= TOO_MANY_FOR_GPUS and not (numbers % 1).any():
        return Unit(REQUESTS, "interval")
    heading = sheet.heading(column)
    every = " UNIT=* names the unit of every series." if len(columns) > 1 else ""
    raise InputError(
        f"{sheet.path}: does not say whether {heading!r} is GPUs, a rate or a count. "
        f"Give {how_to_name_units(heading)}.{every}"
    )


def _strip_unit(sheet: Sheet, column: str) -> Unit | None:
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
