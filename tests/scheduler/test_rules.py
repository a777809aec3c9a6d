"""The rules of real clusters, as live dispatch and the baselines obey them."""

import pytest

from gpuplan.model.units import DAY, HOUR, iso
from gpuplan.scheduler.baselines import backfill, fifo, first_fit
from gpuplan.scheduler.cycle import cycle
from gpuplan.scheduler.fair_share import record_usage
from gpuplan.scheduler.state import SchedulerState, TeamUsage
from tests.scheduler.builders import NOW, Scene, chat, cluster, scaled, started, stopped

every_policy = pytest.mark.parametrize("policy", [cycle, fifo, first_fit, backfill])
TWO_POOLS = [{"name": "a", "gpus": 8, "pool": "old"}, {"name": "b", "gpus": 8, "pool": "new"}]


def window(start, end, *nodes):
    return {
        "name": "firmware",
        "start": iso(NOW + start * HOUR),
        "end": iso(NOW + end * HOUR),
        "nodes": nodes,
    }


@every_policy
def test_a_job_goes_to_a_pool_with_enough_gpu_memory(policy):
    pools = [{"name": "old", "gpu_memory_gb": 40, "speed": 2}, {"name": "new", "gpu_type": "H100"}]
    scene = Scene(cluster(nodes=TWO_POOLS, pools=pools)).waits("job", 3, hours=1, gpu_memory_gb=60)
    assert started(scene.decide(policy)) == {"job": {"b-0": 3}}


@pytest.mark.parametrize("new", [{"speed": 2, "price": 9}, {"price": 1}])
def test_the_fastest_pool_is_tried_first_and_then_the_cheapest(new):
    pools = [{"name": "old", "price": 2}, {"name": "new", **new}]
    scene = Scene(cluster(nodes=TWO_POOLS, pools=pools)).waits("job", 6, hours=1)
    assert started(scene.decide()) == {"job": {"b-0": 6}}


@every_policy
def test_a_job_of_two_nodes_stays_on_one_island(policy):
    nodes = [
        {"name": "a", "gpus": 8, "island": "west"},
        {"name": "b", "count": 2, "gpus": 8, "island": "east"},
    ]
    scene = Scene(cluster(nodes=nodes)).waits("job", 16, hours=1)
    assert started(scene.decide(policy)) == {"job": {"b-0": 8, "b-1": 8}}


@every_policy
@pytest.mark.parametrize("need", ["cpus", "memory_gb"])
def test_free_gpus_are_no_use_without_cpus_and_memory(policy, need):
    scene = Scene(cluster(nodes=[{"name": "node", "gpus": 8, need: 64}]))
    scene.runs("running", {"node-0": 1}, hours=9, **{need: 16})
    scene.waits("first", 1, hours=1, **{need: 32}).waits("second", 1, hours=2, **{need: 32})
    assert list(started(scene.decide(policy))) == ["first"]


@every_policy
def test_a_job_waits_for_its_earliest_start_and_its_dependencies_and_blocks_nothing(policy):
    scene = Scene(cluster()).runs("train", {"node-0": 1}, hours=2)
    scene.waits("later", 1, hours=1, earliest=NOW + HOUR).waits("quantize", 1, hours=1, after=("train",))
    scene.waits("free", 1, hours=1, after=("ended-long-ago",))
    assert list(started(scene.decide(policy))) == ["free"]


@every_policy
def test_nothing_new_goes_to_a_drained_node_or_one_that_the_job_rules_out(policy):
    scene = Scene(cluster(nodes=3)).runs("stays", {"node-0": 1}, hours=9)
    scene.waits("job", 1, hours=1, nodes=("node-0", "node-2"))
    scene.drained = {"node-0"}
    assert started(scene.decide(policy)) == {"job": {"node-2": 1}}


@every_policy
def test_a_team_holds_at_most_its_quota_and_what_it_may_borrow(policy):
    scene = Scene(cluster(teams=[{"name": "nlp", "quota": 2, "borrow": 1}]))
    for number in range(5):
        scene.waits(f"job-{number}", 1, hours=1, team="nlp")
    assert len(started(scene.decide(policy))) == 3


