"""What the forecasts, the search and the MILP each add: `python -m benchmarks.ablation [CASE...]`.

Each row takes one more part away from the row above it. The default cases are in GPUPLAN_REFERENCE_DATA.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, geometric_mean, median

from benchmarks.replay import MIXED, REFERENCE
from benchmarks.tables import heading, row, verdict
from gpuplan.forecast import demand
from gpuplan.model.forecasts import Forecasts, SurvivalCurve
from gpuplan.model.jobs import Attempt
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import HOUR
from gpuplan.scheduler.parameters import DEFAULT_PARAMETERS, SchedulerParameters
from gpuplan.scheduler.state import Proposal
from gpuplan.simulation.case import Case, load_case
from gpuplan.simulation.forecasters import LearnedForecasts, NoForecasts, ReplayForecaster
from gpuplan.simulation.metrics import ReplayMetrics, replay_metrics
from gpuplan.simulation.policies import POLICIES
from gpuplan.simulation.replay import simulate

PLAIN = ("itp04", "itp06", "itp02")


class WithoutBoosters(LearnedForecasts):
    """Nothing is trained, so a job's peers and a service's weekly profile answer alone."""

    def _retrain(self, snapshot: Snapshot) -> None:
        case, step = self._case, self._case.settings.step_seconds
        self._services = {
            s.name: demand.DemandForecaster(None, case.demand, s, step) for s in case.settings.services
        }


class WithoutRunTimes(WithoutBoosters):
    """Every job has the same wide curve, so only its size and its age tell it from another."""

    CURVE = SurvivalCurve.log_normal(HOUR, 2.0)

    def forecasts(self, snapshot: Snapshot, ended: Sequence[Attempt]) -> Forecasts:
        learned = super().forecasts(snapshot, ended)
        return replace(learned, run_times=dict.fromkeys(learned.run_times, self.CURVE))


def _no_forecasts(_: Case) -> ReplayForecaster:
    return NoForecasts()


@dataclass(frozen=True)
class Variant:
    policy: str = "fast"
    parameters: SchedulerParameters = DEFAULT_PARAMETERS
    forecaster: Callable[[Case], ReplayForecaster] = LearnedForecasts


_NO_SEARCH = SchedulerParameters(search_moves=0)
_NO_ARRIVALS = replace(_NO_SEARCH, arrival_wait_hours=0)
VARIANTS = {
    "Full mode": Variant("full"),
    "Without the MILP: fast mode": Variant(),
    "Without the search too": Variant(parameters=_NO_SEARCH),
    "Without the forecast of arrivals too": Variant(parameters=_NO_ARRIVALS),
    "Without LightGBM too": Variant(parameters=_NO_ARRIVALS, forecaster=WithoutBoosters),
    "Without any forecast of run times too": Variant(parameters=_NO_ARRIVALS, forecaster=WithoutRunTimes),
    "First fit, with the peak reserved": Variant("first-fit", forecaster=_no_forecasts),
}


def replayed(folder: Path, variant: Variant) -> tuple[ReplayMetrics, list[Proposal]]:
    """Its figures, and the MILP's answers in the steps that left something to choose."""
    case = replace(load_case(folder), parameters=variant.parameters)
    policy = POLICIES[variant.policy].policy(case)
    metrics = replay_metrics(simulate(case, policy, variant.forecaster(case)))
    solved = [each for each in getattr(policy, "proposals", []) if each.gap is not None]
    return metrics, [replace(each, plan=None) for each in solved]


def compare(folders: Sequence[Path], pool: ProcessPoolExecutor) -> dict[str, list[Proposal]]:
    """Print the variants' table. Returns the MILP's answers in each case."""
    runs = {
        title: [pool.submit(replayed, f, variant) for f in folders] for title, variant in VARIANTS.items()
    }
    waits = (f"{folder.name}, mean wait, h" for folder in folders)
    heading("Variant", *waits, "Geometric mean", "Weighted completion, h", "Unmet")
    for title, results in runs.items():
        found = [result.result()[0] for result in results]
        row(
            title,
            *(f"{each.mean_wait_hours:.2f}" for each in found),
            f"{geometric_mean(each.mean_wait_hours for each in found):.2f}",
            f"{geometric_mean(each.weighted_completion_hours for each in found):.2f}",
            f"{fmean(each.unmet_demand for each in found):.2%}",
        )
    return {folder.name: run.result()[1] for folder, run in zip(folders, runs["Full mode"], strict=True)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path, nargs="*")
    families = [cases] if (cases := parser.parse_args().cases) else []
    if not families and REFERENCE:
        families = [
            [Path(REFERENCE, "replay", n) for n in PLAIN],
            [Path(REFERENCE, "suite", n) for n in MIXED],
        ]
    if not families:
        print("Skipped: build the cases with benchmarks.build_cases, and name them.")
        return 0
    with ProcessPoolExecutor() as pool:
        solves = {name: found for folders in families for name, found in compare(folders, pool).items()}
    heading("Case", "Solves", "Won by the MILP", "Median gap", "Widest gap")
    for name, found in solves.items():
        gaps, won = [each.gap for each in found], sum(each.gain > 0 for each in found)
        row(name, f"{len(found):,}", f"{won:,}", f"{median(gaps):.2%}", f"{max(gaps):.1%}")
    gap = max(median(each.gap for each in found) for found in solves.values())
    return verdict({f"median proven gap: at most {gap:.2%} in each case (2%)": gap <= 0.02})


if __name__ == "__main__":
    sys.exit(main())
