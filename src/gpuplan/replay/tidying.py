"""Making a real job history fit to replay, and saying what that took."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from gpuplan.clusters.simulated import SimulatedCluster
from gpuplan.domain.errors import InputError
from gpuplan.domain.units import iso
from gpuplan.history.jobs import submissions, to_instants
from gpuplan.replay.case import Case
from gpuplan.replay.seating import room_for

MOST_NAMED = 3
SHAPE = ["gpus", "gpus_per_node", "pool"]


def tidy(case: Case) -> Case:
    jobs = _one_id_for_each_job(case.jobs)
    pools = [pool.name for pool in case.settings.cluster_pools()]
    unknown_pool = jobs["pool"].notna() & ~jobs["pool"].isin(pools)
    named = replace(case, jobs=jobs)
    placed = replace(case, jobs=jobs.assign(pool=jobs["pool"].mask(unknown_pool)))
    misfits = never_fitting(placed, placed.runs)
    left_out = placed.judged[placed.judged["id"].isin(misfits["id"])]
    borrowers = _fitting_in_lent_gpus(placed, left_out)
    if len(left_out) and len(left_out) == len(placed.judged):
        raise _nothing_fits(case, left_out, borrowers)
    return replace(
        case,
        jobs=placed.jobs[~jobs["id"].isin(misfits["id"])],
        notes=(*case.notes, *_notes(named, pools, left_out)),
        left_to_lending=_share_of_work(placed, borrowers),
    )


def never_fitting(case: Case, jobs: pd.DataFrame) -> pd.DataFrame:
    """Those with no room on the idle cluster, beside the services' peaks. One would block FIFO for ever."""
    idle = SimulatedCluster(case.settings).observe(case.start)
    shapes = jobs.drop_duplicates(SHAPE)
    misfit = [room_for(job, idle) is None for job in submissions(shapes)]
    return jobs.merge(shapes.loc[misfit, SHAPE], on=SHAPE)


def counted(jobs: int) -> str:
    return f"{jobs:,} job{'' if jobs == 1 else 's'}"


def _fitting_in_lent_gpus(case: Case, misfits: pd.DataFrame) -> pd.DataFrame:
    shrunk = tuple(s.model_copy(update={"max_gpus": s.min_gpus}) for s in case.settings.services)
    lending = replace(case, settings=case.settings.model_copy(update={"services": shrunk}))
    return misfits[~misfits["id"].isin(never_fitting(lending, misfits)["id"])]


def _share_of_work(case: Case, jobs: pd.DataFrame) -> float:
    part, whole = (float((rows["gpus"] * rows["run_seconds"]).sum()) for rows in (jobs, case.judged))
    return part / whole if whole else 0.0


def _nothing_fits(case: Case, misfits: pd.DataFrame, borrowers: pd.DataFrame) -> InputError:
    cause = (
        f"beside the services' peaks. Only lending could run {len(borrowers):,} of them, so FIFO gives "
        "nothing to compare with. Add nodes or lower a service's max_gpus in the configuration."
        if len(borrowers)
        else "even on the idle cluster. Check the configuration's nodes and the services' min_gpus."
    )
    return InputError(
        f"no job submitted from {iso(case.start)} to {iso(case.end)} "
        f"({counted(len(misfits))} of {_some(misfits['gpus'])} GPUs) has room {cause}"
    )


def _one_id_for_each_job(jobs: pd.DataFrame) -> pd.DataFrame:
    """Managers reuse ids, and may date a requeued attempt afresh. A new job's attempts start over."""
    jobs = jobs.sort_values(["submitted", "attempt"], kind="stable", ignore_index=True)
    starts_over = jobs["attempt"] <= jobs.groupby("id")["attempt"].shift()
    use = starts_over.groupby(jobs["id"]).cumsum() + 1
    ids = jobs["id"].where(use == 1, jobs["id"] + "#" + use.astype(str))
    return jobs.assign(id=ids, submitted=jobs["submitted"].groupby(ids).transform("min"))


def _notes(case: Case, pools: list[str], misfits: pd.DataFrame) -> Iterator[str]:
    rows = case.jobs[to_instants(case.jobs["submitted"]).between(case.start, case.end, "left")]
    last = rows.drop_duplicates("id", keep="last")
    if len(misfits):
        yield (
            f"Left out: {counted(len(misfits))} of {_some(misfits['gpus'])} GPUs, with a size or shape "
            "that has no room even on the idle cluster, with any service at its peak. "
            f"That is {_share_of_work(case, misfits):.1%} of the GPU-hours submitted."
        )
    if never_ran := len(last) - len(case.arrivals):
        yield f"Left out: {counted(never_ran)} that never started, and so had no run time."
    if len(strays := last["pool"][last["pool"].notna() & ~last["pool"].isin(pools)]):
        yield f"Run in any pool: {counted(len(strays))} whose pool is not configured ({_some(strays)})."
    if running := int((last["outcome"] == "running").sum()):
        yield f"Cut short: {counted(running)} still running when the history was exported."
    if requeued := int((case.arrivals["attempt"] > 0).sum()):
        yield f"Replayed as the last attempt only: {counted(requeued)} that had been requeued."


def _some(values: "pd.Series[Any]") -> str:
    distinct = [str(value) for value in values.drop_duplicates().sort_values()]
    return ", ".join([*distinct[:MOST_NAMED], *(["..."] if len(distinct) > MOST_NAMED else [])])
