"""Synthetic exports of sacct, of any length."""

import random
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import count

from gpuplan.integrations.slurm.sacct_records import COLUMNS

START = 1_700_000_000
STATES = ("COMPLETED", "COMPLETED", "FAILED", "TIMEOUT", "CANCELLED by 1000")
# With these, a row has about as many fields and bytes as one of `sacct --format=ALL`.
USAGE = [f"TRESUsage{way}{of}" for way in ("In", "Out") for of in ("Ave", "Max", "Min", "Tot")]
OTHERS = [f"Field{number}" for number in range(88)]


def documented() -> Iterator[str]:
    """The header, then rows that are all jobs with GPUs, which is the most to store."""
    yield COLUMNS.replace(",", "|") + "\n"
    for job in _jobs():
        yield "|".join(map(str, job.values())) + "\n"


def wide() -> Iterator[str]:
    """The header, then jobs with two or three steps each, and times that name no zone."""
    yield "|".join([*COLUMNS.split(","), *USAGE, *OTHERS]) + "\n"
    for job in _jobs():
        number = job["JobID"]
        others = "|".join([str(number), "", "Unknown", "0"] * (len(OTHERS) // 4))
        usage = f"cpu=00:00:57,energy=0,fs/disk={number},mem=77460K,pages=59,vmem=1741956K|" * len(USAGE)
        for time in ("Submit", "Start", "End"):
            job[time] = f"{datetime.fromtimestamp(job[time], UTC):%Y-%m-%dT%H:%M:%S}"
        yield f"{'|'.join(map(str, job.values()))}|{'|' * len(USAGE)}{others}\n"
        for name in ("batch", "extern", "0")[: 2 + number % 2]:
            step = job | {"JobID": f"{number}.{name}", "JobName": name, "ReqTRES": "", "Comment": ""}
            yield f"{'|'.join(map(str, step.values()))}|{usage}{others}\n"


def _jobs() -> Iterator[dict]:
    """Each has a name of its own, and a tenth have a comment."""
    rng = random.Random(0)
    for job in count(1):
        submitted, user, node = START + 30 * job, rng.randrange(300), rng.randrange(99)
        started = submitted + int(rng.expovariate(1 / 600))
        ended = started + int(rng.lognormvariate(7, 1.5))
        gpus = rng.choice((1, 1, 2, 4, 8, 16))
        nodes = f"node-[{node}-{node + 1}]" if gpus > 8 else f"node-{node}"
        tres = f"billing={8 * gpus},cpu={8 * gpus},gres/gpu={gpus},mem={64 * gpus}G,node={1 + (gpus > 8)}"
        comment = f'{{"kind": "training", "params_b": {rng.choice((1, 7, 70))}}}' if job % 10 == 0 else ""
        who = job, f"run-{job}", f"user{user}", f"team{user % 20}", "gpu"
        cells = *who, submitted, started, ended, "1-00:00:00", nodes, tres, tres, comment, rng.choice(STATES)
        yield dict(zip(COLUMNS.split(","), cells, strict=True))
