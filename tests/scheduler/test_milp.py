"""Steps in which the MILP finds a better plan than the heuristic, and what becomes of that plan."""

from dataclasses import replace

import pytest

from gpuplan.model.errors import SolverError
from gpuplan.model.units import HOUR, MINUTE, iso
from gpuplan.optimizer.live.milp import Milp
from gpuplan.scheduler.cycle import cycle
from gpuplan.scheduler.parameters import SchedulerParameters
from gpuplan.scheduler.state import Progress, SchedulerState, StandingPlan
from tests.scheduler.builders import NOW, Scene, chat, cluster, scaled, started, stopped

# The heuristic then finds no stop worth its loss, which leaves the stops to the MILP.
RELUCTANT = SchedulerParameters(wait_hours_saved=0)


def two_deadlines_would_be_missed(scene=None):
    # The 8-GPU jobs are the most urgent, and the deadlines are not yet near. After either, it is too late.
    scene = scene or Scene(cluster())
    scene.waits("eight", 8, hours=20, priority=2).waits("another eight", 8, hours=20, priority=2)
    due = {"hours": 17.8, "deadline": NOW + 35 * HOUR}
    return scene.waits("four", 4, **due).waits("another four", 4, **due)


def a_long_job_could_grow():
    # On one GPU it takes 20 hours, and on four about 6. Growing puts a wide job off by less than it saves.
    scene = Scene(cluster()).waits("elastic", 1, hours=20, max_gpus=4)
    return scene.waits("six", 6, hours=8).waits("one", 1, hours=2)


def a_long_job_is_in_the_way():
    scene = Scene(cluster(), RELUCTANT).runs("long", {"node-0": 8}, hours=100, age=5, checkpointable=True)
    return scene.waits("short", 8, hours=0.9)


def sizes(decision):
    return {job: sum(nodes.values()) for job, nodes in started(decision).items()}


def deciders(decision):
    return {action.reason.by for action in decision.actions}


def test_the_milp_starts_other_jobs():
    scene = two_deadlines_would_be_missed()
    assert sizes(scene.decide()) == {"eight": 8}
    assert sizes(decision := scene.decide_in_full()) == {"four": 4, "another four": 4}
    assert (deciders(scene.decide()), deciders(decision)) == ({"heuristic"}, {"milp"})


def test_the_milp_chooses_another_size():
    scene = a_long_job_could_grow()
    assert sizes(scene.decide())["elastic"] == 1
    assert sizes(scene.decide_in_full())["elastic"] == 4


def test_the_milp_stops_a_job_and_says_for_whom():
    scene = a_long_job_is_in_the_way()
    assert not scene.decide().actions
    decision = scene.decide_in_full()
    assert (stopped(decision), sizes(decision), deciders(decision)) == (["long"], {"short": 8}, {"milp"})
    assert "job short" in decision.actions[0].reason.text
    assert decision.drawing.plan.start_of("long") == 2


def test_the_milp_restarts_a_job_at_a_larger_size_on_gpus_that_no_other_wants():
    job = {"hours": 80, "max_gpus": 4, "checkpointable": True}
    scene = Scene(cluster()).runs("elastic", {"node-0": 1}, age=3, **job)
    decision = scene.decide_in_full()
    assert stopped(decision) == ["elastic"]
    assert decision.actions[0].reason.text == "It should end sooner if it restarts on 4 GPUs."
    requeued = Scene(cluster()).waits("elastic", 1, waited=3, **job).waits("new", 8, hours=500)
    assert sizes(requeued.decide(state=decision.state)) == {"elastic": 4}
    assert not stopped(scene.waits("new", 8, hours=500).decide_in_full())


def test_the_milp_moves_replicas_between_services():
    large = {"max_gpus": 64, "swap_cap": 64}
    scene = Scene(cluster(chat(**large), chat(name="code", served="99%", **large), nodes=8))
    scene.serves("chat", {f"node-{n}": 8 for n in range(7)}, [8]).serves("code", {"node-7": 8}, [8])
    # Both have their floors, but one time in four "code" wants the whole cluster.
    scene.demand["code"].quantiles[:, 4:] = 64
    assert not scene.decide().actions
    decision = scene.decide_in_full()
    assert {name: sum(nodes.values()) for name, nodes in scaled(decision).items()} == {"chat": 8, "code": 56}
    assert deciders(decision) == {"milp"}


def test_a_proposal_says_what_it_changed_and_what_that_gains():
    proposal = two_deadlines_would_be_missed().propose()
    assert "It holds back job eight." in proposal.changes
    assert "It starts job four, on 4 GPUs of pool default." in proposal.changes
    assert proposal.bound <= proposal.cost < proposal.heuristic_cost
    assert proposal.gap < 0.02


