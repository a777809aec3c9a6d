"""What a report needs of a synthetic history, and planning does not: projects and daily habits."""

import zlib

import pandas as pd

from gpuplan.domain.units import DAY, HOUR, Instant
from gpuplan.domain.workloads import Attempt, Submission
from gpuplan.history.jobs import job_table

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
