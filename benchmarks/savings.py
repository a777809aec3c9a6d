"""What savings and budgets cost, beside a cycle, on a simulated cluster with four weeks of synthetic jobs."""

import sys
import time
from dataclasses import replace
from datetime import UTC, datetime
from tempfile import TemporaryDirectory

from benchmarks.tables import heading, row, verdict
from gpuplan.config.settings import Settings
from gpuplan.controller import budgets, savings
from gpuplan.controller.writer import commit
from gpuplan.installation import open_installation
from gpuplan.model.units import MINUTE, WEEK
from gpuplan.training.champions import Models

NOW = datetime(2026, 3, 29, tzinfo=UTC).timestamp()
CLUSTER = {
    "nodes": [{"name": "node", "count": 64, "gpus": 8}],
    "pools": [{"price": 1.5}],
    "services": [{"name": "chat", "max_gpus": 128, "swap_cap": 32}],
    "teams": [{"name": "research", "budget": {"money": 1000, "priority_factor": 0.5}}],
}


def seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def measure(installation):
    settings, journal, models = installation.settings, installation.journal, Models()
    nothing = installation.cluster.observe(NOW - 4 * WEEK)
    for moment in range(int(NOW - 4 * WEEK), int(NOW), int(settings.step_seconds)):
        savings.record_lending(installation, replace(nothing, time=moment), "apply")
    commit(installation, models)
    installation = replace(installation, clock=lambda: NOW + MINUTE)
    costs = {"A cycle": seconds(lambda: commit(installation, models))}
    snapshot = journal.last_cycle("apply").context.snapshot
    costs["Refreshing the budgets"] = seconds(lambda: budgets.refresh_budgets(installation, snapshot))

    def in_each_cycle():
        budgets.with_budget_priorities(snapshot, budgets.read_budgets(journal, settings, NOW))
        savings.record_lending(installation, replace(snapshot, time=NOW + 2 * MINUTE), "apply")

    costs["Their part of each cycle"] = seconds(in_each_cycle)
    costs["Measuring the savings"] = seconds(lambda: savings.refresh_savings(installation))
    costs["The same, with the replay"] = seconds(lambda: savings.refresh_savings(installation, True))
    costs["Reading the savings"] = seconds(lambda: savings.read_savings(journal, settings, NOW))
    print(f"{savings.read_savings(journal, settings, NOW).waits.jobs:,} jobs were replayed.\n")
    return costs


def main():
    with TemporaryDirectory() as folder:
        settings = Settings.model_validate(CLUSTER | {"state_dir": folder})
        with open_installation(settings, lambda: NOW) as installation:
            costs = measure(installation)
    heading("Work", "CPU seconds", "In cycles")
    for name, cost in costs.items():
        row(name, f"{cost:.3f}", f"{cost / costs['A cycle']:.3f}")
    share = costs["Their part of each cycle"] / costs["A cycle"]
    return verdict({f"They take at most 5% of a cycle: {share:.1%}": share <= 0.05})


if __name__ == "__main__":
    sys.exit(main())
