"""Rebuild the replay cases from public traces that you have downloaded. docs/benchmarks.md names the sources.

python -m benchmarks.build_cases --demand burstgpt_hourly.csv --itp06 cluster06.csv --out cases

The jobs and the demand's shape are real, but from unrelated systems, and the cluster's size is chosen here.
"""

import argparse
import json
import math
import sys
from pathlib import Path

import numpy as np
import pandas as pd

HISTORY, REPLAYED = pd.Timedelta(days=28), pd.Timedelta(days=21)
NODE_GPUS, BATCH_LOAD, SERVICE_SHARE = 8, 0.95, 0.4
ITP_FIRST_DAY = pd.Timestamp("2021-03-04", tz="UTC")
PHILLY_FIRST_DAY = pd.Timestamp("2017-09-27", tz="UTC")
DEMAND_FIRST_WEEKDAY = 2  # BurstGPT has no dates, and its day 0 behaves as a Wednesday.
TIME = "%Y-%m-%dT%H:%M:%SZ"


def read(path: Path, columns: dict[str, type]) -> pd.DataFrame:
    try:
        return pd.read_csv(path, usecols=list(columns), dtype=columns)
    except (OSError, ValueError) as error:
        sys.exit(f"{path}: cannot be read as a CSV with the columns {', '.join(columns)} ({error})")


def itp_jobs(path: Path) -> pd.DataFrame:
    trace = read(path, {"submission_time": float, "duration": float, "num_gpu": int})
    submitted = ITP_FIRST_DAY + pd.to_timedelta(trace["submission_time"], unit="s")
    return pd.DataFrame({"submitted": submitted, "gpus": trace["num_gpu"], "run_seconds": trace["duration"]})


def philly_jobs(path: Path) -> pd.DataFrame:
    trace = read(path, {"timestamp": str, "duration": float, "num_gpus": int, "cluster": str})
    jobs = trace.rename(columns={"num_gpus": "gpus", "duration": "run_seconds", "cluster": "team"})
    jobs["submitted"] = pd.to_datetime(trace["timestamp"], utc=True)
    return jobs[["submitted", "gpus", "run_seconds", "team"]]


TRACES = {
    "philly": (philly_jobs, PHILLY_FIRST_DAY),
    **dict.fromkeys(("itp02", "itp04", "itp06"), (itp_jobs, ITP_FIRST_DAY)),
}


def kept_jobs(jobs: pd.DataFrame, first_day: pd.Timestamp) -> pd.DataFrame:
    in_period = jobs["submitted"].between(first_day, first_day + HISTORY + REPLAYED, "left")
    power_of_two = (jobs["gpus"] > 0) & (jobs["gpus"] & (jobs["gpus"] - 1) == 0)
    kept = jobs[in_period & power_of_two & (jobs["run_seconds"] > 0)].sort_values("submitted", kind="stable")
    kept.insert(0, "id", [f"j{index}" for index in range(len(kept))])
    return kept


def batch_nodes(jobs: pd.DataFrame, start: pd.Timestamp) -> int:
    """Only the work that could be done before the replay's end counts."""
    replayed = jobs[jobs["submitted"] >= start]
    seconds_left = (start + REPLAYED - replayed["submitted"]).dt.total_seconds()
    work = replayed["gpus"] @ np.minimum(replayed["run_seconds"], seconds_left)
    return math.ceil(work / (REPLAYED.total_seconds() * NODE_GPUS * BATCH_LOAD))


def service_demand(requests: np.ndarray, first_day: pd.Timestamp, max_gpus: int) -> pd.DataFrame:
    times = pd.date_range(first_day, first_day + HISTORY + REPLAYED, freq="h", inclusive="left")
    aligned = requests[24 * ((first_day.weekday() - DEMAND_FIRST_WEEKDAY) % 7) :][: len(times)]
    if len(aligned) < len(times):
        sys.exit("--demand: the series is too short. Give all 61 days, with a row for each hour.")
    peak = np.quantile(aligned[times < first_day + HISTORY], 0.99)
    gpus = np.ceil(aligned / peak * max_gpus).clip(1, max_gpus).astype(int)
    return pd.DataFrame({"time": times, "service": "chat", "gpus": gpus})


def write_case(folder: Path, trace: pd.DataFrame, first_day: pd.Timestamp, requests: np.ndarray) -> None:
    jobs, start = kept_jobs(trace, first_day), first_day + HISTORY
    for_jobs = batch_nodes(jobs, start)
    if not (for_service := round(SERVICE_SHARE * for_jobs)):
        sys.exit(f"--{folder.name}: too few jobs were submitted from {start:%Y-%m-%d}. Give the whole trace.")
    max_gpus = for_service * NODE_GPUS
    service = {"name": "chat", "priority": 5, "min_gpus": 1, "max_gpus": max_gpus, "swap_cap": max_gpus // 4}
    case = {
        "start": f"{start:{TIME}}",
        "end": f"{start + REPLAYED:{TIME}}",
        "step_minutes": 30,
        "nodes": [{"name": "node", "count": for_jobs + for_service, "gpus": NODE_GPUS}],
        "services": [service],
    }
    demand = service_demand(requests, first_day, max_gpus)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "case.json").write_text(json.dumps(case, indent=2) + "\n")
    jobs.to_csv(folder / "jobs.csv", index=False, date_format=TIME, float_format="%.0f")
    demand.to_csv(folder / "demand.csv", index=False, date_format=TIME)
    print(f"{folder}: {len(jobs):,} jobs, {for_jobs} nodes for them and {for_service} for the service")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--demand", type=Path, required=True, help="BurstGPT's requests in each hour")
    parser.add_argument("--out", type=Path, required=True, help="gets a folder for each trace given")
    for name in TRACES:
        parser.add_argument(f"--{name}", type=Path, metavar="TRACE")
    given = parser.parse_args()
    if not (paths := {name: path for name in TRACES if (path := getattr(given, name))}):
        parser.error(f"give at least one of --{', --'.join(TRACES)}")
    hourly = read(given.demand, {"day": int, "hour": int, "conversation": float}).sort_values(["day", "hour"])
    for name, path in paths.items():
        read_jobs, first_day = TRACES[name]
        write_case(given.out / name, read_jobs(path), first_day, hourly["conversation"].to_numpy())


if __name__ == "__main__":
    main()
