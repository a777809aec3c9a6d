"""Taking a column's text apart. pandas' own `extract` does it a cell at a time, in Python."""

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc


def parts_of(text: "pd.Series[str]", pattern: str) -> pd.DataFrame:
    """The named groups, for the cells that match in full. A group that matched nothing is empty."""
    found = pc.extract_regex(pa.array(text, pa.large_string()), f"^(?:{pattern})$")
    groups = pa.table(found.flatten(), names=[group.name for group in found.type])
    parts: pd.DataFrame = groups.to_pandas().set_axis(text.index)
    return parts.dropna()


def amount(digits: "pd.Series[str]") -> "pd.Series[float]":
    """An empty part is 0."""
    plain = digits.str.replace(",", ".").mask(digits == "", "0")
    return pd.Series(pa.array(plain, pa.large_string()).cast(pa.float64()).to_numpy(), index=digits.index)
