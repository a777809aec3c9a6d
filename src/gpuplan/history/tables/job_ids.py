"""Ids for a table that has none. They are stored, so the recipe can never change."""

from hashlib import blake2b

import pandas as pd

from gpuplan.history.jobs import to_instants
from gpuplan.history.sheet import Sheet


def derived_ids(sheet: Sheet, jobs: pd.DataFrame) -> "pd.Series[str]":
    """The same job gets the same id in every export. Rows that look alike are numbered, as a sweep's jobs."""
    facts = [to_instants(jobs["submitted"]), jobs["gpus"], jobs["team"], sheet.text("user")[jobs.index]]
    # Where a table can show a job that has not ended, its run time will differ in the next export.
    if not {"outcome", "ended"} & set(sheet.cells):
        facts.append(jobs["run_seconds"])
    rows = zip(*(fact.tolist() for fact in facts), strict=True)
    digests = [blake2b("\n".join(map(str, row)).encode(), digest_size=8).hexdigest() for row in rows]
    ids = pd.Series(digests, index=jobs.index, dtype="str")
    # Numbered as they started and ended, so that neither time nor the order of rows swaps two of them.
    stage = jobs["outcome"].map({"running": 1, "waiting": 2}).fillna(3 * jobs["run_seconds"].isna())
    order = jobs.assign(stage=stage).sort_values(["started", "stage", "run_seconds"], kind="stable").index
    twin = ids[order].groupby(ids[order]).cumcount()[ids.index]
    sheet.note("It has no ids, so each job is named after its time, size and owner.")
    if alike := int(sheet.cells.loc[jobs.index].duplicated().sum()):
        sheet.note(f"Rows that repeat another ({alike:,}) are kept as jobs of their own, submitted together.")
    return ids.mask(twin > 0, ids + "-" + twin.astype("str"))
