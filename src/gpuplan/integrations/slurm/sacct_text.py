"""Splitting sacct's text into a table of cells: delimited, in aligned columns, or saved by a spreadsheet."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import StrEnum, auto
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpuplan.ingest.jobs import to_instants
from gpuplan.ingest.sheets.content import LONGEST_CELL, check_faults
from gpuplan.ingest.sheets.distinct import Faults
from gpuplan.ingest.sheets.sheet import ROWS_AT_ONCE, Sheet, letters_of
from gpuplan.ingest.sheets.times import parse_times
from gpuplan.integrations.slurm import sacct_mending
from gpuplan.integrations.slurm.notation import UNSET
from gpuplan.integrations.slurm.sacct_mending import FREE_TEXT, JOB_ID, Lines
from gpuplan.model.errors import InputError


class SacctField(StrEnum):
    """The fields that are read, as sacct spells them. Their values are their names in lower case."""

    JobID = auto()
    """The `id`. Only this field gives an array's task the id that a connected cluster gives it."""
    JobIDRaw = auto()
    """The `id`, without `JobID`. Beside it, a task's plain number, which its utilization samples may
    carry."""
    Cluster = auto()
    """Where two clusters' jobs share an id and a submission, the later row's id is `cluster/id`."""
    State = auto()
    """The `outcome`. Required."""
    Elapsed = auto()
    """The run time, less any suspension. Two of `Start`, `End` and this are required."""
    ElapsedRaw = auto()
    """The same, in seconds."""
    Suspended = auto()
    """`suspended_seconds`. Without it, that is what `Elapsed` leaves out, if it is over a minute."""
    Timelimit = auto()
    """`limit_seconds`."""
    TimelimitRaw = auto()
    """The same, in minutes."""
    NodeList = auto()
    """`ran_on` and `pool`."""
    Partition = auto()
    """The `queue`."""
    Account = auto()
    """The `team`, and the job's project unless its comment names one."""
    User = auto()
    """Describes the job, for the forecasts."""
    JobName = auto()
    """Likewise."""
    Comment = auto()
    """If it is a JSON object, the job's own description, such as its kind and priority."""
    AllocTRES = auto()
    """`gpus`, `cpus` and `memory_gb`. This or one of the next three is required."""
    ReqTRES = auto()
    """The same for a job that still waits."""
    AllocGRES = auto()
    """`gpus`, in older releases of Slurm."""
    ReqGRES = auto()
    """The same for a job that still waits."""
    Submit = auto()
    """`submitted`. Required."""
    Start = auto()
    """`started`."""
    End = auto()
    """With the start, `run_seconds`."""


COLUMNS_READ = tuple(field.value for field in SacctField)  # The id comes first.
GPU_FIELDS = ("alloctres", "reqtres", "allocgres", "reqgres")
TIME_FIELDS = ("submit", "start", "end")
MOST_SHORT_LINES = 200_000
"""Lines of sacct's text that are too short to be a row, or 99% of its lines if that is more."""

_SURELY_A_STEP = r"[^\[]*\.(?:[^0 ]|0\S).*"  # To a spreadsheet, job 7 may be 7.0.
Places = NDArray[np.intp]
# A delimiter of several bytes is marked by this one, which can be found as fast as any.
_STAND_IN = b"\x01"

RULE = re.compile(r" *-+(?: +-+)+\s*")
CUT_SHORT = "is cut short; export it with --parsable2"

# sacct lists GPUs before these, so a list that reaches one has named all its GPUs.
_PAST_THE_GPUS = re.compile(r"(?:^|,)(?:gres/gpu=\d+,|mem=|node=)")
_UNKNOWN_IF_CUT = ("nodelist", "timelimit", "elapsed", "suspended", "comment")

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
    return any(name in columns for name in GPU_FIELDS) or (len(columns) > 2 and {*columns} <= _USUAL_COLUMNS)


def other_command(text: str) -> str | None:
    """Which of Slurm's other commands printed this text, if any."""
    lines = _first_lines(text)[:3]
    return next((name for name, pattern in _OTHER_COMMANDS.items() if any(map(pattern.search, lines))), None)


