"""Durations, however they are written, in seconds."""

import re

import pandas as pd

from gpuplan.domain.units import DAY, HOUR, MINUTE
from gpuplan.history.export import UnsettledError
from gpuplan.history.sheet import Sheet
from gpuplan.history.tables.numbers import is_number, missing, numbers
from gpuplan.history.tables.patterns import amount, parts_of

SECONDS_IN = {"days": DAY, "hours": HOUR, "minutes": MINUTE, "seconds": 1.0, "milliseconds": 0.001}
SPELLINGS = {
    "days": ("days", "day", "d"),
    "hours": ("hours", "hour", "hrs", "hr", "h"),
    "minutes": ("minutes", "minute", "mins", "min", "m"),
    "seconds": ("seconds", "second", "secs", "sec", "s"),
    "milliseconds": ("milliseconds", "millis", "msec", "ms"),
}
ENDLESS = ("unlimited", "infinite", "inf", "partition_limit", "unknown")

AMOUNT = r"[0-9]+(?:[.,][0-9]+)?"
IN_WORDS = "".join(
    f"(?:(?P<{unit}>{AMOUNT}) ?(?:{'|'.join(words)}),? ?)?" for unit, words in SPELLINGS.items()
)
ISO_8601 = f"p(?:(?P<days>{AMOUNT})d)?(?:t" + "".join(
    f"(?:(?P<{unit}>{AMOUNT}){unit[0]})?" for unit in ("hours", "minutes", "seconds")
) + ")?"  # fmt: skip
DAYS = r"(?P<days>[0-9]+)(?:[-.:]| ?d(?:ays?)?,? ?\+?)"
CLOCK = rf"(?:{DAYS})?(?P<hours>[0-9]+):(?P<minutes>[0-5]?[0-9]):(?P<seconds>[0-5]?[0-9](?:[.,][0-9]+)?)"
DAYS_AND_HOURS = r"(?P<days>[0-9]+)-(?P<hours>[0-9]{1,2})(?::(?P<minutes>[0-5][0-9]))?"
TWO_PARTS = r"(?P<larger>[0-9]+):(?P<smaller>[0-5][0-9](?:\.[0-9]+)?)"


def unit_in(heading: str) -> str | None:
    """`duration_min`, `Runtime (h)` and `elapsedMs` each end in their unit."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", heading)
    return next((unit for unit, names in SPELLINGS.items() if words and words[-1].lower() in names), None)


def durations(sheet: Sheet, column: str, spans: "pd.Series[float] | None" = None) -> "pd.Series[float]":
    """`spans` are the same durations as the file's times give them, which settle the unit of bare numbers."""
    text = sheet.text(column).str.lower()
    text = text[~missing(text) & ~text.isin(ENDLESS)]
    bare = is_number(text)
    spelled = text[~bare & text.str.contains("[0-9]")]
    read = [_sum(parts_of(spelled, form)) for form in (CLOCK, DAYS_AND_HOURS, IN_WORDS, ISO_8601)]
    if len(pairs := parts_of(spelled, TWO_PARTS)):
        minutes = amount(pairs["larger"]) + amount(pairs["smaller"]) / 60
        # Beside 1:02:03, as squeue writes them, 02:03 has minutes and seconds.
        unit = "minutes" if len(read[0]) else _clock_unit(sheet.heading(column))
        unit = unit or _unit(sheet, column, minutes, spans, "hours or minutes")
        read.append(minutes * (HOUR if unit == "hours" else MINUTE))
    if bare.any():
        amounts = numbers(sheet, column, text[bare])
        unit = (
            _unit(sheet, column, amounts, spans, "milliseconds, seconds, minutes, hours or days")
            if amounts.any()
            else "days"
        )
        read.append((amounts * SECONDS_IN[unit]).round(6))
    seconds = pd.concat(read).reindex(sheet.cells.index)
    sheet.reject(
        column, seconds[text.index].isna(), "is not a duration; write it like 90s, 1h30m or 01:30:00"
    )
    return seconds


def _clock_unit(heading: str) -> str:
    """Of the first part, under a heading like `Runtime (hh:mm)`."""
    return "hours" if "h:mm" in heading.lower() else "minutes" if "m:ss" in heading.lower() else ""


def _sum(parts: pd.DataFrame) -> "pd.Series[float]":
    seconds = pd.Series(0.0, index=parts.index)
    for unit, digits in parts.items():
        seconds += amount(digits) * SECONDS_IN[str(unit)]
    return seconds.round(6)


def _unit(
    sheet: Sheet, column: str, amounts: "pd.Series[float]", spans: "pd.Series[float] | None", choices: str
) -> str:
    heading = sheet.heading(column)
    if unit := unit_in(heading):
        if unit != "seconds":
            sheet.note(f"{heading!r} is in {unit}.")
        return unit
    if spans is not None and len(ratios := (spans / amounts)[lambda ratio: ratio.between(1e-9, 1e9)]):
        for unit, seconds in SECONDS_IN.items():
            if 0.8 < ratios.median() / seconds < 1.25:
                sheet.note(f"{heading!r} is in {unit}, as the starts and ends show.")
                return unit
    if sheet.hints.duration_unit is None:
        line = amounts.fillna(0).idxmax()
        raise UnsettledError(
            f"{sheet.cite(column, line)} has no unit. Say which with --duration-unit: {choices}.",
            "duration_unit",
        )
    sheet.note(f"{heading!r} is in {sheet.hints.duration_unit}.")
    return sheet.hints.duration_unit
