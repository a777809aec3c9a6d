"""Each baseline does what it is named for, on cases small enough to follow by hand."""

from dataclasses import replace

import pandas as pd
import pytest

from gpuplan.model.units import HOUR
from gpuplan.scheduler.baselines import (
    LendingWindow,
    backfill,
    best_window,
    fifo,
    first_fit,
    night_window,
    shortest_first,
)
from gpuplan.simulation.metrics import replay_metrics
from gpuplan.simulation.replay import POLICIES
from tests.scheduler.builders import NOW, Scene, chat, cluster, scaled, started
from tests.simulation.builders import replayed, written_case


@pytest.mark.parametrize(
    ("policy", "starts"),
    [(fifo, set()), (first_fit, {"long"}), (backfill, {"short"}), (shortest_first, {"padded"})],
)
def test_who_passes_a_blocked_job(policy, starts):
    # Two GPUs are free, and the rest come free in two hours. `padded` is quickest, but asks for a day.
    scene = Scene(cluster()).runs("first", {"node-0": 6}, hours=2).waits("blocked", 8, hours=1)
    scene.waits("long", 2, hours=9).waits("padded", 2, hours=0.2, limit_seconds=24 * HOUR)
    scene.waits("short", 2, hours=1, limit_seconds=1.5 * HOUR)
    assert set(started(scene.decide(policy))) == starts


@pytest.mark.parametrize("policy", [fifo, first_fit, backfill, shortest_first])
def test_a_reserved_peak_is_kept_for_a_service_that_is_returning_to_it(policy):
    scene = Scene(cluster(chat(swap_cap=2))).serves("chat", {}, [8]).waits("job", 4, hours=1)
    decision = scene.decide(policy)
    assert (started(decision), scaled(decision)) == ({}, {"chat": {"node-0": 2}})


def test_the_night_window_is_the_one_that_lends_most():
    times = pd.date_range("2026-03-02", periods=7 * 24, freq="h", tz="UTC")
    gpus = [2.0 if time.hour >= 22 or time.hour < 6 else 8.0 for time in times]
    demand = pd.DataFrame({"time": times, "service": "chat", "gpus": gpus})
    assert best_window(cluster(chat()).services[0], demand) == LendingWindow(opens=22, hours=8, gpus=2)
    assert best_window(cluster(chat(max_lent="50%")).services[0], demand).gpus == 4


def test_only_a_job_that_ends_by_morning_borrows_the_night_window():
    scene = Scene(cluster(chat())).serves("chat", {"node-0": 8}, [2])
    scene.waits("day", 2, hours=12).waits("night", 2, hours=3)
    policy = night_window({"chat": LendingWindow(opens=22, hours=8, gpus=2)})
    at_midnight = scene.decide(policy)
    assert (set(started(at_midnight)), scaled(at_midnight)) == ({"night"}, {"chat": {"node-0": 2}})
    assert scene.decide(policy, time=NOW + 12 * HOUR).actions == ()


def test_reactive_autoscaling_kills_a_job_for_the_peak_and_loses_its_work():
    case = written_case(cluster(chat()), 8, [("victim", 0, 4, 4)], demand=[(0, 1), (3, 8), (5, 1)])
    found = replay_metrics(replayed(case, "reactive"))
    assert (found.lost_gpu_hours, found.mean_wait_hours, found.unmet_demand) == (4 * 3, 5, 0)


def test_a_checkpointable_job_is_stopped_for_the_peak_and_resumes_from_its_checkpoint():
    # It has run three of its four hours, and loses the last half hour.
    case = written_case(cluster(chat()), 8, [("job", 0, 4, 4)], demand=[(0, 1), (3, 8), (5, 1)])
    trace = replayed(replace(case, jobs=case.jobs.assign(checkpointable=True)), "perfect")
    assert [(a.started - NOW, a.ended - NOW) for a in trace.attempts] == [
        (0, 3 * HOUR),
        (5 * HOUR, 6.5 * HOUR),
    ]
    found = replay_metrics(trace)
    assert (found.lost_gpu_hours, found.batch_gpu_hours, found.unmet_demand) == (2, 16, 0)


def test_a_job_runs_at_its_pools_speed():
    case = written_case(cluster(pools=[{"speed": 2}]), 8, [("job", 0, 4, 4)])
    assert [attempt.ended - NOW for attempt in replayed(case).attempts] == [2 * HOUR]


@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_runs_every_job_of_a_small_case_and_serves_a_steady_demand(policy):
    settings = cluster(chat(max_gpus=4), nodes=2, planning={"time_limit_seconds": 0.5})
    jobs = [("a", 0, 8, 0.4), ("b", 0, 8, 0.3), ("c", 0.1, 2, 0.2)]
    case = written_case(settings, 2, jobs, demand=[(hour, 3) for hour in range(-2, 2)])
    found = replay_metrics(replayed(case, policy))
    assert (found.never_started, found.unmet_demand) == (0, 0)
    assert found.batch_gpu_hours == pytest.approx(6)
