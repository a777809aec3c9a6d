"""Planning within a cluster manager's own limits, such as Slurm's MaxJobsPerUser."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from gpuplan.model.runs import runs_of
from gpuplan.model.snapshot import UsageLimit
from gpuplan.model.units import HOUR, MINUTE
from gpuplan.scheduler import baselines
from gpuplan.scheduler.state import PlannedStart, Proposal, StandingPlan
from tests.scheduler.builders import NOW, Scene, chat, cluster, scaled, started, stopped

TWO_JOBS = "QOS normal's MaxJobsPerUser of 2"
TASKS = [f"task{number}" for number in range(200)]
OTHERS = ["a", "b", "c", "d"]


def array_and_four_jobs(task_gpus=1):
    scene = Scene(cluster(nodes=4)).limit(TWO_JOBS, 2, TASKS)
    for task in TASKS:
        scene.waits(task, task_gpus, hours=0.9, waited=0.1)
        scene.curves[task] = scene.curves[TASKS[0]]
    for job in OTHERS:
        scene.waits(job, 4, hours=0.9)
        scene.curves[job] = scene.curves[TASKS[0]]
    return scene


@pytest.mark.parametrize("task_gpus", [1, 4])  # At 4, the tasks differ from the others only by their limit.
@pytest.mark.parametrize(
    "decide",
    [
        Scene.decide,
        Scene.decide_in_full,
        lambda scene: scene.decide(baselines.backfill),
        lambda scene: scene.decide(baselines.fifo),
    ],
)
def test_two_tasks_of_a_limited_array_and_the_jobs_behind_it_start_at_once(decide, task_gpus):
    decision = decide(array_and_four_jobs(task_gpus))
    assert set(started(decision)) == {"task0", "task1", *OTHERS}
    assert decision.warnings == ()


def test_a_limited_array_is_drawn_two_at_a_time_and_its_reason_names_the_limit():
    waits = array_and_four_jobs().publish().drawing.plan.waits
    assert {wait.reason for wait in waits} == {f"It waits for {TWO_JOBS}."}
    # A task takes two steps. The horizon ends at step 48, and the expected starts go on past it.
    assert Counter(wait.expected_start for wait in waits) == dict.fromkeys(range(2, 200, 2), 2)


def test_the_planned_starts_of_a_limited_array_are_spread_over_the_days_that_it_needs():
    starts = array_and_four_jobs().decide().state.plan.starts.values()
    hours = sorted((start.time - NOW) / HOUR for start in starts if start.time)
    # Two at a time, the hundredth starts after about 45 hours. Without the limit it would be three.
    assert 24 <= hours[100] <= 72


def test_the_milp_finds_no_gain_beyond_a_limit():
    proposal = array_and_four_jobs().propose()
    assert proposal.cost - proposal.bound < 0.01 * proposal.cost


def test_running_jobs_count_against_a_limit():
    scene = Scene(cluster()).runs("old", {"node-0": 2}, hours=5).waits("x", 2, 1).waits("y", 2, 2)
    assert list(started(scene.limit("4 GPUs", 4, ["old", "x", "y"], amount=2).decide())) == ["x"]


def test_a_job_that_exceeds_a_limit_by_itself_never_starts():
    decision = Scene(cluster()).waits("big", 8, 1).limit("a cap of 4 GPUs", 4, ["big"], amount=8).publish()
    (wait,) = decision.drawing.plan.waits
    assert wait.expected_start is None
    assert wait.reason == "It can never start: by itself it exceeds a cap of 4 GPUs."
    assert decision.state.plan.starts["big"].time is None


def two_busy_nodes():
    return Scene(cluster(nodes=2)).runs("mine", {"node-0": 4}, hours=30).runs("x", {"node-1": 4}, hours=3)


def test_the_reservation_goes_to_the_overdue_job_that_no_limit_holds():
    scene = two_busy_nodes().waits("limited", 8, hours=1, waited=100).waits("free", 8, hours=2, waited=60)
    before = scene.decide().state
    assert before.reservations["default"].job_id == "limited"
    scene.limit("one job", 1, ["mine", "limited"])
    assert scene.decide().state.reservations["default"].job_id == "free"
    assert scene.decide(state=before, time=NOW + MINUTE).state.reservations == {}


def test_small_jobs_leave_their_limit_to_the_job_that_has_reserved_nodes():
    scene = two_busy_nodes().waits("wide", 8, hours=1, waited=100).waits("small", 1, hours=0.5)
    assert list(started(scene.decide())) == ["small"]
    assert started(scene.limit("one job", 1, ["wide", "small"]).decide()) == {}


def long_job_and_urgent_one():
    scene = Scene(cluster()).runs("long", {"node-0": 8}, hours=200, age=10, checkpointable=True)
    return scene.waits("urgent", 8, hours=1, priority=4)


@pytest.mark.parametrize("decide", [Scene.decide, Scene.decide_in_full])
def test_no_job_is_stopped_for_one_that_a_limit_holds(decide):
    scene = long_job_and_urgent_one()
    assert stopped(decide(scene)) == ["long"]
    assert decide(scene.limit("one job", 1, ["long", "urgent"])).actions == ()


def test_a_proposal_is_not_followed_past_a_limit_that_has_since_filled():
    scene, starts = long_job_and_urgent_one(), {"urgent": PlannedStart(0, NOW, "default", 8)}
    proposal = Proposal(NOW - MINUTE, NOW, StandingPlan("milp"), starts, stops=("long",))
    assert {action.reason.by for action in scene.publish(proposal=proposal).actions} == {"milp"}
    assert scene.limit("one job", 1, ["long", "urgent"]).publish(proposal=proposal).actions == ()


def test_no_service_shrinks_for_a_job_that_a_limit_holds():
    scene = Scene(cluster(chat(max_gpus=6))).serves("chat", {"node-0": 6}, [1])
    scene.runs("mine", {"node-0": 2}, hours=30).waits("next", 4, hours=1, waited=200)
    assert list(started(scene.decide())) == ["next"]
    assert scaled(scene.limit("one job", 1, ["mine", "next"]).decide()) == {}


@pytest.mark.parametrize("seed", range(8))
def test_no_start_now_or_drawn_exceeds_overlapping_limits(seed):
    rng, scene = random.Random(seed), Scene(cluster(nodes=3))
    scene.runs("old", {"node-0": 4}, hours=50, age=5, checkpointable=True)
    for number in range(25):
        scene.waits(f"j{number}", rng.choice([1, 2, 4, 8]), rng.uniform(0.2, 9), waited=rng.uniform(0, 80))
    gpus = {job.id: job.gpus for job in scene.waiting} | {"old": 4}
    scene.limit("jobs", 2, [*rng.sample(sorted(gpus), 12), "old"])
    scene.limits.append(UsageLimit("GPUs", 9, {job: gpus[job] for job in rng.sample(sorted(gpus), 15)}))
    if seed % 2:
        scene.waiting = [replace(job, checkpointable=True) for job in scene.waiting]
    decision = scene.decide_in_full()
    assert started(decision)
    assert decision.warnings == ()
    runs = runs_of(decision.drawing.problem, decision.drawing.plan.jobs)
    for limit in scene.limits:
        for step in range(48):
            running = (run.job.id for run in runs if run.start <= step < run.end)
            assert sum(limit.amounts.get(job, 0) for job in running) <= limit.most
