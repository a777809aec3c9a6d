"""A file's bytes and its text, within limits on its size."""

import gzip
import io
import json
import unicodedata
import zlib
from pathlib import Path

from gpuplan.model.errors import InputError

# Each limit is far above real use, and is checked early.
MOST_BYTES = 4 * 2**30
MOST_ROWS = 20_000_000
MOST_COLUMNS = 1_000
MOST_CELLS = 200_000_000
LONGEST_CELL = 131_072  # The csv module's own limit.
DEEPEST_JSON = 100
# Real tables pack 5 to 50 times. Small ones may pack as well as they like.
MOST_PACKING, ALWAYS_UNPACKED = 400, 64 * 2**20

CHUNK = 2**22
OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel file. Save it as xlsx with no password, or as CSV",
    b"%PDF-": "a PDF. Export the table as CSV",
    b"\xfd7zXZ": "packed with xz. Unpack it, or use gzip",
    b"\x28\xb5\x2f\xfd": "packed with zstd. Unpack it, or use gzip",
    b"BZh91AY": "packed with bzip2. Unpack it, or use gzip",
}


def content_of(path: Path) -> bytes:
    """Read a file or a pipe, and unpack it if it is gzipped."""
    try:
        check_bytes(path, path.stat().st_size)
        with path.open("rb") as file:
            content = _read(path, file)
        if content.startswith(b"\x1f\x8b"):
            packed = io.BytesIO(content)
            content = _read(path, gzip.GzipFile(fileobj=packed), packed)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path}: is a damaged gzip file. Copy or export it again.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    for magic, fault in OTHER_FORMATS.items():
        if content.startswith(magic):
            raise InputError(f"{path}: is {fault}.")
    return content


def decode(path: Path, content: bytes) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252, in which Excel saves plain CSV.

    Nothing is guessed from the frequency of letters, which misreads the few accents of a small table.
    """
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        # Reading damaged Unicode as Windows-1252 would garble every name.
        if encoding != "utf-8" or not content[: error.start].isascii():
            line = content.count(b"\n", 0, error.start) + 1
            raise InputError(
                f"{path}, line {line}: is damaged, or mixes encodings. Save it as CSV UTF-8."
            ) from None
        text = content.decode("cp1252", errors="replace")
    return normalized(path, text)


def normalized(path: Path, text: str) -> str:
    """Refuse binary data, and join each accent to its letter: macOS stores the two apart."""
    if "\0" in text:
        raise InputError(f"{path}: is not a text file. Save the table as CSV, JSON, Parquet or xlsx.")
    return unicodedata.normalize("NFC", text)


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


def _read(path: Path, source: io.BufferedIOBase, packed: io.BytesIO | None = None) -> bytes:
    content = io.BytesIO()
    while chunk := source.read(CHUNK):
        content.write(chunk)
        check_bytes(path, content.tell(), None if packed is None else packed.tell())
    return content.getvalue()
