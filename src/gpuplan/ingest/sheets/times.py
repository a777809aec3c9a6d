"""Reading a sheet's dates and times, however they are written, as times in UTC.

A time may be in ISO 8601, like `2 Mar 2026 9:30 PM` or `02.03.2026 21:30`, or Unix time in seconds to
nanoseconds. Its date may be in a column of its own, as with `Start Date` and `Start Time`.
"""

import re
from collections.abc import Iterable
from datetime import date
from typing import Any

import numpy as np
import pandas as pd

from gpuplan.ingest.export import MissingOptionError
from gpuplan.ingest.jobs import TIME, to_instants, to_times
from gpuplan.ingest.sheets.sheet import Sheet
from gpuplan.ingest.sheets.values import (
    SECONDS_IN,
    amount,
    is_number,
    missing,
    numbers,
    regex_groups,
    unit_in,
)
from gpuplan.model.units import DAY, HOUR, MINUTE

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

MONTHS = (
    "JANUARY", "FEBRUARY", "MARCH", "APRIL", "MAY", "JUNE",
    "JULY", "AUGUST", "SEPTEMBER", "OCTOBER", "NOVEMBER", "DECEMBER",
)  # fmt: skip
# With hyphens and a short year, 26-03-02 may as well begin with the year.
YEAR_LAST = r"([0-9]{1,2})(?:[/.] ?([0-9]{1,2})[/.] ?([0-9]{4}|[0-9]{2})|-([0-9]{1,2})-([0-9]{4}))\b"

# Only those that mean one thing: CST, IST and BST do not, and count as local time.
HOURS_AHEAD = {
    "Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3,
    "EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7,
    "HKT": 8, "SGT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11,
}  # fmt: skip

TIMESTAMP_HEADINGS = (
    "time", "timestamp", "@timestamp", "ts", "datetime", "date_time", "time_stamp", "_time", "time_utc",
    "timestamp_utc", "timestamp_ms", "unix_time", "epoch", "request_time", "arrival_time", "start_time",
    "starttime", "created_at", "created", "interval_start", "period", "ds", "t", "t_seconds", "seconds",
)  # fmt: skip
PARTS = {"date": DAY, "day": DAY, "hour": HOUR, "minute": MINUTE}
TIME_HEADINGS = (*TIMESTAMP_HEADINGS, *PARTS)
TIME_OF_DAY = r"(?i)[0-9]{1,2}:[0-9]{2}(?::[0-9.,]+)? ?(?:[ap]m)? ?(?:z|utc|[+-][0-9:]+)?"
SMALL_NUMBER = r"[0-9]{1,6}(?:[.,]0+)?"


def parse_times(sheet: Sheet, column: str, not_before: "pd.Series[Any] | None" = None) -> "pd.Series[Any]":
    """Read one column of times. `not_before` settles which is meant of an hour that came twice."""
    text = sheet.text(column)
    text = text[~missing(text)].str.upper().str.replace("[ \t\u00a0\u202f]+", " ", regex=True)
    text = text[~text.isin(("UNKNOWN", "NEVER"))]
    if text.empty:
        return pd.Series(index=sheet.cells.index, dtype=TIME)
    for spelling, plain in RESPELLINGS.items():
        text = text.str.replace(spelling, plain, regex=True)
    counted = is_number(text)
    read = [_from_text(sheet, column, text[~counted], not_before)]
    if counted.any():
        counts = numbers(sheet, column, text[counted])
        # A spreadsheet shows 1772452800 as 1.77E+09, and saves it so.
        rounded = text[counted].str.fullmatch(r"[0-9](?:[.,][0-9]{1,5})?E\+?(?:0?9|1[0-9])")
        sheet.reject(column, rounded, "has lost its last digits; export it in full")
        read.append(_from_numbers(sheet, column, counts, mostly=2 * len(counts) > len(text)))
        text = text.drop(counts.index[counts == 0])  # Beside real times, 0 is how a program says never.
    times: pd.Series[Any] = pd.concat(read).astype(TIME).reindex(sheet.cells.index)
    sheet.reject(column, times[text.index].isna(), f"is not a time; write it like {EXAMPLE_TIME}")
    return times


def has_times(sheet: Sheet) -> bool:
    return any(column in sheet.cells for column in TIME_HEADINGS)


