"""Synthetic cases, in memory and as folders."""

import json
import subprocess
import sys

import pandas as pd

from gpuplan.ingest.demand import demand_table
from gpuplan.ingest.jobs import job_table
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.services import DemandSample
from gpuplan.model.units import DAY, HOUR, iso
from gpuplan.simulation.case import Case
from gpuplan.simulation.policies import POLICIES
from gpuplan.simulation.replay import simulate
from gpuplan.simulation.synthetic.demand import synthetic_demand
from gpuplan.simulation.synthetic.jobs import synthetic_jobs
from tests.scheduler.builders import NOW, chat, cluster


def synthetic_case(days=2, seed=0):
    settings = cluster(chat(max_gpus=16, swap_cap=4), nodes=5)
    first, end = NOW - 10 * DAY, NOW + days * DAY
    jobs = synthetic_jobs(settings, first, end, seed, load=1.3)
    jobs = jobs.assign(started=jobs["started"].where(pd.Series(False, jobs.index)), max_gpus=pd.NA)
    return Case(settings, NOW, end, jobs, synthetic_demand(settings, first, end, seed))


def written_case(settings, hours, jobs, demand=()):
    """`jobs` are (id, submitted, GPUs, run time) and `demand` is (time, GPUs), in hours from the start."""
    attempts = [
        Attempt(
            JobSpec(name, gpus, submitted=NOW + at * HOUR),
            NOW + at * HOUR,
            ended=NOW + (at + run) * HOUR,
            outcome="completed",
        )
        for name, at, gpus, run in jobs
    ]
    samples = [DemandSample(NOW + at * HOUR, "chat", gpus) for at, gpus in demand]
    return Case(settings, NOW, NOW + hours * HOUR, job_table(attempts, [], NOW), demand_table(samples))


def replayed(case, policy="fast"):
    contender = POLICIES[policy]
    return simulate(case, contender.policy(case), contender.forecaster(case))


def start_hours(trace):
    return {attempt.job.id: (attempt.started - NOW) / HOUR for attempt in trace.attempts}


def save_case(case, folder):
    folder.mkdir(exist_ok=True)
    settings = case.settings.model_dump(mode="json", include={"step_minutes", "nodes", "services"})
    (folder / "case.json").write_text(
        json.dumps({"start": iso(case.start), "end": iso(case.end), **settings})
    )
    columns = ["id", "submitted", "gpus", "run_seconds", "team", "priority"]
    case.jobs[columns].to_csv(folder / "jobs.csv", index=False)
    case.demand.to_csv(folder / "demand.csv", index=False)
    return folder


def referee(reference_data, *arguments):
    command = [sys.executable, reference_data / "referee" / "replay.py", *arguments]
    judged = subprocess.run(command, capture_output=True, text=True)
    assert judged.returncode == 0, judged.stdout + judged.stderr
    return json.loads(judged.stdout)