def test_the_plan_that_is_shown_is_the_milps():
    plan = two_deadlines_would_be_missed().decide_in_full().drawing.plan
    assert plan.mode == "full"
    assert [plan.start_of(job) for job in ("four", "another four", "eight")] == [0, 0, 36]


def test_the_heuristics_plan_stands_where_nothing_beats_it():
    scene = Scene(cluster()).waits("short", 8, hours=1).waits("long", 8, hours=9)
    assert (scene.propose().plan, scene.propose().gain) == (None, 0)
    assert (sizes(decision := scene.decide_in_full()), deciders(decision)) == ({"short": 8}, {"heuristic"})


@pytest.mark.parametrize("job", [{"checkpointable": False, "age": 5}, {"checkpointable": True, "age": 1}])
def test_no_job_is_stopped_unless_it_opted_in_and_has_had_time_to_make_progress(job):
    scene = Scene(cluster()).runs("long", {"node-0": 8}, hours=100, **job).waits("short", 8, hours=1)
    assert not scene.decide_in_full().actions


def test_a_stopped_job_is_forecast_by_what_is_left_of_it():
    scene = Scene(cluster()).runs("long", {"node-0": 8}, hours=100, age=90, spread=0.01, checkpointable=True)
    state = scene.waits("short", 8, hours=0.1, priority=9).decide_in_full().state
    later = Scene(cluster()).waits("long", 8, hours=100, spread=0.01, waited=90).waits("new", 8, hours=30)
    assert list(started(later.decide(state=state, time=NOW + HOUR))) == ["long"]


def test_a_stop_is_dropped_if_its_reason_has_gone_by_the_start_of_the_step():
    scene = a_long_job_is_in_the_way()
    proposal = scene.propose()
    scene.waiting.clear()
    assert not scene.publish(proposal=proposal).actions


def test_no_job_is_stopped_if_free_gpus_have_appeared_by_the_start_of_the_step():
    scene = Scene(cluster(nodes=2), RELUCTANT).runs(
        "long", {"node-0": 8}, hours=100, age=5, checkpointable=True
    )
    proposal = scene.runs("other", {"node-1": 8}, hours=100).waits("short", 8, hours=0.9).propose()
    assert proposal.stops == ("long",)
    scene.running.pop()
    decision = scene.publish(proposal=proposal)
    assert (stopped(decision), started(decision)) == ([], {"short": {"node-1": 8}})


def test_a_job_that_has_restarted_since_the_solve_is_not_stopped():
    scene = a_long_job_is_in_the_way()
    proposal = scene.propose()
    scene.running[0] = replace(scene.running[0], started=NOW - 20)
    assert not scene.publish(proposal=proposal).actions


def test_a_stop_is_not_carried_out_for_a_lesser_job_that_was_to_share_the_gpus():
    scene = Scene(cluster(), RELUCTANT).runs("long", {"node-0": 8}, hours=20, age=3, checkpointable=True)
    proposal = scene.waits("tiny", 1, hours=100, priority=0.1).waits("vip", 7, hours=1, priority=20).propose()
    assert proposal.stops == ("long",)
    scene.waiting.pop()
    assert not scene.publish(proposal=proposal).actions


def test_a_team_over_its_cap_has_no_job_stopped_for_nobody():
    scene = Scene(cluster(nodes=2, teams=[{"name": "red", "quota": 8}]), RELUCTANT)
    scene.runs("a", {"node-0": 8}, hours=100, age=3, checkpointable=True, team="red")
    scene.runs("b", {"node-1": 4}, hours=100, age=3, team="red")
    proposal = scene.waits("vip", 8, hours=1, priority=20).propose()
    assert proposal.stops == ("a",)
    scene.waiting.clear()
    assert not scene.publish(proposal=proposal).actions


@pytest.mark.parametrize("spread", [0.5, 1, 1.5])
def test_like_jobs_do_not_stop_each_other(spread):
    like = {"hours": 60, "spread": spread, "checkpointable": True}
    assert (
        not Scene(cluster())
        .runs("a", {"node-0": 8}, age=3, **like)
        .waits("b", 8, **like)
        .decide_in_full()
        .actions
    )


def test_a_borrower_neither_passes_nor_stops_a_job_that_is_within_its_quota():
    settings = cluster(teams=[{"name": "red", "quota": 8}, {"name": "blue", "quota": 4, "borrow": 8}])
    borrower = {"job_id": "borrower", "gpus": 8, "hours": 1, "priority": 20, "team": "blue"}
    scene = Scene(settings).waits("own", 8, hours=10, team="red").waits(**borrower)
    assert sizes(scene.decide()) == sizes(scene.decide_in_full()) == {"own": 8}
    scene = Scene(settings).runs("own", {"node-0": 8}, hours=100, age=3, team="red", checkpointable=True)
    assert not scene.waits(**borrower).decide_in_full().actions