def row_times(sheet: Sheet) -> "pd.Series[Any]":
    """The time of each row, from one column or from several. Afterwards the sheet has a column `time`."""
    parts = [part for part in PARTS if part in sheet.cells]
    if any(column in sheet.cells for column in TIMESTAMP_HEADINGS) or not parts:
        sheet.adopt({"time": TIMESTAMP_HEADINGS})
        if parts:
            join_date(sheet, "time", parts[0])
        times = parse_times(sheet, "time")
    elif _mostly(sheet, parts[0], SMALL_NUMBER):
        times = _from_numbered_parts(sheet, parts)
    else:
        times = _from_date_and_hour(sheet, parts)
    sheet.reject("time", times.isna(), "needs a value")
    sheet.reject("time", ~times.dt.year.between(1970, 2200), "must lie between 1970 and 2200")
    return times


def steps(times: "pd.Series[Any]", series: "pd.Series[Any]") -> "pd.Series[float]":
    """The seconds from each time to the next of its series."""
    instants = to_instants(times).dropna().sort_values()
    return instants.groupby(series).diff().dropna()


def join_date(sheet: Sheet, column: str, dates: str) -> bool:
    """Put the `dates` before a column that holds only times of day. Returns whether it did."""
    if is_clock := _mostly(sheet, column, TIME_OF_DAY):
        sheet.cells[column] = _joined(sheet.text(dates), sheet.text(column))
    return is_clock


def _from_text(
    sheet: Sheet, column: str, text: "pd.Series[str]", not_before: "pd.Series[Any] | None"
) -> "pd.Series[Any]":
    parts = regex_groups(text, WRITTEN)
    hour, half = amount(parts["hour"]), parts["half"]
    hour = hour.mask((half != "") & (hour <= 12), hour % 12 + 12 * (half == "P"))
    clock = hour * HOUR + amount(parts["minute"]) * MINUTE + amount(parts["second"])
    wall = _dates(sheet, column, parts["date"]) + _spans(clock)
    plausible = wall.dt.year.between(1970, 2200)
    sheet.reject(column, wall.notna() & ~plausible, "must lie between 1970 and 2200")
    sign = parts["sign"].map({"+": 1, "-": -1}).astype("float64")
    offset = sign * (amount(parts["hours"]) + amount(parts["minutes"]) / 60)
    ahead = offset.fillna(parts["zone"].map(HOURS_AHEAD).astype("float64"))
    zoned = _in_utc((wall - _spans(ahead * HOUR))[plausible & ahead.notna()])
    local = _from_local(sheet, column, wall[plausible & ahead.isna()], not_before)
    times: pd.Series[Any] = pd.concat([zoned, local])
    return times


def _from_numbers(sheet: Sheet, column: str, counts: "pd.Series[float]", mostly: bool) -> "pd.Series[Any]":
    """Counted from the Unix epoch, from a spreadsheet's day 0, or from the origin that the user gives."""
    origin, heading = sheet.options.origin, sheet.heading(column)
    seconds = pd.Series(float("nan"), index=counts.index)
    for each_second in (1, 1e3, 1e6, 1e9):
        seconds = seconds.fillna((counts / each_second)[lambda s: s.between(FIRST_EPOCH, LAST_EPOCH)])
    given = counts[counts != 0].dropna()
    # With an origin, a count that would be a date before 2001 is more likely a long time from it.
    are_dates = seconds.notna() if origin is None else seconds >= 1e9
    if not mostly or 2 * are_dates.sum() > len(given) or (given.empty and origin is None):
        return to_times(seconds)
    if origin is not None:
        sheet.options.use("--origin")
        if not unit_in(heading):
            sheet.options.use("--duration-unit")
        unit = unit_in(heading) or sheet.options.duration_unit or "seconds"
        sheet.note(f"{heading!r} counts {unit} from {origin.isoformat(' ')}.")
        instants = origin.timestamp() + counts * SECONDS_IN[unit]
        return to_times(instants.where(instants.between(0, LAST_EPOCH)))
    if given.between(*SPREADSHEET_DAYS).all() and (given % 1).any():
        sheet.note(f"{heading!r} holds a spreadsheet's day numbers, read to the second.")
        wall = to_times(((given - SPREADSHEET_EPOCH) * DAY).round()).dt.tz_localize(None)
        return _from_local(sheet, column, wall)
    raise MissingOptionError(
        f"{sheet.cite(column, given.index[0])} counts from a moment that the file does not state. "
        "Give it with --origin, like 2026-03-02T00:00Z.",
        "origin",
    )


