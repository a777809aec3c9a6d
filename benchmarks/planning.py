"""The planners' quality and speed on synthetic problems: `python -m benchmarks.planning [--fast]`.

Quality is the objective over the bound in bounds.json. Fast mode's time is the warm median of CPU time from a
loaded problem to a checked plan; full mode's is one run by the clock. The referee's plain FIFO, from
GPUPLAN_REFERENCE_DATA, is timed in the same run.
"""

import argparse
import json
import os
import runpy
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import gpuplan
from benchmarks.tables import heading, row, verdict
from gpuplan.model.plan import Plan
from gpuplan.model.problem import Problem
from gpuplan.model.score import score

SCENARIOS = Path(__file__).parents[1] / "configs" / "scenarios"
BOUNDS = json.loads(Path(__file__).with_name("bounds.json").read_text())
# Dharma AI's own figures, on its own instances: utilization under FIFO and its allocator, value, and time.
STUDY = {
    "mixed-control": "51.6% → 72.4%, +54.8%, 1 ms",
    "realtime-contention": "75.0% → 80.2%, +24.6%, 1 ms",
    "training-heavy": "53.6% → 87.0%, +105.1%, 2 ms",
    "large-mixed": "76.8% → 82.7%, +43.8%, 2 ms",
    "oversubscribed": "85.4% → 87.5%, +33.6%, 1 ms",
    "scale-test": "44.9% → 44.9%, +15.9%, 15 ms",
    "uniform-priority": "76.8% → 87.5%, +23.1%, 2 ms",
}
SMALL, LARGE = list(STUDY), ["busy-256", "busy-2048"]
LIMIT_SECONDS = dict.fromkeys(SMALL, 30) | dict.fromkeys(LARGE, 60)
BESIDE_FIFO = "Utilization, FIFO → ours", "Value, FIFO → ours"
ALWAYS_COMPILE = "from gpuplan.optimizer import planner; planner.MOST_INTERPRETED_WORK = 0"
CAVEAT = (
    "The seven scenarios are synthetic reconstructions of the study's shapes. They share only its numbers "
    "of GPUs and workloads, so the gains are not like for like."
)


def fast_table() -> dict[str, bool]:
    heading(
        "Fast mode",
        "Quality",
        *BESIDE_FIFO,
        "ms",
        "Referee's FIFO, ms",
        "The study: utilization, value, time",
    )
    quality, took, ratio = {}, {}, {}
    for name in SMALL + LARGE:
        problem = load(name)
        made = gpuplan.plan(problem)
        quality[name] = made.objective / BOUNDS[name]
        took[name], *referee = milliseconds(partial(gpuplan.plan, problem), *referees_fifo(name))
        if referee:
            ratio[name] = took[name] / referee[0]
        times = f"{took[name]:.2f}", f"{referee[0]:.2f}" if referee else ""
        row(name, f"{quality[name]:.1%}", *beside_fifo(problem, made), *times, STUDY.get(name, ""))
    print(f"\n{CAVEAT}")
    growth, megabytes = took["busy-2048"] / took["busy-256"], peak_megabytes("busy-2048")
    targets = quality_targets("fast", quality, mean=0.98, each=0.93) | {
        f"fast, busy-256: quality {quality['busy-256']:.1%} ≥ 96%": quality["busy-256"] >= 0.96,
        f"fast, busy-2048: quality {quality['busy-2048']:.1%} ≥ 98%": quality["busy-2048"] >= 0.98,
        f"fast, busy-2048: {growth:.1f} times its time on busy-256 ≤ 15": growth <= 15,
        f"fast, busy-2048: peak memory {megabytes:.0f} MB < 1,000": megabytes < 1000,
    }
    if not ratio:
        print("\nTwo targets were not checked: timing the referee's FIFO needs GPUPLAN_REFERENCE_DATA.")
        return targets
    small, large = statistics.geometric_mean(ratio[name] for name in SMALL), ratio["busy-256"]
    return targets | {
        f"fast, the seven: {small:.2f} times the referee's FIFO's time (geometric mean) ≤ 1": small <= 1,
        f"fast, busy-256: {large:.3f} times the referee's FIFO's time ≤ 0.05": large <= 0.05,
    }


