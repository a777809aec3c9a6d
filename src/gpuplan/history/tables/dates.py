"""Calendar dates, however they are written."""

import re
from collections.abc import Iterable
from datetime import date
from typing import Any

import pandas as pd

from gpuplan.history.export import UnsettledError
from gpuplan.history.sheet import Sheet

MONTHS = (
    "JANUARY", "FEBRUARY", "MARCH", "APRIL", "MAY", "JUNE",
    "JULY", "AUGUST", "SEPTEMBER", "OCTOBER", "NOVEMBER", "DECEMBER",
)  # fmt: skip
# With hyphens and a short year, 26-03-02 may as well begin with the year.
YEAR_LAST = r"([0-9]{1,2})(?:[/.] ?([0-9]{1,2})[/.] ?([0-9]{4}|[0-9]{2})|-([0-9]{1,2})-([0-9]{4}))\b"


def dates(sheet: Sheet, column: str, text: "pd.Series[str]") -> "pd.Series[Any]":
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
    elif sheet.hints.dates:
        order, reason = sheet.hints.dates, ""
    elif not shown and doubtful.str.contains(".", regex=False).all():
        order, reason = "day-first", ", as is usual with dots"
    else:
        raise UnsettledError(
            f"{sheet.cite(column, doubtful.index[0])} may have the day or the month first. "
            "Say which with --dates day-first or --dates month-first.",
            "dates",
        )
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
