"""An export of sacct, read a line at a time. With all of sacct's fields, a million rows are a gigabyte."""

import unicodedata
from pathlib import Path

from gpuplan.config.settings import Settings
from gpuplan.history.export import Export, Hints
from gpuplan.history.slurm.export import lines_export
from gpuplan.history.slurm.header import header_of
from gpuplan.history.tables.documents import OPENING
from gpuplan.history.tables.limits import MOST_BYTES

LEAST_BYTES = 64 * 2**20
HEAD_CHARACTERS = 2**20


def streamed_export(path: Path, settings: Settings, hints: Hints) -> Export | None:
    """None unless it is a large file of sacct's text in UTF-8. The rest are read, or refused, whole."""
    try:
        if not LEAST_BYTES <= path.stat().st_size <= MOST_BYTES:
            return None
        with path.open(encoding="utf-8-sig") as file:
            head = file.read(HEAD_CHARACTERS)
            if OPENING.match(head) or (header := header_of(head)) is None:
                return None
            file.seek(0)
            return lines_export(path, header, map(_text, file), settings, hints)
    except (OSError, UnicodeError):
        return None


def _text(line: str) -> str:
    if "\0" in line:
        raise UnicodeError("not text")
    return unicodedata.normalize("NFC", line)
