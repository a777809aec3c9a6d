"""The report's triage section: which jobs use their GPUs poorly, and the likely cause.

Each attempt's utilization samples are reduced to a few statistics, and the first pattern that fits counts. A
pattern needs 15 samples of each GPU. Notebooks, and jobs of under 10 minutes, are not judged. Pulses that are
faster than the sampling show a longer period than they have. The thresholds are rules of thumb, which are
tested only on synthetic traces.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from gpuplan.model.units import HOUR, MINUTE
from gpuplan.reports.usage.attempts import samples_by_job
from gpuplan.reports.usage.gpu_shares import gpu_shares
from gpuplan.reports.usage.inputs import ReportData, cost_of
from gpuplan.reports.usage.sections import Finding, ReportTable, Section, Unit
from gpuplan.reports.usage.sections.waste_measures import is_notebook
from gpuplan.reports.usage.usage_table import UsageTable

TITLE = "Triage"
UNITS: dict[str, Unit] = {"busy": "share", "idle_gpu_hours": "hours", "cost": "money"}
# A job that is over sooner is mostly its own start.
SHORTEST = 10 * MINUTE

LATEST_RUNS, FEWEST_EARLIER_RUNS = 3, 4
LEAST_CHANGE = 0.15
# In median absolute deviations of the earlier runs. That is three standard deviations of a normal spread.
LEAST_DEVIATIONS = 4.5
FAMILY = ["team", "user", "name"]
# Which way is worse.
MEASURES = {"busy": -1, "step_seconds": 1}

ATTEMPT = ["job", "attempt"]
IDLE = 0.05
WAITING = 0.6

POOR = 0.6
FEWEST_SAMPLES = 15
# Samples further apart may be means, in which pulses look steady.
FINE = 2.5 * MINUTE

_LAGGING = "Stragglers or communication"


def section(data: ReportData, usage: UsageTable) -> Section:
    samples = samples_by_job(data).dropna(subset="busy")
    during = samples[(samples["instant"] > data.start) & (samples["instant"] <= data.end)]
    if during.empty:
        return Section(TITLE, notes=["No job has utilization samples. `gpuplan import` takes them."])
    jobs = data.jobs[data.jobs["id"].isin(samples["job"].unique())]
    billed = gpu_shares(data.settings).of_attempts(jobs)
    billed = jobs.assign(pool=billed["pool"], gpu_share=billed["gpu_share"])
    stats = _with_jobs(_sample_statistics(during), billed)
    poor = _poorly_used(data, stats)
    means = samples[samples["instant"] <= data.end].groupby("job")[["busy", "step_seconds"]].mean()
    worse = _worsened_table(worsened(jobs, means.reset_index()))
    note = (
        f"{len(poor):,} of the {len(stats):,} attempts that were judged used their GPUs poorly. A cause is "
        "likely, not proven. Their idle hours may also be counted under waste."
    )
    table = ReportTable("triage", "Poorly used jobs", poor, UNITS)
    findings = [*_causes(poor), *_regressions(data, worse.rows, stats)]
    return Section(TITLE, [t for t in (table, worse) if len(t.rows)], findings, [note])


def worsened(jobs: pd.DataFrame, means: pd.DataFrame) -> pd.DataFrame:
    """The recurring jobs whose latest runs are worse than their own past: a row for each family and size.

    Runs are of one family if they share a team, a user, and a name but for a number at its end. It has
    worsened if the median of its last three completed runs is 15% less busy, or has a 15% longer step time,
    than that of at least four earlier runs. The change must also exceed 4.5 median absolute deviations of
    those.
    """
    # `means` has each `job`'s `busy` and `step_seconds`.
    runs = _families(jobs[jobs["id"].isin(means["job"]) & (jobs["outcome"] == "completed")])
    runs = runs.sort_values("submitted").drop_duplicates("id", keep="last")
    runs = runs.join(means.set_index("job")[list(MEASURES)], on="id")
    key = [*FAMILY, "gpus"]
    is_latest = runs.groupby(key).cumcount(ascending=False) < LATEST_RUNS
    latest, earlier = runs[is_latest], runs[~is_latest]
    found = latest.groupby(key).agg(latest_job=("id", "last")).assign(worse=False)
    for measure, direction in MEASURES.items():
        past, recent = earlier.groupby(key)[measure], latest.groupby(key)[measure]
        deviations = earlier.assign(off=(earlier[measure] - past.transform("median")).abs())
        usual = past.median().where(past.count() >= FEWEST_EARLIER_RUNS).reindex(found.index)
        spread = deviations.groupby(key)["off"].median().reindex(found.index)
        now = recent.median().where(recent.count() == LATEST_RUNS)
        change = direction * (now - usual)
        found["worse"] |= (change > LEAST_CHANGE * usual) & (change > LEAST_DEVIATIONS * spread)
        found[f"{measure}_before"], found[f"{measure}_now"] = usual, now
    return found[found.pop("worse")].reset_index()


def _with_jobs(stats: pd.DataFrame, jobs: pd.DataFrame) -> pd.DataFrame:
    """Add what the job table knows, and drop brief jobs and notebooks, which the waste section covers.

    `on_fewer` is how busy the job's family is at its smallest size.
    """
    jobs = jobs.drop_duplicates(["id", "attempt"], keep="last")
    about = jobs[["attempt", "team", "gpus", "pool", "gpu_share"]].assign(
        job=jobs["id"], family=_families(jobs).groupby(FAMILY).ngroup(), notebook=is_notebook(jobs)
    )
    stats = stats.merge(about, on=ATTEMPT, how="left")
    stats["gpu_hours"] *= stats["gpu_share"].fillna(1)
    is_brief = stats["started"].notna() & (stats["last"] - stats["started"] < SHORTEST)
    stats = stats[stats["notebook"].ne(True) & ~is_brief]
    fewest = stats.groupby("family")["gpus"].transform("min")
    on_fewest = stats["working"].where(stats["gpus"] == fewest).groupby(stats["family"]).transform("median")
    return stats.assign(on_fewer=on_fewest.where(stats["gpus"] > fewest))


def _poorly_used(data: ReportData, stats: pd.DataFrame) -> pd.DataFrame:
    poor = _diagnose(stats)
    verdicts = [VERDICTS[position] for position in poor["verdict"]]
    idle = poor["gpu_hours"] * (1 - poor["busy"])
    rows = poor[["job", "team", "busy"]].assign(
        idle_gpu_hours=idle,
        cost=idle * _mean_price(data, poor),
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


def _worsened_table(rows: pd.DataFrame) -> ReportTable:
    units: dict[str, Unit] = {"gpus": "count", "busy_before": "share", "busy_now": "share"}
    units |= {"step_seconds_before": "number", "step_seconds_now": "number"}
    note = f"The median of the last {LATEST_RUNS} completed runs, against that of the earlier ones."
    return ReportTable("triage-worsened", "Recurring jobs that have worsened", rows, units, note)


def _regressions(data: ReportData, worse: pd.DataFrame, stats: pd.DataFrame) -> Iterator[Finding]:
    """The amount is what the latest run would have saved at its earlier pace."""
    for row in worse.to_dict("records"):
        paces = pd.Series([row["busy_now"], row["step_seconds_before"]], dtype="float64")
        paces /= [row["busy_before"], row["step_seconds_now"]]
        latest = stats[stats["job"] == row["latest_job"]]
        lost = latest["gpu_hours"] * (1 - paces.min())
        yield Finding(
            f"The recurring job {row['name']} now runs at {paces.min():.0%} of its earlier pace.",
            "Compare its code, data and image with those of an earlier run.",
            lost.sum(),
            _money(lost * _mean_price(data, latest)),
            "triage-worsened",
        )


def _mean_price(data: ReportData, stats: pd.DataFrame) -> "pd.Series[float]":
    """Over the time of each attempt's samples, in which the price may have changed."""
    first = stats["first"].clip(upper=stats["last"] - 1)
    return cost_of(data.settings, stats["pool"], first, stats["last"]) * HOUR / (stats["last"] - first)