def cells_in(
    path: Path, pieces: Iterable[str], header: SacctHeader, faults: Faults
) -> tuple[pd.DataFrame, int]:
    """The columns that are read, by their names in lower case and by line, and how many steps they leave out.

    Each of the `pieces` of text is whole lines, and the first has the header.
    """
    pieces = map(_with_line_feeds, pieces)
    *_, titles, first = f"{next(pieces)}\n".split("\n", header.line)
    pieces = chain([first[:-1]], pieces)
    if header.is_aligned:
        lines = chain.from_iterable(piece.removesuffix("\n").split("\n") for piece in pieces)
        return _aligned_cells(path, titles, enumerate(lines, header.line + 1), faults), 0
    delimited = _Delimited(path, titles, faults)
    return delimited.cells(pieces, header.line + 1), delimited.steps


def tidied(cells: pd.DataFrame) -> pd.DataFrame:
    """Keep only the cells that are read, and undo what a spreadsheet does to ids.

    As numbers, job `7` and its step `7.0` are spelled alike. But a step follows its job, and has neither a
    partition nor a user.
    """
    cells = cells.filter(COLUMNS_READ)
    cells = cells.assign(**{name: cells[name].str.strip() for name in cells.columns if name not in FREE_TEXT})
    column = "jobid" if "jobid" in cells else "jobidraw"
    number = cells[column].str.removesuffix(".0")
    has_owner = cells.filter(["partition", "user"]).ne("").any(axis="columns")
    is_job = has_owner & number.str.isdecimal()
    is_step = ~has_owner & (number == number.where(is_job).ffill())
    cells[column] = cells[column].mask(is_job, number).mask(is_step, number + ".0")
    return cells


def respelled(sheet: Sheet, faults: Faults) -> pd.DataFrame:
    """The sheet's cells, with a spreadsheet's times rewritten as sacct's. It notes what had to be assumed."""
    cells, times = sheet.cells, sheet.cells.filter(TIME_FIELDS)
    first = [time for time in times.head(ROWS_TO_JUDGE_BY).to_numpy().flat if time not in UNSET]
    if sum(bool(_SACCTS_TIME.fullmatch(time)) for time in first) >= 0.9 * len(first):
        return cells
    sheet.cells = times.mask(times.isin(UNSET), "")
    for column in times.columns:
        cells[column] = to_instants(parse_times(sheet, column)).fillna(0).round().astype(int).astype("str")
    faults |= {line: f"its {column} {fix}" for (line, column), fix in sheet.faults.items()}
    return cells


def matches(cells: Any, pattern: str) -> NDArray[np.bool_]:
    """Which cells match in full. For some patterns, pandas would try them one at a time in Python."""
    found = pc.match_substring_regex(cells, f"^(?:{pattern})$")
    return np.asarray(found, bool)


