"""Samples that a table holds twice."""

import pandas as pd

from gpuplan.history.sheet import Sheet


def without_repeats(sheet: Sheet, samples: pd.DataFrame, key: list[str], fix: str) -> pd.DataFrame:
    """The good rows. Those that agree in everything are one fact; those that share only `key` are a fault."""
    samples = sheet.good(samples)
    samples = sheet.leave_out(samples, samples.duplicated(), "repeats")
    rivals = samples[samples.duplicated(key, keep=False)]
    firsts = rivals.index.to_series().groupby([rivals[column] for column in key]).transform("first")
    for line, first in zip(firsts.index, firsts, strict=True):
        if line != first:
            sheet.faults[line, "time"] = f"is also on {sheet.place} {first}, with other values; {fix}"
    return sheet.good(samples)
