"""The run-time forecaster on the public replay cases and on synthetic history, retrained every day.

GPUPLAN_REFERENCE_DATA=... python benchmarks/run_time.py

Jobs start as the referee's first fit starts them, so these figures do not move with the planner.
"""

import os
import runpy
import sys
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.forecast.run_time.backtesting import backtest, metrics
from gpuplan.forecast.run_time.model import RunTimeForecaster
from gpuplan.forecast.run_time.training import train
from gpuplan.ingest.export import ReadOptions
from gpuplan.ingest.jobs import as_of, job_specs, start_instants, to_times
from gpuplan.integrations.exports import read_file
from gpuplan.model.forecasts import chances_at
from gpuplan.model.units import DAY, HOUR, WEEK
from gpuplan.simulation.synthetic.jobs import synthetic_jobs

CASES = ("itp02", "itp04", "itp06", "philly")
# It starts with almost no history. It is reported, and the targets are set on the others.
FURTHER_CASE = "plain-itp01"
HOURS_AHEAD = np.array([6, 24, 72, 168])


def queued(referee, folder):
    export = read_file(folder / "jobs.csv", Settings.model_construct(nodes=()), ReadOptions())
    export.refuse_bad_rows(folder / "jobs.csv")
    case, jobs = referee["Case"](folder), export.table
    starts = dict.fromkeys(case.jobs, case.end + 1)
    starts |= {part.workload: part.start for part in referee["baseline"](case, strict=False)}
    return jobs.assign(started=to_times(jobs["id"].map(starts))), np.arange(case.start, case.end, DAY)


def outlasting(model, jobs, now):
    """Of the GPUs held now: how many, then how many are forecast to be held later, and how many are."""
    running = jobs.loc[as_of(jobs, now).query("outcome == 'running'").index]
    curves = RunTimeForecaster(model, jobs, now).forecast(list(job_specs(running)), now)
    times = (now - start_instants(running)).to_numpy()[:, None] + np.append(0, HOURS_AHEAD) * HOUR
    chances, still = chances_at(curves, times), running[["run_seconds"]].to_numpy() > times
    return running["gpus"].to_numpy() @ np.array([chances / chances[:, :1], still])


def replay_case(name, jobs, days):
    models = {day: train(jobs, day) for day in days}
    figures = metrics(pd.concat(backtest(model, jobs, day, day + DAY) for day, model in models.items()))
    untrained = metrics(backtest(None, jobs, days[0], days[-1] + DAY))
    naive = min(figures["log_error_of_last_three"], figures["log_error_of_history_median"])
    print(
        f"{name}: log error {figures['log_error']:.3f} (no booster {untrained['log_error']:.3f}, "
        f"better naive {naive:.3f}), P90 coverage {figures['p90_coverage']:.1%}, "
        f"loss {figures['loss']:.3f} (no booster {untrained['loss']:.3f})"
    )
    kept = sum(model.booster is not None for model in models.values())
    change = figures["log_error"] / untrained["log_error"]
    print(f"  the booster changes log error by {change - 1:+.1%}, and was kept on {kept} of {len(days)} days")
    held = sum(outlasting(model, jobs, day + 12 * HOUR) for day, model in models.items())
    for hours, (forecast, observed) in zip(HOURS_AHEAD, (held / held[:, :1]).T[1:], strict=True):
        print(f"  running GPUs still held {hours} h later: forecast {forecast:.1%}, observed {observed:.1%}")
    return figures["log_error"] / naive, change, figures["p90_coverage"]


def synthetic():
    settings = Settings.model_validate({"nodes": [{"name": "node", "count": 16, "gpus": 8}]})
    jobs = synthetic_jobs(settings, 0, 5 * WEEK)
    judged = backtest(train(jobs, 4 * WEEK), jobs, 4 * WEEK, 5 * WEEK)
    described = judged[judged["id"].isin(jobs.dropna(subset="params_b")["id"])]
    alone = jobs.assign(team=jobs["id"])  # No job then has any peers.
    stages = {
        "prior": backtest(None, alone, 4 * WEEK, 5 * WEEK),
        "with peers": backtest(None, jobs, 4 * WEEK, 5 * WEEK),
        "with booster": judged,
    }
    for kind, rows in described.groupby("kind"):
        print(f"Synthetic {kind}, {len(rows)} described jobs:")
        for stage, table in stages.items():
            figures = metrics(table.loc[rows.index])
            print(
                f"  {stage}: log error {figures['log_error']:.3f}, P90 coverage {figures['p90_coverage']:.1%}"
            )


def main():
    synthetic()
    if not os.environ.get("GPUPLAN_REFERENCE_DATA"):
        return print("Replay cases skipped: set GPUPLAN_REFERENCE_DATA to the folder with the public data.")
    folder = Path(os.environ["GPUPLAN_REFERENCE_DATA"])
    referee = runpy.run_path(str(folder / "referee" / "replay.py"))
    results = [replay_case(name, *queued(referee, folder / "replay" / name)) for name in CASES]
    replay_case(FURTHER_CASE, *queued(referee, folder / "suite" / FURTHER_CASE))
    to_naive, to_untrained, coverage = np.array(results).T
    mean, boosted = geometric_mean(to_naive), geometric_mean(to_untrained)
    print(f"Log error is {1 - mean:.1%} below the better naive forecast's, in the geometric mean")
    print(f"Log error is {1 - boosted:.1%} lower with the booster than without, in the geometric mean")
    targets = {
        "log error at least 7% below the better naive forecast's": mean <= 0.93,
        "log error above the better naive forecast's on no case": to_naive.max() <= 1,
        "log error at least 3% lower with the booster than without": boosted <= 0.97,
        "log error over 1% higher with the booster on no case": to_untrained.max() <= 1.01,
        "P90 coverage from 85% to 95% on every case": coverage.min() >= 0.85 and coverage.max() <= 0.95,
    }
    for target, is_met in targets.items():
        print(f"{'met   ' if is_met else 'MISSED'}  {target}")
    return None if all(targets.values()) else "A target was missed."


if __name__ == "__main__":
    sys.exit(main())
