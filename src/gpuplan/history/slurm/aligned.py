"""sacct's default output: columns of fixed width under a dashed rule, where `+` ends what was cut to fit."""

import re
from collections.abc import Iterable, Iterator, Sequence

from gpuplan.history.slurm.records import GPU_COLUMNS
from gpuplan.history.slurm.rows import Fault, Row, column_name

RULE = re.compile(r" *-+(?: +-+)+\s*")
CUT_SHORT = "is cut short; export it with --parsable2"

# sacct lists GPUs before these, so a list that reaches one has named all its GPUs.
_PAST_THE_GPUS = re.compile(r"(?:^|,)(?:gres/gpu=\d+,|mem=|node=)")
_UNKNOWN_IF_CUT = ("nodelist", "timelimit", "elapsed", "comment")


def aligned_rows(lines: Iterable[str], first_line: int) -> Iterator[Row | Fault]:
    """The first two lines are the header and its rule."""
    lines = (line.rstrip() for line in lines)
    header, rule = next(lines), next(lines)
    spans = [dashes.span() for dashes in re.finditer("-+", rule)]
    columns = [column_name(header[start:end]) for start, end in spans]
    columns = ["timelimitraw" if name == "timelimitr" else name for name in columns]
    for number, line in enumerate(lines, start=first_line + 2):
        if line not in ("", header, rule):
            try:
                yield Row(number, _uncut(dict(zip(columns, _cells(line, spans), strict=True))))
            except ValueError as error:
                yield Fault(number, str(error))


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
