"""The priority mode beside backfill alone: `python -m benchmarks.priority [--results FOLDER]`.

The cases and the referee are in GPUPLAN_REFERENCE_DATA. Each replay is kept as FOLDER/POLICY/CASE.json, and
is not repeated while that file exists.
"""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

from benchmarks.judging import Variant, result
from benchmarks.replay import CASES, REFERENCE
from benchmarks.tables import heading, row, verdict
from gpuplan.environment import tune_garbage_collector

NAMES = (*CASES, "plain-itp01", "mixed-itp06", "mixed-itp02", "bursty-itp04", "partitioned-philly")
POLICIES = ("priority", "backfill", "first-fit")
WAITS = {
    "mean_wait_hours": "Mean wait, h",
    "gpu_weighted_wait_hours": "GPU-weighted, h",
    "max_wait_hours": "Longest, h",
}


def report(results: dict[str, dict[str, dict]]) -> dict[str, bool]:
    """Print the table, and return the targets. `results` is by case, and then by policy."""

    def shares(figure: str, baseline: str = "backfill") -> list[float]:
        return [found["priority"][figure] / found[baseline][figure] for found in results.values()]

    heading("Backfill → priority mode", *WAITS.values(), "Longest under first fit, h", "Job GPU-h")
    work = shares("batch_gpu_hours")
    for (name, found), done in zip(results.items(), work, strict=True):
        waits = (f"{found['backfill'][wait]:.2f} → {found['priority'][wait]:.2f}" for wait in WAITS)
        row(name, *waits, f"{found['first-fit']['max_wait_hours']:.2f}", f"{done - 1:+.1%}")
    mean, weighted, longest = (geometric_mean(shares(wait)) - 1 for wait in WAITS)
    changes = (f"{change:+.0%}" for change in (mean, weighted, longest))
    row("Geometric mean", *changes, "", f"{geometric_mean(work) - 1:+.1%}")
    worst = max(shares("max_wait_hours", "first-fit"))
    return {
        "the referee finds no fault": not any(f["faults"] for r in results.values() for f in r.values()),
        "mean and GPU-weighted waits: below backfill's in the geometric mean": max(mean, weighted) < 0,
        f"longest wait: at most {worst:.2f} times first fit's (1.5)": worst <= 1.5,
        f"job GPU-hours: at least {min(work):.1%} of backfill's (99%)": min(work) >= 0.99,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, help="where to keep the replays")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    given = parser.parse_args()
    if not REFERENCE:
        print("Skipped: GPUPLAN_REFERENCE_DATA is not set.")
        return 0
    with (
        TemporaryDirectory() as scratch,
        ProcessPoolExecutor(given.workers, initializer=tune_garbage_collector) as pool,
    ):
        folder = given.results or Path(scratch)
        runs = {n: {p: pool.submit(result, folder, Variant(n), p) for p in POLICIES} for n in NAMES}
        results = {name: {policy: run.result() for policy, run in own.items()} for name, own in runs.items()}
    return verdict(report(results))


if __name__ == "__main__":
    sys.exit(main())
