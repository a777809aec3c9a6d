"""The `Sheet`: a user's table as text, whatever its format, and how rows of cells become one."""

import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, fields, replace
from datetime import timedelta
from itertools import groupby, islice
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from gpuplan.ingest.export import BadRow, Export, Kind, ReadOptions
from gpuplan.ingest.sheets.content import LONGEST_CELL, check_faults, check_shape
from gpuplan.model.errors import InputError
from gpuplan.model.wording import counted

MOST_HEADINGS_SHOWN = 20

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


@dataclass(slots=True)
class Sheet:
    """A user's table as text, with the faults and notes that reading it has found so far.

    `cells` holds trimmed text, indexed by line in the file. An empty cell is the empty string.
    """

    path: Path
    cells: pd.DataFrame
    options: ReadOptions = field(default_factory=ReadOptions)
    format: str = "CSV"
    place: str = "line"  # What the index counts.
    dot_may_group_thousands: bool = False
    headings: dict[str, str] = field(default_factory=dict)  # From a column's name to the file's spelling.
    faults: dict[tuple[int, str], str] = field(default_factory=dict)
    understood: list[str] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)

    def copy(self, options: ReadOptions) -> "Sheet":
        """A copy with other options. Reading changes a sheet, so each try takes its own."""
        parts = {part.name: copy(getattr(self, part.name)) for part in fields(self)}
        return replace(Sheet(**parts), options=options)

    def text(self, column: str) -> "pd.Series[str]":
        """A column's cells. A column that is absent reads as empty."""
        if column in self.cells:
            return self.cells[column]
        return pd.Series("", index=self.cells.index, name=column, dtype="str")

    def heading(self, column: str) -> str:
        return self.headings.get(column, column)

    def list_headings(self) -> str:
        shown = [repr(self.heading(column)[:30]) for column in self.cells.columns[:MOST_HEADINGS_SHOWN]]
        return f"It has {', '.join(shown)}{' and more' if len(shown) < self.cells.shape[1] else ''}."

    def cite(self, column: str, line: Any) -> str:
        """The beginning of a message about one cell."""
        return f"{self.path}, {self.place} {line}, {self._describe_cell(line, column)}"

    def in_rows(self, where: "pd.Series[bool]") -> str:
        """Part of a message, like "in 3 rows, such as line 7"."""
        return f"in {counted(where.sum(), 'row')}, such as {self.place} {where.idxmax()}"

    def rename(self, column: str, ours: str) -> None:
        """Give a column gpuplan's name. Faults are still reported under the file's own heading."""
        self.headings[ours] = self.headings.pop(column, column)
        self.cells = self.cells.rename(columns={column: ours})

    def adopt(self, usual_names: Mapping[str, Sequence[str]]) -> None:
        """Each of our columns that is absent takes over the first of its usual names that is present."""
        for ours, names in usual_names.items():
            theirs = next((name for name in (ours, *names) if name in self.cells), ours)
            if theirs != ours:
                self.rename(theirs, ours)

    def note(self, sentence: str) -> None:
        if sentence not in self.understood:
            self.understood.append(sentence)

    def reject(self, column: str, where: "pd.Series[Any]", fix: str) -> None:
        """Record a fault in these cells. Only a cell's first is kept: later ones follow from it."""
        for line in where.index[where]:
            self.faults.setdefault((line, column), fix)

    def leave_out(self, table: pd.DataFrame, where: "pd.Series[bool]", reason: str) -> pd.DataFrame:
        """The rest of `table`. Rows that are left out on purpose are counted, and their faults forgotten."""
        if lines := set(where.index[where]):
            self.left_out[reason] += len(lines)
            self.faults = {cell: fix for cell, fix in self.faults.items() if cell[0] not in lines}
        return table[~where]

    def good(self, table: pd.DataFrame) -> pd.DataFrame:
        """The rows of `table`, which is indexed by line, that have no fault."""
        return table[~table.index.isin({line for line, _ in self.faults})]

    def bad_rows(self) -> tuple[BadRow, ...]:
        return tuple(
            BadRow(f"{self.place} {line}", "; ".join(self._describe(*cell) for cell in cells))
            for line, cells in groupby(sorted(self.faults), key=lambda cell: cell[0])
        )

    def export(self, kind: Kind, what: str, table: pd.DataFrame, stated: Iterable[str] = ()) -> Export:
        """The result of reading. `what` is like "a job table", and `table` holds only good rows."""
        renamed = [
            f"{ours} from {theirs!r}"
            for ours, theirs in self.headings.items()
            if ours != column_name(theirs) and ours in self.cells
        ]
        understood = ([f"Columns: {', '.join(renamed)}."] if renamed else []) + self.understood
        form, left_out = f"{what} in {self.format}", dict(self.left_out)
        return Export(kind, form, table, tuple(stated), tuple(understood), left_out, self.bad_rows())

    def _describe(self, line: int, column: str) -> str:
        fix = self.faults[line, column]
        return f"{self._describe_cell(line, column)} {fix}" if column else fix

    def _describe_cell(self, line: int, column: str) -> str:
        value = self.cells.at[line, column] if column in self.cells else ""
        found = repr(str(value)[:60]) if value else "the empty cell"
        return f"column {self.heading(column)}: {found}"


