"""The priority mode in a replay: gpuplan's order, started by the manager's backfill."""

import json

from gpuplan.reports.formatting import hours
from gpuplan.reports.replay import run_replay
from gpuplan.simulation.forecasters import Oracle
from gpuplan.simulation.metrics import replay_metrics
from gpuplan.simulation.policies import POLICIES, choose
from gpuplan.simulation.replay import simulate
from tests.scheduler.builders import chat, cluster
from tests.simulation.builders import start_hours, written_case

LONG_THEN_SHORT = [("first", 0, 8, 1), ("long", 0.1, 8, 10), ("short", 0.2, 8, 1)]


def foreseen(case, policy="priority"):
    return simulate(case, POLICIES[policy].policy(case), Oracle(case))


def test_a_short_job_passes_the_long_one_that_backfill_would_start_first():
    case = written_case(cluster(), 13, LONG_THEN_SHORT)
    assert start_hours(foreseen(case, "backfill")) == {"first": 0, "long": 1, "short": 11}
    assert start_hours(foreseen(case)) == {"first": 0, "short": 1, "long": 2}


def test_nothing_is_lent_or_stopped():
    settings = cluster(chat(max_gpus=4), queues=[{"name": "batch", "checkpointable": True}])
    jobs = [("long", 0, 4, 100), ("short", 5, 4, 1)]
    case = written_case(settings, 8, jobs, demand=[(hour, 1) for hour in range(-2, 8)])
    case.jobs["checkpointable"] = True
    assert start_hours(foreseen(case, "fast"))["short"] == 5
    trace = foreseen(case)
    assert start_hours(trace) == {"long": 0}
    assert replay_metrics(trace).stops == 0


def test_small_jobs_keep_a_wide_one_waiting_no_longer_than_if_gpuplan_reserved_its_node():
    # Whenever a small job ends, another waits, so the node never empties by itself.
    small = [(f"small{number}", max(number - 5, 0) * 0.7, 2, 2.8) for number in range(100)]
    case = written_case(cluster(), 60, sorted([*small, ("wide", 1, 8, 4)], key=lambda job: job[1]))
    assert start_hours(foreseen(case))["wide"] == start_hours(foreseen(case, "fast"))["wide"] < 30


def test_a_slurm_site_sees_the_priority_mode_beside_backfill(tmp_path):
    assert choose([]) == ["fast", "fifo", "first-fit"]
    assert choose(["priority"]) == ["priority", "backfill", "fifo", "first-fit"]
    comparison = run_replay(written_case(cluster(slurm={}), 13, LONG_THEN_SHORT), tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert list(summary["policies"]) == ["fast", "priority", "backfill", "fifo", "first-fit"]
    backfill, ranked = (summary["policies"][name]["mean_wait_hours"] for name in ("backfill", "priority"))
    assert f"the mean wait goes from {hours(backfill)} to {hours(ranked)}" in " ".join(comparison.findings)
