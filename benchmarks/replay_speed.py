"""Replay's CPU time beside release 0.1's: `python -m benchmarks.replay_speed [--release COMMAND]`.

Without `--release`, that release is taken from this repository's history and installed in a scratch folder.
"""

import argparse
import csv
import json
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from benchmarks.release import install
from benchmarks.replay import GPUPLAN, REFERENCE, replay
from benchmarks.tables import heading, row, verdict

START = datetime(2026, 3, 2, tzinfo=UTC)


def array_case(folder: Path, jobs: int) -> Path:
    """The first hour of a synthetic array on 256 GPUs. Its one-GPU jobs run for 10 to 50 minutes."""
    folder.mkdir()
    period = {"start": START.isoformat(), "end": (START + timedelta(hours=1)).isoformat()}
    nodes = [{"name": "node", "count": 32, "gpus": 8}]
    (folder / "case.json").write_text(json.dumps(period | {"nodes": nodes}))
    with (folder / "jobs.csv").open("w", newline="") as file:
        rows = ((f"task-{n}", START.isoformat(), 1, 600 + n * 997 % 2400) for n in range(jobs))
        csv.writer(file).writerows([("id", "submitted", "gpus", "run_seconds"), *rows])
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=Path, help="the gpuplan command of release 0.1")
    parser.add_argument("--case", type=Path, default=REFERENCE and Path(REFERENCE, "replay", "itp06"))
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        release = given.release or install(scratch / "release")

        def seconds(title: str, command: Path, case: Path, policy: str = "fast") -> float:
            taken = replay(case, scratch / "out", [f"--policy={policy}"], command)["seconds"]
            row(title, "0.1" if command == release else "This one", policy, f"{taken:.1f}")
            return taken

        # The release compiles its planner in its first run, which is not held against it.
        replay(array_case(scratch / "warm-up", 300), scratch / "out", [], release)
        heading("Case", "Version", "Policy", "CPU seconds")
        before = seconds("An array of 5,000", release, array_case(scratch / "5000", 5_000))
        array = seconds("An array of 20,000", GPUPLAN, array_case(scratch / "20000", 20_000)) / before
        targets = {f"four times the array takes {array:.2f} of the release's time (1)": array < 1}
        if case := given.case:
            before = seconds(case.name, release, case)
            for policy, most in {"fast": 1 / 3, "full": 1}.items():
                share = seconds(case.name, GPUPLAN, case, policy) / before
                targets[f"{policy} mode takes {share:.2f} of the release's time ({most:.2f})"] = share <= most
    return verdict(targets)


if __name__ == "__main__":
    sys.exit(main())