def sheet_of(path: Path, rows: Iterator[Row], place: str = "line", ragged: bool = False) -> Sheet:
    """Build a sheet from numbered rows, without their rules, totals and comments.

    The first row is the header. `ragged` rows may leave off their last cells, if those are empty.
    """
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
    """Fill the sheet with `cells`, which is text in the order of `header`."""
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


def cell_text(value: object) -> str:
    """A typed value as a person would have written it, so that every kind of file is read alike."""
    match value:
        case str():
            return unicodedata.normalize("NFC", value).replace("\0", "")
        case None:
            return ""
        case float() if math.isnan(value):
            return ""
        case float() if value.is_integer() and abs(value) < 1e20:
            return str(int(value))
        case timedelta():
            return f"{value.total_seconds():f} s"
        case bytes():
            return cell_text(value.decode(errors="replace"))
        case list() if not any(isinstance(item, dict | list) for item in value):
            return " ".join(map(cell_text, value))
        case list() | dict():
            return json.dumps(value, default=str)
    return str(value)


def without_repeats(sheet: Sheet, samples: pd.DataFrame, key: list[str], fix: str) -> pd.DataFrame:
    """The good rows, each once. Rows that share only their `key` are a fault."""
    samples = sheet.good(samples)
    samples = sheet.leave_out(samples, samples.duplicated(), "repeats")
    conflicts = samples[samples.duplicated(key, keep=False)]
    firsts = conflicts.index.to_series().groupby([conflicts[column] for column in key]).transform("first")
    for line, first in zip(firsts.index, firsts, strict=True):
        if line != first:
            sheet.faults[line, "time"] = f"is also on {sheet.place} {first}, with other values; {fix}"
    return sheet.good(samples)


def column_name(heading: str) -> str:
    """`Run Seconds`, `run-seconds` and ` RUN_SECONDS ` are all `run_seconds`."""
    return re.sub(r"[\s-]+", "_", heading.strip().strip("\ufeff").lower())


def letters_of(heading: str) -> str:
    """`submit_time`, `SubmitTime` and `Submit time:` are all `submittime`."""
    return re.sub(r"[\W_]+", "", heading.lower())


def breadth(cells: Sequence[str]) -> int:
    """How many columns a row would head. The first may have no name."""
    return 1 + sum(bool(cell.strip()) for cell in cells[1:])


def names_known(headings: Iterable[str], known: Collection[str]) -> int:
    return len({letters_of(heading) for heading in headings}.intersection(known))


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
            check_faults(sheet.path, sheet.faults)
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
