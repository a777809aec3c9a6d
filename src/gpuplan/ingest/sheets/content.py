"""A file's bytes and its text, within limits on its size."""

import codecs
import gzip
import io
import json
import re
import unicodedata
import zlib
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from gpuplan.model.errors import InputError

# Each limit is far above real use, and is checked early.
MOST_BYTES = 4 * 2**30
"""Bytes in a file, unpacked."""
MOST_ROWS = 20_000_000
"""Rows."""
MOST_BAD_ROWS = 1_000_000
"""Bad rows."""
MOST_COLUMNS = 1_000
"""Columns."""
MOST_CELLS = 200_000_000
"""Cells."""
LONGEST_CELL = 131_072  # The csv module's own limit.
"""Characters in a cell."""
LONGEST_LINE = 16_000_000
"""Characters in a line of text, a worksheet's row or a value in JSON."""
LONGEST_JSON_LINE = 256_000_000
"""Characters in a line of JSON, which may be the whole document."""
MOST_JSON_VALUES = 50_000_000  # Parsed, each takes some 50 bytes.
"""Values in JSON."""
DEEPEST_JSON = 100
"""Levels of nesting in JSON."""
MOST_PACKING = 400  # Real tables pack 5 to 50 times.
"""Times its own size to which a gzip, xlsx or Parquet file may unpack."""
ALWAYS_UNPACKED = 64 * 2**20
"""Bytes to which it may unpack in any case."""

JSON_OPENING = re.compile(r'\s*(\{\s*["}]|\[\s*[\[\]{])')
CHUNK = 2**21
OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel file. Save it as xlsx with no password, or as CSV",
    b"%PDF-": "a PDF. Export the table as CSV",
    b"\xfd7zXZ": "packed with xz. Unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "packed with zstd. Unpack it, or use gzip",
    b"BZh91AY": "packed with bzip2. Unpack it, or use gzip",
}


def chunks_of(path: Path) -> Iterator[bytes]:
    """Read a file or a pipe a few megabytes at a time, and unpack it if it is gzipped."""
    try:
        check_bytes(path, path.stat().st_size)
        with path.open("rb") as file:
            chunks = _read(path, file)
            if (first := next(chunks, b"")).startswith(b"\x1f\x8b"):
                packed = io.BytesIO(b"".join([first, *chunks]))
                chunks = _read(path, gzip.GzipFile(fileobj=packed), packed)
                first = next(chunks, b"")
            for magic, fault in OTHER_FORMATS.items():
                if first.startswith(magic):
                    raise InputError(f"{path}: is {fault}.")
            yield from chain([first], chunks)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path}: is a damaged gzip file. Copy or export it again.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None


def pieces_of(path: Path, chunks: Iterator[bytes]) -> Iterator[str]:
    """The text, in pieces that each end with a line, or in JSON with a value.

    It is refused as soon as it is past a limit. Accents are joined to their letters, as macOS has them apart.
    """
    rest, is_json, length, values = "", None, 0, 0
    for text, line in _decoded(path, chunks):
        if "\0" in text:
            raise InputError(f"{path}: is not a text file. Save the table as CSV, JSON, Parquet or xlsx.")
        is_json = bool(JSON_OPENING.match(text)) if is_json is None else is_json
        text, added = rest + text, len(text)
        # A last carriage return may be half of a line's end.
        end = text.rfind("\n") + 1 or text.rfind("\r", 0, -2) + 1
        length = len(text) - end if end else length + added
        if is_json:
            end = max(end, text.rfind(",") + 1)
            values += sum(text.count(mark, 0, end) for mark in ",[{")
        piece, rest = text[:end], text[end:]
        if is_json:
            _check_json(f"{path}, line {line}", length, len(rest), values)
        elif length > LONGEST_LINE:
            fix = "Check the file, and put each row on a line of its own"
            raise InputError(f"{path}, line {line}: is over {LONGEST_LINE:,} characters long. {fix}.")
        else:
            check_shape(path, line - 2, 0)
        if piece:
            yield unicodedata.normalize("NFC", piece)
    yield unicodedata.normalize("NFC", rest)


def _decoded(path: Path, chunks: Iterator[bytes]) -> Iterator[tuple[str, int]]:
    """The text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252, and the line that each part has reached.

    Nothing is guessed from the frequency of letters, which misreads the few accents of a small table.
    """
    encoding = json.detect_encoding(first := next(chunks))
    decoder: codecs.IncrementalDecoder = codecs.getincrementaldecoder(encoding)()
    is_ascii, line = encoding == "utf-8", 1
    for chunk in chain([first], chunks, [b""]):
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            # Reading damaged Unicode as Windows-1252 would garble every name.
            if not (is_ascii and error.object[: error.start].isascii()):
                line += error.object.count(b"\n", 0, error.start)
                raise InputError(
                    f"{path}, line {line}: is damaged, or mixes encodings. Save it as CSV UTF-8."
                ) from None
            decoder = codecs.getincrementaldecoder("cp1252")(errors="replace")
            text = decoder.decode(error.object)
        # numpy counts several times as fast as a string does.
        line += int(np.count_nonzero(np.frombuffer(text.encode(), np.uint8) == ord("\n"))) or text.count("\r")
        is_ascii = is_ascii and text.isascii()
        yield text, line


def _check_json(place: str, line_length: int, value_length: int, values: int) -> None:
    if value_length > LONGEST_LINE:
        raise InputError(f"{place}: has a value of over {LONGEST_LINE:,} characters. Shorten it.")
    if line_length > LONGEST_JSON_LINE:
        raise InputError(f"{place}: is over {LONGEST_JSON_LINE:,} characters long. Export it in parts.")
    if values > MOST_JSON_VALUES:
        raise InputError(f"{place}: the JSON has over {MOST_JSON_VALUES:,} values. Export it in parts.")


def check_bytes(path: Path, size: int, packed: int | None = None) -> None:
    if size > MOST_BYTES:
        raise InputError(f"{path}: holds over {MOST_BYTES >> 30} GB. Split it into several files.")
    if packed is not None and size > max(ALWAYS_UNPACKED, MOST_PACKING * packed):
        raise InputError(
            f"{path}: unpacks to over {MOST_PACKING} times its size. If it is a table, give it unpacked."
        )


def check_shape(path: Path, rows: int, columns: int) -> None:
    if rows > MOST_ROWS:
        raise InputError(f"{path}: has over {MOST_ROWS:,} rows. Split it into several files.")
    if columns > MOST_COLUMNS:
        raise InputError(f"{path}: has over {MOST_COLUMNS:,} columns. Export fewer.")
    if rows * columns > MOST_CELLS:
        raise InputError(f"{path}: has over {MOST_CELLS:,} cells. Export fewer columns, or split it.")


def check_faults(path: Path, faults: Collection[Any]) -> None:
    if len(faults) > MOST_BAD_ROWS:
        raise InputError(f"{path}: has over {MOST_BAD_ROWS:,} bad rows. Check that it is a table.")


def _read(path: Path, source: io.BufferedIOBase, packed: io.BytesIO | None = None) -> Iterator[bytes]:
    size = 0
    for chunk in iter(partial(source.read, CHUNK), b""):
        check_bytes(path, size := size + len(chunk), None if packed is None else packed.tell())
        yield chunk
