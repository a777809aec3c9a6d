"""sacct's delimited text, which escapes neither its delimiter nor line breaks, but spreadsheets do."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations_with_replacement, takewhile
from typing import NamedTuple

FREE_TEXT = ("jobname", "comment", "submitline", "constraints", "workdir", "admincomment", "extra")
MOST_STRAY_DELIMITERS = 8
JOB_ID = re.compile(r"\d+(?:_\d+|_\[[\d,:%.-]+\]?|\+\d+)?(?:\.\S*)?")

_TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:]+|\d{9,}|Unknown|None|N/A")
_TRES = re.compile(r"(?:[\w/:.-]+=[\w.]+(?:,|$))*")
_FORMS = {
    "jobid": JOB_ID,
    "state": re.compile(r"[A-Z_]+(?: by \d+)?\+?"),
    "alloctres": _TRES,
    "reqtres": _TRES,
} | dict.fromkeys(("submit", "start", "end", "eligible"), _TIME)

Lines = Iterable[tuple[int, list[str]]]


class Fault(NamedTuple):
    """`row` is a line of text, or a place in a JSON list. Both count from 1."""

    row: int
    reason: str


class Row(NamedTuple):
    line: int
    cells: Mapping[str, str]


def column_name(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).lower()


def delimiter_of(header: str) -> str:
    between = re.search(r"(?<=[A-Za-z]) *([^\w ]+)", header.replace('"', ""))
    return between[1] if between else "|"


def rows_in(lines: Iterable[str], first_line: int = 1) -> Iterator[Row | Fault]:
    """The first line is the header. Cells go by their column's name in lower case."""
    lines = (line.rstrip("\r\n") for line in lines)
    header = next(lines, "")
    delimiter = delimiter_of(header)
    headings = [heading.strip(' "') for heading in header.split(delimiter)]
    columns, is_padded = (
        list(map(column_name, headings)),
        f"{delimiter} " in header or f" {delimiter}" in header,
    )
    is_csv = len(delimiter) == 1 and (delimiter in ",;\t" or '"' in header)
    free = [] if is_csv else [index for index, name in enumerate(columns) if name in FREE_TEXT]
    if is_csv:
        split = _unquoted(lines, delimiter, first_line + 1)
    else:
        split = enumerate((line.split(delimiter) for line in lines), start=first_line + 1)
    if is_padded:
        split = ((line, [cell.strip() for cell in cells]) for line, cells in split)
    if delimiter == ",":
        split = ((line, _with_lists(cells) if len(cells) > len(columns) else cells) for line, cells in split)
    whole = _joined((pair for pair in split if pair[1] != headings), len(columns))
    for line, cells in _with_last_lines(whole, columns):
        # A stray comma could as well belong to a list of nodes or partitions.
        may_refit = len(cells) > len(columns) and delimiter != ","
        fitted = _refitted(cells, columns, delimiter) if may_refit else cells
        if len(fitted) == len(columns):
            for index in free:
                if fitted[index].startswith('"'):
                    fitted[index] = _as_typed(fitted[index], delimiter)
            yield Row(line, dict(zip(columns, fitted, strict=True)))
        else:
            fix = "export it again with a --delimiter that no job's text holds"
            yield Fault(line, f"has {len(cells)} fields, not {len(columns)}; {fix}")


def _unquoted(lines: Iterable[str], delimiter: str, first_line: int) -> Lines:
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    while True:
        line = first_line + reader.line_num
        try:
            yield line, next(reader) or [""]
        except csv.Error as error:
            yield line, [str(error)]
        except StopIteration:
            return


def _as_typed(cell: str, delimiter: str) -> str:
    """Quotes are the user's own, unless a writer of CSV would have needed just those."""
    inside = cell[1:-1]
    is_escaped = cell.endswith('"') and '"' not in inside.replace('""', "")
    is_needed = any(mark in inside for mark in ('"', delimiter, "\n"))
    return inside.replace('""', '"') if is_escaped and is_needed else cell


def _with_lists(cells: list[str]) -> list[str]:
    """With `--delimiter=,`, a list of resources or a range of nodes falls into several cells."""
    mended = cells[:1]
    for cell in cells[1:]:
        last, key = mended[-1], cell.partition("=")[0]
        goes_on = last and cell and _TRES.fullmatch(f"{last},{cell}") and f",{key}=" not in f",{last}"
        if goes_on or last.count("[") > last.count("]"):
            mended[-1] += f",{cell}"
        else:
            mended.append(cell)
    return mended


def _joined(lines: Lines, width: int) -> Lines:
    """Short lines are joined until they make a row. A whole row is never joined to what came before."""
    first, begun = 0, list[str]()
    for number, cells in lines:
        if begun and len(cells) >= width:
            yield first, begun
            begun = []
        if begun:
            begun[-1] += "\n" + cells[0]
            begun += cells[1:]
        elif any(map(str.strip, cells)):
            first, begun = number, cells
        if len(begun) >= width:
            yield first, begun
            begun = []
    if begun:
        yield first, begun


def _with_last_lines(rows: Lines, columns: Sequence[str]) -> Lines:
    """Where users' text ends a row, the row looks whole before that text's later lines have come."""
    room = len(list(takewhile(lambda name: name in (*FREE_TEXT, ""), reversed(columns))))
    room, line, held = room if any(columns[len(columns) - room :]) else 0, 0, list[str]()
    for number, cells in rows:
        if len(held) >= len(columns) and len(cells) <= room and not JOB_ID.fullmatch(cells[0]):
            held = [*held[:-1], f"{held[-1]}\n{cells[0]}", *cells[1:]]
            continue
        if held:
            yield line, held
        line, held = number, cells
    if held:
        yield line, held


def _refitted(cells: list[str], columns: Sequence[str], delimiter: str) -> list[str]:
    """Give the stray delimiters to users' text, if every way that makes sense reads the same job."""
    strays = len(cells) - len(columns)
    free = [columns.index(name) for name in FREE_TEXT if name in columns]
    formed = [(index, _FORMS[name]) for index, name in enumerate(columns) if name in _FORMS]
    ways = combinations_with_replacement(free, strays) if strays <= MOST_STRAY_DELIMITERS else ()
    readings: dict[tuple[str, ...], tuple[int, ...]] = {}
    for way in ways:
        read = tuple(cells[index + sum(owner < index for owner in way)] for index, _ in formed)
        if all(form.fullmatch(cell) for cell, (_, form) in zip(read, formed, strict=True)):
            readings.setdefault(read, way)
    if len(readings) != 1:
        return cells
    fitted = list(cells)
    for owner in sorted(*readings.values()):
        fitted[owner : owner + 2] = [delimiter.join(fitted[owner : owner + 2])]
    return fitted
