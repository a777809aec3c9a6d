"""The product on the four public cases: `python -m benchmarks.replay [--policy NAME]... [--cases FOLDER]`.

Each case is replayed by the real command, in fast mode and in full. GPUPLAN_REFERENCE_DATA, if set, adds
the mixed cases and an independent referee, which checks each result and supplies the targets' figures.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from statistics import fmean, geometric_mean

from benchmarks.tables import heading, row, verdict
from gpuplan.simulation.policies import POLICIES

CASES = ("philly", "itp04", "itp06", "itp02")
MIXED = ("mixed-itp04", "mixed-itp06", "mixed-itp02")
GPUPLAN = Path(sys.executable).with_name("gpuplan")
REFERENCE = os.environ.get("GPUPLAN_REFERENCE_DATA")
WAITS = ("mean_wait_hours", "gpu_weighted_wait_hours", "p99_wait_hours", "max_wait_hours")


def replay(case: Path, out: Path, options: list[str], gpuplan: Path = GPUPLAN) -> dict:
    """The replay's summary, with the memory and CPU time that it took."""
    command = [gpuplan, "replay", case, "--out", out, *options]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The replay of {case} failed.")
    gigabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    cost = {"seconds": usage.ru_utime + usage.ru_stime, "gigabytes": gigabytes}
    return json.loads((out / "summary.json").read_text()) | cost


def judge(case: Path, out: Path, options: list[str]) -> dict:
    summary = replay(case, out / case.name, options)
    if not REFERENCE:
        return summary | {
            "replay": summary["policies"][summary["policy"]],
            "first_fit": summary["policies"]["first-fit"],
        }
    referee = [sys.executable, f"{REFERENCE}/referee/replay.py", case, out / case.name]
    judged = subprocess.run(referee, capture_output=True, text=True)
    if judged.returncode:
        sys.exit(f"The referee refuses {case}:\n{judged.stdout}{judged.stderr}")
    return summary | json.loads(judged.stdout)


def policy_table(results: dict[str, dict]) -> None:
    for name, result in results.items():
        print(f"\n{name}: {result['seconds']:.0f} s of CPU time, {result['gigabytes']:.1f} GB")
        waits = ("Mean wait, h", "GPU-weighted", "P99", "Longest")
        heading(
            "Policy", "Unmet", "Worst 5 min", *waits, "GPUs busy", "Job GPU-h", "Lost GPU-h", "Promises kept"
        )
        for policy, figures in result["policies"].items():
            row(
                POLICIES[policy].title,
                f"{figures['unmet_demand']:.2%}",
                f"{max(service['worst_five_minutes'] for service in figures['services'].values()):.0%}",
                f"{figures[WAITS[0]]:.2f}",
                *(f"{figures[wait]:.1f}" for wait in WAITS[1:]),
                f"{figures['utilization']:.1%}",
                f"{figures['batch_gpu_hours']:,.0f}",
                f"{figures['lost_gpu_hours']:,.0f}",
                "" if figures["promises_kept"] is None else f"{figures['promises_kept']:.0%}",
            )


def lending_targets(results: dict[str, dict]) -> dict[str, bool]:
    pairs = [(result["replay"], result["first_fit"]) for result in results.values()]
    unmet = [ours["unmet_demand"] for ours, _ in pairs]
    gains = [theirs["mean_wait_hours"] / ours["mean_wait_hours"] for ours, theirs in pairs]
    gain = geometric_mean(gains)
    return {
        f"unmet demand: at most {max(unmet):.2%} (1%)": max(unmet) <= 0.01,
        f"unmet demand: {fmean(unmet):.2%} on average (0.5%)": fmean(unmet) <= 0.005,
        f"mean wait: {gain:.2f} times lower than first fit's in the geometric mean (4.5)": gain >= 4.5,
        f"mean wait: at least {min(gains):.2f} times lower (1.5)": min(gains) >= 1.5,
        "GPU-weighted, P99 and longest waits: no worse than first fit's": all(
            ours[wait] <= theirs[wait] for ours, theirs in pairs for wait in WAITS
        ),
        "job GPU-hours: at least 99.5% of first fit's": all(
            ours["batch_gpu_hours"] >= 0.995 * theirs["batch_gpu_hours"] for ours, theirs in pairs
        ),
    }


