import numpy as np

from gpuplan.forecast.run_time.model import RunTimeForecaster
from gpuplan.ingest.jobs import job_table
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.units import DAY, HOUR, MINUTE

NOW = 100 * DAY


def job(name="new", submitted=NOW, gpus=1, **more):
    return JobSpec(name, gpus, submitted=submitted, **more)


def runs(count, seconds, outcome="completed", first=NOW - 30 * DAY, every=HOUR, **more):
    """Jobs that each start when submitted. Without `seconds` they still run."""
    times = [first + number * every for number in range(count)]
    return [
        Attempt(job(f"{time}-{more}", time, **more), time, ended=time + seconds, outcome=outcome)
        if seconds
        else Attempt(job(f"{time}-{more}", time, **more), time)
        for time in times
    ]


def table(attempts=(), waiting=(), now=NOW):
    return job_table(attempts, waiting, now)


def curve(attempts, asked=None, model=None):
    return RunTimeForecaster(model, table(attempts), NOW).forecast([asked or job()], NOW)[0]


def busy_cluster(count=600, seed=0):
    """Ten days of synthetic attempts that queue, fail, time out and are requeued, from NOW - 10 days."""
    random, attempts = np.random.default_rng(seed), []
    for number, submitted in enumerate(np.sort(NOW - 10 * MINUTE * random.integers(0, 1440, count)).tolist()):
        team, gpus, tokens = (
            str(random.choice(["a", "b"])),
            int(random.choice([1, 8])),
            random.choice([0, 1e8]),
        )
        description = {"params_b": 7.0, "tokens": float(tokens)} if tokens else {}
        made = job(f"job-{number}", submitted, gpus, team=team, description=description)
        started = submitted + MINUTE * int(random.integers(0, 300))
        ended = started + round(random.lognormal(7 if team == "a" else 10, 0.7))
        outcome = str(
            random.choice(["completed", "failed", "timeout", "preempted"], p=[0.8, 0.1, 0.05, 0.05])
        )
        attempts.append(Attempt(made, started, ended=ended, outcome=outcome))
        if outcome == "preempted":
            attempts.append(
                Attempt(made, ended + HOUR, number=1, ended=ended + 3 * HOUR, outcome="completed")
            )
    return attempts
