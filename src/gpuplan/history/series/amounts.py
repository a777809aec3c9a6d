"""A column of demand, as GPUs, replicas or a rate a second."""

import pandas as pd

from gpuplan.domain.errors import InputError
from gpuplan.history import values
from gpuplan.history.demand import RATES, REQUESTS, TOKENS
from gpuplan.history.jobs import to_instants
from gpuplan.history.series.clock import steps
from gpuplan.history.series.rates import counter_rates
from gpuplan.history.series.units import Unit
from gpuplan.history.sheet import Sheet

COUNTS = {REQUESTS: "request_count", TOKENS: "token_count"}
LARGEST = 1e15
FEWEST_TO_SEE_A_COUNTER = 10


def amounts(sheet: Sheet, column: str) -> "pd.Series[float]":
    numbers = values.numbers(sheet, column)
    sheet.reject(column, numbers < 0, "must be 0 or more")
    sheet.reject(column, numbers > LARGEST, "is too large; correct it")
    return numbers.where(numbers.between(0, LARGEST))


def in_our_unit(sheet: Sheet, column: str, unit: Unit, rows: pd.DataFrame) -> "pd.Series[float]":
    """`rows` has each row's time and service."""
    numbers, heading = amounts(sheet, column).reindex(rows.index), sheet.heading(column)
    if unit.measure not in RATES:
        return numbers
    noun = unit.measure.partition("_")[0]
    if not isinstance(unit.per, str):
        period = "a second" if unit.per == 1 else f"per {unit.per:,.0f} s"
        if column != unit.measure:
            sheet.note(f"{heading!r} is read as {noun} {period}.")
        return numbers / unit.per
    if unit.per == "unsaid" and (numbers % 1 > 0).any():
        fix = f"If they are counts, give --column {COUNTS[unit.measure]}={heading}"
        sheet.note(f"{heading!r} has fractions, so it is assumed to be {noun} a second. {fix}.")
        return numbers
    if column not in sheet.hints.columns and _only_rises(numbers, rows):
        fix = f"If not, give --column {COUNTS[unit.measure]}={heading}"
        sheet.note(f"{heading!r} only rises, so it is assumed to be a running total of {noun}. {fix}.")
        return _from_running_total(numbers, rows)
    apart = steps(rows["time"], rows["service"])
    intervals = apart[apart > 0].groupby(rows["service"]).quantile(0.5, interpolation="lower")
    fix = f"If it is a rate, give --column {unit.measure}={heading}"
    if intervals.empty and numbers.notna().any():
        raise InputError(
            f"{sheet.path}: {heading!r} looks like a count, but one time gives no interval. {fix}."
        )
    lengths = " or ".join(f"{seconds:,g}" for seconds in sorted(set(intervals)))
    read = "read as" if column in sheet.hints.columns else "assumed to be"
    sentence = f"{heading!r} is {read} the {noun} in the {lengths} s from each time."
    sheet.note(sentence if column in COUNTS.values() else f"{sentence} {fix}.")
    return numbers / rows["service"].map(intervals).astype("float64").fillna(intervals.median())


def _only_rises(numbers: "pd.Series[float]", rows: pd.DataFrame) -> bool:
    """But for the odd restart. Counts by interval fall about as often as they rise."""
    changes = numbers[rows["time"].sort_values().index].groupby(rows["service"]).diff()
    rises, falls = (changes > 0).sum(), (changes < 0).sum()
    return bool(rises >= FEWEST_TO_SEE_A_COUNTER and falls <= rises / 20)


def _from_running_total(totals: "pd.Series[float]", rows: pd.DataFrame) -> "pd.Series[float]":
    known = rows.assign(total=totals, time=to_instants(rows["time"])).dropna()
    rates = pd.Series(float("nan"), index=rows.index)
    for _, own in known.groupby("service"):
        rates[own.index] = own["time"].map(counter_rates(own.groupby("time")["total"].first()))
    return rates
