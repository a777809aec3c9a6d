"""The time of each row, whether it is in one column or in two."""

from typing import Any

import pandas as pd

from gpuplan.domain.units import DAY, HOUR, MINUTE
from gpuplan.history import values
from gpuplan.history.export import UnsettledError
from gpuplan.history.jobs import to_instants, to_times
from gpuplan.history.sheet import Sheet

MOMENTS = (
    "time", "timestamp", "@timestamp", "ts", "datetime", "date_time", "time_stamp", "_time", "time_utc",
    "timestamp_utc", "timestamp_ms", "unix_time", "epoch", "request_time", "arrival_time", "start_time",
    "starttime", "created_at", "created", "interval_start", "period", "ds", "t", "t_seconds", "seconds",
)  # fmt: skip
PARTS = {"date": DAY, "day": DAY, "hour": HOUR, "minute": MINUTE}
TIME_HEADINGS = (*MOMENTS, *PARTS)
TIME_OF_DAY = r"(?i)[0-9]{1,2}:[0-9]{2}(?::[0-9.,]+)? ?(?:[ap]m)? ?(?:z|utc|[+-][0-9:]+)?"
SMALL_NUMBER = r"[0-9]{1,6}(?:[.,]0+)?"


def has_times(sheet: Sheet) -> bool:
    return any(column in sheet.cells for column in TIME_HEADINGS)


def row_times(sheet: Sheet) -> "pd.Series[Any]":
    """Afterwards the sheet has a column `time`."""
    parts = [part for part in PARTS if part in sheet.cells]
    if any(column in sheet.cells for column in MOMENTS) or not parts:
        sheet.adopt({"time": MOMENTS})
        if parts:
            join_date(sheet, "time", parts[0])
        times = values.times(sheet, "time")
    elif _mostly(sheet, parts[0], SMALL_NUMBER):
        times = _counted(sheet, parts)
    else:
        times = _dated(sheet, parts)
    sheet.reject("time", times.isna(), "needs a value")
    sheet.reject("time", ~times.dt.year.between(1970, 2200), "must lie between 1970 and 2200")
    return times


def steps(times: "pd.Series[Any]", series: "pd.Series[Any]") -> "pd.Series[float]":
    """The seconds from each time to the next of its series."""
    instants = to_instants(times).dropna().sort_values()
    return instants.groupby(series).diff().dropna()


def join_date(sheet: Sheet, column: str, dates: str) -> bool:
    """Whether `column` held only times of day. It then has the `dates` too."""
    if is_clock := _mostly(sheet, column, TIME_OF_DAY):
        sheet.cells[column] = _joined(sheet.text(dates), sheet.text(column))
    return is_clock


def _joined(dates: "pd.Series[str]", clock: "pd.Series[str]") -> "pd.Series[str]":
    """A workbook's dates are midnights."""
    days = dates.str.replace(r"[T ]00:00(?::00(?:\.0+)?)?$", "", regex=True)
    return (days + " " + clock).where(~values.missing(clock), "")


def _mostly(sheet: Sheet, column: str, form: str) -> bool:
    text = sheet.text(column).head(1000)
    return bool(text[~values.missing(text)].str.fullmatch(form).mean() > 0.5)


def _counted(sheet: Sheet, parts: list[str]) -> "pd.Series[Any]":
    """Numbered days, hours or minutes."""
    named, origin = " and ".join(parts), sheet.hints.origin
    if origin is None:
        raise UnsettledError(
            f"{sheet.path}: its times are numbers in {named}, with no date. "
            f"Say when {parts[0]} 0 began, like --origin 2026-03-02T00:00Z.",
            "origin",
        )
    seconds = sum(_whole(sheet, part, 100_000 * HOUR / PARTS[part]) * PARTS[part] for part in parts)
    sheet.note(f"Times: {named}, counted from {origin:%Y-%m-%d %H:%M %Z}.")
    sheet.cells["time"] = sheet.text(parts[0])
    return to_times(pd.Series(origin.timestamp() + seconds))


def _dated(sheet: Sheet, parts: list[str]) -> "pd.Series[Any]":
    """A date, perhaps with an hour and a minute beside it."""
    sheet.rename(parts[0], "time")
    if "hour" in parts[1:]:
        clock = sheet.text("hour")
        if not _mostly(sheet, "hour", TIME_OF_DAY):
            minutes = _whole(sheet, "minute", 59) if "minute" in parts else 0
            seconds = _whole(sheet, "hour", 23) * HOUR + minutes * MINUTE
            clock = to_times(seconds).dt.strftime("%H:%M").fillna("")
        sheet.cells["time"] = _joined(sheet.text("time"), clock)
    return values.times(sheet, "time")


def _whole(sheet: Sheet, column: str, most: float) -> "pd.Series[float]":
    numbers = values.numbers(sheet, column)
    fits = numbers.between(0, most) & (numbers % 1 == 0)
    sheet.reject(column, ~fits, f"must be a whole number from 0 to {most:,.0f}")
    return numbers.where(fits)
