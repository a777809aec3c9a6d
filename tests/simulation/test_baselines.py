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
    least_attained_service,
    night_window,
    reactive,
    reactive_shortest_first,
    shortest_first,
)
from gpuplan.simulation.metrics import replay_metrics
from gpuplan.simulation.policies import POLICIES
from tests.scheduler.builders import NOW, Scene, chat, cluster, scaled, started, stopped
from tests.simulation.builders import replayed, start_hours, written_case

TWO_POOLS = [{"name": name, "count": 1, "gpus": 8, "pool": name} for name in ("a", "b")]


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


@pytest.mark.parametrize("policy", [fifo, backfill])
def test_a_blocked_job_holds_up_only_its_own_pool(policy):
    scene = Scene(cluster(nodes=TWO_POOLS)).runs("first", {"a-0": 6}, hours=2)
    scene.waits("blocked", 8, hours=1, pools=("a",)).waits("behind", 2, hours=9, pools=("a",))
    scene.waits("elsewhere", 2, hours=9, pools=("b",)).waits("anywhere", 2, hours=9)
    assert started(scene.decide(policy)) == {"elsewhere": {"b-0": 2}, "anywhere": {"b-0": 2}}


@pytest.mark.parametrize("policy", [fifo, backfill])
def test_each_pool_keeps_its_own_order(policy):
    scene = Scene(cluster(nodes=TWO_POOLS))
    for pool in "ab":
        scene.runs(f"first-{pool}", {f"{pool}-0": 6}, hours=2).waits(
            f"wide-{pool}", 8, hours=1, pools=(pool,)
        )
    assert started(scene.waits("small", 2, hours=9).decide(policy)) == {}


def test_under_fifo_a_blocked_job_holds_up_every_pool_that_it_may_use():
    scene = Scene(cluster(nodes=TWO_POOLS)).runs("x", {"a-0": 6}, hours=2).runs("y", {"b-0": 6}, hours=2)
    scene.waits("blocked", 8, hours=1).waits("small", 2, hours=1, pools=("b",))
    assert (started(scene.decide(fifo)), set(started(scene.decide(first_fit)))) == ({}, {"small"})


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


@pytest.mark.parametrize(("policy", "chosen"), [(reactive, "long"), (reactive_shortest_first, "short")])
def test_the_reactive_baselines_lend_what_demand_leaves_and_differ_in_order(policy, chosen):
    # At 70% utilization, a demand of 2.5 GPUs needs 4.
    scene = Scene(cluster(chat())).serves("chat", {"node-0": 8}, [2.5])
    decision = scene.waits("long", 4, hours=9).waits("short", 4, hours=1).decide(policy)
    assert (set(started(decision)), scaled(decision)) == ({chosen}, {"chat": {"node-0": 4}})


def test_reactive_autoscaling_spares_a_young_job_if_an_older_one_must_go_anyway():
    # The service needs three more GPUs. The youngest job has only one, and the next has enough alone.
    scene = Scene(cluster(chat(max_gpus=4))).serves("chat", {"node-0": 1}, [4])
    scene.runs("old", {"node-0": 2}, 9, age=3).runs("wide", {"node-0": 4}, 9, age=2)
    decision = scene.runs("young", {"node-0": 1}, 9, age=1).decide(reactive)
    assert (stopped(decision), scaled(decision)) == (["wide"], {"chat": {"node-0": 4}})


def test_shortest_first_counts_only_the_work_that_a_stopped_job_has_left():
    # `resumed` has kept 8.5 of its 10 hours, so it is shorter than a new job of 5.
    scene = Scene(cluster(chat())).serves("chat", {"node-0": 4}, [8])
    stop = scene.runs("resumed", {"node-0": 4}, 10, age=9, checkpointable=True).decide(
        reactive_shortest_first
    )
    later = Scene(scene.settings).serves("chat", {"node-0": 4}, [2.5]).waits("new", 4, hours=5)
    later.waits("resumed", 4, hours=10, checkpointable=True)
    assert set(started(later.decide(reactive_shortest_first, stop.state))) == {"resumed"}
    assert set(started(later.decide(reactive_shortest_first))) == {"new"}


@pytest.mark.parametrize(
    ("gpus", "age", "more", "stops"),
    [
        (16, 5, {}, ["old"]),
        (16, 5, {"checkpointable": False}, []),
        (16, 3, {}, []),  # It has had 48 GPU-hours, but its attempt is too young.
        (16, 5, {"priority": 4}, []),  # For its priority, it has had only 20.
        (4, 5, {}, []),  # With 20 GPU-hours, it is still on the new job's level.
    ],
)
def test_who_gives_way_under_least_attained_service(gpus, age, more, stops):
    nodes = {"node-0": gpus}
    scene = Scene(cluster(nodes=[{"name": "node", "count": 1, "gpus": gpus}])).waits("new", 2, hours=99)
    scene.runs("old", nodes, hours=6, age=age, **{"checkpointable": True} | more)
    decision = scene.decide(least_attained_service)
    assert (stopped(decision), set(started(decision))) == (stops, {"new"} if stops else set())


def test_least_attained_service_stops_only_the_jobs_that_are_in_the_way():
    # `oldest` has had the most, but shares its node with a job that may not be stopped.
    scene = Scene(cluster(nodes=2)).waits("new", 8, hours=1).runs("fixed", {"node-0": 4}, 99)
    scene.runs("oldest", {"node-0": 4}, 99, age=90, checkpointable=True)
    decision = scene.runs("old", {"node-1": 8}, 99, age=9, checkpointable=True).decide(least_attained_service)
    assert (stopped(decision), started(decision)) == (["old"], {"new": {"node-1": 8}})


def test_least_attained_service_lends_only_to_jobs_that_it_may_stop():
    scene = Scene(cluster(chat())).serves("chat", {"node-0": 8}, [1]).waits("fixed", 2, hours=1)
    scene.waits("stoppable", 2, hours=1, checkpointable=True)
    assert set(started(scene.decide(least_attained_service))) == {"stoppable"}


def test_a_job_keeps_its_attained_service_when_it_is_stopped():
    # `long` gives way to `a` at hour 5. It has then had 40 GPU-hours, so `b`, which came later, passes it.
    case = written_case(cluster(), 24, [("long", 0, 8, 10), ("a", 5, 8, 1), ("b", 5.5, 8, 1)])
    trace = replayed(replace(case, jobs=case.jobs.assign(checkpointable=True)), "least-attained-service")
    assert start_hours(trace) == {"a": 5, "b": 6, "long": 7}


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
