"""Mending the rows of sacct's text that a delimiter or a line break within a cell has broken."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import combinations_with_replacement, takewhile

FREE_TEXT = ("jobname", "comment", "submitline", "constraints", "workdir", "admincomment", "extra")
MOST_STRAY_DELIMITERS = 8
MOST_LINES_OF_A_ROW = 2000
"""Lines over which one of sacct's rows may be broken. A longer one is a bad row."""
JOB_ID = re.compile(r"\d+(?:_\d+|_\[[\d,:%.-]+\]?|\+\d+)?(?:\.\S*)?")

_TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:]+|\d{9,}|Unknown|None|N/A")
_TRES = re.compile(r"(?:[\w/:.-]+=[\w.]+(?:,|$))*")
_CELL_PATTERNS = {
    "jobid": JOB_ID,
    "state": re.compile(r"[A-Z_]+(?: by \d+)?\+?"),
    "alloctres": _TRES,
    "reqtres": _TRES,
} | dict.fromkeys(("submit", "start", "end", "eligible"), _TIME)

Lines = Iterable[tuple[int, list[str]]]
Formed = tuple[tuple[int, re.Pattern[str]], ...]


def unquoted(lines: Iterable[tuple[int, str]], delimiter: str) -> Lines:
    numbers: list[int] = []  # Those of the lines that the row in hand has taken.

    def texts() -> Iterator[str]:
        for number, line in lines:
            numbers.append(number)
            yield f"{line}\n"

    reader = csv.reader(texts(), delimiter=delimiter, skipinitialspace=True)
    while True:
        try:
            cells = next(reader) or [""]
        except csv.Error as error:
            cells = [str(error)]
        except StopIteration:
            return
        yield numbers[0], cells
        numbers.clear()


def with_lists(cells: list[str]) -> list[str]:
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


def joined(lines: Lines, width: int) -> Lines:
    """Short lines are joined until they make a row. A whole row is never joined to what came before."""
    first, begun = 0, list[str]()
    for number, cells in lines:
        if begun and (len(cells) >= width or number - first >= MOST_LINES_OF_A_ROW):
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


def with_last_lines(rows: Lines, columns: Sequence[str]) -> Lines:
    """Where users' text ends a row, the row looks whole before that text's later lines have come."""
    room = len(list(takewhile(lambda name: name in (*FREE_TEXT, ""), reversed(columns))))
    room, line, held = room if any(columns[len(columns) - room :]) else 0, 0, list[str]()
    for number, cells in rows:
        may_go_on = len(held) >= len(columns) and number - line < MOST_LINES_OF_A_ROW
        if may_go_on and len(cells) <= room and not JOB_ID.fullmatch(cells[0]):
            held = [*held[:-1], f"{held[-1]}\n{cells[0]}", *cells[1:]]
            continue
        if held:
            yield line, held
        line, held = number, cells
    if held:
        yield line, held


def refitted(cells: list[str], columns: tuple[str, ...], delimiter: str) -> list[str]:
    """Give the stray delimiters to users' text, if every way that makes sense reads the same job."""
    readings: dict[tuple[str, ...], tuple[int, ...]] = {}
    for formed, way in _ways_to_refit(columns, len(cells) - len(columns)):
        if all(form.fullmatch(cells[place]) for place, form in formed):
            readings.setdefault(tuple(cells[place] for place, _ in formed), way)
    if len(readings) != 1:
        return cells
    fitted = list(cells)
    for owner in sorted(*readings.values()):
        fitted[owner : owner + 2] = [delimiter.join(fitted[owner : owner + 2])]
    return fitted


@lru_cache(maxsize=32)
def _ways_to_refit(columns: tuple[str, ...], strays: int) -> list[tuple[Formed, tuple[int, ...]]]:
    """Each way to place the cells that have a known form, with the columns that then own the strays."""
    free = [columns.index(name) for name in FREE_TEXT if name in columns]
    formed = [(index, _CELL_PATTERNS[name]) for index, name in enumerate(columns) if name in _CELL_PATTERNS]
    ways: dict[Formed, tuple[int, ...]] = {}
    for way in combinations_with_replacement(free, strays) if strays <= MOST_STRAY_DELIMITERS else ():
        ways.setdefault(tuple((at + sum(owner < at for owner in way), form) for at, form in formed), way)
    return list(ways.items())
