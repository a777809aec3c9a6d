import json
from dataclasses import replace
from statistics import median

import pandas as pd
import pytest
from typer.testing import CliRunner

from gpuplan.cli.app import app
from gpuplan.ingest.jobs import to_instants
from gpuplan.model.cluster import Outage
from gpuplan.model.errors import InputError
from gpuplan.model.units import HOUR, MINUTE, iso
from gpuplan.reports.replay import run_replay
from gpuplan.reports.replay_charts import queue_chart
from gpuplan.simulation.case import load_case
from gpuplan.simulation.forecasters import LearnedForecasts
from gpuplan.simulation.metrics import replay_metrics
from gpuplan.simulation.replay import WithMilp, simulate
from tests.scheduler.builders import NOW, cluster
from tests.simulation.builders import referee, replayed, save_case, start_hours, synthetic_case, written_case


def command(*arguments):
    return CliRunner().invoke(app, ["replay", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_case(synthetic_case(), tmp_path_factory.mktemp("case"))


@pytest.fixture(scope="module")
def out(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    printed = command(folder, "--out", out).stdout
    assert all(title in printed for title in ("gpuplan", "FIFO", "First fit"))
    return out


def summary(out):
    return json.loads((out / "summary.json").read_text())


def test_the_planner_waits_less_than_both_baselines(out):
    waits = {name: found["mean_wait_hours"] for name, found in summary(out)["policies"].items()}
    assert waits["fast"] < waits["first-fit"] < waits["fifo"]


def test_two_runs_give_the_same_allocations(folder, out, tmp_path):
    command(folder, "--out", tmp_path)
    assert (tmp_path / "allocations.csv").read_text() == (out / "allocations.csv").read_text()


@pytest.mark.usefixtures("quick_training")
def test_full_mode_is_repeatable():
    case = synthetic_case(days=1)
    case = replace(case, jobs=case.jobs.assign(checkpointable=True, max_gpus=4 * case.jobs["gpus"]))
    first, second = WithMilp(), WithMilp()
    traces = [simulate(case, policy, LearnedForecasts(case)) for policy in (first, second)]
    assert (traces[0].attempts, traces[0].holdings) == (traces[1].attempts, traces[1].holdings)
    assert any(proposal.plan for proposal in first.proposals)


@pytest.mark.usefixtures("quick_training")
def test_full_mode_proves_its_plans_nearly_best():
    case, policy = synthetic_case(), WithMilp()
    simulate(case, policy, LearnedForecasts(case))
    assert median(proposal.gap for proposal in policy.proposals if proposal.gap is not None) <= 0.02


def test_the_referee_agrees_with_every_figure(folder, out, reference_data):
    verdict, ours = referee(reference_data, folder, out), summary(out)["policies"]
    for theirs, name in [("replay", "fast"), ("fifo", "fifo"), ("first_fit", "first-fit")]:
        assert "weighted_completion_hours" in verdict[theirs]
        assert {key: ours[name][key] for key in verdict[theirs]} == pytest.approx(verdict[theirs], abs=1e-6)


def test_completion_is_weighted_by_priority_and_counts_the_work_left_at_the_end():
    # Two nodes, for 6 hours. node-1 fails at hour 3, and stays down.
    #   done     runs from 0 to 2.                                            It takes  2 h, at priority 4.
    #   stopped  runs from 0 to 3 and keeps 2.5 of its 5 hours: 6 + 2.5.      It takes 8.5 h, at priority 2.
    #   long     comes at 1, and runs from 2 to 12, past the end.             It takes 11 h, at priority 1.
    #   never    comes at 4, and has all its 3 hours ahead at the end: 6 + 3. It takes  5 h, at priority 3.
    jobs = [("done", 0, 8, 2), ("stopped", 0, 8, 5), ("long", 1, 8, 10), ("never", 4, 8, 3)]
    case = written_case(cluster(nodes=2), 6, jobs)
    priorities = case.jobs["id"].map({"done": 4.0, "stopped": 2.0, "long": 1.0, "never": 3.0})
    case = replace(
        case,
        jobs=case.jobs.assign(priority=priorities, checkpointable=True),
        outages=(Outage("node-1", NOW + 3 * HOUR, NOW + 9 * HOUR),),
    )
    found = replay_metrics(replayed(case, "fifo"))
    assert found.weighted_completion_hours == pytest.approx((4 * 2 + 2 * 8.5 + 1 * 11 + 3 * 5) / 10)


@pytest.mark.usefixtures("quick_training")
def test_a_case_that_starts_off_the_half_hour_keeps_its_own_steps(tmp_path, reference_data):
    case = synthetic_case(days=1)
    folder = save_case(replace(case, start=case.start + 11 * MINUTE), tmp_path / "case")
    run_replay(load_case(folder), tmp_path)
    assert referee(reference_data, folder, tmp_path)["replay"]["batch_gpu_hours"] > 0


@pytest.mark.usefixtures("quick_training")
def test_a_real_trace_replays_legally(reference_data, tmp_path):
    case, until = reference_data / "replay" / "itp02", "2021-04-03T00:00:00Z"
    command(case, "--out", tmp_path, "--until", until)
    verdict = referee(reference_data, case, tmp_path, until)
    assert verdict["replay"]["mean_wait_hours"] < verdict["fifo"]["mean_wait_hours"]


@pytest.mark.usefixtures("quick_training")
def test_changing_the_future_changes_no_earlier_decision():
    case, cut = synthetic_case(), NOW + 30 * HOUR
    trace = replayed(case)
    over = {attempt.job.id for attempt in trace.attempts if attempt.ended <= cut}
    jobs, demand, submitted = case.jobs.copy(), case.demand.copy(), to_instants(case.jobs["submitted"])
    unknown = (submitted + jobs["run_seconds"] > cut) | ((submitted >= NOW) & ~jobs["id"].isin(over))
    jobs.loc[unknown, "run_seconds"] *= 3
    jobs.loc[unknown, "outcome"] = "failed"
    jobs.loc[submitted > cut, "gpus"] = 1
    # A surge shows at once, so the samples that are still unknown at the cut may only fall.
    demand.loc[to_instants(demand["time"]) > cut - case.settings.step_seconds, "gpus"] = 0
    demand.loc[to_instants(demand["time"]) > cut, "gpus"] = 16
    other = replayed(replace(case, jobs=jobs, demand=demand))

    def decided(trace, until):
        starts = {(a.job.id, a.started, *a.nodes) for a in trace.attempts if a.started <= until}
        forecasts = {job.id: trace.forecasts[job.id] for job in trace.jobs if job.submitted <= until}
        return starts, forecasts, [holding for holding in trace.holdings["chat"] if holding.since <= until]

    assert decided(other, cut) == decided(trace, cut)
    assert decided(other, case.end) != decided(trace, case.end)


def test_a_job_of_half_the_cluster_starts_under_an_endless_stream_of_small_ones():
    # Sixteen GPUs are offered eighteen GPUs' worth of one-GPU jobs, so no node ever empties by itself.
    stream = [(f"small-{i}", i / 9 - 24, 1, 1.5 + i % 11 / 10) for i in range(9 * 96)]
    case = written_case(cluster(nodes=2), 72, [*stream, ("big", 4, 8, 2)])
    assert "big" not in start_hours(replayed(case, "first-fit"))
    assert start_hours(replayed(case))["big"] < 4 + 60


def test_a_cluster_with_no_service_is_reported_under_every_baseline(tmp_path):
    case = written_case(cluster(), 12, [("a", 0, 8, 5), ("b", 0, 8, 5)])
    found = run_replay(case, tmp_path, ["least-attained-service", "reactive-shortest-first", "night-window"])
    assert [figures.mean_wait_hours for figures in found.figures.values()] == [2.5] * 5
    assert found.findings[0].startswith("Jobs ask for 83% of the cluster's GPU time")
    assert list(pd.read_csv(tmp_path / "forecasts.csv")["id"]) == ["a", "b"]
    page = (tmp_path / "report.html").read_text()
    assert ("Stops and work lost" in page, "Unmet demand" in page) == (True, False)


def test_the_queue_chart_counts_a_stopped_job_only_while_it_waits():
    # `long` runs until hour 5, and waits for an hour while `short` runs.
    case = written_case(cluster(), 8, [("long", 0, 8, 10), ("short", 5, 8, 1)])
    trace = replayed(replace(case, jobs=case.jobs.assign(checkpointable=True)), "least-attained-service")
    [line] = queue_chart({"policy": trace}).data
    assert list(line.y[::4]) == [0, 0, 0, 0, 0, 1, 0, 0]


def test_hostile_names_stay_text(tmp_path):
    case = written_case(cluster(), 2, [("=cmd()", 0, 1, 1), ("007", 0, 1, 1)])
    case.jobs["team"] = ["<script>alert(1)</script>", "b"]
    run_replay(case, tmp_path)
    assert set(pd.read_csv(tmp_path / "allocations.csv", dtype=str)["workload"]) == {"'=cmd()", "007"}
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page
    assert "<script>alert(1)" not in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--until", "tomorrow"], "is not a time"),
        (["--until", "2026-03-03T00:00"], "no time zone"),
        (["--until", "2020-01-01T00:00Z"], "must be after 2026-03-02"),
        (["--until", iso(NOW + 0.001)], "no job that ran was submitted"),
        (["--policy", "fastest"], "Choose from fast"),
    ],
)
def test_a_bad_option_says_how_to_fix_it(folder, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        command(folder, "--out", tmp_path, *options)
