"""CSV as people save it: any common separator, perhaps under a title."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from gpuplan.domain.errors import InputError
from gpuplan.history.sheet import Sheet
from gpuplan.history.tables.grid import MOST_TITLE_ROWS, Row, breadth, names_known, sheet_of
from gpuplan.history.tables.limits import LONGEST_CELL, MOST_COLUMNS, check_shape

SEPARATORS = ",;\t|"
LINE = re.compile(r"(?=[\s\S])[^\r\n]*(?:\r{0,2}\n|\r|\Z)")


def lines_in(text: str) -> Iterator[str]:
    """One at a time, since a list of them would double the memory."""
    return (match[0] for match in LINE.finditer(text))


def read_delimited(path: Path, text: str, known: Collection[str]) -> Sheet:
    """The header is the early line that has the most of the `known` headings."""
    check_shape(path, text.count("\n") - 1, 0)
    title_lines, separator = _find_header(path, text, known)
    sheet = sheet_of(path, _rows(path, text, title_lines, separator))
    sheet.format = "TSV" if separator == "\t" else "CSV"
    sheet.dot_may_group_thousands = separator == ";"
    return sheet


def _find_header(path: Path, text: str, known: Collection[str]) -> tuple[int, str]:
    filled = ((number, line) for number, line in enumerate(lines_in(text)) if line.strip())
    candidates = {
        (number, separator): line[:LONGEST_CELL].split(separator, MOST_COLUMNS)
        for number, line in islice(filled, MOST_TITLE_ROWS)
        for separator in SEPARATORS
    }
    if not candidates:
        raise InputError(f"{path}: is empty. Export the table again, with its header.")
    best = max(candidates, key=lambda candidate: names_known(candidates[candidate], known))
    if names_known(candidates[best], known) > 1:
        return best
    return max(candidates, key=lambda candidate: breadth(candidates[candidate]))


def _rows(path: Path, text: str, skipped: int, separator: str) -> Iterator[Row]:
    """Each row, with the line on which it starts."""
    lines = (line.rstrip("\r\n") + "\n" for line in islice(lines_in(text), skipped, None))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for row in reader:
            yield line, row
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        too_long = "field limit" in str(error)
        fault = (
            f"has a cell of over {LONGEST_CELL:,} characters" if too_long else f"is not valid CSV ({error})"
        )
        raise InputError(f"{path}, line {line}: {fault}. Check its quotes.") from None
