from dataclasses import replace

import pytest

from gpuplan.model.jobs import Attempt
from gpuplan.model.units import HOUR, MINUTE
from gpuplan.scheduler.cycle import cycle, next_wake
from gpuplan.scheduler.safeguards import backed_off, backoff_warnings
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


def test_a_stuck_job_is_withdrawn_and_not_also_stopped():
    scene = Scene(cluster()).runs("long", {"node-0": 8}, hours=200, age=5, checkpointable=True)
    scene.waits("short", 8, hours=0.5, priority=10)
    assert stopped(decide(scene)) == ["long"]
    decision = decide(scene, stuck={"long": "Its image is missing."})
    assert [type(action).__name__ for action in decision.actions] == ["WithdrawJob"]
    assert not decision.state.progress


def array_of(tasks):
    scene = Scene(cluster())
    for number in range(tasks):
        scene.waits(f"task{number}", 1, hours=1)
    return scene


def fails(scene, job_ids, state, time):
    """The state after a cycle that sees these tasks stuck, for a cause that would stop all that wait."""
    stuck = [Attempt(job, time, {"node-0": 1}) for job in scene.waiting if job.id in job_ids]
    waiting = [job for job in scene.waiting if job.id not in job_ids]
    reasons = {job_id: f"Slurm refused {job_id}." for job_id in job_ids}
    same_cause = {job_id: [job.id for job in waiting if job.id != "other"] for job_id in job_ids}
    decision = decide(
        scene, state, time, waiting=waiting, running=stuck, stuck=reasons, same_cause=same_cause
    )
    assert set(started(decision)) <= {"other"}
    return decision.state


def test_jobs_with_the_same_cause_are_paused_together_with_one_warning():
    scene = array_of(200).waits("other", 4, hours=9)
    state = fails(scene, ["task0", "task1"], None, NOW)
    assert list(started(decide(scene, state, NOW + 30))) == ["other"]
    assert list(backoff_warnings(scene.inputs()[1], state)) == [
        "Jobs task0, task1, task2 and 197 more are paused after a failed start, and the next try is at "
        "2026-03-02T00:01:00Z. Slurm refused task0."
    ]


def test_the_pause_doubles_by_cause_while_one_job_at_a_time_probes_it():
    scene, state, time, probe, pauses, probes = array_of(50), None, NOW, "task0", [], set()
    for _ in range(10):
        state = fails(scene, [probe], state, time)
        wake = next_wake(scene.inputs(time)[1], state)
        (probe,) = started(decide(scene, state, wake))
        pauses.append((wake - time) / MINUTE)
        probes.add(probe)
        time = wake + 30
    assert pauses == [1, 2, 4, 8, 15, 15, 15, 15, 15, 15]
    assert len(probes) == 10
    # The cause has gone: the last probe does not fail, so the rest follow it.
    assert len(started(decide(scene, state, wake + 5 * MINUTE))) == 8


def test_jobs_that_started_together_and_fail_in_different_cycles_count_as_one_failure():
    scene = array_of(20)
    second = scene.waiting.pop(1)
    state = fails(scene, ["task0"], None, NOW)
    scene.waiting.append(second)
    assert {b.failures for b in fails(scene, ["task1"], state, NOW + 5).backoffs.values()} == {1}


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
