"""A user's DataFrame as a sheet, so that it is read and checked as a file is."""

from pathlib import Path
from typing import Any

import pandas as pd

from gpuplan.ingest.sheets.content import check_shape
from gpuplan.ingest.sheets.sheet import Sheet, cell_text, with_cells


def frame_sheet(name: Path, frame: pd.DataFrame) -> Sheet:
    """Messages give `name` where they would give a file's. Rows are numbered from 0, as `iloc` has them."""
    check_shape(name, *frame.shape)
    levels = (frame.index.get_level_values(level) for level in range(frame.index.nlevels))
    columns: list[tuple[Any, pd.Series[Any]]] = [
        (level.name or "", level.to_series())
        for level in levels
        if (level.name or isinstance(level, pd.DatetimeIndex)) and level.name not in frame.columns
    ]
    columns += frame.items()
    cells = pd.DataFrame({place: _texts(values) for place, (_, values) in enumerate(columns)}, dtype="str")
    sheet = Sheet(name, pd.DataFrame(), format="a DataFrame", place="row")
    return with_cells(sheet, cells, [str(heading) for heading, _ in columns])


def _texts(values: "pd.Series[Any]") -> list[str]:
    if str(values.dtype).lower() == "float32":  # By way of text, 0.1 stays 0.1.
        values = values.astype("str").astype("float64")
    return [
        "" if is_missing else cell_text(list(value) if isinstance(value, tuple) else value)
        for value, is_missing in zip(values.tolist(), values.isna().tolist(), strict=True)
    ]
