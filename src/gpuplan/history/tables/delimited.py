"""CSV as people save it: any common separator and encoding, gzipped or not, perhaps under a title."""

import codecs
import csv
import gzip
import io
import unicodedata
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

import pandas as pd

from gpuplan.domain.errors import InputError
from gpuplan.history.sheet import Sheet, column_name

SEPARATORS = ",;\t|"
MOST_TITLE_LINES = 50
MOST_BYTES = 2**30
OTHER_FORMATS = {
    b"PK\x03\x04": "a spreadsheet or zip",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"PAR1": "a Parquet",
}
MARKED_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_delimited(path: Path, text: str, known_columns: Collection[str]) -> Sheet:
    """The header is the early line that names the most of `known_columns`."""
    lines = io.StringIO(text, newline=None).readlines()
    title_lines, separator = _find_header(path, lines, known_columns)
    records = _records(path, lines, title_lines, separator)
    header = [column_name(heading) for heading in next(records, (0, list[str]()))[1]]
    if not any(header):
        raise InputError(f"{path}: has no header. Put the columns' names on the first line.")
    width = max(position for position, name in enumerate(header) if name) + 1
    rows, faults = {}, {}
    for line, row in records:
        if len(row) < width or any(cell.strip() for cell in row[width:]):
            fix = "fill the row, and quote any value that holds the separator"
            faults[line, ""] = f"the header has {width} columns and this row has {len(row)}; {fix}"
        else:
            rows[line] = row[:width]
    cells = _named(path, pd.DataFrame(list(rows.values()), list(rows), range(width), dtype="str"), header)
    return Sheet(path, cells, dot_may_group_thousands=separator == ";", faults=faults)


def content_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            zipped = file.peek(2).startswith(b"\x1f\x8b")
            content = (gzip.GzipFile(fileobj=file) if zipped else file).read(MOST_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path}: is a damaged gzip file. Copy or export it again.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if len(content) > MOST_BYTES:
        raise InputError(f"{path}: holds over {MOST_BYTES >> 20} MB of text. Split it into several files.")
    for magic, kind in OTHER_FORMATS.items():
        if content.startswith(magic):
            raise InputError(f"{path}: is {kind} file. Save the table as CSV.")
    return content


def decode(path: Path, content: bytes) -> str:
    try:
        text = content.decode(_encoding(content))
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(f"{path}, line {line}: is not UTF-8 or UTF-16 text. Save it as CSV UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path}: is not a text file. Save the table as CSV UTF-8.")
    # macOS stores an accent apart from its letter, which would make one name into two.
    return unicodedata.normalize("NFC", text)


def _encoding(content: bytes) -> str:
    for mark, encoding in MARKED_ENCODINGS.items():
        if content.startswith(mark):
            return encoding
    if b"\0" in content[:2]:
        return "utf-16-le" if content[0] else "utf-16-be"
    return "utf-8-sig"


def _find_header(path: Path, lines: list[str], known_columns: Collection[str]) -> tuple[int, str]:
    def names_known(number: int, separator: str) -> int:
        headings = lines[number].replace('"', "").split(separator)
        return len({column_name(heading) for heading in headings}.intersection(known_columns))

    filled = islice((number for number, line in enumerate(lines) if line.strip()), MOST_TITLE_LINES)
    candidates = [(number, separator) for number in filled for separator in SEPARATORS]
    if not candidates:
        raise InputError(f"{path}: is empty. Export the table again, with its header.")
    best = max(candidates, key=lambda candidate: names_known(*candidate))
    if names_known(*best):
        return best
    first = candidates[0][0]
    return first, max(SEPARATORS, key=lines[first].count)


def _records(path: Path, lines: list[str], skipped: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The header, then each row that holds something, with the line on which it starts."""
    reader = csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True, strict=True)
    line, header = skipped + 1, None
    try:
        for row in reader:
            if row != header and "".join(row).strip():  # Exports joined end to end repeat the header.
                header = header or row
                yield line, row
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: is not valid CSV ({error}). Check its quotes.") from None


def _named(path: Path, cells: pd.DataFrame, header: list[str]) -> pd.DataFrame:
    for name, count in Counter(filter(None, header)).items():
        if count > 1:
            raise InputError(f"{path}: the header names '{name}' {count} times. Rename or remove one.")
    trimmed = {name: cells[position].str.strip() for position, name in enumerate(header) if name}
    # A first column with no name is a row number, as pandas and R write it.
    for position in range(1, cells.shape[1]):
        if not header[position] and cells[position].str.strip().ne("").any():
            raise InputError(f"{path}: column {position + 1} has values but no name. Name it in the header.")
    return pd.DataFrame(trimmed, index=cells.index)