class _Delimited:
    """Splits delimited text. sacct escapes neither its delimiter nor line breaks, but spreadsheets do.

    The plain lines, which have a job's id and as many fields as the header, are split by column. The others
    are mended one at a time, together with their neighbours, to which they may belong.
    """

    def __init__(self, path: Path, header: str, faults: Faults) -> None:
        self._path, self._faults = path, faults
        self._delimiter = delimiter = _delimiter_of(header)
        self._headings = [heading.strip(' "') for heading in header.split(delimiter)]
        self._columns = tuple(map(letters_of, self._headings))
        self._places = _places_in(self._columns)
        self._is_padded = f"{delimiter} " in header or f" {delimiter}" in header
        self._is_csv = len(delimiter) == 1 and (delimiter in ",;\t" or '"' in header)
        self._plain: list[Any] = []
        self.steps = self._short_lines = 0

    def cells(self, pieces: Iterable[str], first_line: int) -> pd.DataFrame:
        mended = _tables_of(self._mended(self._odd_lines(pieces, first_line)), self._places)
        cells = _frame_of([*mended, *self._plain])
        self._plain.clear()
        for name in cells.columns.intersection(list(FREE_TEXT)):
            text = cells[name].str.strip() if self._is_padded else cells[name]
            if not self._is_csv and (is_quoted := text.str.startswith('"')).any():
                text = text.mask(is_quoted, text[is_quoted].map(self._as_typed))
            cells[name] = text
        return cells

    def _odd_lines(self, pieces: Iterable[str], first_line: int) -> Iterator[tuple[int, str]]:
        """The lines to mend, with their numbers. The rest are split and kept as their pieces go by."""
        for piece in filter(None, pieces):
            content = b"\n%b%b" % (piece.encode(), b"" if piece.endswith("\n") else b"\n")
            breaks = _places_of(ord("\n"), content)
            for place in self._keep_plain(content, breaks, first_line).tolist():
                yield first_line + place, content[breaks[place] + 1 : breaks[place + 1]].decode()
            first_line += len(breaks) - 1

    def _keep_plain(self, content: bytes, breaks: Places, first_line: int) -> Places:
        """Split the plain lines, each between two `breaks`, and return the places of the others from 0."""
        delimiter, is_plain = self._delimiter.encode(), np.zeros(len(breaks) + 1, bool)
        mark = _STAND_IN if delimiter[1:] else delimiter
        marked = content.replace(delimiter, mark.ljust(len(delimiter))) if delimiter[1:] else content
        is_mark = np.frombuffer(marked, np.uint8) == ord(mark)
        is_mark[breaks] = True
        marks = np.flatnonzero(is_mark)
        firsts = np.searchsorted(marks, breaks)
        self._check_short_lines(np.diff(firsts) < len(self._columns), first_line)

        def columns(places: Places, lines: Places) -> list[Any]:
            before = firsts[lines, None] + places
            starts = marks[before] + np.where(places, len(delimiter), 1)
            cells = _spans_of(content, starts, marks[before + 1])
            cells = pc.utf8_ltrim(cells, " ") if self._is_csv else cells
            return [cells.slice(column * len(lines), len(lines)) for column in range(len(places))]

        places = np.array(list(self._places.values()))
        lines = np.flatnonzero((np.diff(firsts) == len(self._columns)) & (np.diff(breaks) <= LONGEST_CELL))
        [ids] = columns(places[:1], lines)
        is_plain[1 + lines] = matches(ids, f" *{JOB_ID.pattern} *")
        for special in b'"' * self._is_csv + _STAND_IN * (mark != delimiter):
            is_plain[np.searchsorted(breaks, _places_of(special, content))] = False
        is_kept = is_plain[:-2] & is_plain[1:-1] & is_plain[2:]
        # Steps may be most of a file, and are only counted.
        is_step = is_kept[lines] & matches(ids, _SURELY_A_STEP)
        self.steps += int(is_step.sum())
        jobs = lines[is_kept[lines] & ~is_step]
        self._plain.append(pa.table([*columns(places, jobs), first_line + jobs], [*self._places, "line"]))
        return np.flatnonzero(~is_kept)

    def _check_short_lines(self, is_short: NDArray[np.bool_], first_line: int) -> None:
        """Users' text breaks some rows over several lines. But millions would take minutes to mend."""
        self._short_lines += int(is_short.sum())
        last_line = first_line + len(is_short) - 1
        if self._short_lines > max(MOST_SHORT_LINES, 0.99 * last_line):
            fault = f"up to line {last_line}, nearly all its lines are too short to be rows"
            raise InputError(f"{self._path}: {fault}. Export it again.")

    def _mended(self, lines: Iterable[tuple[int, str]]) -> Lines:
        delimiter, columns, width = self._delimiter, self._columns, len(self._columns)
        if self._is_csv:
            split = sacct_mending.unquoted(lines, delimiter)
        else:
            split = ((number, line.split(delimiter)) for number, line in lines)
        if self._is_padded:
            split = ((line, [cell.strip() for cell in cells]) for line, cells in split)
        if delimiter == ",":
            split = (
                (line, sacct_mending.with_lists(cells) if len(cells) > width else cells)
                for line, cells in split
            )
        whole = sacct_mending.joined((pair for pair in split if pair[1] != self._headings), width)
        for line, cells in sacct_mending.with_last_lines(whole, columns):
            # A stray comma could as well belong to a list of nodes or partitions.
            may_refit = len(cells) > width and delimiter != ","
            fitted = sacct_mending.refitted(cells, columns, delimiter) if may_refit else cells
            if len(fitted) == width:
                yield line, fitted
            else:
                fix = "export it again with a --delimiter that no job's text holds"
                self._faults[line] = f"has {len(cells)} fields, not {width}; {fix}"
                check_faults(self._path, self._faults)

    def _as_typed(self, cell: str) -> str:
        """Quotes are the user's own, unless a writer of CSV would have needed just those."""
        inside = cell[1:-1]
        is_escaped = cell.endswith('"') and '"' not in inside.replace('""', "")
        is_needed = any(char in inside for char in ('"', self._delimiter, "\n"))
        return inside.replace('""', '"') if is_escaped and is_needed else cell


