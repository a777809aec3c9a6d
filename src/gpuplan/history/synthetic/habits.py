"""What a report needs of a synthetic history, and planning does not: projects, seats and daily habits."""

import zlib
from collections import Counter
from collections.abc import Mapping, Sequence

import pandas as pd

from gpuplan.domain.units import DAY, HOUR, Instant
from gpuplan.domain.workloads import Attempt, Submission
from gpuplan.history.jobs import job_table, start_instants

NOTEBOOK, NIGHTLY = "jupyter-notebook", "nightly-finetune"
PROJECTS = ("assistant", "search", "speech")
# Name: its team, the days between its runs, the hour at which it starts, and its hours.
HABITS = {NOTEBOOK: ("research", 4, 9, 14), NIGHTLY: ("product", 1, 2, 1.5)}


def habitual_jobs(since: Instant, until: Instant) -> pd.DataFrame:
    """Notebooks that are left open, and a job that runs each night: those that ended in the period."""
    attempts = []
    for name, (team, every, hour, hours) in HABITS.items():
        for day in range(int(since // DAY), int(until // DAY) + 1):
            start = day * DAY + hour * HOUR
            if day % every == 0 and since < (end := start + hours * HOUR) <= until:
                said = {"name": name, "user": f"{team}-0"}
                job = Submission(f"{name}-{day}", start, 1, team=team, description=said)
                attempts.append(Attempt(job, start, ended=end, outcome="completed"))
    return job_table(attempts, (), until)


def with_projects(jobs: pd.DataFrame) -> pd.DataFrame:
    """Each user works on one."""
    users = jobs.get("user", jobs["team"]).fillna("")
    return jobs.assign(project=[PROJECTS[zlib.crc32(user.encode()) % len(PROJECTS)] for user in users])


def seated(jobs: pd.DataFrame, places: Mapping[str, Sequence[tuple[str, int]]]) -> pd.DataFrame:
    """Fill in `ran_on` from each pool's `places`. Jobs that ran at once may find no room, and get none."""
    jobs = jobs.assign(start=start_instants(jobs)).sort_values("start", ignore_index=True)
    free_at = {pool: dict.fromkeys(own, 0.0) for pool, own in places.items()}
    seats = jobs["ran_on"].astype(object)
    unseated = jobs.loc[seats.isna(), ["start", "run_seconds", "gpus"]]
    for row, start, seconds, gpus in unseated.itertuples():
        for pool in free_at.values():
            if len(taken := [place for place, time in pool.items() if time <= start][:gpus]) == gpus:
                pool.update(dict.fromkeys(taken, start + seconds))
                seats[row] = " ".join(f"{node}={n}" for node, n in Counter(n for n, _ in taken).items())
                break
    return jobs.drop(columns="start").assign(ran_on=seats.astype("str"))
