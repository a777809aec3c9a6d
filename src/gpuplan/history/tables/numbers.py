"""Numbers with either decimal mark, and with or without thousands separators."""

import pandas as pd

from gpuplan.history.sheet import Sheet

MISSING = (
    "", "na", "n/a", "#n/a", "#nv", "nan", "nat", "null", "none", "undefined", "<na>", "\\n",
    "-", "--", "–", "\u2014",
)  # fmt: skip

NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
EITHER_WAY = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"
WITH_POINT = r"[+-]?[1-9][0-9]{0,2}(?:,[0-9]{2,3})*,[0-9]{3}(?:\.[0-9]*)?|" + NUMBER
WITH_COMMA = r"[+-]?(?:[1-9][0-9]{0,2}(?:\.[0-9]{3})+|[0-9]+)(?:,[0-9]+)?(?:[eE][+-]?[0-9]+)?"


def missing(text: "pd.Series[str]") -> "pd.Series[bool]":
    return text.str.lower().isin(MISSING)


def is_number(text: "pd.Series[str]") -> "pd.Series[bool]":
    return _ungrouped(text).str.fullmatch(f"(?:{WITH_POINT}|{WITH_COMMA})")


def numbers(sheet: Sheet, column: str, text: "pd.Series[str] | None" = None) -> "pd.Series[float]":
    """The column's other values, or else the other columns, settle what the comma in `1,234` is."""
    text = _ungrouped(sheet.text(column) if text is None else text)
    point, comma, either = (text.str.fullmatch(form) for form in (WITH_POINT, WITH_COMMA, EITHER_WAY))
    points, commas = (point & ~comma).sum(), (comma & ~point).sum()
    doubtful = either & (text.str.contains(",") | (sheet.dot_may_group_thousands or bool(commas)))
    if not points and not commas and doubtful.any():
        points, commas = _marks_elsewhere(sheet)
    if bool(points) == bool(commas):
        fix = "could be thousands or a decimal; write thousands with no separator, or add a 0 to a decimal"
        sheet.reject(column, doubtful, fix)
    if commas > points:
        readable, plain = comma, text.str.replace(".", "").str.replace(",", ".")
    else:
        readable, plain = point, text.str.replace(",", "")
    sheet.reject(column, (point | comma) & ~readable, "has another decimal mark than its column; use one")
    sheet.reject(column, ~readable & ~missing(text), "is not a number; write it like 12 or 0.5, with no unit")
    values = plain.where(readable).astype("float64")
    too_large = values.abs() == float("inf")
    sheet.reject(column, too_large, "is too large; correct it")
    return values.mask(too_large)


def _marks_elsewhere(sheet: Sheet) -> tuple[int, int]:
    """How many cells of the sheet's numeric columns can only have a decimal point, and only a comma."""
    points = commas = 0
    for _, text in sheet.cells.items():
        point, comma = text.str.fullmatch(WITH_POINT), text.str.fullmatch(WITH_COMMA)
        if (point | comma | missing(text)).all():
            points, commas = points + int((point & ~comma).sum()), commas + int((comma & ~point).sum())
    return points, commas


def _ungrouped(text: "pd.Series[str]") -> "pd.Series[str]":
    """Spaces and apostrophes between thousands can mean nothing else."""
    space = "[ '\u00a0\u2009\u202f\u2019]"
    grouped = text.str.fullmatch(f"[0-9]{{1,3}}(?:{space}[0-9]{{3}})+(?:[.,][0-9]+)?")
    return text.mask(grouped, text.str.replace(space, "", regex=True)) if grouped.any() else text
