"""The order of the queues that gpuplan steers by priority, and how their jobs are drawn."""

from dataclasses import replace

from gpuplan.model.forecasts import ArrivalClass
from gpuplan.model.units import HOUR, MINUTE
from gpuplan.scheduler.state import PlannedStart, Proposal, StandingPlan
from tests.scheduler.builders import NOW, Scene, cluster, started

QUEUES = [{"name": "ranked", "apply": True, "control": "priority"}, {"name": "held", "apply": True}]
RANKED = {"queue": "ranked", "managed": False}


def scene_of(nodes=1, **more):
    return Scene(cluster(nodes=nodes, slurm={}, queues=QUEUES, **more))


def full(**more):
    return scene_of(**more).runs("running", {"node-0": 8}, hours=2.8)


def waits(decision):
    return {wait.id: (wait.expected_start, wait.reason) for wait in decision.drawing.plan.waits}


def test_only_the_ranked_queues_are_put_in_order_and_none_of_their_jobs_is_started():
    scene = scene_of().waits("long", 1, 20, **RANKED).waits("short", 1, 1, **RANKED)
    scene.waits("ours", 1, 1, queue="held").waits("other", 1, 1, managed=False)
    for decision in (scene.decide(), scene.decide_in_full()):
        assert decision.order == ("short", "long")
        assert list(started(decision)) == ["ours"]


def test_there_is_no_order_without_a_ranked_queue():
    assert Scene(cluster()).waits("job", 16, 1).publish().order == ()


def test_in_shadow_mode_the_jobs_that_would_start_lead():
    scene = scene_of().waits("long", 8, 20, queue="ranked").waits("short", 8, 1, queue="ranked")
    assert scene.publish().order == ("short", "long")


def test_age_and_a_near_deadline_move_a_job_up():
    scene = full().waits("old", 1, 4, waited=150, **RANKED).waits("short", 1, 1, **RANKED)
    scene.waits("due", 1, 10, deadline=NOW + 14 * HOUR, **RANKED)
    assert scene.decide().order == ("due", "old", "short")


def test_a_new_job_takes_its_place_and_a_small_change_of_forecast_moves_no_other():
    scene = full().waits("a", 2, 4.0, **RANKED).waits("b", 2, 4.1, **RANKED)
    state = scene.decide().state
    scene.curves["a"], scene.curves["b"] = scene.curves["b"], scene.curves["a"]
    scene.waits("new", 1, 0.5, **RANKED)
    assert scene.decide().order == ("new", "b", "a")
    for later in (MINUTE, HOUR):
        assert scene.decide(state=state, time=NOW + later).order == ("new", "a", "b")


def test_the_order_follows_the_milp():
    scene = full().waits("short", 1, 1, **RANKED).waits("long", 1, 20, **RANKED)
    plan = StandingPlan("milp", {"long": PlannedStart(0), "short": PlannedStart(1)})
    assert scene.publish(proposal=Proposal(NOW - MINUTE, NOW, plan)).order == ("long", "short")


def test_an_overdue_wide_job_leads_until_it_starts():
    scene = scene_of().runs("running", {"node-0": 4}, hours=3).waits("wide", 8, 5, waited=50, **RANKED)
    first = scene.waits("small", 1, 1, **RANKED).decide()
    assert (first.order, first.state.reservations) == (("wide", "small"), {})
    for number in range(300):
        scene.waits(f"burst{number}", 1, 1, priority=4, **RANKED)
    scene.waiting[0] = replace(scene.waiting[0], submitted=NOW - 20 * HOUR)
    assert scene.decide().order[-1] == "wide"
    assert scene.decide(state=first.state, time=NOW + HOUR).order[0] == "wide"


def test_jobs_beyond_their_teams_quota_go_last():
    scene = full(teams=[{"name": "red", "quota": 2, "borrow": 8}]).waits("blue", 2, 20, **RANKED)
    scene.waits("red1", 2, 1, team="red", **RANKED).waits("red2", 2, 2, team="red", **RANKED)
    assert scene.decide().order == ("red1", "blue", "red2")


def test_jobs_that_cannot_start_soon_go_last_but_a_limit_keeps_its_next_jobs_in_line():
    scene = full().waits("long", 1, 20, **RANKED).waits("later", 1, 9, earliest=NOW + HOUR, **RANKED)
    for number in range(4):
        scene.waits(f"task{number}", 1, 1, **RANKED)
    scene.limit("two jobs", 2, ["running", "task0", "task1", "task2", "task3"])
    assert scene.decide().order == ("task0", "task1", "long", "task2", "task3", "later")


def test_a_ranked_job_is_not_drawn_as_held_back_for_later_arrivals():
    scene = scene_of().waits("week", 8, 150, queue="held")
    scene.arrivals = (ArrivalClass(per_hour=4, gpus=1, hours=1),)
    assert started(scene.decide()) == {}
    scene.waiting = [replace(scene.waiting[0], **RANKED)]
    assert waits(scene.publish()) == {
        "week": (1, "GPUs are free, and it is for its cluster manager to start it.")
    }


def test_ranked_jobs_are_drawn_as_backfill_would_start_them():
    scene = scene_of().runs("running", {"node-0": 4}, hours=2.8).waits("wide", 8, 0.9, priority=50, **RANKED)
    drawn = waits(scene.waits("brief", 1, 0.9, **RANKED).waits("long", 1, 20, **RANKED).publish())
    assert {job: start for job, (start, _) in drawn.items()} == {"brief": 1, "wide": 6, "long": 8}
    assert drawn["wide"][1] == "The GPUs that it needs are held by job running."
