"""Reading a column of text as names, truth values, numbers or durations.

A duration may be like `5400s`, `1h30m`, `01:30:00`, `1-12:00:00` or `PT1H30M`. A bare number takes its unit
from its heading, as in `Runtime (h)`, from the starts and ends, or from `--duration-unit`. pandas writes
durations as milliseconds in JSON, and as days in xlsx.

A number may have a decimal point or comma, and thousands separators. `NA`, `n/a`, `NaN`, `null`, `none` and
`-` are empty. An unreadable cell makes a bad row. If an option would settle a doubtful column, the file is
refused with that option's name.
"""

import re
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gpuplan.ingest.export import MissingOptionError
from gpuplan.ingest.sheets.sheet import Sheet
from gpuplan.model.units import DAY, HOUR, MINUTE

TRUTH = {"true": True, "false": False, "yes": True, "no": False}
TRUTH |= {"wahr": True, "falsch": False, "vrai": True, "faux": False}  # As Excel translates them.
SHORT_TRUTH = {"1": True, "0": False, "1.0": True, "0.0": False, "y": True, "n": False, "t": True, "f": False}
NAME_COLUMN = re.compile(
    r"(.*_)?(user|team|account|project|group|owner|cluster|queue|partition|model|version|commit|hash|uid|id)"
    r"|.*name|(job|user)id"
)

MISSING = (
    "", "na", "n/a", "#n/a", "#nv", "nan", "nat", "null", "none", "undefined", "<na>", "\\n",
    "-", "--", "–", "\u2014",
)  # fmt: skip

NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
EITHER_WAY = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"
WITH_POINT = r"[+-]?[1-9][0-9]{0,2}(?:,[0-9]{2,3})*,[0-9]{3}(?:\.[0-9]*)?|" + NUMBER
WITH_COMMA = r"[+-]?(?:[1-9][0-9]{0,2}(?:\.[0-9]{3})+|[0-9]+)(?:,[0-9]+)?(?:[eE][+-]?[0-9]+)?"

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
    """A column that gpuplan does not know: numbers or truth values if all its cells are, otherwise text.

    Names stay text, even `007` or `NA`: those of a `NAME_COLUMN`, and of any column with a leading zero.
    """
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


def missing(text: "pd.Series[str]") -> "pd.Series[bool]":
    return text.str.lower().isin(MISSING)


def is_number(text: "pd.Series[str]") -> "pd.Series[bool]":
    return _ungrouped(text).str.fullmatch(f"(?:{WITH_POINT}|{WITH_COMMA})")


def numbers(sheet: Sheet, column: str, text: "pd.Series[str] | None" = None) -> "pd.Series[float]":
    """Read numbers with either decimal mark, and with or without thousands separators.

    The column's other values, or else the other columns, settle what the comma in `1,234` is.
    """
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


def unit_in(heading: str) -> str | None:
    """`duration_min`, `Runtime (h)` and `elapsedMs` each end in their unit."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", heading)
    return next((unit for unit, names in SPELLINGS.items() if words and words[-1].lower() in names), None)


def durations(sheet: Sheet, column: str, spans: "pd.Series[float] | None" = None) -> "pd.Series[float]":
    """Read durations, however they are written, as seconds.

    `spans` are the same durations as the file's times give them, which settle the unit of bare numbers.
    """
    text = sheet.text(column).str.lower()
    text = text[~missing(text) & ~text.isin(ENDLESS)]
    bare = is_number(text)
    spelled = text[~bare & text.str.contains("[0-9]")]
    read = [_sum(regex_groups(spelled, form)) for form in (CLOCK, DAYS_AND_HOURS, IN_WORDS, ISO_8601)]
    if len(pairs := regex_groups(spelled, TWO_PARTS)):
        minutes = amount(pairs["larger"]) + amount(pairs["smaller"]) / 60
        # Beside 1:02:03, as squeue writes them, 02:03 has minutes and seconds.
        unit = "minutes" if len(read[0]) else _clock_unit(sheet.heading(column))
        unit = unit or _unit(sheet, column, minutes, spans, "hours or minutes")
        read.append(minutes * (HOUR if unit == "hours" else MINUTE))
    if bare.any():
        amounts = numbers(sheet, column, text[bare])
        choices = "milliseconds, seconds, minutes, hours or days"
        unit = _unit(sheet, column, amounts, spans, choices) if amounts.any() else "days"
        read.append((amounts * SECONDS_IN[unit]).round(6))
    seconds = pd.concat(read).reindex(sheet.cells.index)
    unreadable = seconds[text.index].isna()
    sheet.reject(column, unreadable, "is not a duration; write it like 90s, 1h30m or 01:30:00")
    return seconds


def _clock_unit(heading: str) -> str:
    """Of the first part, under a heading like `Runtime (hh:mm)`."""
    return "hours" if "h:mm" in heading.lower() else "minutes" if "m:ss" in heading.lower() else ""


def _sum(parts: pd.DataFrame) -> "pd.Series[float]":
    seconds = pd.Series(0.0, index=parts.index)
    if parts.empty:  # Most forms match no cell, and pandas takes as long over none as over a thousand.
        return seconds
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
    if sheet.options.duration_unit is None:
        line = amounts.fillna(0).idxmax()
        raise MissingOptionError(
            f"{sheet.cite(column, line)} has no unit. Say which with --duration-unit: {choices}.",
            "duration_unit",
        )
    sheet.options.use("--duration-unit")
    sheet.note(f"{heading!r} is in {sheet.options.duration_unit}.")
    return sheet.options.duration_unit


def regex_groups(text: "pd.Series[str]", pattern: str) -> pd.DataFrame:
    """The pattern's named groups, for the cells that match in full. A group that matched nothing is empty.

    pandas' own `extract` would do this a cell at a time, in Python.
    """
    found = pc.extract_regex(pa.array(text, pa.large_string()), f"^(?:{pattern})$")
    groups = pa.table(found.flatten(), names=[group.name for group in found.type])
    parts: pd.DataFrame = groups.to_pandas().set_axis(text.index)
    return parts.dropna()


def amount(digits: "pd.Series[str]") -> "pd.Series[float]":
    """The numbers in a column of `regex_groups`. An empty part is 0."""
    plain = digits.str.replace(",", ".").mask(digits == "", "0")
    return pd.Series(pa.array(plain, pa.large_string()).cast(pa.float64()).to_numpy(), index=digits.index)
