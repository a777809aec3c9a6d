"""Waste that jobs cause: failures, slow starts and idle notebooks. Also, what could run on spot."""

from dataclasses import replace

import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.model.units import HOUR, MINUTE
from gpuplan.model.wording import counted
from gpuplan.reports.usage.attempts import is_checkpointable
from gpuplan.reports.usage.sections import ReportTable, Unit
from gpuplan.reports.usage.sections.waste_measures import (
    AMOUNTS,
    IMPORT_JOBS,
    IMPORT_SAMPLES,
    UnknownWaste,
    WasteResult,
    WorkloadSamples,
    is_notebook,
    measured,
    money,
    totals,
)

REMEDIES = {
    "failed": "Try each job briefly on one GPU before its full run, and have long jobs save checkpoints.",
    "timeout": "Ask for longer time limits (`gpuplan estimate` gives a range), and save checkpoints.",
}

SHORTEST_MINUTES = 5

TIMEOUT_MINUTES = (30, 60, 120, 240, 480)
# The longest timeout that keeps this share of the shortest one's saving is the one to advise.
ENOUGH_SAVED = 0.8
NOTEBOOK_UNITS: dict[str, Unit] = {"idle_hours": "hours", "timeout_minutes": "count"}

LONG_HOURS = 4


def failed_jobs(attempts: pd.DataFrame) -> WasteResult:
    """The whole of each run that failed or ran into its time limit, even if it saved checkpoints."""
    if attempts.empty:
        return UnknownWaste(IMPORT_JOBS)
    lost = attempts.loc[attempts["outcome"].isin(list(REMEDIES)), ["team", "outcome", "gpu_hours", "cost"]]
    rows = totals(lost.assign(runs=1), ["team", "outcome"], ["runs", "gpu_hours", "cost"])
    note = "The whole of each run counts, though one that saved checkpoints lost less."
    worst = max(REMEDIES, key=lambda outcome: rows["gpu_hours"][rows["outcome"] == outcome].sum())
    return measured(
        ReportTable("waste-failures", "Failed jobs", rows, {"runs": "count"}, note),
        f"Of {counted(len(attempts), 'job run')}, {len(lost):,} failed or hit the time limit.",
        REMEDIES[worst],
    )


def idle_startup(sampled: WorkloadSamples) -> WasteResult:
    """Idle time of over 5 minutes before a job's first work. It needs samples from the job's start."""
    owners = sampled.owners
    readings = sampled.readings_of(owners["seen_from_start"] & ~owners["notebook"])
    if readings.empty:
        return UnknownWaste(f"No job has samples from its start. {IMPORT_SAMPLES}")
    # A job that never worked has no start-up to shorten, and is left to triage.
    first_work = readings["time"].mask(readings["idle"]).groupby(readings["owner"]).transform("min")
    before = readings[readings["time"] < first_work]
    hours = before["gpus"] * before["seconds"] / HOUR
    before = before.assign(
        idle_minutes=before["seconds"] / MINUTE, gpu_hours=hours, cost=hours * before["price"]
    )
    gaps = totals(before, ["owner"], ["idle_minutes", "gpu_hours", "cost"])
    rows = sampled.describe(gaps[gaps["idle_minutes"] > SHORTEST_MINUTES], "job")
    note = f"Jobs whose GPUs all stood idle for over {SHORTEST_MINUTES} minutes before the first work."
    return measured(
        ReportTable("waste-startup", "Start-up gaps", rows, {"idle_minutes": "number"}, note),
        f"{counted(len(rows), 'job')} held idle GPUs before work began, "
        f"typically for {rows['idle_minutes'].median():.0f} minutes.",
        "Pull images, and fetch data and weights, before the job is given its GPUs.",
    )