def _money(costs: "pd.Series[float]") -> float | None:
    return float(costs.sum()) if costs.notna().any() else None


def _families(jobs: pd.DataFrame) -> pd.DataFrame:
    """The named jobs. Runs of one family share a team, a user, and a name but for a number at its end."""
    named = jobs.reindex(columns=["id", "attempt", "submitted", "gpus", "outcome", *FAMILY])
    named = named.dropna(subset="name")
    labels = named[FAMILY].astype("str").fillna("")
    labels["name"] = labels["name"].str.replace(r"[-_. 0-9]+$", "", regex=True)
    return named.assign(**{column: labels[column] for column in FAMILY})


def _sample_statistics(samples: pd.DataFrame) -> pd.DataFrame:
    """The numbers that describe each attempt's samples. All but `busy` leave out its idle start."""
    run = samples.groupby(ATTEMPT).ngroup()
    samples = samples.assign(
        run=run,
        device=samples.assign(run=run).groupby(["run", "node", "gpu", "mig"]).ngroup(),
        busy_seconds=samples["busy"] * samples["seconds"],
        since=samples["instant"] - samples["seconds"],
    )
    stats = samples.groupby("run").agg(
        job=("job", "first"),
        attempt=("attempt", "first"),
        started=("started", "first"),
        first=("since", "min"),
        last=("instant", "max"),
        seconds=("seconds", "sum"),
        interval=("seconds", "median"),
        busy_seconds=("busy_seconds", "sum"),
        busy=("busy", "mean"),
        step_seconds=("step_seconds", "mean"),
    )
    began = samples[samples["busy"] > 2 * IDLE].groupby("run")["since"].min().reindex(stats.index)
    working = samples[samples["instant"] > samples["run"].map(began.fillna(-np.inf))]
    seen_from_start = ~(stats["first"] - stats["started"] > 5 * MINUTE)
    stats = stats.assign(
        busy=(stats["busy_seconds"] / stats["seconds"]).fillna(stats["busy"]),
        gpu_hours=stats["seconds"] / HOUR,
        lead=(began - stats["first"]).where(seen_from_start),
        span=stats["last"] - stats["first"],
    )
    return stats.join(_level_statistics(working)).join(_burst_statistics(working))


