"""Splitting sacct's text into rows of cells: delimited, in aligned columns, or saved by a spreadsheet."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, combinations_with_replacement, islice, pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from gpuplan.ingest.export import ReadOptions
from gpuplan.ingest.jobs import to_instants
from gpuplan.ingest.sheets.sheet import Sheet, letters_of
from gpuplan.ingest.sheets.times import parse_times
from gpuplan.integrations.slurm.notation import UNSET

GPU_COLUMNS = ("alloctres", "reqtres", "allocgres", "reqgres")
TIME_COLUMNS = ("submit", "start", "end")
COLUMNS_READ = (
    *("jobid", "jobidraw", "cluster", "state", "elapsed", "elapsedraw", "timelimit", "timelimitraw"),
    *("nodelist", "partition", "account", "user", "jobname", "comment", *GPU_COLUMNS, *TIME_COLUMNS),
)

FREE_TEXT = ("jobname", "comment", "submitline", "constraints", "workdir", "admincomment", "extra")
MOST_STRAY_DELIMITERS = 8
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

RULE = re.compile(r" *-+(?: +-+)+\s*")
CUT_SHORT = "is cut short; export it with --parsable2"

# sacct lists GPUs before these, so a list that reaches one has named all its GPUs.
_PAST_THE_GPUS = re.compile(r"(?:^|,)(?:gres/gpu=\d+,|mem=|node=)")
_UNKNOWN_IF_CUT = ("nodelist", "timelimit", "elapsed", "comment")

MOST_TITLE_LINES = 50
LONGEST_HEADER = 10_000

_USUAL_COLUMNS = frozenset(
    """account alloccpus allocnodes averss cluster comment cputime cputimeraw elapsed elapsedraw eligible end
    exitcode group jobid jobidraw jobname maxrss maxvmsize ncpus nnodes nodelist ntasks partition priority qos
    reason reqcpus reqmem start state submit timelimit timelimitraw totalcpu uid user workdir""".split()  # noqa: SIM905
)
_OTHER_COMMANDS = {
    "scontrol": re.compile(r"\A(?:JobId=\d+ |NodeName=\S+ |ReservationName=\S+ |PartitionName=)"),
    "squeue": re.compile(r"\bJOBID\b.*(?:NODELIST\(REASON\)|\bTRES_(?:ALLOC|PER_NODE)\b| ST )"),
    "sinfo": re.compile(r"\A(?!.*JOB)(?=.*\bNODELIST\b)(?=.*\bPARTITION\b)(?=.*\bSTATE\b)"),
}

ROWS_TO_JUDGE_BY = 20
_SACCTS_TIME = re.compile(r"\d{1,10}|\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d")


class SacctFault(NamedTuple):
    """A row that cannot be read. `row` is a line of text or a place in a JSON list, counted from 1."""

    row: int
    reason: str


class SacctRow(NamedTuple):
    """A row's cells, by their column's name in lower case."""

    line: int
    cells: Mapping[str, str]


SacctRows = Iterable[SacctRow | SacctFault]


class SacctHeader(NamedTuple):
    """Where sacct's header is, the columns that it names, and whether they have fixed widths."""

    line: int
    columns: tuple[str, ...]
    is_aligned: bool


def header_of(text: str) -> SacctHeader | None:
    """Find sacct's header, if the text has one. Lines above it are a title, or the command itself."""
    for number, (line, below) in enumerate(pairwise(_first_lines(text)), start=1):
        if "sacct " in line:
            continue
        is_aligned = bool(RULE.fullmatch(below))
        headings = line.split() if is_aligned else line.split(_delimiter_of(line))
        if are_sacct_columns(columns := tuple(filter(None, map(letters_of, headings)))):
            return SacctHeader(number, columns, is_aligned)
    return None


def are_sacct_columns(columns: Collection[str]) -> bool:
    """Whether a table is sacct's.

    A table that counts GPUs in a column of its own is a plain one, whatever its other names.
    """
    if not {"jobid", "jobidraw"}.intersection(columns):
        return False
    return any(name in columns for name in GPU_COLUMNS) or (len(columns) > 2 and {*columns} <= _USUAL_COLUMNS)


def other_command(text: str) -> str | None:
    """Which of Slurm's other commands printed this text, if any."""
    lines = _first_lines(text)[:3]
    return next((name for name, pattern in _OTHER_COMMANDS.items() if any(map(pattern.search, lines))), None)


def lines_of(text: str) -> Iterator[str]:
    """The lines one at a time, since an export may have millions."""
    return (line[0].rstrip("\r\n") for line in re.finditer(r"[^\r\n]*(?:\r*\n|\r|\Z)", text))


def rows_in(lines: Iterable[str], first_line: int = 1) -> SacctRows:
    """Split delimited text, whose first line is the header.

    sacct escapes neither its delimiter nor line breaks, but spreadsheets do.
    """
    lines = (line.rstrip("\r\n") for line in lines)
    header = next(lines, "")
    delimiter = _delimiter_of(header)
    headings = [heading.strip(' "') for heading in header.split(delimiter)]
    columns = list(map(letters_of, headings))
    is_padded = f"{delimiter} " in header or f" {delimiter}" in header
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
            yield SacctRow(line, dict(zip(columns, fitted, strict=True)))
        else:
            fix = "export it again with a --delimiter that no job's text holds"
            yield SacctFault(line, f"has {len(cells)} fields, not {len(columns)}; {fix}")


