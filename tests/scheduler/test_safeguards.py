from dataclasses import replace

import pytest

from gpuplan.model.units import HOUR, MINUTE
from gpuplan.scheduler.cycle import cycle
from gpuplan.scheduler.safeguards import backed_off
from gpuplan.scheduler.state import SchedulerState
from tests.scheduler.builders import NOW, Scene, chat, cluster, scaled, started, stopped


def decide(scene, state=None, time=NOW, **observed):
    settings, snapshot, forecasts = scene.inputs(time)
    return cycle(settings, replace(snapshot, **observed), forecasts, state or SchedulerState())


def on_loan():
    scene = Scene(cluster(chat())).serves("chat", {"node-0": 3}, [2])
    scene.runs("firm", {"node-0": 2}, hours=9).runs("spot", {"node-0": 3}, hours=9, checkpointable=True)
    return scene.waits("next", 1, hours=1)


def test_each_failure_to_start_doubles_a_jobs_pause_and_others_pass_it():
    state = backed_off(backed_off(SchedulerState(), {"bad": "No."}, NOW), {"bad": "No."}, NOW)
    scene = Scene(cluster()).waits("bad", 8, hours=1).waits("good", 8, hours=5)
    assert list(started(decide(scene, state, NOW + MINUTE))) == ["good"]
    assert list(started(decide(scene, state, NOW + 2 * MINUTE))) == ["bad"]


def test_a_surge_stops_lending_and_reclaims_only_what_may_be_reclaimed():
    assert started(decide(on_loan()))
    decision = decide(on_loan(), saturated=frozenset({"chat"}))
    assert (started(decision), stopped(decision), scaled(decision)) == ({}, ["spot"], {"chat": {"node-0": 6}})


def lent_to_small_jobs(held):
    scene = Scene(cluster(chat(max_gpus=16, swap_cap=16), nodes=2)).serves("chat", {"node-0": held}, [2])
    for gpu in range(held, 16):
        scene.runs(f"spot-{gpu}", {f"node-{gpu // 8}": 1}, hours=9, checkpointable=True)
    return scene


def test_a_saturated_service_recalls_gpus_in_doubling_steps():
    state, held, seen = None, 2, []
    for minute in (0, 1, 2):
        decision = decide(lent_to_small_jobs(held), state, NOW + minute * MINUTE, saturated={"chat"})
        state, held = decision.state, held + len(stopped(decision))
        seen.append(held)
    assert seen == [4, 4, 8]


def test_a_saturated_service_takes_idle_gpus_before_even_a_job_that_could_be_stopped():
    scene = Scene(cluster(chat(max_gpus=16, swap_cap=16), nodes=2)).serves("chat", {"node-0": 8}, [2])
    decision = decide(scene.waits("spot", 4, hours=9, checkpointable=True), saturated={"chat"})
    assert (started(decision), scaled(decision)) == ({}, {"chat": {"node-0": 8, "node-1": 8}})


@pytest.mark.parametrize(("begins", "seen"), [(0, 0.5), (0.1, 1), (0.45, 1)])
def test_a_boost_lasts_until_the_first_forecast_that_has_seen_the_surge(begins, seen):
    scene = Scene(cluster(chat())).serves("chat", {"node-0": 4}, [2]).runs("firm", {"node-0": 4}, hours=9)
    state = decide(scene, time=NOW + begins * HOUR, saturated=frozenset({"chat"})).state
    scene.waits("next", 1, hours=1)
    assert not started(decide(scene, state, NOW + (seen - 0.01) * HOUR))
    assert started(decide(scene, state, NOW + seen * HOUR))


def test_lending_never_resumes_while_a_service_is_saturated():
    state = decide(on_loan(), saturated=frozenset({"chat"})).state
    assert not started(decide(on_loan(), state, NOW + 2 * HOUR, saturated=frozenset({"chat"})))


def test_a_service_whose_demand_is_unseen_lends_nothing_new_and_stops_no_job():
    scene = on_loan().waits("another spot", 1, hours=1, checkpointable=True)
    assert not decide(scene, metrics_stale=frozenset({"chat"})).actions


def test_a_job_that_is_only_observed_is_neither_started_nor_stopped():
    scene = Scene(cluster(chat())).serves("chat", {"node-0": 2}, [4]).waits("theirs", 1, 1, managed=False)
    assert not decide(scene.runs("also", {"node-0": 6}, 9, checkpointable=True, managed=False)).actions
    assert not decide(Scene(cluster()).waits("theirs", 1, hours=1, managed=False)).actions
