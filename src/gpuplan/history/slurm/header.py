"""Telling sacct's output from other tables, and from that of Slurm's other commands."""

import re
from collections.abc import Collection, Iterator
from itertools import islice, pairwise
from typing import NamedTuple

from gpuplan.history.slurm.aligned import RULE
from gpuplan.history.slurm.records import GPU_COLUMNS
from gpuplan.history.slurm.rows import column_name, delimiter_of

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


class Header(NamedTuple):
    line: int
    columns: tuple[str, ...]
    is_aligned: bool


def lines_of(text: str) -> Iterator[str]:
    """One at a time, since an export may have millions."""
    return (line[0].rstrip("\r\n") for line in re.finditer(r"[^\r\n]*(?:\r*\n|\r|\Z)", text))


def header_of(text: str) -> Header | None:
    """Lines above it are a title, or the command itself."""
    for number, (line, below) in enumerate(pairwise(_first_lines(text)), start=1):
        if "sacct " in line:
            continue
        is_aligned = bool(RULE.fullmatch(below))
        headings = line.split() if is_aligned else line.split(delimiter_of(line))
        if are_sacct_columns(columns := tuple(filter(None, map(column_name, headings)))):
            return Header(number, columns, is_aligned)
    return None


def are_sacct_columns(columns: Collection[str]) -> bool:
    """A table that counts GPUs in a column of its own is a plain one, whatever its other names."""
    if not {"jobid", "jobidraw"}.intersection(columns):
        return False
    return any(name in columns for name in GPU_COLUMNS) or (len(columns) > 2 and {*columns} <= _USUAL_COLUMNS)


def other_command(text: str) -> str | None:
    lines = _first_lines(text)[:3]
    return next((name for name, mark in _OTHER_COMMANDS.items() if any(map(mark.search, lines))), None)


def _first_lines(text: str) -> list[str]:
    return [line[:LONGEST_HEADER] for line in islice(lines_of(text), MOST_TITLE_LINES + 2)]