def _aligned_cells(path: Path, header: str, lines: Iterator[tuple[int, str]], faults: Faults) -> pd.DataFrame:
    """Split sacct's default output, whose header has a dashed rule below it.

    Its columns have fixed widths, and `+` ends what was cut to fit.
    """
    header, rule = header.rstrip(), next(lines)[1].rstrip()
    spans = [dashes.span() for dashes in re.finditer("-+", rule)]
    columns = [letters_of(header[start:end]) for start, end in spans]
    columns = ["timelimitraw" if name == "timelimitr" else name for name in columns]
    if not are_sacct_columns(columns):
        raise InputError(f"{path}: its header does not line up with the dashes. Export it with --parsable2.")

    def rows() -> Lines:
        for number, line in lines:
            if (line := line.rstrip()) not in ("", header, rule):
                try:
                    yield number, _uncut(_cells(line, spans), columns)
                except ValueError as error:
                    faults[number] = str(error)
                    check_faults(path, faults)

    return _frame_of(_tables_of(rows(), _places_in(columns)))


def _places_in(columns: Sequence[str]) -> dict[str, int]:
    """Where each column that is read stands. The id comes first."""
    places = {name: place for place, name in enumerate(columns)}
    return {name: places[name] for name in COLUMNS_READ if name in places}


def _places_of(byte: int, content: bytes) -> Places:
    return np.flatnonzero(np.frombuffer(content, np.uint8) == byte)


def _spans_of(content: bytes, starts: Places, ends: Places) -> Any:
    """One Arrow array of a table's cells, column after column. A row of `starts` and `ends` is a line."""
    order = np.argsort(starts[:1].ravel()) if len(starts) else np.arange(starts.shape[1])
    # In the text's order, and with the gaps between them, the cells are such an array already.
    offsets = np.append(np.stack([starts[:, order], ends[:, order]], axis=2), len(content))
    both = pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(content))
    return both.take(2 * (np.argsort(order)[:, None] + len(order) * np.arange(len(starts))).ravel())


def _tables_of(rows: Lines, places: Mapping[str, int]) -> Iterator[Any]:
    """The rows in Arrow tables, which take far less memory. Their last column has the `line`."""
    schema = pa.schema([*((name, pa.large_string()) for name in places), ("line", pa.int64())])
    # Enough of an oversized cell is kept to refuse its row.
    kept = ([*(cells[place][: LONGEST_CELL + 1] for place in places.values()), line] for line, cells in rows)
    yield schema.empty_table()
    while batch := list(islice(kept, ROWS_AT_ONCE)):
        yield pa.table(list(zip(*batch, strict=True)), schema=schema)


def _frame_of(tables: Iterable[Any]) -> pd.DataFrame:
    table = pa.concat_tables(tables).sort_by("line")
    cells = {name: pd.array(table[name], "str") for name in table.column_names[:-1]}
    return pd.DataFrame(cells, table["line"].to_numpy(), copy=False)


def _delimiter_of(header: str) -> str:
    between = re.search(r"(?<=[A-Za-z]) *([^\w ]+)", header.replace('"', ""))
    return between[1] if between else "|"


def _with_line_feeds(text: str) -> str:
    """Windows ends a line with a carriage return too, or by mistake with two. Old Macs end it with one."""
    return text.replace("\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _first_lines(text: str) -> list[str]:
    lines = _with_line_feeds(text[: MOST_TITLE_LINES * LONGEST_HEADER]).split("\n")
    return [line[:LONGEST_HEADER] for line in [*lines, ""][: MOST_TITLE_LINES + 2]]


def _cells(line: str, spans: Sequence[tuple[int, int]]) -> list[str]:
    """sacct pads by bytes, and a byte that was not UTF-8 is one character by now."""
    raw = line.replace("\ufffd", "?").encode(errors="replace")
    if any(raw[end : end + 1].strip() for _, end in spans):
        raise ValueError("does not line up with the header; export it with --parsable2")
    return [raw[start:end].decode(errors="replace").strip() for start, end in spans]


def _uncut(cells: list[str], columns: Sequence[str]) -> list[str]:
    for place, (column, cell) in enumerate(zip(columns, cells, strict=True)):
        if not cell.endswith("+") or ("jobid" in columns and "." in cells[columns.index("jobid")]):
            continue
        if column in _UNKNOWN_IF_CUT:
            cells[place] = ""
        elif column in GPU_FIELDS and _PAST_THE_GPUS.search(cell):
            cells[place] = cell.rpartition(",")[0]
        elif column in ("jobid", *GPU_FIELDS):
            raise ValueError(f"{cell!r} {CUT_SHORT}")
    return cells
