"""Triage, as a section of the report."""

from collections.abc import Iterator

import pandas as pd

from gpuplan.domain.units import MINUTE
from gpuplan.reporting.usage.parts import Evidence, Finding, Section, Table, Unit
from gpuplan.reporting.usage.prices import price_of
from gpuplan.reporting.usage.samples import by_job
from gpuplan.reporting.usage.triage.patterns import UNKNOWN, VERDICTS, diagnose
from gpuplan.reporting.usage.triage.recurring import FAMILY, LATEST_RUNS, families, worsened
from gpuplan.reporting.usage.triage.signs import RUN, signs_of
from gpuplan.reporting.usage.waste.owners import is_notebook

TITLE = "Triage"
UNITS: dict[str, Unit] = {"busy": "share", "idle_gpu_hours": "hours", "cost": "money"}
# A job that is over sooner is mostly its own start.
SHORTEST = 10 * MINUTE


def section(evidence: Evidence) -> Section:
    samples = by_job(evidence).dropna(subset="busy")
    during = samples[(samples["instant"] > evidence.start) & (samples["instant"] <= evidence.end)]
    if during.empty:
        return Section(TITLE, notes=["No job has utilization samples. `gpuplan import` takes them."])
    jobs = evidence.jobs[evidence.jobs["id"].isin(samples["job"].unique())]
    signs = _with_jobs(signs_of(during), jobs)
    poor = _poorly_used(evidence, signs)
    means = samples[samples["instant"] <= evidence.end].groupby("job")[["busy", "step_seconds"]].mean()
    worse = _worsened(worsened(jobs, means.reset_index()))
    note = (
        f"{len(poor):,} of the {len(signs):,} attempts that were judged used their GPUs poorly. A cause is "
        "likely, not proven. Their idle hours may also be counted under waste."
    )
    table = Table("triage", "Poorly used jobs", poor, UNITS)
    findings = [*_causes(poor), *_regressions(evidence, worse.rows, signs)]
    return Section(TITLE, [t for t in (table, worse) if len(t.rows)], findings, [note])


def _with_jobs(signs: pd.DataFrame, jobs: pd.DataFrame) -> pd.DataFrame:
    """Notebooks are left to the waste section. `on_fewer` is how busy a family is at its smallest size."""
    jobs = jobs.drop_duplicates(["id", "attempt"], keep="last")
    about = jobs[["attempt", "team", "gpus", "pool"]].assign(
        job=jobs["id"], family=families(jobs).groupby(FAMILY).ngroup(), notebook=is_notebook(jobs)
    )
    signs = signs.merge(about, on=RUN, how="left")
    is_brief = signs["started"].notna() & (signs["last"] - signs["started"] < SHORTEST)
    signs = signs[signs["notebook"].ne(True) & ~is_brief]
    fewest = signs.groupby("family")["gpus"].transform("min")
    on_fewest = signs["working"].where(signs["gpus"] == fewest).groupby(signs["family"]).transform("median")
    return signs.assign(on_fewer=on_fewest.where(signs["gpus"] > fewest))


def _poorly_used(evidence: Evidence, signs: pd.DataFrame) -> pd.DataFrame:
    poor = diagnose(signs)
    verdicts = [VERDICTS[position] for position in poor["verdict"]]
    idle = poor["gpu_hours"] * (1 - poor["busy"])
    rows = poor[["job", "team", "busy"]].assign(
        idle_gpu_hours=idle,
        cost=idle * price_of(evidence.settings, poor["pool"], poor["first"]),
        pattern=[verdict.name for verdict in verdicts],
        evidence=[v.evidence.format_map(s) for v, s in zip(verdicts, poor.to_dict("records"), strict=True)],
        likely_cause=[verdict.cause for verdict in verdicts],
        try_first=[verdict.remedy for verdict in verdicts],
    )
    return rows.sort_values("idle_gpu_hours", ascending=False, kind="stable", ignore_index=True)


def _causes(poor: pd.DataFrame) -> Iterator[Finding]:
    for verdict in VERDICTS:
        rows = poor[poor["pattern"] == verdict.name]
        if verdict is not UNKNOWN and len(rows):
            count = rows["job"].nunique()
            what = (
                f"{verdict.name}, in {count:,} job{'s' * (count > 1)}. Likely cause: {verdict.cause.lower()}."
            )
            yield Finding(what, verdict.remedy, rows["idle_gpu_hours"].sum(), _money(rows["cost"]), "triage")


def _worsened(rows: pd.DataFrame) -> Table:
    units: dict[str, Unit] = {"gpus": "count", "busy_before": "share", "busy_now": "share"}
    units |= {"step_seconds_before": "number", "step_seconds_now": "number"}
    note = f"The median of the last {LATEST_RUNS} completed runs, against that of the earlier ones."
    return Table("triage-worsened", "Recurring jobs that have worsened", rows, units, note)


def _regressions(evidence: Evidence, worse: pd.DataFrame, signs: pd.DataFrame) -> Iterator[Finding]:
    """The amount is what the latest run would have saved at its earlier pace."""
    for row in worse.to_dict("records"):
        paces = pd.Series([row["busy_now"], row["step_seconds_before"]], dtype="float64")
        paces /= [row["busy_before"], row["step_seconds_now"]]
        latest = signs[signs["job"] == row["latest_job"]]
        lost = latest["gpu_hours"] * (1 - paces.min())
        yield Finding(
            f"The recurring job {row['name']} now runs at {paces.min():.0%} of its earlier pace.",
            "Compare its code, data and image with those of an earlier run.",
            lost.sum(),
            _money(lost * price_of(evidence.settings, latest["pool"], latest["first"])),
            "triage-worsened",
        )


def _money(costs: "pd.Series[float]") -> float | None:
    return float(costs.sum()) if costs.notna().any() else None
