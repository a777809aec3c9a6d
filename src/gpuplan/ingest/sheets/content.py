"""How much a file may hold. Each limit is far above real use, and is checked early.

A file's bytes and its text.
"""

import gzip
import io
import json
import unicodedata
import zlib
from pathlib import Path

from gpuplan.model.errors import InputError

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


def content_of(path: Path) -> bytes:
    """Unpacked, if it is gzipped. A pipe will do."""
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
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeError as error:
        text = _windows_text(path, content, getattr(error, "start", 0))
    if "\0" in text:
        raise InputError(f"{path}: is not a text file. Save the table as CSV, JSON, Parquet or xlsx.")
    # macOS stores an accent apart from its letter, which would make one name into two.
    return unicodedata.normalize("NFC", text)


def _read(path: Path, source: io.BufferedIOBase, packed: io.BytesIO | None = None) -> bytes:
    content = io.BytesIO()
    while chunk := source.read(CHUNK):
        content.write(chunk)
        check_bytes(path, content.tell(), None if packed is None else packed.tell())
    return content.getvalue()


def _windows_text(path: Path, content: bytes, fault: int) -> str:
    """What Excel saves as plain CSV. Damaged UTF-8 is not mistaken for it, which would garble every name."""
    if json.detect_encoding(content) == "utf-8" and content[:fault].isascii():
        return content.decode("cp1252", errors="replace")
    line = content.count(b"\n", 0, fault) + 1
    raise InputError(f"{path}, line {line}: is damaged, or mixes encodings. Save it as CSV UTF-8.")
