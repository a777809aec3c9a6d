"""Moments, however they are written."""

from typing import Any

import pandas as pd

from gpuplan.domain.units import DAY, HOUR, MINUTE
from gpuplan.history.export import UnsettledError
from gpuplan.history.jobs import TIME, to_times
from gpuplan.history.sheet import Sheet
from gpuplan.history.tables.dates import dates
from gpuplan.history.tables.durations import SECONDS_IN, unit_in
from gpuplan.history.tables.numbers import is_number, missing, numbers
from gpuplan.history.tables.patterns import amount, parts_of
from gpuplan.history.tables.zones import HOURS_AHEAD, from_local, in_utc

EXAMPLE_TIME = "2026-03-04T09:30:00Z or 2026-03-04 10:30:00+01:00"
FIRST_EPOCH, LAST_EPOCH = 1e8, 7.3e9  # From 1973 to 2201: under a factor of 1,000, so size shows the unit.
SPREADSHEET_DAYS, SPREADSHEET_EPOCH = (40_000, 60_000), 25_569  # From 2009 to 2064, and 1970.

RESPELLINGS = {
    r"^/DATE\((\d+)(?:[+-]\d{4})?\)/$": r"\1",  # PowerShell's JSON.
    r"^(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*\.?,? ": "",
    r"^([A-Z]{3} \d\d?) (\d+:[\d:.]+(?: [AP]M)?(?: [A-Z]{3,4}| [+-]\d+)?) (\d{4})$": r"\1 \3 \2",
    r"^(20\d\d)([01]\d)([0-3]\d)[T _-]?(\d\d):?(\d\d):?(\d\d)($|\D)": r"\1-\2-\3 \4:\5:\6\7",
}
WRITTEN = (
    r"(?P<date>[0-9A-Z]{1,9}(?:[-/., ]{1,2}[0-9A-Z]{1,9})[-/., ]{1,2}[0-9]{1,4})"
    r"(?:(?:[T_:]|,? (?:AT |@ |- )?)"
    r"(?P<hour>[01]?[0-9]|2[0-4])[:.](?P<minute>[0-5][0-9])(?:[:.](?P<second>[0-5][0-9](?:[.,][0-9]+)?))?"
    r" ?(?:(?P<half>[AP])\.?M\.?)? ?(?P<zone>Z|[A-Z]{3,4})?"
    r" ?(?:(?P<sign>[+-])(?P<hours>[01]?[0-9])(?::?(?P<minutes>[0-5][0-9]))?"
    r"(?: [A-Z]{3,5}| ?[\[(].*[\])])?)?)?"
)


def times(sheet: Sheet, column: str, not_before: "pd.Series[Any] | None" = None) -> "pd.Series[Any]":
    """`not_before` settles which is meant of an hour that came twice."""
    text = sheet.text(column)
    text = text[~missing(text)].str.upper().str.replace("[ \t\u00a0\u202f]+", " ", regex=True)
    text = text[~text.isin(("UNKNOWN", "NEVER"))]
    if text.empty:
        return pd.Series(index=sheet.cells.index, dtype=TIME)
    for spelling, plain in RESPELLINGS.items():
        text = text.str.replace(spelling, plain, regex=True)
    counted = is_number(text)
    read = [_written(sheet, column, text[~counted], not_before)]
    if counted.any():
        counts = numbers(sheet, column, text[counted])
        # A spreadsheet shows 1772452800 as 1.77E+09, and saves it so.
        rounded = text[counted].str.fullmatch(r"[0-9](?:[.,][0-9]{1,5})?E\+?(?:0?9|1[0-9])")
        sheet.reject(column, rounded, "has lost its last digits; export it in full")
        read.append(_counted(sheet, column, counts, mostly=2 * len(counts) > len(text)))
        text = text.drop(counts.index[counts == 0])  # Beside real times, 0 is how a program says never.
    values: pd.Series[Any] = pd.concat(read).astype(TIME).reindex(sheet.cells.index)
    sheet.reject(column, values[text.index].isna(), f"is not a time; write it like {EXAMPLE_TIME}")
    return values


def _written(
    sheet: Sheet, column: str, text: "pd.Series[str]", not_before: "pd.Series[Any] | None"
) -> "pd.Series[Any]":
    parts = parts_of(text, WRITTEN)
    hour, half = amount(parts["hour"]), parts["half"]
    hour = hour.mask((half != "") & (hour <= 12), hour % 12 + 12 * (half == "P"))
    clock = hour * HOUR + amount(parts["minute"]) * MINUTE + amount(parts["second"])
    wall = dates(sheet, column, parts["date"]) + _spans(clock)
    plausible = wall.dt.year.between(1970, 2200)
    sheet.reject(column, wall.notna() & ~plausible, "must lie between 1970 and 2200")
    sign = parts["sign"].map({"+": 1, "-": -1}).astype("float64")
    offset = sign * (amount(parts["hours"]) + amount(parts["minutes"]) / 60)
    ahead = offset.fillna(parts["zone"].map(HOURS_AHEAD).astype("float64"))
    zoned = in_utc((wall - _spans(ahead * HOUR))[plausible & ahead.notna()])
    local = from_local(sheet, column, wall[plausible & ahead.isna()], not_before)
    moments: pd.Series[Any] = pd.concat([zoned, local])
    return moments


def _counted(sheet: Sheet, column: str, counts: "pd.Series[float]", mostly: bool) -> "pd.Series[Any]":
    """Counted from the Unix epoch, from a spreadsheet's day 0, or from the origin that the user gives."""
    origin, heading = sheet.hints.origin, sheet.heading(column)
    seconds = pd.Series(float("nan"), index=counts.index)
    for each_second in (1, 1e3, 1e6, 1e9):
        seconds = seconds.fillna((counts / each_second)[lambda s: s.between(FIRST_EPOCH, LAST_EPOCH)])
    given = counts[counts != 0].dropna()
    # With an origin, a count that would be a date before 2001 is more likely a long time from it.
    are_dates = seconds.notna() if origin is None else seconds >= 1e9
    if not mostly or 2 * are_dates.sum() > len(given) or (given.empty and origin is None):
        return to_times(seconds)
    if origin is not None:
        unit = unit_in(heading) or sheet.hints.duration_unit or "seconds"
        sheet.note(f"{heading!r} counts {unit} from {origin.isoformat(' ')}.")
        return to_times(
            (origin.timestamp() + counts * SECONDS_IN[unit]).where(lambda s: s.between(0, LAST_EPOCH))
        )
    if given.between(*SPREADSHEET_DAYS).all() and (given % 1).any():
        sheet.note(f"{heading!r} holds a spreadsheet's day numbers, read to the second.")
        return from_local(
            sheet, column, to_times(((given - SPREADSHEET_EPOCH) * DAY).round()).dt.tz_localize(None)
        )
    raise UnsettledError(
        f"{sheet.cite(column, given.index[0])} counts from a moment that the file does not state. "
        "Give it with --origin, like 2026-03-02T00:00Z.",
        "origin",
    )


def _spans(seconds: "pd.Series[float]") -> "pd.Series[Any]":
    return pd.to_timedelta((seconds * 1e6).round(), unit="us").dt.as_unit("us")
