"""One case with other scheduler parameters: `python -m benchmarks.parameters CASE NAME=VALUE...`.

Each NAME is a field of `SchedulerParameters`. The case is replayed with the defaults, then with the changes.
"""

import argparse
import ast
from dataclasses import replace
from pathlib import Path

from benchmarks.tables import heading, row
from gpuplan.scheduler.parameters import SchedulerParameters
from gpuplan.simulation.case import load_case
from gpuplan.simulation.metrics import replay_metrics
from gpuplan.simulation.policies import POLICIES
from gpuplan.simulation.replay import simulate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", type=Path)
    parser.add_argument("changes", nargs="+", metavar="NAME=VALUE")
    parser.add_argument("--policy", default="fast", choices=POLICIES)
    given = parser.parse_args()
    pairs = (change.split("=", 1) for change in given.changes)
    changed = SchedulerParameters(**{name: ast.literal_eval(value) for name, value in pairs})

    usual, named = load_case(given.case), POLICIES[given.policy]
    heading("Parameters", "Mean wait, h", "Longest wait, h", "Unmet")
    for title, case in {
        "Defaults": usual,
        " ".join(given.changes): replace(usual, parameters=changed),
    }.items():
        found = replay_metrics(simulate(case, named.policy(case), named.forecaster(case)))
        row(title, f"{found.mean_wait_hours:.2f}", f"{found.max_wait_hours:.1f}", f"{found.unmet_demand:.2%}")


if __name__ == "__main__":
    main()