def aligned_rows(lines: Iterable[str], first_line: int) -> SacctRows:
    """Split sacct's default output, whose first two lines are the header and a dashed rule.

    Its columns have fixed widths, and `+` ends what was cut to fit.
    """
    lines = (line.rstrip() for line in lines)
    header, rule = next(lines), next(lines)
    spans = [dashes.span() for dashes in re.finditer("-+", rule)]
    columns = [letters_of(header[start:end]) for start, end in spans]
    columns = ["timelimitraw" if name == "timelimitr" else name for name in columns]
    for number, line in enumerate(lines, start=first_line + 2):
        if line not in ("", header, rule):
            try:
                yield SacctRow(number, _uncut(dict(zip(columns, _cells(line, spans), strict=True))))
            except ValueError as error:
                yield SacctFault(number, str(error))


def tidied(rows: SacctRows) -> SacctRows:
    """Keep only the cells that are read, and undo what a spreadsheet does to ids.

    As numbers, job `7` and its step `7.0` are spelled alike. But a step follows its job, and has neither a
    partition nor a user.
    """
    job = None
    for row in rows:
        if isinstance(row, SacctFault):
            yield row
            continue
        cells = {
            name: cell if name in FREE_TEXT else cell.strip()
            for name in COLUMNS_READ
            if (cell := row.cells.get(name)) is not None
        }
        column = "jobid" if "jobid" in cells else "jobidraw"
        written = cells.get(column, "")
        number = written.removesuffix(".0")
        if not (cells.get("partition") or cells.get("user")):
            cells[column] = f"{job}.0" if number == job else written
        elif number.isdecimal():
            cells[column] = job = number
        yield SacctRow(row.line, cells)


def respelled(path: Path, rows: SacctRows, options: ReadOptions, notes: list[str]) -> SacctRows:
    """Rewrite a spreadsheet's times as sacct's. What had to be assumed is added to `notes`."""
    rows = iter(rows)
    first = list(islice(rows, ROWS_TO_JUDGE_BY))
    times = [row.cells.get(name, "") for row in first if isinstance(row, SacctRow) for name in TIME_COLUMNS]
    is_sacct_spelling = [bool(_SACCTS_TIME.fullmatch(time)) for time in times if time not in UNSET]
    if sum(is_sacct_spelling) >= 0.9 * len(is_sacct_spelling):
        return chain(first, rows)
    every = [*first, *rows]
    whole = {row.line: row.cells for row in every if isinstance(row, SacctRow)}
    cells = pd.DataFrame(list(whole.values()), index=list(whole), dtype="str").filter(TIME_COLUMNS)
    sheet = Sheet(path, cells.mask(cells.isin(UNSET), ""), options)
    for column in cells.columns:
        instants = to_instants(parse_times(sheet, column)).fillna(0)
        for line, instant in zip(whole, instants, strict=True):
            whole[line] = {**whole[line], column: f"{instant:.0f}"}
    notes += sheet.understood
    faults = {line: SacctFault(line, f"its {column} {fix}") for (line, column), fix in sheet.faults.items()}
    good = (SacctRow(line, cells) for line, cells in whole.items() if line not in faults)
    return [*good, *faults.values(), *(row for row in every if isinstance(row, SacctFault))]


def _delimiter_of(header: str) -> str:
    between = re.search(r"(?<=[A-Za-z]) *([^\w ]+)", header.replace('"', ""))
    return between[1] if between else "|"


def _first_lines(text: str) -> list[str]:
    return [line[:LONGEST_HEADER] for line in islice(lines_of(text), MOST_TITLE_LINES + 2)]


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
    is_needed = any(char in inside for char in ('"', delimiter, "\n"))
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
    formed = [(index, _CELL_PATTERNS[name]) for index, name in enumerate(columns) if name in _CELL_PATTERNS]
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


def _cells(line: str, spans: Sequence[tuple[int, int]]) -> list[str]:
    """sacct pads by bytes, and a byte that was not UTF-8 is one character by now."""
    raw = line.replace("\ufffd", "?").encode(errors="replace")
    if any(raw[end : end + 1].strip() for _, end in spans):
        raise ValueError("does not line up with the header; export it with --parsable2")
    return [raw[start:end].decode(errors="replace").strip() for start, end in spans]


def _uncut(cells: dict[str, str]) -> dict[str, str]:
    if "." in cells.get("jobid", ""):
        return cells
    for column, cell in cells.items():
        if not cell.endswith("+"):
            continue
        if column in _UNKNOWN_IF_CUT:
            cells[column] = ""
        elif column in GPU_COLUMNS and _PAST_THE_GPUS.search(cell):
            cells[column] = cell.rpartition(",")[0]
        elif column in ("jobid", *GPU_COLUMNS):
            raise ValueError(f"{cell!r} {CUT_SHORT}")
    return cells
