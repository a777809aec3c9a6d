"""Stopping a checkpointable job for a more urgent one, or to let it grow."""

from dataclasses import replace

import numpy as np
import pytest

from gpuplan.model.units import HOUR, MINUTE
from gpuplan.scheduler.state import LostWork, Progress, SchedulerState
from gpuplan.simulation.metrics import replay_metrics
from tests.scheduler.builders import NOW, Scene, chat, cluster, scaled, started, stopped
from tests.simulation.builders import replayed, written_case

both_modes = pytest.mark.parametrize("decide", [Scene.decide, Scene.decide_in_full])


def in_the_way(settings=None, **job):
    job = {"hours": 100, "age": 5, "checkpointable": True} | job
    return Scene(settings or cluster()).runs("long", {"node-0": 8}, **job).waits("short", 8, hours=1)


@both_modes
def test_a_long_job_is_stopped_for_a_short_one(decide):
    decision = decide(in_the_way())
    assert (stopped(decision), list(started(decision))) == (["long"], ["short"])
    assert "job short" in decision.actions[0].reason.text


def test_an_arrival_between_steps_need_not_wait_for_the_next():
    state = Scene(cluster()).decide().state
    assert stopped(in_the_way().decide(state=state, time=NOW + 5 * MINUTE)) == ["long"]


@both_modes
def test_the_setting_leaves_only_stops_for_services(decide):
    off = {"planning": {"preempt_for_jobs": False}}
    assert not decide(in_the_way(cluster(**off))).actions
    scene = Scene(cluster(chat(), **off)).serves("chat", {"node-0": 2}, [6])
    assert stopped(decide(scene.runs("long", {"node-0": 6}, 100, checkpointable=True))) == ["long"]


@both_modes
@pytest.mark.parametrize("job", [{"checkpointable": False}, {"age": 1}, {"restart_seconds": 3 * HOUR}])
def test_a_job_is_left_alone_unless_it_opted_in_and_has_outrun_its_loss(decide, job):
    assert not decide(in_the_way(**job)).actions


@both_modes
@pytest.mark.parametrize(("stops", "expected"), [(3, ["long"]), (4, [])])
def test_a_job_is_stopped_at_most_four_times_a_day(decide, stops, expected):
    state = SchedulerState(progress={"long": Progress(HOUR, NOW - 6 * HOUR, stops)})
    assert stopped(decide(in_the_way(), state=state)) == expected


@both_modes
def test_stops_pause_once_they_have_lost_their_share_of_the_work_and_resume_as_work_is_done(decide):
    def stops_after(hours):
        state = SchedulerState(lost_work=LostWork(NOW - hours * HOUR, 18))
        return stopped(decide(in_the_way(age=80, hours=200), state=state))

    assert (stops_after(0), stops_after(72)) == ([], ["long"])


@both_modes
@pytest.mark.parametrize(("due_in", "expected"), [(2, ["long"]), (12, []), (200, ["long"])])
def test_a_job_is_not_stopped_if_that_could_make_it_miss_a_deadline(decide, due_in, expected):
    assert stopped(decide(in_the_way(hours=30, age=20, deadline=NOW + due_in * HOUR))) == expected


def test_a_stop_that_did_not_take_effect_leaves_the_jobs_record_as_it_was():
    before = SchedulerState(progress={"long": Progress(10 * HOUR, NOW - 6 * HOUR, stops=3)})
    told, still_running = in_the_way().decide(state=before).state, in_the_way()
    still_running.waiting.clear()
    kept = still_running.decide(state=told, time=NOW + MINUTE).state.progress["long"]
    assert (told.progress["long"].stops, kept.stops, kept.seconds) == (4, 3, 10 * HOUR)


@pytest.mark.parametrize("team", ["blue", ""])
@pytest.mark.parametrize(("gpus", "stops"), [(2, 1), (8, 0)])
def test_a_borrower_takes_only_what_a_team_holds_beyond_its_quota(team, gpus, stops):
    scene = Scene(cluster(teams=[{"name": "red", "quota": 6}, {"name": "blue", "quota": 0, "borrow": 8}]))
    for name in "abcd":
        scene.runs(name, {"node-0": 2}, hours=100, age=5, checkpointable=True, team="red")
    assert len(stopped(scene.waits("short", gpus, hours=1, team=team).decide())) == stops


