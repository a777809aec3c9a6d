"""From a column's text to its values. What is unreadable or ambiguous becomes a fault of the sheet."""

import re
from typing import Any

import pandas as pd

from gpuplan.history.jobs import TIME, to_times
from gpuplan.history.sheet import Sheet

MISSING = ("", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "<na>", "\\n", "-")
TRUTH = {"true": True, "false": False, "yes": True, "no": False}
NAME_COLUMN = re.compile(
    r"(.*_)?(user|team|account|project|group|owner|cluster|queue|partition|model|version|commit|hash|uid|id)"
    r"|.*name|(job|user)id"
)

NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
EITHER_WAY = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"
WITH_POINT = r"[+-]?[1-9][0-9]{0,2}(?:,[0-9]{3})+(?:\.[0-9]*)?|" + NUMBER
WITH_COMMA = r"[+-]?(?:[1-9][0-9]{0,2}(?:\.[0-9]{3})+|[0-9]+)(?:,[0-9]+)?(?:[eE][+-]?[0-9]+)?"

DATE = r"[0-9]{4}-[0-9]{1,2}-[0-9]{1,2}"
CLOCK = r"[T ][0-9]{1,2}:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]+)?)?"
ZONE = r"Z|[+-][0-9]{2}(?::?[0-9]{2})?"
EXAMPLE_TIME = "2026-03-04T09:30:00Z or 2026-03-04 10:30:00+01:00"


def missing(text: "pd.Series[str]") -> "pd.Series[bool]":
    return text.str.lower().isin(MISSING)


def names(sheet: Sheet, column: str) -> "pd.Series[str]":
    text = sheet.text(column)
    return text.mask(text == "")


def keywords(sheet: Sheet, column: str) -> "pd.Series[str]":
    text = sheet.text(column)
    return text.str.lower().str.replace(r"[ -]+", "_", regex=True).mask(missing(text))


def truths(sheet: Sheet, column: str) -> "pd.Series[bool]":
    text = sheet.text(column)
    values = text.str.lower().map(TRUTH | {"1": True, "0": False}).astype("boolean")
    sheet.reject(column, values.isna() & ~missing(text), "must be true or false")
    return values


def numbers(sheet: Sheet, column: str) -> "pd.Series[float]":
    """The column's other values settle whether `1,234` has a decimal comma or a thousands separator."""
    text = _ungrouped(sheet.text(column))
    point, comma, either = (text.str.fullmatch(form) for form in (WITH_POINT, WITH_COMMA, EITHER_WAY))
    points, commas = (point & ~comma).sum(), (comma & ~point).sum()
    if bool(points) == bool(commas):
        doubtful = either & (text.str.contains(",") | (sheet.dot_may_group_thousands or bool(commas)))
        fix = "could be thousands or a decimal; write thousands with no separator, or add a 0 to a decimal"
        sheet.reject(column, doubtful, fix)
    if commas > points:
        readable, plain = comma, text.str.replace(".", "").str.replace(",", ".")
    else:
        readable, plain = point, text.str.replace(",", "")
    sheet.reject(column, (point | comma) & ~readable, "has another decimal mark than its column; use one")
    sheet.reject(column, ~readable & ~missing(text), "is not a number; write it like 12 or 0.5, with no unit")
    values = plain.where(readable).astype("float64")
    sheet.reject(column, values.abs() == float("inf"), "is too large; correct it")
    return values


def times(sheet: Sheet, column: str) -> "pd.Series[Any]":
    """ISO 8601 with a zone, or seconds since the Unix epoch."""
    text = _iso_spelling(sheet.text(column))
    zoned = text.str.fullmatch(f"{DATE}{CLOCK}(?:{ZONE})")
    epoch = text.str.fullmatch(r"[0-9]{10}(?:\.[0-9]+)?")
    values = pd.to_datetime(text.where(zoned), format="ISO8601", utc=True, errors="coerce").astype(TIME)
    values = values.mask(epoch, to_times(text.where(epoch)))
    unread = text[values.isna() & ~missing(text)]
    for form, fault in {
        f"{DATE}(?:{CLOCK})?": "has no time zone",
        r"[0-9]{1,2}[/.-][0-9]{1,2}[/.-][0-9]{2,4}\b.*": "may have the day or the month first",
        r"(?s).*": "is not a time",
    }.items():
        sheet.reject(column, unread.str.fullmatch(form), f"{fault}; write it like {EXAMPLE_TIME}")
    return values


def description(sheet: Sheet, column: str) -> "pd.Series[Any]":
    """A column that gpuplan does not know: numbers or truth values if all its cells are, otherwise text."""
    text = sheet.text(column)
    given = text[~missing(text)]
    if NAME_COLUMN.fullmatch(column) or given.empty or given.str.match(r"0[0-9]").any():
        return names(sheet, column)
    if given.str.lower().isin(TRUTH).all():
        return truths(sheet, column)
    # Longer runs of digits are identifiers, and a float would round them.
    exact = ~given.str.fullmatch(r"[0-9]{16,}")
    if (exact & _ungrouped(given).str.fullmatch(f"(?:{WITH_POINT}|{WITH_COMMA})")).all():
        return numbers(sheet, column)
    return names(sheet, column)


def _ungrouped(text: "pd.Series[str]") -> "pd.Series[str]":
    """Spaces and apostrophes between thousands can mean nothing else."""
    space = "[ '\u00a0\u202f\u2019]"
    grouped = text.str.fullmatch(f"[0-9]{{1,3}}(?:{space}[0-9]{{3}})+(?:[.,][0-9]+)?")
    return text.mask(grouped, text[grouped].str.replace(space, "", regex=True))


def _iso_spelling(text: "pd.Series[str]") -> "pd.Series[str]":
    text = text.str.upper().str.replace(r"^([0-9]{4})[/.]([0-9]+)[/.]", r"\1-\2-", regex=True)
    text = text.str.replace(r"(:[0-9]{2}),([0-9])", r"\1.\2", regex=True)
    text = text.str.replace(r" ?([+-][0-9:]{4,5})(?: [A-Z]{3,5})?$", r"\1", regex=True)
    return text.str.replace(r" ?(?:UTC|GMT|Z)$", "Z", regex=True)