def test_jobs_that_the_problem_has_no_room_for_still_get_idle_gpus():
    pools = [{"name": "a", "gpus": 8, "pool": "a"}, {"name": "b", "count": 16, "gpus": 8, "pool": "b"}]
    scene = Scene(cluster(nodes=pools)).runs("old", {"a-0": 8}, hours=100, age=3, checkpointable=True)
    scene.waits("vip", 8, hours=1, priority=20, pools=("a",))
    for number in range(100):
        scene.waits(f"job-{number}", 1, hours=2, deadline=NOW + (100 + number) * HOUR, pools=("b",))
    decision = scene.decide_in_full()
    assert (stopped(decision), len(started(decision))) == (["old"], 101)


@pytest.mark.parametrize("closed_node", ["drained", "running a job", "serving"])
def test_a_node_in_maintenance_is_counted_once(closed_node):
    window = {"name": "m", "start": iso(NOW - HOUR), "end": iso(NOW + 24 * HOUR), "nodes": ["node-1"]}
    scene = Scene(cluster(chat(swap_cap=2), nodes=2, maintenance=[window])).waits("new", 2, hours=4)
    scene.serves("chat", {"node-1" if closed_node == "serving" else "node-0": 2}, [2])
    if closed_node == "drained":
        scene.drained = {"node-1"}
    if closed_node == "running a job":
        scene.runs("old", {"node-1": 8}, hours=30)
    assert scene.propose().warning is None
    assert sizes(scene.decide_in_full()) == {"new": 2}


def test_what_is_still_legal_is_kept_and_the_heuristic_fills_in_the_rest():
    scene = two_deadlines_would_be_missed()
    proposal = scene.propose()
    del scene.waiting[-1]
    decision = scene.waits("new", 2, hours=1).publish(proposal=proposal)
    assert {action.job_id: action.reason.by for action in decision.actions} == {
        "four": "milp",
        "new": "heuristic",
    }


def test_a_surge_overrules_a_proposal():
    scene = (
        Scene(cluster(chat(), nodes=2)).serves("chat", {"node-0": 1}, [1]).runs("fixed", {"node-0": 7}, 99)
    )
    proposal = two_deadlines_would_be_missed(scene).propose()
    assert proposal.starts
    settings, snapshot, forecasts = scene.inputs()
    surging = replace(snapshot, saturated=frozenset({"chat"}))
    decision = cycle(settings, surging, forecasts, SchedulerState(), proposal)
    assert (started(decision), scaled(decision)) == ({}, {"chat": {"node-0": 1, "node-1": 7}})


def test_a_proposal_for_another_step_is_ignored():
    scene = two_deadlines_would_be_missed()
    assert sizes(scene.publish(time=NOW + 30 * MINUTE, proposal=scene.propose())) == {"eight": 8}


def test_a_failed_solve_commits_the_heuristics_plan_with_a_warning(monkeypatch):
    def fail(*_):
        raise SolverError("out of memory")

    monkeypatch.setattr(Milp, "improved", fail)
    scene = two_deadlines_would_be_missed()
    decision = scene.decide_in_full()
    assert decision.actions == scene.decide().actions
    failed = "The MILP failed (out of memory), so the heuristic's plan is committed."
    assert decision.warnings == (failed, *scene.publish().warnings)


def test_held_jobs_are_kept_only_from_the_gpus_that_the_plan_left_idle():
    # Two jobs fill six GPUs, and the plan kept the other two from the one-GPU jobs.
    scene = Scene(cluster()).runs("long", {"node-0": 3}, 9).runs("ending", {"node-0": 3}, 9)
    for job in "abcdef":
        scene.waits(job, 1, 1)
    plan = StandingPlan("milp", held=tuple("abcdef"), idle={"default": 2})
    state = SchedulerState(step_start=NOW, plan=plan)
    assert not started(scene.decide(state=state, time=NOW + MINUTE))
    scene.running.pop()
    assert len(started(scene.decide(state=state, time=NOW + MINUTE))) == 3

    taken = Scene(cluster()).runs("full", {"node-0": 8}, 9).waits("a", 1, 1)
    assert taken.decide(state=state, time=NOW + MINUTE).state.plan.idle == {"default": 0}

    just_stopped = replace(state, progress={job: Progress(HOUR / 2, stopped=NOW) for job in "abcde"})
    assert list(started(scene.decide(state=just_stopped, time=NOW + MINUTE))) == ["f"]