def _spans(seconds: "pd.Series[float]") -> "pd.Series[Any]":
    return pd.to_timedelta((seconds * 1e6).round(), unit="us").dt.as_unit("us")


def _dates(sheet: Sheet, column: str, text: "pd.Series[str]") -> "pd.Series[Any]":
    """Midnights with no zone. `text` is in capitals. A column has few dates, so each is read once."""
    distinct = text.drop_duplicates()
    day_first = _is_day_first(sheet, column, distinct)
    days = pd.Series([_date(spelling, day_first) for spelling in distinct], distinct, dtype="datetime64[us]")
    return days.reindex(text).set_axis(text.index)


def _date(text: str, day_first: bool) -> date | None:
    words = re.findall(r"[0-9]+|[A-Z]{3,}", text)
    named = [n for word in words for n, month in enumerate(MONTHS, 1) if month.startswith(word)]
    digits = [word for word in words if word.isdigit()]
    if len(words) != 3 or len(named) + len(digits) != 3 or len(named) > 1:
        return None
    if named:
        month, (day, year) = str(named[0]), digits[::-1] if len(digits[0]) == 4 else digits
    elif len(digits[0]) == 4:
        year, month, day = digits
    elif re.fullmatch(YEAR_LAST, text):
        day, month, year = digits if day_first else (digits[1], digits[0], digits[2])
    else:
        return None
    try:
        return date(int(year) + (2000 if len(year) == 2 else 0), int(month), int(day))
    except ValueError:
        return None


def _is_day_first(sheet: Sheet, column: str, distinct: "pd.Series[str]") -> bool:
    doubtful = distinct[distinct.str.fullmatch(YEAR_LAST)]
    if all(first == second for first, second in _pairs(doubtful)):
        return True
    shown = _orders(doubtful) or _orders(
        cell for _, text in sheet.cells.items() for cell in text[text.str.match(YEAR_LAST)].str[:12].unique()
    )
    if len(shown) == 1:
        order, reason = shown.pop(), ", as the file shows"
    elif sheet.options.dates:
        order, reason = sheet.options.dates, ""
    elif not shown and doubtful.str.contains(".", regex=False).all():
        order, reason = "day-first", ", as is usual with dots"
    else:
        raise MissingOptionError(
            f"{sheet.cite(column, doubtful.index[0])} may have the day or the month first. "
            "Say which with --dates day-first or --dates month-first.",
            "dates",
        )
    if order == sheet.options.dates:
        sheet.options.use("--dates")
    sheet.note(f"Dates have the {order.replace('-', ' ')}{reason}.")
    return order == "day-first"


def _pairs(spellings: Iterable[str]) -> set[tuple[int, int]]:
    matches = (re.match(YEAR_LAST, spelling) for spelling in spellings)
    return {(int(match[1]), int(match[2] or match[4])) for match in matches if match}


def _orders(spellings: Iterable[str]) -> set[str]:
    return {
        "day-first" if first > 12 else "month-first"
        for first, second in _pairs(spellings)
        if min(first, second) <= 12 < max(first, second) <= 31
    }


def _in_utc(wall: "pd.Series[Any]") -> "pd.Series[Any]":
    times: pd.Series[Any] = wall.dt.tz_localize("UTC").astype(TIME)
    return times