def idle_notebooks(sampled: WorkloadSamples) -> WasteResult:
    """The part of each notebook's idle spells that a shutdown timeout would have saved. It needs samples.

    A notebook has `notebook`, `jupyter`, `interactive`, `vscode`, `code-server` or `rstudio` in its name or
    queue. It is idle while all of its GPUs are under 2% busy, so work on CPUs alone looks idle. Of the
    timeouts from 30 minutes to 8 hours, the longest that keeps 80% of the shortest one's saving is advised.
    """
    spells = _idle_spells(sampled)
    if spells is None:
        return UnknownWaste(
            f"No notebook has samples. {IMPORT_SAMPLES} A notebook is known by a word such as `notebook`, "
            "`jupyter` or `interactive` in its name or queue."
        )
    saved = {minutes: _saved(spells, minutes)["gpu_hours"].sum() for minutes in TIMEOUT_MINUTES}
    timeout = max(minutes for minutes in saved if saved[minutes] >= ENOUGH_SAVED * max(saved.values()))
    rows = totals(_saved(spells, timeout), ["owner"], ["idle_hours", "gpu_hours", "cost"])
    rows = sampled.describe(rows, "notebook").assign(timeout_minutes=timeout)
    note = "GPU-hours and cost are what the timeout would have saved: the part of each idle spell beyond it."
    return measured(
        ReportTable("waste-notebooks", "Idle notebooks", rows, NOTEBOOK_UNITS, note),
        f"{counted(len(rows), 'notebook')} held idle GPUs for over {timeout} minutes at a time.",
        f"Shut a notebook down once its GPUs have been idle for {timeout} minutes.",
    )


def timeouts(sampled: WorkloadSamples) -> ReportTable | None:
    spells = _idle_spells(sampled)
    if spells is None or _saved(spells, TIMEOUT_MINUTES[0]).empty:
        return None
    saved = {minutes: _saved(spells, minutes) for minutes in TIMEOUT_MINUTES}
    rows = pd.DataFrame(
        [(m, len(s), s["resumed"].sum(), s["gpu_hours"].sum(), money(s)) for m, s in saved.items()],
        columns=["timeout_minutes", "shutdowns", "used_again_later", "gpu_hours", "cost"],
    ).astype({"cost": float})
    units: dict[str, Unit] = dict.fromkeys(rows.columns[:3], "count")
    note = "Where a notebook was used again later, its owner would have had to restart it."
    return ReportTable(
        "waste-timeouts", "What each notebook timeout would have saved", rows, units | AMOUNTS, note
    )


def spot_candidates(attempts: pd.DataFrame, settings: Settings) -> WasteResult:
    """Runs of 4 hours or more that could use spot capacity, which can be taken away, if they saved
    checkpoints.
    """
    if attempts.empty:
        return UnknownWaste(IMPORT_JOBS)
    long = attempts[attempts["run_seconds"] >= LONG_HOURS * HOUR]
    checkpoints = is_checkpointable(settings, long)
    on_spot = long["pool"].isin([pool.name for pool in settings.pools if pool.spot])
    eligible = long[~checkpoints & ~on_spot & long["deadline"].isna() & ~is_notebook(long)]
    rows = totals(eligible.assign(runs=1), ["team"], ["runs", "gpu_hours", "cost"])
    note = (
        f"Runs of {LONG_HOURS} hours or more that are not marked `checkpointable`, have no deadline and are "
        "not notebooks. The cost is what they spent: the saving depends on your provider's discount."
    )
    found = measured(
        ReportTable("waste-spot", "Long jobs that could run on spot capacity", rows, {"runs": "count"}, note),
        f"{counted(len(eligible), 'long job run')} could have used spot (interruptible) GPUs, with "
        "checkpoints. The figure is what they spent, not a saving.",
        "Have them save checkpoints and mark them `checkpointable`, then compare your provider's spot price.",
    )
    return replace(found, finding=found.finding and replace(found.finding, is_waste=False))


def _idle_spells(sampled: WorkloadSamples) -> pd.DataFrame | None:
    readings = sampled.readings_of(sampled.owners["notebook"])
    if readings.empty:
        return None
    spell = (~readings["idle"] | ~readings["follows"]).cumsum()
    last_work = readings["time"].mask(readings["idle"]).groupby(readings["owner"]).transform("max")
    idle = readings.assign(idle_hours=readings["seconds"] / HOUR, resumed=readings["time"] < last_work)
    first = dict.fromkeys(["owner", "gpus", "price", "resumed"], "first")
    return idle[idle["idle"]].groupby(spell).agg(first | {"idle_hours": "sum"})


def _saved(spells: pd.DataFrame, minutes: int) -> pd.DataFrame:
    gpu_hours = (spells["idle_hours"] - minutes * MINUTE / HOUR) * spells["gpus"]
    return spells.assign(gpu_hours=gpu_hours, cost=gpu_hours * spells["price"])[gpu_hours > 1e-9]
