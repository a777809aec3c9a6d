"""From a column's text to its values, in the light of the sheet's hints.

An unreadable cell becomes a fault of the sheet. A column that an option would settle refuses the file.
"""

import re
from typing import Any

import pandas as pd

from gpuplan.history.sheet import Sheet
from gpuplan.history.tables.durations import durations
from gpuplan.history.tables.numbers import NUMBER, is_number, missing, numbers
from gpuplan.history.tables.times import times

__all__ = ["NUMBER", "description", "durations", "keywords", "missing", "names", "numbers", "times", "truths"]

TRUTH = {"true": True, "false": False, "yes": True, "no": False}
TRUTH |= {"wahr": True, "falsch": False, "vrai": True, "faux": False}  # As Excel translates them.
SHORT_TRUTH = {"1": True, "0": False, "1.0": True, "0.0": False, "y": True, "n": False, "t": True, "f": False}
NAME_COLUMN = re.compile(
    r"(.*_)?(user|team|account|project|group|owner|cluster|queue|partition|model|version|commit|hash|uid|id)"
    r"|.*name|(job|user)id"
)


def names(sheet: Sheet, column: str) -> "pd.Series[str]":
    text = sheet.text(column)
    return text.mask(text == "")


def keywords(sheet: Sheet, column: str) -> "pd.Series[str]":
    text = sheet.text(column)
    return text.str.lower().str.replace(r"[ -]+", "_", regex=True).mask(missing(text))


def truths(sheet: Sheet, column: str) -> "pd.Series[bool]":
    text = sheet.text(column)
    values = text.str.lower().map(TRUTH | SHORT_TRUTH).astype("boolean")
    sheet.reject(column, values.isna() & ~missing(text), "must be true or false")
    return values


def description(sheet: Sheet, column: str) -> "pd.Series[Any]":
    """A column that gpuplan does not know: numbers or truth values if all its cells are, otherwise text."""
    text = sheet.text(column)
    given = text[~missing(text)]
    if NAME_COLUMN.fullmatch(column) or given.empty or given.str.match(r"0[0-9]").any():
        return names(sheet, column)
    if given.str.lower().isin(TRUTH).all():
        return truths(sheet, column)
    # A float would round a long identifier, and no program writes a number as 6214e9.
    exact = ~given.str.fullmatch(r"[0-9]{16,}|[0-9]{3,}[eE][0-9]+")
    if (exact & is_number(given)).all():
        return numbers(sheet, column)
    return names(sheet, column)
