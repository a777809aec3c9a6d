"""The planners' quality and speed on synthetic problems: `python -m benchmarks.planning [--full]`.

Quality is the objective over the bound in bounds.json. Time is the warm median of CPU time from a loaded
problem to a checked plan. With GPUPLAN_REFERENCE_DATA set, the referee's plain FIFO is timed in the same run.
"""

import argparse
import json
import os
import runpy
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from gpuplan.config.problem_file import load_problem
from gpuplan.domain.cluster import DEFAULT_POOL, Node
from gpuplan.domain.plan import Proposal
from gpuplan.domain.problem import Job, Problem, RiskTable, Service
from gpuplan.domain.score import score
from gpuplan.domain.survival import SurvivalCurve
from gpuplan.domain.units import HOUR
from gpuplan.planning.planner import plan

SCENARIOS = Path(__file__).parents[1] / "configs" / "scenarios"
BOUNDS = json.loads(Path(__file__).with_name("bounds.json").read_text())
SMALL = [name for name in BOUNDS if not name.startswith("busy")]
LARGE = ["busy-256", "busy-2048"]


def milliseconds(work: Callable[[], object]) -> float:
    """The median of at least three runs, and of as many as fit in half a second."""
    work()
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.5:
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return 1000 * statistics.median(times)


def referee_milliseconds(name: str) -> float:
    folder = os.environ.get("GPUPLAN_REFERENCE_DATA")
    if not folder or name == "busy-2048":  # There it takes minutes.
        return float("nan")
    fifo = runpy.run_path(f"{folder}/referee/grid.py")["fifo"]
    return milliseconds(partial(fifo, json.loads((SCENARIOS / f"{name}.json").read_text())))


def fast_table() -> None:
    row("Scenario", "Quality", "Utilization, FIFO → fast", "Value", "ms", "× referee's FIFO", header=True)
    quality, ratio = {}, {}
    for name in SMALL + LARGE:
        problem = load_problem(SCENARIOS / f"{name}.json")
        fast, fifo = score(problem, plan(problem)), score(problem, plan(problem, "fifo"))
        took = milliseconds(partial(plan, problem))
        quality[name], ratio[name] = fast.objective / BOUNDS[name], took / referee_milliseconds(name)
        utilization = f"{fifo.utilization:.1%} → {fast.utilization:.1%}"
        value = f"{fast.value / fifo.value - 1:+.1%}"
        row(name, f"{quality[name]:.1%}", utilization, value, f"{took:.1f}", f"{ratio[name]:.2f}")
    mean_ratio = np.exp(np.mean(np.log([ratio[name] for name in SMALL])))
    row(
        "mean of the seven",
        f"{np.mean([quality[name] for name in SMALL]):.1%}",
        "",
        "",
        "",
        f"{mean_ratio:.2f}",
    )


def full_table() -> None:
    row("Scenario", "Fast", "Full", "Proven gap", "Seconds", "Limit", "Warnings", header=True)
    for name in SMALL + LARGE:
        problem, limit = load_problem(SCENARIOS / f"{name}.json"), 30 if name in SMALL else 60
        fast, began = plan(problem), time.monotonic()
        full = plan(problem, "full", time_limit=limit)
        seconds = f"{time.monotonic() - began:.1f}"
        qualities = (f"{made.objective / BOUNDS[name]:.2%}" for made in (fast, full))
        gap = "none" if full.gap is None else f"{full.gap:.2%}"
        row(name, *qualities, gap, seconds, str(limit), " ".join(full.warnings))


def live_table() -> None:
    row("Jobs waiting, on 704 GPUs", "ms to build", "ms with 50 moves", header=True)
    for waiting in (20, 200, 1000):
        solve = partial(plan, live_problem(waiting), proposal=Proposal())
        row(str(waiting), *(f"{milliseconds(partial(solve, moves=moves)):.1f}" for moves in (0, 50)))


def live_problem(waiting: int) -> Problem:
    """Shaped like the control cycle's: 300 running jobs, two services, survival curves and a week of risk."""
    dice = np.random.default_rng(0)
    nodes = tuple(Node(f"node-{index}", 8) for index in range(88))
    free = [gpu for node in nodes for gpu in node.gpu_names()]
    jobs = []
    for index, size in enumerate(dice.choice([1, 1, 1, 2, 4], 300).tolist()):
        holding = tuple(free.pop(0) for _ in range(size))
        jobs.append(Job(f"running-{index}", size, dice.lognormal(2, 1.5), holding=holding))
    for index, size in enumerate(dice.choice([1, 1, 1, 2, 4, 8, 16], waiting).tolist()):
        curve = SurvivalCurve.log_normal(dice.lognormal(0, 1.5) * HOUR, 1.5)
        jobs.append(Job(f"job-{index}", size, curve.quantile(0.7) / HOUR, wait_cost=1, survival=curve))
    day = 0.65 - 0.35 * np.cos(np.arange(48) / 48 * 2 * np.pi)
    services = []
    for peak in (128, 64):
        holding = tuple(free.pop() for _ in range(peak // 3))
        services.append(Service(f"peak-{peak}", tuple((peak * day).tolist()), 1, peak, peak // 4, 5, holding))
    hours = np.geomspace(0.25, 168, 32)
    cost = np.maximum(0, np.arange(705) - 60 - 3 * hours[:, None]) ** 2 / 100
    return Problem(nodes, tuple(services), tuple(jobs), risk=RiskTable(hours, {DEFAULT_POOL: cost}))


def row(*cells: str, header: bool = False) -> None:
    line = f"| {' | '.join(cell.replace('nan', '') for cell in cells)} |"
    print(f"\n{line}\n{'|---' * len(cells)}|" if header else line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="also run full mode, for up to six minutes")
    with_full = parser.parse_args().full
    fast_table()
    live_table()
    if with_full:
        full_table()
