"""From rows of cells to a sheet: the header, and the rows that are not data."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from gpuplan.domain.errors import InputError
from gpuplan.history.sheet import Sheet, column_name, letters_of
from gpuplan.history.tables.limits import LONGEST_CELL, check_shape

Row: TypeAlias = tuple[int, list[str]]

MOST_TITLE_ROWS = 50
MOST_FOOTERS_SHOWN = 5
ROWS_AT_ONCE = 20_000
RULE = re.compile(r"[-=+:| ]*|```[a-z]*")
SENTENCE = re.compile(r"[^\W\d_]+:? [^\W\d_]+:? [^,;|\t]*")
FOOTER = re.compile(
    r"(grand |sub)?(totals?|sum|summe|gesamt|average|mean)\b(?![-_.]).*"
    r"|\(?[0-9,]+ (rows?|records?|jobs?)\b.*",
    re.IGNORECASE,
)
DATED = re.compile(r"[0-9][-/.][0-9]+[-/.][0-9]|^1[0-9]{9}(?:[0-9]{3})*\b")
# What pandas calls an index that has no name, once it has been through a file.
PANDAS_INDEX = re.compile(r"unnamed:_0(\.[0-9]+)?|__index_level_[0-9]+__")


def breadth(cells: Sequence[str]) -> int:
    """How many columns a row would head. The first may have no name."""
    return 1 + sum(bool(cell.strip()) for cell in cells[1:])


def names_known(headings: Iterable[str], known: Collection[str]) -> int:
    return len({letters_of(heading) for heading in headings}.intersection(known))


def sheet_of(path: Path, rows: Iterator[Row], place: str = "line", ragged: bool = False) -> Sheet:
    """The first row is the header. `ragged` rows may leave off their last cells, if those are empty."""
    header = next(rows, (0, list[str]()))[1]
    width = max((position + 1 for position, heading in enumerate(header) if column_name(heading)), default=0)
    if not width:
        raise InputError(f"{path}: has no header. Put the columns' names on the first line.")
    check_shape(path, 0, width)
    sheet = Sheet(path, pd.DataFrame(), place=place)
    data = _data(sheet, rows, header[:width], ragged)
    parts = [pd.DataFrame(index=pd.Index([], dtype="int64"), columns=range(width), dtype="str")]
    while batch := dict(islice(data, ROWS_AT_ONCE)):
        parts.append(pd.DataFrame(list(batch.values()), list(batch), range(width), dtype="str"))
        check_shape(path, max(batch), width)
    return with_cells(sheet, pd.concat(parts), header[:width])


def with_cells(sheet: Sheet, cells: pd.DataFrame, header: Sequence[str]) -> Sheet:
    """`cells` is text, in the order of `header`."""
    names = [column_name(heading) for heading in header]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise InputError(f"{sheet.path}: the header names '{name}' {count} times. Rename or remove one.")
    columns, indexes = {}, []
    for position, name in enumerate(names):
        text = _trimmed(cells.iloc[:, position])
        if (too_long := text.str.len() > LONGEST_CELL).any():
            place = f"{sheet.place} {too_long.idxmax()}"
            raise InputError(
                f"{sheet.path}, {place}: has a cell of over {LONGEST_CELL:,} characters. Shorten it."
            )
        if PANDAS_INDEX.fullmatch(name) or not (name or position):
            indexes.append(text)
        elif name:
            columns[name], sheet.headings[name] = text, header[position].strip()
        elif text.ne("").any():
            raise InputError(
                f"{sheet.path}: column {position + 1} has values but no name. Name it in the header."
            )
    # pandas and R give their index no name. It only numbers the rows, unless it alone has their times.
    if (dated := [*filter(_is_dated, indexes)]) and not any(map(_is_dated, columns.values())):
        columns.setdefault("time", dated[0])
    sheet.cells = pd.DataFrame(columns, index=cells.index)
    return sheet


def _is_dated(text: "pd.Series[str]") -> bool:
    return bool(text.head(100).str.contains(DATED.pattern).mean() > 0.5)


def _trimmed(text: "pd.Series[str]") -> "pd.Series[str]":
    text = text.fillna("").str.strip().str.strip("\u200b\ufeff")
    if text.str.startswith('="').any():  # How an export keeps a spreadsheet from reading 007 as 7.
        return text.str.replace(r'^="(.*)"$', r"\1", regex=True)
    return text


def _data(sheet: Sheet, rows: Iterator[Row], header: list[str], ragged: bool) -> Iterator[Row]:
    width = len(header)
    for line, row in rows:
        joined = "".join(row).strip()
        # Exports joined end to end repeat the header.
        if RULE.fullmatch(joined) or [row[0].lstrip("\ufeff"), *row[1:width]] == header:
            continue
        if _is_footer(row, joined, width):
            sheet.left_out["totals and comments"] += 1
            if sheet.left_out["totals and comments"] <= MOST_FOOTERS_SHOWN:
                shown = " ".join(" ".join(row).split())[:40]
                sheet.note(f"{sheet.place.capitalize()} {line} is a total or a comment: {shown!r}.")
        elif (len(row) < width and not ragged) or any(cell.strip() for cell in row[width:]):
            fix = "fill the row, and quote any value that holds the separator"
            sheet.faults[line, ""] = f"the header has {width} columns and this row has {len(row)}; {fix}"
        else:
            yield line, row[:width] + [""] * (width - len(row))


def _is_footer(row: list[str], joined: str, width: int) -> bool:
    """A job may be named `total` or `#7`, but then it has a time and fills its row."""
    if joined.startswith("#"):
        return len(row) < width and joined[1:2] in ("", " ", "#")
    if width > 2 and row[0].strip() == joined and SENTENCE.fullmatch(joined):
        return True
    if not FOOTER.match(next(cell for cell in row if cell.strip()).strip()):
        return False
    return sum(bool(cell.strip()) for cell in row) < width and not any(map(DATED.search, row))
