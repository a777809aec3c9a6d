"""Reading and writing many rows as the driver sees them, in frames whose documents are JSON text.

SQLAlchemy's own handling of each row would take several times as long as the database does.
"""

import math
from collections.abc import Iterator
from itertools import repeat
from typing import Any

import pandas as pd
import pyarrow as pa
import sqlalchemy as sa

from gpuplan.storage.postgres import strict_json
from gpuplan.storage.schema import DOCUMENT_VERSION, Document

ROWS_AT_ONCE = 20_000


def write_rows(connection: sa.Connection, insert: sa.Insert, rows: pd.DataFrame) -> int:
    """Run the statement for each row, and return how many rows it wrote."""
    written = 0
    for batch in slices(rows):
        known = batch.dropna(axis="columns", how="all")
        columns = {str(name): _cells(connection, values) for name, values in known.items()}
        statement = insert.compile(connection, column_keys=list(columns))
        constants = statement.params
        names = statement.positiontup or list(constants)
        cells = zip(*(columns.get(name) or repeat(constants[name]) for name in names), strict=False)
        parameters = [row if statement.positional else dict(zip(names, row, strict=True)) for row in cells]
        written += connection.exec_driver_sql(str(statement), parameters).rowcount
    return written


def _cells(connection: sa.Connection, values: "pd.Series[Any]") -> list[Any]:
    """SQLite's driver is slow to bind None and booleans. It stores NaN as NULL, and booleans as integers."""
    missing: Any = None
    if connection.dialect.name == "sqlite":
        missing, values = math.nan, values.astype("Int8") if values.dtype.kind == "b" else values
    cells: list[Any] = values.to_numpy(object, na_value=missing).tolist()
    return cells


def read_rows(
    connection: sa.Connection, table: sa.Table, where: sa.ColumnElement[bool]
) -> Iterator[pd.DataFrame]:
    """The rows in batches, which `write_rows` can put back."""
    query = sa.select(*map(plain, table.c)).where(where)
    for batch in connection.execute(query).partitions(ROWS_AT_ONCE):
        yield pa.table(
            [pa.array(cells) for cells in zip(*batch, strict=True)], names=table.c.keys()
        ).to_pandas()


def read_frame(connection: sa.Connection, query: sa.Executable) -> pd.DataFrame:
    """All of a query's rows, with their documents decoded. pandas is slow to take rows that are no tuples."""
    result = connection.execute(query)
    return pd.DataFrame(list(map(tuple, result.all())), columns=list(result.keys()))


def slices(table: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Cut a table into batches, since rows take many times the memory once they are Python's objects."""
    return (table.iloc[first : first + ROWS_AT_ONCE] for first in range(0, len(table), ROWS_AT_ONCE))


def plain(value: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    """The value, with a document as its text."""
    return sa.cast(value, sa.Text) if isinstance(value.type, Document) else value


def documents(table: pd.DataFrame) -> "pd.Series[str]":
    """Each row's known values as the text of a `Document`. A row with none has none."""
    members = pd.Series("", table.index, dtype="str")
    for name, values in table.items():
        members += (f", {strict_json(name)}: " + _as_json(values)).fillna("")
    text = f'{{"version": {DOCUMENT_VERSION}, "data": {{' + members.str.removeprefix(", ") + "}}"
    return text.mask(members == "")


def _as_json(values: "pd.Series[Any]") -> "pd.Series[str]":
    if values.dtype == object:  # Its 1, 1.0 and True are equal, and are written differently.
        return values.map(strict_json, na_action="ignore").astype("str")
    codes, distinct = values.factorize()
    texts = pd.array([*map(strict_json, distinct.tolist())], dtype="str")
    return pd.Series(texts.take(codes, allow_fill=True), values.index)
