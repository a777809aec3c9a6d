"""Finding the rows that a file has twice, where rows that are alike may also be separate events."""

import math
from typing import Any

import pandas as pd

FEWEST_DOUBLED = 10


def pasted_twice(
    cells: pd.DataFrame, times: "pd.Series[Any]", may_be_sorted: bool = False
) -> "pd.Series[bool]":
    """The rows that repeat an earlier stretch of the file, as when overlapping exports are joined.

    A sweep's jobs are alike too, but they come at one time. A stretch has three times or more.
    If the file `may_be_sorted` since it was joined, it is also enough that every row comes twice.
    """
    if not cells.duplicated().any():
        return pd.Series(False, cells.index)
    rows = pd.util.hash_pandas_object(cells, index=False)
    burst = times.ne(times.shift()).cumsum()  # It numbers each run of rows that share a time.
    bursts = rows.groupby(burst).sum().rank(method="dense")
    stretches = pd.DataFrame({n: bursts.shift(-n) for n in range(3)})
    is_varied = 4 * bursts.nunique() >= len(bursts)  # Or else stretches recur by chance.
    begins_again = stretches.duplicated() & (stretches[0] != stretches[2]) & is_varied
    repeated = burst.map(begins_again.rolling(3, min_periods=1).max()) == 1
    counts = rows.value_counts()
    if may_be_sorted and not repeated.any() and len(counts) >= FEWEST_DOUBLED and math.gcd(*counts) == 2:
        return rows.groupby(rows).cumcount() % 2 == 1
    return repeated
