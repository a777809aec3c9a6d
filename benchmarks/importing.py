"""The time and the memory that `gpuplan import` takes for a synthetic export of sacct."""

import os
import random
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.tables import heading, row, verdict
from gpuplan.history.slurm.accounting import COLUMNS

START = 1_700_000_000
CONFIG = "nodes: [{name: node, count: 100, gpus: 8}]\n"


def sacct_lines(count: int) -> Iterator[str]:
    """Every row is a job with GPUs and a name of its own, which is the most work. A tenth have a comment."""
    dice = random.Random(0)
    yield COLUMNS.replace(",", "|") + "\n"
    for job in range(1, count + 1):
        submitted, user, node = START + 30 * job, dice.randrange(300), dice.randrange(99)
        started = submitted + int(dice.expovariate(1 / 600))
        ended = started + int(dice.lognormvariate(7, 1.5))
        gpus = dice.choice((1, 1, 2, 4, 8, 16))
        nodes = f"node-[{node}-{node + 1}]" if gpus > 8 else f"node-{node}"
        tres = f"billing={8 * gpus},cpu={8 * gpus},gres/gpu={gpus},mem={64 * gpus}G,node={1 + (gpus > 8)}"
        comment = f'{{"kind": "training", "params_b": {dice.choice((1, 7, 70))}}}' if job % 10 == 0 else ""
        state = dice.choice(("COMPLETED", "COMPLETED", "FAILED", "TIMEOUT", "CANCELLED by 1000"))
        yield (
            f"{job}|run-{job}|user{user}|team{user % 20}|gpu|{submitted}|{started}|{ended}|"
            f"1-00:00:00|{nodes}|{tres}|{tres}|{comment}|{state}\n"
        )


def measure(count: int) -> tuple[float, float]:
    """CPU seconds and peak gigabytes of the whole command, into an empty SQLite database."""
    with TemporaryDirectory() as folder:
        Path(folder, "gpuplan.yaml").write_text(CONFIG)
        with Path(folder, "sacct.txt").open("w") as file:
            file.writelines(sacct_lines(count))
        command = [Path(sys.executable).with_name("gpuplan"), "import", "--strict", "sacct.txt"]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
            said = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
    if status or f"{count:,} new" not in said:
        raise SystemExit(f"The import failed: {said}")
    seconds, gigabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9
    row(f"{count:,}", f"{seconds:.1f}", f"{gigabytes:.2f}")
    return seconds, gigabytes


def main() -> int:
    heading("Rows", "CPU seconds", "Peak memory, GB")
    (small, _), (large, gigabytes) = measure(100_000), measure(1_000_000)
    return verdict(
        {
            f"At most 12 times as long: {large / small:.1f}": large <= 12 * small,
            "Peak memory is under 2 GB": gigabytes < 2,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
