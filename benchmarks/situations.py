"""gpuplan beside the baselines in each situation: `python -m benchmarks.situations [--results FOLDER]`.

There are three parts. `gpus` finds the GPUs needed for first fit's waits, `rows` judges each situation
against its targets, and `shifts` shows how far a gain moves when a case begins a few days later. The cases
and the referee are in GPUPLAN_REFERENCE_DATA. Each replay is kept as FOLDER/POLICY/CASE.json, and is not
repeated while that file exists.
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from statistics import fmean, geometric_mean
from tempfile import TemporaryDirectory

from benchmarks.judging import MODES, Variant, result, source_digest
from benchmarks.replay import CASES, MIXED, REFERENCE
from benchmarks.tables import heading, row, verdict
from gpuplan.environment import tune_garbage_collector
from gpuplan.simulation.policies import POLICIES

STRONG_BASELINES = ("shortest-first", "reactive-shortest-first", "least-attained-service")
BASELINES = ("first-fit", "fifo", "backfill", "night-window", "reactive", *STRONG_BASELINES)
TITLES = {name: POLICIES[name].title for name in BASELINES} | {mode: f"gpuplan, {mode}" for mode in MODES}
FIGURES = {"mean_wait_hours": "Mean wait", "weighted_completion_hours": "Weighted completion"}

SMALL_CASES = ("itp06", "itp02", "stoppable-itp06", "stoppable-itp02")
SIZED_CASES = ("itp04", "stoppable-itp04", *SMALL_CASES)
DAYS_LATER = (0, 2, 4, 6)

# The share of first fit's job GPU-hours that a policy must do on as many GPUs, and on fewer.
LEAST_WORK, LEAST_WORK_ON_FEWER = 0.99, 0.96
MOST_MEAN_UNMET = 0.005


@dataclass(frozen=True)
class Situation:
    """A family of cases, and the gain over first fit that is wanted in the geometric mean, if any."""

    cases: tuple[str, ...]
    target: float | None
    figure: str = "mean_wait_hours"


def _family(name: str) -> tuple[str, ...]:
    return tuple(f"{name}-{trace}" for trace in ("itp04", "itp06", "itp02"))


SITUATIONS = {
    "plain": Situation(CASES, 5),
    "stoppable": Situation(_family("stoppable"), 8),
    "tight": Situation(_family("tight"), 2),
    "mixed": Situation(MIXED, 2.5, "weighted_completion_hours"),
    "bursty": Situation(_family("bursty"), 2.3),
    "partitioned": Situation(("partitioned-philly",), 1.45),
    "itp01": Situation(("plain-itp01",), None),
}


@dataclass(frozen=True)
class Comparison:
    """A policy's figures on a case, beside first fit's on the whole cluster."""

    own: dict
    first_fit: dict
    least_work: float

    def gain(self, figure: str = "mean_wait_hours") -> float:
        return self.first_fit[figure] / self.own[figure]

    def share(self, figure: str) -> float:
        return self.own[figure] / self.first_fit[figure]

    @property
    def lost(self) -> float:
        return self.own["lost_gpu_hours"] / self.own["batch_gpu_hours"]

    @property
    def broken_guards(self) -> list[str]:
        kept = {
            "unmet": self.own["unmet_demand"] <= 0.01,
            "GPU-weighted wait": self.share("gpu_weighted_wait_hours") <= 1,
            "longest wait": self.share("max_wait_hours") <= 1.5,
            "job GPU-hours": self.share("batch_gpu_hours") >= self.least_work,
            "work lost": self.lost <= 0.04,
            "kills jobs": not self.own["jobs_killed"],
            "illegal": not self.own["faults"],
        }
        return [guard for guard, is_kept in kept.items() if not is_kept]

    @property
    def matches_first_fit(self) -> bool:
        """Whether it waits no longer, and not by starving the services, the large jobs or the long ones."""
        needed = {"unmet", "GPU-weighted wait", "job GPU-hours", "illegal"}
        return self.gain() >= 1 and needed.isdisjoint(self.broken_guards)


def whole_cluster(variant: Variant) -> Variant:
    return replace(variant, case=variant.case.replace("tight-", "stoppable-"), nodes=None)


def compare(folder: Path, variant: Variant, policy: str) -> Comparison:
    whole = whole_cluster(variant)
    least_work = LEAST_WORK if whole == variant else LEAST_WORK_ON_FEWER
    return Comparison(result(folder, variant, policy), result(folder, whole, "first-fit"), least_work)


def replay_all(folder: Path, pool: Executor, variants: Sequence[Variant], policies: Iterable[str]) -> None:
    """Replay what is missing, the largest cases first, so that no worker is left alone with one."""
    runs = [*product(variants, policies), *((whole_cluster(variant), "first-fit") for variant in variants)]
    runs = sorted(dict.fromkeys(runs), key=lambda run: -(run[0].source / "jobs.csv").stat().st_size)
    for future in [pool.submit(result, folder, *run) for run in runs]:
        future.result()


@dataclass(frozen=True)
class Standing:
    """How one policy did on the cases of a situation."""

    policy: str
    figure: str
    cases: dict[str, Comparison]

    @property
    def gain(self) -> float:
        return geometric_mean(found.gain(self.figure) for found in self.cases.values())

    @property
    def mean_unmet(self) -> float:
        return fmean(found.own["unmet_demand"] for found in self.cases.values())

    @property
    def broken_guards(self) -> list[str]:
        broken = dict.fromkeys(guard for found in self.cases.values() for guard in found.broken_guards)
        return [*broken, *(["mean unmet"] if self.mean_unmet > MOST_MEAN_UNMET else [])]


def standing(folder: Path, situation: Situation, policy: str) -> Standing:
    cases = {case: compare(folder, Variant(case), policy) for case in situation.cases}
    return Standing(policy, situation.figure, cases)


def best(standings: Iterable[Standing]) -> Standing | None:
    return max(standings, key=lambda found: found.gain, default=None)


def baselines_in(standings: dict[str, Standing]) -> list[Standing]:
    return [found for policy, found in standings.items() if policy in BASELINES]


def _guards_cell(broken: Sequence[str]) -> str:
    return ", ".join(broken) or "none"


def summary_table(standings: dict[str, dict[str, Standing]], modes: Sequence[str]) -> None:
    def cell(found: Standing | None) -> str:
        return f"{TITLES[found.policy]}: {found.gain:.2f}" if found else "none"

    ours = [title for mode in modes for title in (TITLES[mode], "Guards broken")]
    theirs = ("Best baseline", "Guards broken", "Best baseline that keeps the guards")
    heading("Gain over first fit", "Figure", "Target", *ours, *theirs)
    for name, found in standings.items():
        situation, baselines = SITUATIONS[name], baselines_in(found)
        row(
            name,
            FIGURES[situation.figure],
            f"{situation.target:g}" if situation.target else "",
            *(c for m in modes for c in (f"{found[m].gain:.2f}", _guards_cell(found[m].broken_guards))),
            cell(best(baselines)),
            _guards_cell(best(baselines).broken_guards),
            cell(best(each for each in baselines if not each.broken_guards)),
        )


def baselines_table(standings: dict[str, dict[str, Standing]], baselines: Sequence[str]) -> None:
    heading("Gain over first fit", *standings)
    for policy in baselines:
        found = (each[policy] for each in standings.values())
        row(TITLES[policy], *(f"{each.gain:.2f}{' †' if each.broken_guards else ''}" for each in found))
    print("\n† It breaks a guard.")


def cases_table(standings: dict[str, dict[str, Standing]], modes: Sequence[str]) -> None:
    shares = ("GPU-weighted wait", "Longest wait", "Job GPU-h")
    heading(
        "Case", "Policy", "Figure, h", "Gain", "Unmet", "Worst 5 min", *shares, "Work lost", "Guards broken"
    )
    for name, by_policy in standings.items():
        situation, baseline = SITUATIONS[name], best(baselines_in(by_policy))
        for case, policy in product(situation.cases, (*modes, baseline.policy)):
            found = by_policy[policy].cases[case]
            row(
                case,
                TITLES[policy],
                f"{found.own[situation.figure]:.2f}",
                f"{found.gain(situation.figure):.2f}",
                f"{found.own['unmet_demand']:.2%}",
                f"{found.own['worst_five_minutes']:.0%}",
                f"{found.share('gpu_weighted_wait_hours'):.0%}",
                f"{found.share('max_wait_hours'):.0%}",
                f"{found.share('batch_gpu_hours'):.1%}",
                f"{found.lost:.1%}",
                _guards_cell(found.broken_guards),
            )
    print("\nThe GPU-weighted wait, the longest wait and job GPU-hours are shares of first fit's.")


def situation_targets(name: str, found: Standing) -> dict[str, bool]:
    target, label, broken = SITUATIONS[name].target, f"{name}, {found.policy}", found.broken_guards
    gain = (
        f"{label}: {FIGURES[found.figure].lower()} {found.gain:.2f} times lower than first fit's ({target})"
    )
    guards = f"{label}: {found.mean_unmet:.2%} unmet on average (0.5%); guards broken: {_guards_cell(broken)}"
    return ({gain: found.gain >= target} if target else {}) | {guards: not broken}


def referee_targets(standings: Iterable[Standing]) -> dict[str, bool]:
    complaints = [
        f"{found.policy} on {case}: {complaint}"
        for found in standings
        for case, each in found.cases.items()
        for complaint in (*each.own["faults"][:1], *each.own["disagrees_on"])
    ]
    return {"; ".join(["the referee accepts every replay and its figures", *complaints]): not complaints}


def rows(
    folder: Path, pool: Executor, modes: Sequence[str], baselines: Sequence[str], names: Sequence[str]
) -> dict[str, bool]:
    """Print each situation's gains and guards, and give the targets."""
    policies = (*reversed(modes), "first-fit", *baselines)
    replay_all(folder, pool, [Variant(case) for name in names for case in SITUATIONS[name].cases], policies)
    standings = {name: {p: standing(folder, SITUATIONS[name], p) for p in policies} for name in names}
    summary_table(standings, modes)
    baselines_table(standings, baselines)
    cases_table(standings, modes)
    targets = referee_targets(found for each in standings.values() for found in each.values())
    for mode, name in product(modes, names):
        targets |= situation_targets(name, standings[name][mode])
    return targets


