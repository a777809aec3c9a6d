"""Slurm's delimited text, which escapes neither its delimiter nor line breaks."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

FREE_TEXT = ("jobname", "name", "comment", "submitline", "constraints", "workdir", "admincomment", "extra")
MOST_STRAY_DELIMITERS = 8

_TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:]+|\d{9,}|Unknown|None|N/A")
_TRES = re.compile(r"(?:[\w/:.-]+=[\w.]+,?)*")
_FORMS = {
    "jobid": re.compile(r"\d+(?:[_+.]\S+)?"),
    "state": re.compile(r"[A-Z_]+(?: by \d+)?\+?"),
    "alloctres": _TRES,
    "reqtres": _TRES,
} | dict.fromkeys(("submit", "start", "end", "eligible"), _TIME)


class Fault(NamedTuple):
    """`row` is a line of text, or a place in a JSON list. Both count from 1."""

    row: int
    reason: str


class Row(NamedTuple):
    line: int
    cells: Mapping[str, str]


def rows_in(lines: Iterable[str], header: str | None = None) -> Iterator[Row | Fault]:
    """Cells go by their column's name in lower case. Give `header` if the text has none."""
    numbered = enumerate((line.rstrip("\r\n") for line in lines), start=1)
    header = (header or next(numbered, (0, ""))[1]).lstrip("\ufeff")
    between = re.search(r"[^A-Za-z0-9_ ]+", header)
    delimiter = between[0] if between else "|"
    columns = [name.strip().lower() for name in header.split(delimiter)]
    for line, cells in _records((pair for pair in numbered if pair[1] != header), delimiter, len(columns)):
        fitted = _refitted(cells, columns, delimiter) if len(cells) > len(columns) else cells
        if len(fitted) == len(columns):
            yield Row(line, dict(zip(columns, fitted, strict=True)))
        else:
            fix = "export it again with a --delimiter that no job's text holds"
            yield Fault(line, f"has {len(cells)} fields, not {len(columns)}; {fix}")


def _records(lines: Iterable[tuple[int, str]], delimiter: str, width: int) -> Iterator[tuple[int, list[str]]]:
    """Short lines are joined until they make a row. A whole row is never joined to what came before."""
    first, begun = 0, list[str]()
    for number, line in lines:
        cells = line.split(delimiter)
        if begun and len(cells) >= width:
            yield first, begun
            begun = []
        if begun:
            begun[-1] += "\n" + cells[0]
            begun += cells[1:]
        elif line:
            first, begun = number, cells
        if len(begun) >= width:
            yield first, begun
            begun = []
    if begun:
        yield first, begun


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
