"""The one way in for a user's file. Its format is recognised by its content, never by its name.

A table may be CSV, TSV, JSON Lines, JSON (an array of objects, or pandas' `to_json`), Parquet or xlsx,
gzipped or not. Text may be in UTF-8, UTF-16, UTF-32 or Windows-1252, with commas, semicolons, tabs or bars
between the cells. The header may stand below a title, within the first 50 lines. Rows may come in any order.
Empty rows, repeated headers, totals and comments are left out. Of a workbook, the sheet whose header fits
best is read.
"""

from itertools import chain, islice
from pathlib import Path

import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.ingest.export import Export, ReadOptions
from gpuplan.ingest.sheets.content import chunks_of, pieces_of
from gpuplan.ingest.sheets.frames import frame_sheet
from gpuplan.ingest.sheets.text_formats import is_json, json_in
from gpuplan.integrations.slurm import sacct_export as slurm
from gpuplan.model.errors import InputError


def read_file(path: Path, settings: Settings, options: ReadOptions) -> Export:
    """Read any supported file as a table of jobs, of demand or of utilization."""
    try:
        return _file_export(path, settings, options)
    except MemoryError:
        pass  # Its traceback holds all that was read, so it has to go before the message is made.
    raise InputError(f"{path}: does not fit in this process's memory. Split it into several files.")


def read_frame(name: Path, frame: pd.DataFrame, settings: Settings) -> Export:
    """Read a DataFrame as a file with the same cells would be read."""
    from gpuplan.integrations import recognition

    return recognition.sheet_export(frame_sheet(name, frame), settings, ReadOptions())


def _file_export(path: Path, settings: Settings, options: ReadOptions) -> Export:
    chunks = chunks_of(path)
    chunks = chain([first := next(chunks)], chunks)
    is_binary = first.startswith((b"PAR1", b"PK\x03\x04"))
    pieces = iter(()) if is_binary else pieces_of(path, chunks)
    head = "".join(islice(pieces, 2))
    if not is_json(head) and slurm.is_sacct_text(head):
        return slurm.text_export(path, head, settings, options, pieces)

    from gpuplan.integrations import (
        recognition,  # Its libraries are slow to load, and sacct's text needs none.
    )

    if is_binary:
        return recognition.binary_export(path, b"".join(chunks), settings, options)
    if is_json(head):
        return recognition.document_export(path, json_in(path, "".join([head, *pieces])), settings, options)
    return recognition.delimited_export(path, "".join([head, *pieces]), settings, options)