def milp_targets(fast: dict[str, dict], full: dict[str, dict]) -> dict[str, bool]:
    """Full mode beside fast mode. Only the mixed cases have priorities, sizes and stops to choose among."""
    figures = {"mean_wait_hours": ".2f", "weighted_completion_hours": ".2f", "unmet_demand": ".2%"}
    heading("Fast mode → full mode", "Mean wait, h", "Weighted completion, h", "Unmet", "CPU seconds")
    for name in full:
        ours, theirs = full[name]["replay"], fast[name]["replay"]
        cells = (f"{theirs[key]:{form}} → {ours[key]:{form}}" for key, form in figures.items())
        row(name, *cells, f"{full[name]['seconds']:.0f}")

    def change(names: tuple[str, ...], key: str) -> float:
        return geometric_mean(full[name]["replay"][key] / fast[name]["replay"][key] for name in names) - 1

    wait = change(CASES, "mean_wait_hours")
    targets = {f"full mode's mean wait: {wait:+.1%} in the geometric mean (+3%)": wait <= 0.03}
    if MIXED[0] in full:
        sooner = change(MIXED, "weighted_completion_hours")
        targets[f"full mode's weighted completion on the mixed cases: {sooner:+.1%} (-5%)"] = sooner <= -0.05
    return targets


def forecast_targets(results: dict[str, dict]) -> dict[str, bool]:
    heading("Case", "Log error", "Better naive", "P90 coverage")
    ratios, coverages = [], []
    for name, result in results.items():
        found = result["forecasts"]
        naive = min(found["log_error_of_last_three"], found["log_error_of_history_median"])
        row(name, f"{found['log_error']:.3f}", f"{naive:.3f}", f"{found['p90_coverage']:.1%}")
        ratios.append(found["log_error"] / naive)
        coverages.append(found["p90_coverage"])
    gain = 1 - geometric_mean(ratios)
    return {
        "log error: no worse than the better naive forecast's on each": max(ratios) <= 1,
        f"log error: {gain:.1%} lower in the geometric mean (7%)": gain >= 0.07,
        "P90 coverage: 85% to 95% on each": all(0.85 <= coverage <= 0.95 for coverage in coverages),
    }


def cost_targets(case: Path, whole: dict, out: Path) -> dict[str, bool]:
    start, end = (datetime.fromisoformat(whole[edge]) for edge in ("start", "end"))
    tenth = replay(case, out, [f"--until={(start + (end - start) / 10).isoformat()}"])
    seconds, gigabytes, growth = whole["seconds"], whole["gigabytes"], whole["seconds"] / tenth["seconds"]
    return {
        f"{case.name}: {seconds:.0f} s (300) and {gigabytes:.1f} GB (2)": seconds < 300 and gigabytes < 2,
        f"{case.name}: ten times the days take {growth:.1f} times as long (12)": growth <= 12,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=Path, default=REFERENCE and Path(REFERENCE) / "replay")
    parser.add_argument("--policy", action="append", default=[], help="a baseline to add, or all")
    parser.add_argument("--out", type=Path, help="where to keep the replays")
    given = parser.parse_args()
    if not given.cases:
        print("Skipped: build the cases with benchmarks.build_cases, and name their folder with --cases.")
        return 0
    cases = {name: given.cases / name for name in CASES}
    cases |= {name: Path(REFERENCE, "suite", name) for name in MIXED if REFERENCE}
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:

        def start(name: str, mode: str, others: Sequence[str] = ()) -> Future[dict]:
            options = [f"--policy={policy}" for policy in (mode, *others)]
            return pool.submit(judge, cases[name], (given.out or Path(scratch)) / mode, options)

        runs = (
            {name: start(name, "full") for name in cases},
            {name: start(name, "fast", given.policy if name in CASES else ()) for name in cases},
        )
        full, fast = ({name: run.result() for name, run in each.items()} for each in runs)
        cost = {} if given.policy else cost_targets(cases["philly"], fast["philly"], Path(scratch))
    plain = {name: fast[name] for name in CASES}
    policy_table(
        {n: r | {"policies": {"full": full[n]["policies"]["full"]} | r["policies"]} for n, r in plain.items()}
    )
    targets = lending_targets(plain) | milp_targets(fast, full) | cost
    return verdict(targets | (forecast_targets(plain) if REFERENCE else {}))


if __name__ == "__main__":
    sys.exit(main())
