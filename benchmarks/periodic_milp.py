"""What a full solve in every step adds to fast mode: `python -m benchmarks.periodic_milp CASE...`.

The solves are timed by the clock, so the result is not repeatable. A day takes about 48 time limits.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.tables import heading, row
from gpuplan.model.units import DAY
from gpuplan.reports.replay import run_replay
from gpuplan.simulation.case import load_case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path, nargs="+")
    parser.add_argument("--days", type=float, default=5)
    parser.add_argument("--time-limit", type=float, default=2)
    given = parser.parse_args()
    heading("Case", "Policy", "Unmet", "Mean wait, h", "P99", "Job GPU-h")
    for folder in given.cases:
        case = load_case(folder)
        planning = case.settings.planning.model_copy(update={"time_limit_seconds": given.time_limit})
        settings = case.settings.model_copy(update={"planning": planning})
        case = replace(case, settings=settings, end=min(case.end, case.start + given.days * DAY))
        with tempfile.TemporaryDirectory() as out:
            policies = run_replay(case, Path(out), ["fast", "full"]).figures
        for title, figures in list(policies.items())[:2]:
            waits = f"{figures.mean_wait_hours:.2f}", f"{figures.p99_wait_hours:.1f}"
            row(folder.name, title, f"{figures.unmet_demand:.2%}", *waits, f"{figures.batch_gpu_hours:,.0f}")


if __name__ == "__main__":
    main()