def _level_statistics(working: pd.DataFrame) -> pd.DataFrame:
    runs = working.groupby("run")
    gpus = working.groupby(["run", "device"])["busy"].agg(["mean", "std", "size"]).groupby("run")
    measured = working[working["tensor"].notna()].groupby("run")
    return pd.DataFrame(
        {
            "working": runs["busy"].mean(),
            "samples": gpus["size"].median(),
            "deviation": gpus["std"].mean(),
            "most": gpus["mean"].max(),
            "least": gpus["mean"].min(),
            "tensor": measured["tensor"].mean(),
            "cpu": working[working["busy"] < WAITING].groupby("run")["cpu"].mean(),
        }
    )


def _burst_statistics(working: pd.DataFrame) -> pd.DataFrame:
    """The bursts of each attempt's first GPU. A burst begins when it climbs past half of its peak."""
    one = working[working["device"] == working.groupby("run")["device"].transform("min")]
    busy = one.groupby("run")["busy"]
    peak = busy.quantile(0.98)
    on = one["busy"] > one["run"].map(peak) / 2
    bursts = one[on & ~on.groupby(one["run"]).shift(fill_value=True)]
    cycles = bursts.groupby("run")["instant"].diff().groupby(bursts["run"])
    return pd.DataFrame(
        {
            "peak": peak,
            "trough": busy.quantile(0.1),
            "duty": on.groupby(one["run"]).mean(),
            "bursts": cycles.size(),
            "cycle": cycles.mean(),
            "irregularity": cycles.std() / cycles.mean(),
        }
    )


class Pattern(NamedTuple):
    """A known way to use GPUs poorly, with its likely cause and remedy.

    `fits` picks the attempts that show it, and `evidence` is filled in from their statistics.
    """

    name: str
    cause: str
    remedy: str
    evidence: str
    fits: Callable[[pd.DataFrame], "pd.Series[bool]"]


def _poor(stats: pd.DataFrame) -> "pd.Series[bool]":
    return stats["working"] < POOR


def _on_and_off(stats: pd.DataFrame) -> "pd.Series[bool]":
    swings = (stats["peak"] - stats["trough"] >= 0.4) & (stats["trough"] < 0.25)
    return swings & (stats["duty"] < 0.7) & (stats["bursts"] >= 4) & (stats["interval"] <= 2 * FINE)


def _cpus_saturated(stats: pd.DataFrame) -> "pd.Series[bool]":
    """It is under 60% busy once work has begun, and its CPUs are 90% busy while its GPUs wait."""
    return _poor(stats) & (stats["cpu"] >= 0.9)


def _one_gpu_lags(stats: pd.DataFrame) -> "pd.Series[bool]":
    """The mean busy shares of two of its GPUs differ by 30 points."""
    return stats["most"] - stats["least"] >= 0.3


def _scales_badly(stats: pd.DataFrame) -> "pd.Series[bool]":
    """It is under 60% busy, and 25 points less busy than the same recurring job on fewer GPUs."""
    return _poor(stats) & (stats["on_fewer"] - stats["working"] >= 0.25)


def _spikes(stats: pd.DataFrame) -> "pd.Series[bool]":
    """It has four or more bursts, which take under 25% of the time."""
    return _on_and_off(stats) & (stats["duty"] < 0.25)


