"""How many GPUs each job of a table had, from its GPUs or its nodes, checked against its other columns.

`gpus` goes before `nodes`. But if `gpus_per_node` or a total such as `gpu_hours` shows that it counts only
one node's GPUs, it is multiplied by `nodes`, unless `--column gpus=THEIRS` names it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import pandas as pd

from gpuplan.config.cluster import NodeGroup
from gpuplan.ingest.export import Correction
from gpuplan.ingest.jobs import MOST_GPUS
from gpuplan.ingest.readers.job_columns import gpu_time_column, mapped_name
from gpuplan.ingest.readers.job_runs import differ
from gpuplan.ingest.sheets import values
from gpuplan.ingest.sheets.sheet import Sheet
from gpuplan.model.errors import InputError

Numbers: TypeAlias = "pd.Series[float]"

# As PBS has them: `2:ppn=8:gpus=4` and `2:ncpus=8:ngpus=4`.
CHUNKS = r"(?P<nodes>[0-9]+)(?:(?::[^+]*)?:n?gpus=(?P<each>[0-9]+)(?::[^+]*)?|:[^+]*)"


def read_sizes(sheet: Sheet, seconds: Numbers, groups: Sequence[NodeGroup]) -> dict[str, Numbers]:
    """The columns `gpus` and `gpus_per_node`. `seconds` are the run times."""
    nodes, each = _nodes(sheet)
    if "gpus" not in sheet.cells:
        gpus = nodes * each
        if (unsized := gpus.isna() & nodes.notna()).any():
            gpus = gpus.fillna(nodes * _node_sizes(sheet, unsized, groups))
        sheet.reject("nodes", gpus.isna(), "needs a value")
        return {"gpus": gpus.fillna(1), "gpus_per_node": each}  # A bad row has no GPUs to blame.
    gpus, by_time = values.numbers(sheet, "gpus"), _gpu_seconds(sheet) / seconds.where(seconds > 0)
    if _counts_one_node(sheet, gpus, nodes, (nodes * each).fillna(by_time.round())):
        gpus, each = gpus * nodes.fillna(1), gpus
    gpus = gpus.fillna(nodes * each)
    _note_disagreement(sheet, gpus > nodes * each, f"{sheet.heading('nodes')!r} times the GPUs on each node")
    if values.unit_in(total := sheet.heading(gpu_time_column(sheet) or "")):
        wrong = differ(by_time / gpus.where(gpus > 0) * seconds, seconds)
        _note_disagreement(sheet, wrong, f"{total!r} divided by the run time")
    if mapped_name(sheet, "nodes"):
        each = each.fillna((gpus / nodes).where((nodes > 1) & (gpus % nodes == 0)))
    return {"gpus": gpus, "gpus_per_node": each}


def _nodes(sheet: Sheet) -> tuple[Numbers, Numbers]:
    """Each job's nodes, and its GPUs on each."""
    each, text = values.numbers(sheet, "gpus_per_node"), sheet.text("nodes")
    if (given := sheet.options.columns.get("gpus_per_node", "")).isdecimal():
        each = each.fillna(float(given))
        sheet.note(f"Each node of a job has {given} of its GPUs.")
    chunks = values.regex_groups(text, CHUNKS).apply(values.amount).astype("float64").reindex(text.index)
    if "gpus" in sheet.cells or not chunks["each"].any():  # Otherwise a chunk that names none has none.
        chunks["each"] = chunks["each"].where(chunks["each"] > 0)
    text = text.mask(chunks["nodes"].notna(), "")
    # Beside GPUs, nodes are only a check, which must not cost the user a row.
    is_spare = "gpus" in sheet.cells and not mapped_name(sheet, "nodes")
    own = replace(sheet, faults={}) if is_spare else sheet
    nodes = values.numbers(own, "nodes", text).fillna(chunks["nodes"])
    is_whole = nodes.between(0, MOST_GPUS) & (nodes % 1 == 0)
    own.reject("nodes", nodes.notna() & ~is_whole, f"must be a whole number from 0 to {MOST_GPUS:,}")
    return nodes.where(is_whole), each.fillna(chunks["each"])


def _node_sizes(sheet: Sheet, unsized: "pd.Series[bool]", groups: Sequence[NodeGroup]) -> Numbers:
    """The GPUs of a configured node in each job's pool, or in the cluster."""
    pools, known = sheet.text("pool")[unsized], {group.pool for group in groups}
    sizes = {}
    for pool in pools.where(pools.isin(known), "").unique():
        found = sorted({group.gpus for group in groups if pool in ("", group.pool)})
        if len(found) != 1:
            cause = f"has nodes of {' and '.join(map(str, found))} GPUs" if found else "has no nodes"
            raise InputError(
                f"{sheet.path}: {sheet.heading('nodes')!r} gives sizes in nodes, and the configuration "
                f"{cause}{pool and f' in the pool {pool}'}. Say how many GPUs a job has on each node, like "
                f"--column gpus_per_node={max(found, default=8)}, or name a column that does, with "
                "--column gpus_per_node=THEIRS or --column gpus=THEIRS."
            )
        sizes[pool] = found[0]
    each = " or ".join(map(str, sorted(set(sizes.values()))))
    fix = "If they did not, give --column gpus_per_node=N"
    sheet.note(f"Jobs are taken to hold whole nodes of {each} GPUs, as the configuration has them. {fix}.")
    return pools.where(pools.isin(known), "").map(sizes).astype("float64").reindex(unsized.index)


def _counts_one_node(sheet: Sheet, gpus: Numbers, nodes: Numbers, whole: Numbers) -> bool:
    """Whether the column of GPUs has those on each node. `whole` is the size that other columns give."""
    wide, heading = (nodes > 1) & (gpus > 0), sheet.heading("gpus")
    if not wide.any() or mapped_name(sheet, "gpus"):
        return False
    if (whole == gpus * nodes)[wide & whole.notna()].mean() > 0.8:
        what = f"{heading!r} disagrees with the other columns: it counts the GPUs on each node"
        sheet.note(Correction(f"{what}. A job's size is that times {sheet.heading('nodes')!r}."))
        return True
    if whole[wide].isna().all() and (gpus[wide] <= gpus[nodes == 1].max()).all():
        what = f"{heading!r} never exceeds one node's GPUs, even for a job of several nodes, but is used"
        fix = f"If it counts those on each node, give --column 'gpus_per_node={heading}'"
        sheet.note(Correction(f"{what}. {fix}."))
    return False


def _note_disagreement(sheet: Sheet, wrong: "pd.Series[bool]", other: str) -> None:
    if wrong.any():
        heading = sheet.heading("gpus")
        sheet.note(Correction(f"{heading!r} disagrees with {other} {sheet.in_rows(wrong)}, and is used."))


def _gpu_seconds(sheet: Sheet) -> Numbers:
    """Each job's total of GPU time, if it has one. With no unit in its heading, it is in seconds."""
    column = gpu_time_column(sheet) or "gpu_time"
    unit = values.unit_in(column) or values.unit_in(sheet.heading(column)) or "seconds"
    return values.numbers(replace(sheet, faults={}), column) * values.SECONDS_IN[unit]
