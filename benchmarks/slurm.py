"""What steering costs on a real Slurm: `python -m benchmarks.slurm`.

An array of short tasks runs on 32 made-up GPUs: under Slurm alone, steered by priority, and pinned. Other
jobs wait behind it, so that there is an order to keep. Then the requests of an idle planner are counted.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from benchmarks.tables import heading, row, verdict
from gpuplan.controller.loop import BUSY_SECONDS
from tests.live.slurm_rig import SlurmRig, started_rig, until

TASKS, BEHIND, MINUTES = 5000, 5, 1.0
# Tasks of one length would all end at the same point of Slurm's own three-second beat.
ONE_TO_FIVE = "$((1 + SLURM_ARRAY_TASK_ID % 5))"
PARTITIONS = {"alone": "gpu", "priority": "gpu", "hold": "planned"}
TARGETS = {"priority": 0.9, "hold": 0.5}
MOST_IDLE_REQUESTS = 20


@contextmanager
def planner(rig: SlurmRig, control: str) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        config = rig.config(Path(folder), control=control)
        command = [sys.executable, "-m", "gpuplan.controller.loop", config]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as loop:
            try:
                until((Path(folder) / ".gpuplan" / "planner.heartbeat").exists, 120)
                yield
                if loop.poll() is not None:
                    raise RuntimeError("The planner ended early.")
            finally:
                loop.kill()


def unstarted(rig: SlurmRig, array: str) -> int:
    return len(rig.run("squeue", "-h", "--array", "--states=PENDING", f"--jobs={array}", "-o", "%i").split())


def starts_a_minute(rig: SlurmRig, control: str, task_seconds: str) -> float:
    with nullcontext() if control == "alone" else planner(rig, control):
        partition = PARTITIONS[control]
        options = (f"--array=1-{TASKS}", "--time=1", "--output=/dev/null")
        array = rig.submit(*options, seconds=task_seconds, partition=partition)
        for _ in range(BEHIND):
            rig.submit(gpus=8, partition=partition, user="bob")
        until(lambda: unstarted(rig, array) < TASKS - 64, 120)
        before, began = unstarted(rig, array), time.monotonic()
        time.sleep(60 * MINUTES)
        rate = (before - unstarted(rig, array)) * 60 / (time.monotonic() - began)
    rig.reset()
    return rate


def idle_requests_a_minute(rig: SlurmRig, control: str) -> float:
    """With the cluster full, and jobs waiting."""
    with planner(rig, control):
        for _ in range(4 + BEHIND):
            rig.submit(gpus=8, partition=PARTITIONS[control])
        time.sleep(BUSY_SECONDS + 15)
        before = rig.requests()
        time.sleep(120)
        requests = rig.requests() - before
    rig.reset()
    return requests / 2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task-seconds", default=ONE_TO_FIVE, help="a number, in place of 1 to 5 in turn")
    parser.add_argument("--no-idle", action="store_true", help="leave out the count of requests")
    arguments = parser.parse_args()
    if os.geteuid() or not shutil.which("slurmctld"):
        print("Skipped: this needs root, and the Slurm programs that `make test-clusters` installs.")
        return 0
    targets = {}
    heading("Slurm's intervals", "Slurm alone, starts a minute", "Priority", "Pinning")
    for intervals in ("default", "short"):
        with started_rig(default_intervals=intervals == "default") as rig:
            rates = {control: starts_a_minute(rig, control, arguments.task_seconds) for control in PARTITIONS}
        shares = {control: rates[control] / rates["alone"] for control in TARGETS}
        row(intervals, f"{rates['alone']:.0f}", *(f"{rates[c]:.0f} ({shares[c]:.0%})" for c in TARGETS))
        for control, least in TARGETS.items():
            targets[f"{control}, {intervals}: {shares[control]:.0%} >= {least:.0%}"] = (
                shares[control] >= least
            )
    if arguments.no_idle:
        return verdict(targets)
    heading("Control", "Requests a minute when idle")
    with started_rig(default_intervals=True) as rig:
        for control in TARGETS:
            requests = idle_requests_a_minute(rig, control)
            row(control, f"{requests:.1f}")
            targets[f"{control}, idle: {requests:.1f} <= {MOST_IDLE_REQUESTS}"] = (
                requests <= MOST_IDLE_REQUESTS
            )
    return verdict(targets)


if __name__ == "__main__":
    sys.exit(main())