def test_a_team_borrows_only_what_no_team_within_its_quota_wants():
    teams = [{"name": "nlp", "quota": 0, "borrow": 8}, {"name": "vision", "quota": 8}]
    scene = Scene(cluster(teams=teams)).waits("quick", 8, hours=1, team="nlp")
    assert list(started(scene.waits("slow", 8, hours=3, team="vision").decide())) == ["slow"]


def test_the_team_that_has_used_less_goes_first():
    scene = Scene(cluster(teams=[{"name": "nlp"}, {"name": "vision"}]))
    scene.waits("nlp", 8, hours=1, team="nlp").waits("vision", 8, hours=1.5, team="vision")
    assert list(started(scene.decide())) == ["nlp"]
    assert list(started(scene.decide(state=SchedulerState(usage=TeamUsage(NOW, {"nlp": 500}))))) == ["vision"]


def test_use_is_charged_by_the_hour_and_halves_in_a_week():
    scene = Scene(cluster(teams=[{"name": "nlp"}])).waits("job", 8, hours=1, team="nlp")
    usage = scene.decide().state.usage
    settings, idle, _ = Scene(scene.settings).inputs(NOW + HOUR)
    usage = record_usage(settings, usage, idle)
    assert usage.gpu_hours["nlp"] == pytest.approx(8, rel=0.01)
    usage = record_usage(settings, usage, Scene(settings).inputs(NOW + HOUR + 7 * DAY)[1])
    assert usage.gpu_hours["nlp"] == pytest.approx(4, rel=0.01)


@pytest.mark.parametrize(("hours_left", "first"), [(7, "promised"), (100, "quick"), (2, "quick")])
def test_a_job_goes_first_only_while_its_deadline_is_near_and_within_reach(hours_left, first):
    scene = Scene(cluster()).waits("quick", 8, hours=1)
    scene.waits("promised", 8, hours=6, deadline=NOW + hours_left * HOUR)
    assert list(started(scene.decide())) == [first]


def test_only_a_job_that_should_end_before_maintenance_starts():
    scene = Scene(cluster(maintenance=[window(6, 8)])).waits("short", 1, hours=2).waits("long", 1, hours=10)
    decision = scene.waits("unsure", 1, hours=4, spread=0.8).publish()
    assert list(started(decision)) == ["short"]
    assert decision.drawing.plan.start_of("long") == decision.drawing.plan.start_of("unsure") == 16


def test_a_service_moves_off_a_node_before_its_maintenance():
    def moves(hours_ahead):
        settings = cluster(chat(), nodes=2, maintenance=[window(hours_ahead, 12, "node-0")])
        return scaled(Scene(settings).serves("chat", {"node-0": 4}, [4]).decide())

    assert moves(hours_ahead=10) == {}
    assert moves(hours_ahead=2) == {"chat": {"node-1": 4}}


def test_a_job_with_a_padded_limit_fills_a_gap_and_keeps_its_gpus_if_it_overruns():
    gap = Scene(cluster(chat())).serves("chat", {"node-0": 8}, [2] * 4 + [8])
    assert started(gap.waits("padded", 4, hours=1, limit_seconds=24 * HOUR).decide())
    peak = Scene(cluster(chat())).serves("chat", {"node-0": 4}, [8])
    assert not peak.runs("padded", {"node-0": 4}, hours=1, age=2, limit_seconds=24 * HOUR).decide().actions


@pytest.mark.parametrize("opt_in", [{"checkpointable": True}, {"queue": "spot"}])
def test_a_service_gets_its_gpus_back_from_the_cheapest_job_that_may_be_stopped(opt_in):
    scene = Scene(cluster(chat(), queues=[{"name": "spot", "checkpointable": True}]))
    scene.serves("chat", {"node-0": 2}, [4]).runs("firm", {"node-0": 2}, hours=9, age=1, priority=0.1)
    scene.runs("dear", {"node-0": 2}, hours=9, age=1, priority=5, **opt_in)
    decision = scene.runs("cheap", {"node-0": 2}, hours=9, age=1, **opt_in).decide()
    assert (stopped(decision), scaled(decision)) == (["cheap"], {"chat": {"node-0": 4}})


