"""Triage of noisy synthetic traces, made here independently of the demo's."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from gpuplan.config.settings import Settings
from gpuplan.ingest.demand import demand_table
from gpuplan.ingest.jobs import job_table, to_times
from gpuplan.ingest.utilization import completed
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.units import DAY, HOUR, MINUTE
from gpuplan.reports.usage.inputs import ReportData
from gpuplan.reports.usage.sections import triage
from gpuplan.reports.usage.usage_table import usage_table

START = 1_772_409_600
SETTINGS = Settings(nodes=[{"name": "n", "count": 1, "gpus": 8}], pools=[{"price": 2}])
FAULTS = {
    "pulses": "Regular pulses",
    "cpus": "CPUs saturated while GPUs wait",
    "low": "Steady but low",
    "spikes": "Spikes, then long gaps",
    "waited_for": "One GPU lags",
    "starved": "One GPU lags",
    "late": "Idle before work begins",
    "tensor": "High utilization, little tensor activity",
}


def run(job, shape, seed=0, interval=60, gpus=2, day=0, name=None, pace=1.0, step=np.nan, seconds=2 * HOUR):
    """A healthy run starts up, writes checkpoints and pauses to evaluate."""
    rng, start = np.random.default_rng(seed), START + day * DAY
    age = np.arange(interval, seconds + 1, interval, dtype=float)
    high, phase = rng.uniform(0.8, 0.98), np.cumsum(rng.normal(1, 0.05, len(age))) * interval
    healthy = np.select([age < 3 * MINUTE, age % 1200 < 90, age % 3600 > 3300], [0, 0.02, 0.35], high)
    busy = {
        "pulses": np.where(phase / rng.uniform(7, 45) % 1 < rng.uniform(0.4, 0.55), high, 0.05),
        "cpus": rng.uniform(0.1, 0.5, len(age)),
        "low": np.full(len(age), rng.uniform(0.15, 0.45)),
        "spikes": np.where(phase / rng.uniform(200, 500) % 1 < 0.14, high, 0.02),
        "late": np.where(age < rng.uniform(25, 50) * MINUTE, 0, healthy),
    }.get(shape, healthy)
    tables = []
    for gpu in range(gpus):
        waits = (shape == "waited_for" and gpu > 0) or (shape == "starved" and gpu == 1)
        own = np.clip(busy * pace * (0.4 if waits else 1) + rng.normal(0, 0.05, len(age)) * (busy > 0), 0, 1)
        cpu = np.clip(rng.normal(0.97 if shape == "cpus" else rng.uniform(0.2, 0.7), 0.03, len(age)), 0, 1)
        measures = {"busy": own, "cpu": cpu, "tensor": own * (0.03 if shape == "tensor" else 0.4)}
        labels = {"time": to_times(pd.Series(start + age)), "gpu": str(gpu), "job": job}
        tables.append(pd.DataFrame(labels | measures | {"step_seconds": step}))
    submission = JobSpec(job, gpus, submitted=start, description={"name": name} if name else {})
    return Attempt(submission, start, ended=start + seconds, outcome="completed"), pd.concat(tables)


def section(runs, with_jobs=True):
    jobs = job_table([attempt for attempt, _ in runs if with_jobs], (), START)
    samples = completed(pd.concat([table for _, table in runs]))
    end = START + 30 * DAY
    data = ReportData(SETTINGS, START, end, "UTC", jobs, demand_table([]), None, samples)
    return triage.section(data, usage_table(data))


def patterns(found):
    return dict(found.tables[0].rows[["job", "pattern"]].to_numpy())


@pytest.mark.parametrize("interval", [5, 15, 60])
def test_each_pattern_is_named_and_healthy_runs_raise_nothing(interval):
    shapes = {f"{shape}-{seed}": (shape, seed) for shape in [*FAULTS, "healthy"] for seed in range(6)}
    found = section([run(job, *shapes[job], interval) for job in shapes])
    assert patterns(found) == {job: FAULTS[shape] for job, (shape, _) in shapes.items() if shape in FAULTS}


@pytest.mark.parametrize("interval", [1, 30, 300])
def test_checkpoints_and_evaluation_raise_nothing_at_any_interval(interval):
    found = section([run(f"j{seed}", "healthy", seed, interval, seconds=4 * HOUR) for seed in range(4)])
    assert (found.tables, found.findings) == ([], [])


def test_hourly_means_of_healthy_runs_raise_nothing():
    def folded(attempt, samples):
        hours = samples.assign(time=samples["time"].dt.ceil("h")).groupby(["time", "gpu", "job"])
        return attempt, hours.mean().reset_index()

    assert not section([folded(*run(f"j{seed}", "healthy", seed, seconds=DAY)) for seed in range(4)]).tables


def test_few_or_coarse_samples_are_not_enough_evidence():
    found = section([run("coarse", "low", interval=300), run("few", "pulses", seconds=12 * MINUTE, pace=0.8)])
    assert patterns(found) == dict.fromkeys(["coarse", "few"], "Not enough evidence")
    assert not found.findings


def test_samples_alone_are_enough_and_idle_hours_are_priced():
    attempt, samples = run("j", "low")
    [finding] = section([(attempt, samples.assign(busy=0.25))], with_jobs=False).findings
    assert (finding.gpu_hours, finding.money) == pytest.approx((3, 6))


def test_a_job_that_was_busier_on_fewer_gpus_gains_little_from_more():
    runs = [run("two", "healthy", name="sft"), run("eight", "healthy", gpus=8, name="sft", pace=0.4)]
    assert patterns(section(runs)) == {"eight": "More GPUs barely help"}


@pytest.mark.parametrize(
    ("worse", "runs", "flagged"),
    [({"pace": 0.7}, 3, 1), ({"step": 1.4}, 3, 1), ({"step": 1.4}, 1, 0), ({}, 3, 0)],
)
def test_a_recurring_job_is_flagged_when_its_latest_runs_are_worse(worse, runs, flagged):
    changes = [{}] * (9 - runs) + [worse] * runs
    nights = [
        run(f"j{day}", "healthy", day=day, name=f"nightly-{day}", **{"step": 1 + day % 3 / 50} | change)
        for day, change in enumerate(changes)
    ]
    assert sum("recurring job nightly" in finding.what for finding in section(nights).findings) == flagged


def test_samples_with_the_raw_id_of_an_arrays_task_are_that_tasks():
    attempt, samples = run("17", "low")
    task = replace(attempt.job, id="14_3", description={"raw_id": "17"})
    assert patterns(section([(replace(attempt, job=task), samples)])) == {"14_3": FAULTS["low"]}