def _from_local(
    sheet: Sheet, column: str, wall: "pd.Series[Any]", not_before: "pd.Series[Any] | None" = None
) -> "pd.Series[Any]":
    """Convert wall-clock times, which state no zone, to UTC."""
    zone, heading = sheet.options.time_zone, sheet.heading(column)
    if wall.empty or re.search(r"(?i)(?<![a-z])(utc|gmt)(?![a-z]| ?[+-])", heading):
        return _in_utc(wall)
    if zone is None:
        if 2 * len(wall) > sheet.text(column).str.contains("[0-9]").sum():
            raise MissingOptionError(
                f"{sheet.cite(column, wall.index[0])} has no time zone. "
                "Give one with --time-zone, like UTC or Europe/Berlin.",
                "time_zone",
            )
        sheet.reject(column, wall.notna(), "has no time zone; add one, or give --time-zone")
        return _in_utc(wall.iloc[:0])
    sheet.options.use("--time-zone")
    sheet.note(f"Local times are in {zone.key}.")
    one, other = (
        wall.dt.tz_localize(zone, ambiguous=np.full(len(wall), summer), nonexistent="NaT").astype(TIME)
        for summer in (True, False)
    )
    skipped = f"was skipped when the clocks of {zone.key} went forward; check --time-zone"
    sheet.reject(column, one.isna(), skipped)
    first: pd.Series[Any] = one.where(one <= other, other)
    second = other.where(one <= other, one)
    if not (repeated := first < second).any():
        return first
    later = _after_the_step_back(sheet, wall, repeated)
    if not_before is not None:
        later |= first < not_before[wall.index]
    sheet.note(
        f"{heading!r} has {repeated.sum():,} in an hour that came twice as the clocks went back. "
        "Each is in the first, unless the order of times shows otherwise."
    )
    return first.mask(later, second)


def _after_the_step_back(
    sheet: Sheet, wall: "pd.Series[Any]", repeated: "pd.Series[bool]"
) -> "pd.Series[bool]":
    """In a file that is in order of time, the repeated hour begins again where the clock steps back."""
    service = sheet.text("service")[wall.index]
    step = wall.groupby(service).diff().dt.total_seconds()
    if (step[~repeated] < 0).any():
        return pd.Series(False, index=wall.index)
    # Many jobs may share a time, but a service has one sample for each.
    back = (step <= 0) if "service" in sheet.cells and step[~repeated].ne(0).all() else (step < 0)
    since: pd.Series[Any] = (back & repeated).groupby([service, wall.dt.normalize()]).cummax()
    return since.astype(bool) & repeated


def _joined(dates: "pd.Series[str]", clock: "pd.Series[str]") -> "pd.Series[str]":
    """Each date with its time of day. A workbook's dates come as midnights."""
    days = dates.str.replace(r"[T ]00:00(?::00(?:\.0+)?)?$", "", regex=True)
    return (days + " " + clock).where(~missing(clock), "")


def _mostly(sheet: Sheet, column: str, form: str) -> bool:
    text = sheet.text(column).head(1000)
    return bool(text[~missing(text)].str.fullmatch(form).mean() > 0.5)


def _from_numbered_parts(sheet: Sheet, parts: list[str]) -> "pd.Series[Any]":
    """Numbered days, hours or minutes."""
    named, origin = " and ".join(parts), sheet.options.origin
    if origin is None:
        raise MissingOptionError(
            f"{sheet.path}: its times are numbers in {named}, with no date. "
            f"Say when {parts[0]} 0 began, like --origin 2026-03-02T00:00Z.",
            "origin",
        )
    seconds = sum(_whole(sheet, part, 100_000 * HOUR / PARTS[part]) * PARTS[part] for part in parts)
    sheet.options.use("--origin")
    sheet.note(f"Times: {named}, counted from {origin:%Y-%m-%d %H:%M %Z}.")
    sheet.cells["time"] = sheet.text(parts[0])
    return to_times(pd.Series(origin.timestamp() + seconds))


def _from_date_and_hour(sheet: Sheet, parts: list[str]) -> "pd.Series[Any]":
    """A date, perhaps with an hour and a minute beside it."""
    sheet.rename(parts[0], "time")
    if "hour" in parts[1:]:
        clock = sheet.text("hour")
        if not _mostly(sheet, "hour", TIME_OF_DAY):
            minutes = _whole(sheet, "minute", 59) if "minute" in parts else 0
            seconds = _whole(sheet, "hour", 23) * HOUR + minutes * MINUTE
            clock = to_times(seconds).dt.strftime("%H:%M").fillna("")
        sheet.cells["time"] = _joined(sheet.text("time"), clock)
    return parse_times(sheet, "time")


def _whole(sheet: Sheet, column: str, most: float) -> "pd.Series[float]":
    counts = numbers(sheet, column)
    fits = counts.between(0, most) & (counts % 1 == 0)
    sheet.reject(column, ~fits, f"must be a whole number from 0 to {most:,.0f}")
    return counts.where(fits)