def first_run_table() -> dict[str, bool]:
    """The whole command with an empty cache, beside the faster of two warm ones."""
    heading(
        "`gpuplan plan`, seconds of CPU (and by the clock)", "First run", "Next run", "With compiled kernels"
    )
    ratios: list[float] = []
    for name in SMALL:
        with TemporaryDirectory() as cache:
            first, again = (command_seconds(name, NUMBA_CACHE_DIR=cache) for _ in range(2))
        compiled = command_seconds(name, ALWAYS_COMPILE)  # `fast_table` has filled the usual cache.
        ratios += (cold / min(warm) for cold, *warm in zip(first, again, compiled, strict=True))
        row(name, *(f"{cpu:.2f} ({clock:.2f})" for cpu, clock in (first, again, compiled)))
    return {
        f"first run, the seven: at most {max(ratios):.2f} times the warm command's time ≤ 3": max(ratios) <= 3
    }


def command_seconds(name: str, preamble: str = "", **variables: str) -> tuple[float, float]:
    """The CPU time of `gpuplan plan` in a new process, and its time by the clock."""
    program = f"{preamble}\nfrom gpuplan.cli.app import main; main()"
    command = [sys.executable, "-c", program, "plan", str(SCENARIOS / f"{name}.json")]
    before = os.times()
    subprocess.run(command, env=os.environ | variables, capture_output=True, check=True)
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return cpu, after.elapsed - before.elapsed


def full_table() -> dict[str, bool]:
    heading("Full mode", "Quality", *BESIDE_FIFO, "Proven gap", "Seconds", "Limit", "Warnings")
    quality, share, targets = {}, {}, {}
    for name, limit in LIMIT_SECONDS.items():
        problem = load(name)
        fast, began = gpuplan.plan(problem).objective / BOUNDS[name], time.monotonic()
        made = gpuplan.plan(problem, "full", time_limit=limit)
        seconds = time.monotonic() - began
        quality[name], share[name] = made.objective / BOUNDS[name], seconds / limit
        gap = "none" if made.gap is None else f"{made.gap:.2%}"
        times = f"{seconds:.1f}", str(limit)
        row(name, f"{quality[name]:.2%}", *beside_fifo(problem, made), gap, *times, " ".join(made.warnings))
        if name in LARGE:
            targets[f"full, {name}: quality {quality[name]:.2%} > fast's {fast:.2%}"] = quality[name] > fast
    longest = max(share.values())
    targets[f"full, all nine: the longest takes {longest:.0%} of its limit ≤ 110%"] = longest <= 1.1
    return quality_targets("full", quality, mean=0.995, each=0.97) | targets


def quality_targets(mode: str, quality: dict[str, float], mean: float, each: float) -> dict[str, bool]:
    average, least = statistics.mean(quality[name] for name in SMALL), min(quality[name] for name in SMALL)
    return {
        f"{mode}, the seven: mean quality {average:.2%} ≥ {mean:.1%}": average >= mean,
        f"{mode}, the seven: least quality {least:.2%} ≥ {each:.0%}": least >= each,
    }


def load(name: str) -> Problem:
    return gpuplan.load_problem(SCENARIOS / f"{name}.json")


def beside_fifo(problem: Problem, made: Plan) -> tuple[str, str]:
    ours, fifo = score(problem, made), score(problem, gpuplan.plan(problem, "fifo"))
    value = f"{fifo.value:,.0f} → {ours.value:,.0f} ({ours.value / fifo.value - 1:+.1%})"
    return f"{fifo.utilization:.1%} → {ours.utilization:.1%}", value


def milliseconds(*works: Callable[[], object]) -> list[float]:
    """Warm medians of at least three runs. The works take turns, so that a busy spell slows them alike."""
    rounds: list[list[float]] = []
    while len(rounds) < 4 or sum(map(sum, rounds)) < 1:
        rounds.append(
            [timeit.timeit(work, "gc.enable()", timer=time.process_time, number=1) for work in works]
        )
    return [1000 * statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def referees_fifo(name: str) -> list[Callable[[], object]]:
    folder = os.environ.get("GPUPLAN_REFERENCE_DATA")
    if not folder or name == "busy-2048":  # There it takes minutes.
        return []
    fifo = runpy.run_path(f"{folder}/referee/grid.py")["fifo"]
    return [partial(fifo, json.loads((SCENARIOS / f"{name}.json").read_text()))]


def peak_megabytes(name: str) -> float:
    """The most memory that a fresh process holds while it loads and plans the problem."""
    program = (
        "import resource, sys, gpuplan; gpuplan.plan(gpuplan.load_problem(sys.argv[1])); "
        "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    )
    peak = int(subprocess.check_output([sys.executable, "-c", program, SCENARIOS / f"{name}.json"]))
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--fast", action="store_true", help="leave out full mode, which takes up to six minutes"
    )
    only_fast = parser.parse_args().fast
    held = fast_table() | first_run_table() | ({} if only_fast else full_table())
    sys.exit(verdict(held))