def test_a_job_that_may_be_stopped_borrows_what_no_other_may():
    def borrows(checkpointable):
        scene = Scene(cluster(chat(max_lent="0%"))).serves("chat", {"node-0": 8}, [2] * 16 + [8])
        return bool(started(scene.waits("long", 4, hours=100, checkpointable=checkpointable).decide()))

    assert borrows(checkpointable=True)
    assert not borrows(checkpointable=False)


def test_a_team_gets_its_quota_back_from_a_borrower_but_takes_no_more_than_was_borrowed():
    teams = [{"name": "nlp", "quota": 4, "borrow": 4}, {"name": "vision", "quota": 8}]
    scene = Scene(cluster(teams=teams))
    for name, priority in ("dear", 2), ("cheap", 1):
        scene.runs(name, {"node-0": 4}, 9, age=3, priority=priority, team="nlp", checkpointable=True)
    decision = scene.waits("a", 4, hours=1, team="vision").waits("b", 4, hours=2, team="vision").decide()
    assert (stopped(decision), list(started(decision))) == (["cheap"], ["a"])


def borrowed(*services, age=3, gpus=8, **node):
    teams = [{"name": "nlp", "quota": 0, "borrow": 8}, {"name": "vision", "quota": 8}]
    scene = Scene(cluster(*services, nodes=[{"name": "node", "gpus": 8, **node}], teams=teams))
    return scene.runs("borrower", {"node-0": gpus}, 90, age=age, team="nlp", checkpointable=True, cpus=32)


def test_a_borrower_is_left_time_to_make_progress():
    assert not borrowed(age=0.2).waits("owed", 1, hours=1, team="vision").decide().actions


def test_a_borrower_gives_up_its_cpus_too():
    assert started(borrowed(cpus=32).waits("owed", 4, hours=1, team="vision", cpus=4).decide())


def test_no_borrower_is_stopped_for_a_job_that_a_service_could_not_afford():
    scene = borrowed(chat(), gpus=6).serves("chat", {"node-0": 2}, [2] * 6 + [8])
    assert not scene.waits("owed", 6, hours=100, team="vision").decide().actions


@pytest.mark.parametrize(("waited", "starts"), [(1, ["small"]), (30, [])])
def test_a_teams_small_jobs_leave_quota_for_its_overdue_big_one(waited, starts):
    scene = Scene(cluster(nodes=2, teams=[{"name": "nlp", "quota": 8}]))
    scene.runs("running", {"node-0": 1}, hours=8, team="nlp").waits("big", 8, 1, waited=waited, team="nlp")
    assert list(started(scene.waits("small", 1, hours=8, team="nlp").decide())) == starts


def test_an_overdue_job_of_one_gpu_reserves_a_node_for_its_cpus():
    scene = Scene(cluster(nodes=[{"name": "node", "gpus": 8, "cpus": 32}]))
    scene.runs("running", {"node-0": 1}, hours=8, cpus=4).waits("hungry", 1, hours=1, waited=30, cpus=32)
    assert not started(scene.waits("small", 1, hours=8, cpus=4).decide())


def test_a_deadline_passes_to_the_job_that_must_come_first():
    scene = Scene(cluster()).waits("unrelated", 8, hours=2).waits("train", 8, hours=3)
    scene.waits("quantize", 8, hours=1, after=("train",), deadline=NOW + 5 * HOUR)
    assert list(started(scene.decide())) == ["train"]


def test_a_state_that_breaks_the_rules_gets_a_plan_and_warnings():
    settings = cluster(teams=[{"name": "nlp", "quota": 2}], maintenance=[window(-1, 2)])
    decision = Scene(settings).runs("job", {"node-0": 4}, hours=9, team="nlp", deadline=NOW - HOUR).publish()
    assert not decision.actions
    assert all(word in " ".join(decision.warnings) for word in ("nlp", "firmware", "deadline"))


def test_a_job_is_not_drawn_to_start_when_the_one_that_it_waits_for_is_only_stopped():
    scene = Scene(cluster(chat(), nodes=2)).serves("chat", {"node-0": 1}, [1] * 4 + [8])
    scene.runs("first", {"node-0": 7}, hours=50, age=3, checkpointable=True)
    scene.runs("firm", {"node-1": 7}, hours=50).waits("second", 1, hours=1, after=("first",))
    plan = scene.publish().drawing.plan
    assert [job.id for job in plan.jobs if job.stop] == ["first"]
    assert plan.start_of("second") is None