def fewest(is_enough: Callable[[int], bool], most: int) -> int | None:
    """Bisect for the fewest nodes that are enough, above half of `most`. None if even `most` is too few."""
    too_few, enough = most // 2, most
    while enough - too_few > 1:
        middle = (too_few + enough + 1) // 2
        too_few, enough = (too_few, middle) if is_enough(middle) else (middle, enough)
    return enough if enough < most or is_enough(most) else None


def smallest_cluster(folder: Path, case: str, policy: str) -> Variant | None:
    [group] = Variant(case).settings()["nodes"]

    def on(nodes: int) -> Variant:
        return Variant(case, nodes if nodes < group["count"] else None)

    nodes = fewest(lambda nodes: compare(folder, on(nodes), policy).matches_first_fit, group["count"])
    return on(nodes) if nodes else None


def gpus(folder: Path, pool: Executor, policies: Sequence[str], cases: Sequence[str]) -> None:
    """Print the GPUs on which each policy waits no longer than first fit does on the whole cluster."""
    replay_all(folder, pool, [Variant(case) for case in cases], ())
    searches = {run: pool.submit(smallest_cluster, folder, *run) for run in product(cases, policies)}

    def cell(case: str, policy: str) -> str:
        if not (variant := searches[case, policy].result()):
            return "more"
        broken = compare(folder, variant, policy).broken_guards
        change = f"{variant.gpus / Variant(case).gpus - 1:+.0%}"
        return f"{variant.gpus} ({'; '.join([change, *broken])})"

    heading("GPUs for first fit's waits", "First fit", *(TITLES[policy] for policy in policies))
    for case in cases:
        row(case, str(Variant(case).gpus), *(cell(case, policy) for policy in policies))
    print(
        "\nThe mean and GPU-weighted waits are no longer than first fit's on the whole cluster, with at most "
        f"1% unmet and {LEAST_WORK_ON_FEWER:.0%} of its job GPU-hours done. Any other guard that is broken "
        "is named. Nodes are found by bisection, so a smaller cluster may pass by chance."
    )