def test_the_job_that_loses_least_is_stopped():
    scene = Scene(cluster(nodes=2)).waits("short", 8, hours=1)
    job = {"hours": 100, "age": 5, "checkpointable": True}
    scene.runs("hourly", {"node-0": 8}, checkpoint_interval_seconds=HOUR, **job)
    scene.runs("often", {"node-1": 8}, checkpoint_interval_seconds=5 * MINUTE, **job)
    assert stopped(scene.decide()) == ["often"]


def test_only_the_jobs_on_one_node_are_stopped_for_a_whole_node():
    scene = Scene(cluster(nodes=2)).waits("short", 8, hours=1)
    for name, node in zip("abcd", (0, 1, 0, 1), strict=True):
        scene.runs(name, {f"node-{node}": 4}, hours=100, age=5, checkpointable=name != "a")
    assert sorted(stopped(scene.decide())) == ["b", "d"]


def test_a_large_job_is_not_stopped_for_one_small_one_but_is_for_many():
    def stops_for(jobs):
        scene = Scene(cluster(nodes=8))
        scene.runs("large", {f"node-{n}": 8 for n in range(8)}, hours=100, age=5, checkpointable=True)
        for number in range(jobs):
            scene.waits(f"small-{number}", 1, hours=1)
        return stopped(scene.decide())

    assert (stops_for(1), stops_for(10)) == ([], ["large"])


def test_a_service_holds_less_in_reserve_when_its_loans_can_be_recalled():
    def held(checkpointable):
        scene = Scene(cluster(chat(served="99.8%"), nodes=2)).serves("chat", {"node-0": 8}, [4])
        scene.demand["chat"].quantiles[:, 4:] = 8
        scene.runs("old", {"node-1": 8}, hours=100, checkpointable=checkpointable)
        return scaled(scene.waits("new", 2, hours=0.4, checkpointable=True).decide())

    assert (held(False), held(True)) == ({}, {"chat": {"node-0": 6}})


def test_the_heuristic_restarts_a_job_on_gpus_that_no_other_wants():
    job = {"hours": 80, "max_gpus": 4, "checkpointable": True}
    scene = Scene(cluster()).runs("elastic", {"node-0": 1}, age=3, **job)
    assert stopped(decision := scene.decide()) == ["elastic"]
    requeued = Scene(cluster()).waits("elastic", 1, waited=3, **job)
    assert started(requeued.decide(state=decision.state)) == {"elastic": {"node-0": 4}}
    assert not stopped(scene.waits("new", 8, hours=500).decide())


def test_a_job_that_is_nearly_done_is_not_restarted_to_grow():
    job = {"hours": 4, "max_gpus": 4, "checkpointable": True}
    assert not Scene(cluster()).runs("elastic", {"node-0": 1}, age=3.5, **job).decide().actions


@pytest.mark.parametrize("seed", range(3))
def test_stops_shorten_the_waits_of_a_synthetic_week_and_lose_little(seed):
    random = np.random.default_rng(seed)
    long = [(f"long-{n}", n, 8, random.uniform(30, 60)) for n in range(12)]
    short = [(f"short-{n}", at, 1, random.uniform(0.2, 1)) for n, at in enumerate(random.uniform(0, 120, 60))]
    firm = written_case(cluster(nodes=4), 168, long + short)
    stoppable = replace(firm, jobs=firm.jobs.assign(checkpointable=True))
    before, after = replay_metrics(replayed(firm, "perfect")), replay_metrics(replayed(stoppable, "perfect"))
    assert after.waits_by_gpus["1"].mean_hours < before.waits_by_gpus["1"].mean_hours
    assert before.lost_gpu_hours == 0 < after.lost_gpu_hours < 0.04 * after.batch_gpu_hours