def _pulses(stats: pd.DataFrame) -> "pd.Series[bool]":
    """It has four or more evenly spaced bursts, which take under 70% of the time."""
    return _on_and_off(stats) & (stats["irregularity"] < 0.8)


def _steady_but_low(stats: pd.DataFrame) -> "pd.Series[bool]":
    """It is under 60% busy and varies by under 12 points, in samples at most 150 s apart."""
    return (
        _poor(stats) & (stats["working"] > 0.05) & (stats["deviation"] < 0.12) & (stats["interval"] <= FINE)
    )


def _starts_late(stats: pd.DataFrame) -> "pd.Series[bool]":
    """It is idle for its first 10 minutes or more, and for 15% of its run or more."""
    return (stats["lead"] >= 10 * MINUTE) & (stats["lead"] >= 0.15 * stats["span"])


def _tensor_cores_idle(stats: pd.DataFrame) -> "pd.Series[bool]":
    """It is 60% busy or more, but its tensor cores are active for under a tenth of that time."""
    return (stats["working"] >= POOR) & (stats["tensor"] < 0.1 * stats["working"])


def _merely_poor(stats: pd.DataFrame) -> "pd.Series[bool]":
    """It is under 60% busy, and fits no pattern or has too few samples."""
    return stats["busy"] < POOR


PATTERNS = (
    Pattern(
        "CPUs saturated while GPUs wait",
        "Preprocessing",
        "Preprocess the data once, ahead of the job, or ask for more CPUs.",
        "Its CPUs were {cpu:.0%} in use while its GPUs waited. They were {working:.0%} busy.",
        _cpus_saturated,
    ),
    Pattern(
        "One GPU lags",
        _LAGGING,
        "Compare the ranks' step times and shard sizes, and check the odd GPU's clock and link.",
        "Its busiest GPU averaged {most:.0%}, and its least busy {least:.0%}.",
        _one_gpu_lags,
    ),
    Pattern(
        "More GPUs barely help",
        _LAGGING,
        "Run it on fewer GPUs, or accumulate gradients so that they communicate less often.",
        "It was {working:.0%} busy on {gpus:.0f} GPUs, and {on_fewer:.0%} in its runs on fewer.",
        _scales_badly,
    ),
    Pattern(
        "Spikes, then long gaps",
        "Synchronization or logging",
        "Log, evaluate and copy results to the CPU less often, then profile one gap.",
        "{bursts:.0f} spikes to {peak:.0%} took {duty:.0%} of the time, with gaps at {trough:.0%}.",
        _spikes,
    ),
    Pattern(
        "Regular pulses",
        "Data loading",
        "Add data loader workers and prefetching, or copy the data to a local disk.",
        "It swung {bursts:.0f} times between {trough:.0%} and {peak:.0%}, every {cycle:.0f} s "
        "as seen in samples {interval:.0f} s apart.",
        _pulses,
    ),
    Pattern(
        "Steady but low",
        "Small batches or kernels",
        "Raise the batch size, or fuse small kernels by compiling the model.",
        "It stayed at {working:.0%}, give or take {deviation:.0%}, in samples {interval:.0f} s apart.",
        _steady_but_low,
    ),
    Pattern(
        "Idle before work begins",
        "Image pulls or downloads",
        "Keep the image, the weights and the data on the node, or fetch them in a job without GPUs.",
        "It was idle for its first {lead_minutes:.0f} minutes, and then {working:.0%} busy.",
        _starts_late,
    ),
    Pattern(
        "High utilization, little tensor activity",
        "Precision or inefficient kernels",
        "Use bf16 or TF32, and a fused attention kernel.",
        "It was {working:.0%} busy, but its tensor cores were active {tensor:.0%} of the time.",
        _tensor_cores_idle,
    ),
)

UNKNOWN = Pattern(
    "Not enough evidence",
    "Unknown",
    "Sample a run each second with nvidia-smi, and import the file.",
    "It was {busy:.0%} busy. Its {samples:.0f} samples a GPU, {interval:.0f} s apart, show no one pattern.",
    _merely_poor,
)

VERDICTS = (*PATTERNS, UNKNOWN)


def _diagnose(stats: pd.DataFrame) -> pd.DataFrame:
    """The poorly used attempts, each with its `verdict`: a position in `VERDICTS`."""
    enough = stats["samples"] >= FEWEST_SAMPLES
    fits = [*(pattern.fits(stats) & enough for pattern in PATTERNS), UNKNOWN.fits(stats)]
    verdict = np.select(fits, list(range(len(VERDICTS))), -1)
    return stats.assign(verdict=verdict, lead_minutes=stats["lead"] / MINUTE)[verdict >= 0]