def shifts(folder: Path, pool: Executor, policies: Sequence[str], cases: Sequence[str]) -> None:
    """Print the gain in mean wait when each case begins some days later, and ends as before."""
    variants = {case: [Variant(case, days_later=days) for days in DAYS_LATER] for case in cases}
    replay_all(folder, pool, [variant for each in variants.values() for variant in each], policies)
    starts = (f"{days} days later" if days else "As given" for days in DAYS_LATER)
    heading("Gain in mean wait", "Policy", *starts, "Most over least")
    for case, policy in product(cases, policies):
        found = [compare(folder, variant, policy) for variant in variants[case]]
        gains = [each.gain() for each in found]
        cells = (f"{each.gain():.2f}{' †' if each.broken_guards else ''}" for each in found)
        row(case, TITLES[policy], *cells, f"{max(gains) / min(gains):.2f}")
    print("\n† It breaks a guard.")


def warn_of_other_code(folder: Path, modes: Sequence[str]) -> None:
    for mode in modes:
        if any(source_digest() not in path.read_text() for path in (folder / mode).glob("*.json")):
            print(f"{folder / mode} has results of other code. Delete it to redo them.", file=sys.stderr)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, help="where to keep the results, and to resume from")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="how many replays run at once")
    parser.add_argument("--parts", nargs="+", choices=("gpus", "rows", "shifts"), help="by default, all")
    parser.add_argument(
        "--modes",
        nargs="*",
        choices=MODES,
        default=MODES,
        help="gpuplan's modes, or none for the baselines alone; gpus and shifts use only the last",
    )
    parser.add_argument(
        "--baselines",
        nargs="*",
        choices=BASELINES[1:],
        default=BASELINES[1:],
        help="those to run beside first fit; gpus and shifts use only the strong ones",
    )
    parser.add_argument(
        "--situations", nargs="+", choices=SITUATIONS, default=list(SITUATIONS), help="for rows"
    )
    parser.add_argument("--cases", nargs="+", choices=SIZED_CASES, help="for gpus and shifts")
    given = parser.parse_args()
    if given.workers < 1:
        parser.error("--workers must be at least 1")
    return given


def main() -> int:
    given = _options()
    if not REFERENCE:
        print("Skipped: set GPUPLAN_REFERENCE_DATA to the folder with the referee and its cases.")
        return 0
    targets = {}
    with (
        TemporaryDirectory() as scratch,
        ProcessPoolExecutor(given.workers, initializer=tune_garbage_collector) as pool,
    ):
        folder = given.results or Path(scratch)
        warn_of_other_code(folder, given.modes)
        strongest = [*given.modes[-1:], *(each for each in given.baselines if each in STRONG_BASELINES)]
        for part in given.parts or ("gpus", "rows", "shifts"):
            if part == "gpus":
                gpus(folder, pool, strongest, given.cases or SIZED_CASES)
            elif part == "rows":
                targets = rows(folder, pool, given.modes, given.baselines, given.situations)
            else:
                shifts(folder, pool, strongest, given.cases or SMALL_CASES)
    return verdict(targets)


if __name__ == "__main__":
    sys.exit(main())
