"""A synthetic week with three services, bursts by the minute, slow warm-up and mixed priorities.

python -m benchmarks.three_services [--seed N] [--policy NAME]...
"""

import argparse
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.tables import heading, row, verdict
from gpuplan.config.settings import Settings
from gpuplan.model.units import MINUTE, WEEK
from gpuplan.reports.replay import run_replay
from gpuplan.simulation.case import Case
from gpuplan.simulation.synthetic.demand import synthetic_demand
from gpuplan.simulation.synthetic.jobs import synthetic_jobs

CONFIG = Path(__file__).parents[1] / "configs" / "three-services.yaml"
START = datetime(2026, 3, 2, tzinfo=UTC).timestamp()
JOB_LOAD = 1.1


def three_services(seed: int) -> Case:
    settings, first, end = Settings.load(CONFIG), START - 4 * WEEK, START + WEEK
    jobs = synthetic_jobs(settings, first, end, seed, JOB_LOAD)
    return Case(settings, START, end, jobs, synthetic_demand(settings, first, end, seed, MINUTE))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--policy", action="append", default=[])
    given = parser.parse_args()
    case = three_services(given.seed)
    with tempfile.TemporaryDirectory() as out:
        policies = run_replay(case, Path(out), ["fast", "reactive", *given.policy]).figures
    ours = next(iter(policies.values()))

    waits = (f"Wait at priority {priority}, h" for priority in ours.waits_by_priority)
    heading("Policy", "Unmet", "GPUs busy", "GPU-h × priority", "Lost GPU-h", *waits)
    for title, figures in policies.items():
        row(
            title,
            f"{figures.unmet_demand:.2%}",
            f"{figures.utilization:.1%}",
            f"{figures.priority_weighted_gpu_hours:,.0f}",
            f"{figures.lost_gpu_hours:,.0f}",
            *(f"{waits.mean_hours:.2f}" for waits in figures.waits_by_priority.values()),
        )
    heading("Service", "Policy", "Unmet", "Worst 5 min", "Longest shortfall, min", "Warm-up GPU-h")
    for name in ours.services:
        for title, figures in policies.items():
            if (service := figures.services[name]).unmet_demand:
                row(
                    name,
                    title,
                    f"{service.unmet_demand:.2%}",
                    f"{service.worst_five_minutes:.0%}",
                    f"{service.longest_shortfall_minutes:.0f}",
                    f"{service.warmup_gpu_hours:,.0f}",
                )
    return verdict(
        {
            f"{s.name} is served {s.served:.1%}": ours.services[s.name].unmet_demand <= 1 - s.served
            for s in case.settings.services
        }
    )


if __name__ == "__main__":
    sys.exit(main())
