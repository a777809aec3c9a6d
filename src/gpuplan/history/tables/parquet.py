"""A sheet from a Parquet file."""

from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from gpuplan.domain.errors import InputError
from gpuplan.history.sheet import Sheet
from gpuplan.history.tables.cells import cell_text
from gpuplan.history.tables.grid import with_cells
from gpuplan.history.tables.limits import check_bytes, check_shape

# A long text that is stored once may stand in every row, so a batch's size is unknown until it is read.
ROWS_AT_ONCE = 4096


def read_parquet(path: Path, content: bytes) -> Sheet:
    try:
        table = _as_text(path, pq.ParquetFile(pa.BufferReader(content)), len(content))
        cells = table.rename_columns([str(n) for n in range(table.num_columns)]).to_pandas().astype("str")
    except InputError:  # A limit, though it is a ValueError too.
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError, KeyError):
        raise InputError(f"{path}: is a damaged Parquet file. Copy or export it again.") from None
    cells.index += 1
    return with_cells(Sheet(path, pd.DataFrame(), format="Parquet", place="row"), cells, table.column_names)


def _as_text(path: Path, file: Any, packed: int) -> Any:
    metadata = file.metadata
    check_shape(path, metadata.num_rows, metadata.num_columns)
    check_bytes(
        path, sum(metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups)), packed
    )
    names = file.schema_arrow.names
    batches, size = [], 0
    for batch in file.iter_batches(ROWS_AT_ONCE):
        batch.validate(full=True)
        batches.append(pa.record_batch([_text(column) for column in batch.columns], batch.schema.names))
        size += batches[-1].nbytes
        check_bytes(path, size)
    return pa.Table.from_batches(batches, pa.schema([(name, pa.large_string()) for name in names]))


def _text(column: Any) -> Any:
    kind = column.type
    if pa.types.is_timestamp(kind):
        column = column.cast(pa.timestamp("us", "UTC" if kind.tz else None), safe=False)
    elif pa.types.is_float32(kind):  # By way of text, 0.1 stays 0.1.
        return _text(column.cast(pa.string()).cast(pa.float64()))
    elif not pa.types.is_integer(kind):
        return pa.array(map(cell_text, column.to_pylist()), pa.large_string())
    return column.cast(pa.large_string())
