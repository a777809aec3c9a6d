from collections import Counter

import pytest

from gpuplan.model.cluster import node_of
from gpuplan.model.units import HOUR, MINUTE
from tests.scheduler.builders import NOW, Scene, chat, cluster, scaled, started

# Two GPUs until 08:00, then all eight.
NIGHT_THEN_PEAK = [2] * 16 + [8]


def night(**service):
    return Scene(cluster(chat(**service))).serves("chat", {"node-0": 8}, NIGHT_THEN_PEAK)


def test_a_short_job_borrows_the_night():
    decision = night().waits("short", gpus=4, hours=4).decide()
    assert started(decision) == {"short": {"node-0": 4}}
    assert scaled(decision) == {"chat": {"node-0": 4}}


def test_a_job_that_would_meet_the_peak_waits():
    assert not night().waits("long", gpus=4, hours=12).decide().actions


def test_the_same_median_with_a_long_tail_may_not_borrow():
    # One such job in three outlasts the night.
    assert not night().waits("unsure", gpus=4, hours=4, spread=1.5).decide().actions


def test_a_looser_target_lends_what_a_strict_one_refuses():
    def lends(served):
        return bool(started(night(served=served).waits("job", gpus=2, hours=4, spread=0.5).decide()))

    assert lends("90%")
    assert not lends("99.99%")


def test_the_scale_of_priorities_does_not_weaken_a_service():
    assert not night().waits("unsure", gpus=4, hours=4, spread=1.5, priority=10_000).decide().actions


def test_a_peak_beyond_the_horizon_is_priced():
    weekend = Scene(cluster(chat())).serves("chat", {"node-0": 8}, [2] * 96 + [8])
    weekend.waits("until-sunday", gpus=2, hours=30).waits("until-tuesday", gpus=2, hours=70)
    assert list(started(weekend.decide())) == ["until-sunday"]


def test_a_burst_of_jobs_that_each_look_harmless_is_cut_short():
    def lent(served):
        scene = Scene(cluster(chat(max_gpus=32, swap_cap=32, served=served), nodes=4))
        scene.serves("chat", {f"node-{i}": 8 for i in range(4)}, [1] * 16 + [24])
        for index in range(30):
            scene.waits(f"job-{index}", gpus=1, hours=6, spread=1.0)
        return len(started(scene.decide()))

    # Eight GPUs are never wanted. More are lent on the chance of ending, as far as the target allows.
    assert 8 < lent("99.9%") < 24 < lent("99.5%") < 30


def test_a_service_keeps_idle_gpus_that_no_job_wants():
    assert not night().decide().actions


def test_a_service_ramps_early_enough_for_its_swap_cap():
    # Eight GPUs in step 2, at two swaps a step, means four now.
    scene = Scene(cluster(chat(swap_cap=2))).serves("chat", {"node-0": 2}, [2, 2, 8])
    assert scaled(scene.decide()) == {"chat": {"node-0": 4}}


def test_a_service_gains_replicas_a_step_early_to_warm_them_up():
    def held(warmup_minutes):
        scene = Scene(cluster(chat(warmup_minutes=warmup_minutes))).serves("chat", {"node-0": 2}, [2, 6])
        return scaled(scene.decide())

    assert held(0) == {}
    assert held(10) == {"chat": {"node-0": 6}}


def test_the_swap_cap_holds_across_the_cycles_of_one_step():
    first = night(swap_cap=4).waits("first", gpus=3, hours=1).decide()
    later = Scene(cluster(chat(swap_cap=4))).serves("chat", scaled(first)["chat"], NIGHT_THEN_PEAK)
    later.runs("first", {"node-0": 3}, hours=1).waits("second", gpus=2, hours=1)
    assert not started(later.decide(state=first.state, time=NOW + 10 * MINUTE))
    assert "second" in started(later.decide(state=first.state, time=NOW + 30 * MINUTE))


def test_a_service_in_need_takes_another_services_surplus():
    scene = Scene(cluster(chat(), chat(name="code")))
    scene.serves("chat", {"node-0": 7}, [2]).serves("code", {"node-0": 1}, [5])
    assert scaled(scene.decide()) == {"chat": {"node-0": 3}, "code": {"node-0": 5}}


def test_one_gpu_is_not_lent_for_long_if_that_would_cost_a_whole_replica():
    # Twelve GPUs of demand need both replicas of eight, though fifteen GPUs would be left.
    scene = Scene(cluster(chat(min_gpus=8, max_gpus=16, replica_gpus=8), nodes=2))
    scene.serves("chat", {"node-0": 8}, [4] * 16 + [12]).waits("long", 1, hours=100).waits(
        "short", 1, hours=2
    )
    assert list(started(scene.decide())) == ["short"]


def test_only_whole_replicas_are_lent():
    decision = night(min_gpus=4, replica_gpus=4).waits("small", gpus=1, hours=1).decide()
    assert scaled(decision) == {"chat": {"node-0": 4}}


def test_the_shortest_job_goes_first_until_another_has_waited_long():
    def first(waited):
        scene = Scene(cluster()).waits("long", gpus=8, hours=4, waited=waited).waits("short", gpus=8, hours=1)
        return list(started(scene.decide()))

    assert first(waited=1) == ["short"]
    assert first(waited=120) == ["long"]


def test_a_job_for_another_pool_passes_a_blocked_one():
    nodes = [{"name": "a", "gpus": 8, "pool": "a100"}, {"name": "h", "gpus": 8, "pool": "h100"}]
    scene = Scene(cluster(nodes=nodes)).runs("busy", {"a-0": 8}, hours=5)
    scene.waits("blocked", 8, hours=1, pools=("a100",), waited=30).waits("other", 8, hours=9, pools=("h100",))
    assert started(scene.decide()) == {"other": {"h-0": 8}}


def test_a_job_gets_the_shape_that_it_states():
    scene = Scene(cluster(nodes=2)).waits("pair", gpus=8, hours=1, gpus_per_node=4)
    assert started(scene.decide()) == {"pair": {"node-0": 4, "node-1": 4}}


def test_whole_nodes_of_different_sizes_add_up():
    nodes = [{"name": "small", "gpus": 4}, {"name": "big", "count": 2, "gpus": 8}]
    scene = Scene(cluster(nodes=nodes)).waits("job", gpus=16, hours=1)
    assert started(scene.decide()) == {"job": {"big-0": 8, "big-1": 8}}


def test_an_overdue_job_reserves_a_node_and_only_short_jobs_backfill_it():
    scene = Scene(cluster(nodes=2)).runs("a", {"node-0": 6}, hours=2).runs("b", {"node-1": 8}, hours=40)
    scene.waits("big", gpus=8, hours=1, waited=60).waits("brief", 1, hours=1).waits("lasting", 1, hours=9)
    decision = scene.decide()
    reservation = decision.state.reservations["default"]
    assert (reservation.job_id, reservation.nodes) == ("big", ("node-0",))
    assert list(started(decision)) == ["brief"]


def test_a_job_that_can_never_fit_reserves_nothing_and_is_explained():
    scene = Scene(cluster(nodes=2)).waits("odd", gpus=12, hours=1, waited=500).waits("plain", 8, hours=50)
    decision = scene.publish()
    assert list(started(decision)) == ["plain"]
    assert [job.id for job in decision.drawing.plan.waiting] == ["odd"]
    assert "never" in decision.drawing.plan.waiting[0].reason


@pytest.mark.parametrize("full", [False, True])
def test_step_0_of_the_plan_is_what_is_committed(full):
    scene = night().waits("now", gpus=4, hours=2).waits("next", gpus=4, hours=3)
    time = NOW + 7 * MINUTE
    decision = scene.decide_in_full(time=time) if full else scene.publish(time=time)
    in_step_0 = {
        job.id: Counter(map(node_of, job.gpus)) for job in decision.drawing.plan.jobs if job.start == 0
    }
    assert len(in_step_0) == 1
    assert in_step_0 == started(decision)
    assert Counter(map(node_of, decision.drawing.plan.services[0].gpus[0])) == scaled(decision)["chat"]
    (promise,) = decision.state.start_estimates.values()
    assert time <= promise.earliest < time + 2 * HOUR < promise.latest


def test_between_steps_an_arrival_starts_without_a_new_plan():
    state = night().decide().state
    decision = night().waits("arrival", gpus=2, hours=1).decide(state=state, time=NOW + MINUTE)
    assert "arrival" in started(decision)
    assert decision.state.plan is state.plan


@pytest.mark.parametrize(("gpu_type", "gpus"), [("H200", 2), ("A100", 4)])
def test_a_job_that_may_grow_gets_no_size_that_its_model_does_not_fit_in(gpu_type, gpus):
    # 13 billion weights, at 16 bytes each with gradients and Adam's state, are 194 GiB.
    scene = Scene(cluster(pools=[{"gpu_type": gpu_type}])).runs("other", {"node-0": 8 - gpus}, hours=9)
    scene.waits("tune", 1, hours=1, max_gpus=8, description={"params_b": 13, "variant": "full"})
    assert started(scene.decide()) == {"tune": {"node-0": gpus}}


def test_a_job_that_may_grow_waits_rather_than_run_out_of_memory():
    scene = Scene(cluster(pools=[{"gpu_type": "A100"}])).runs("other", {"node-0": 6}, hours=0.9)
    scene.waits("tune", 1, hours=1, max_gpus=8, description={"params_b": 13, "variant": "full"})
    decision = scene.publish()
    assert started(decision) == {}
    assert decision.drawing.plan.start_of("tune") == 2


@pytest.mark.parametrize(("max_lent", "jobs"), [("100%", 7), ("50%", 4), ("0%", 0)])
def test_a_service_lends_no_more_of_its_peak_than_it_allows(max_lent, jobs):
    scene = Scene(cluster(chat(max_lent=max_lent))).serves("chat", {"node-0": 8}, [1])
    for number in range(8):
        scene.waits(f"job-{number}", 1, hours=1)
    assert len(started(scene.decide())) == jobs


def test_a_replica_leaves_a_reserved_node_only_once_its_replacement_is_warm():
    scene = Scene(cluster(chat(warmup_minutes=10), nodes=2)).serves("chat", {"node-0": 2}, [2])
    scene.runs("long", {"node-1": 4}, hours=100).waits("big", 8, hours=1, waited=100)
    first = scene.decide()
    assert (started(first), scaled(first)) == ({}, {"chat": {"node-0": 2, "node-1": 2}})
    scene.holdings.update(scaled(first))
    assert scene.decide(state=first.state, time=NOW + 5 * 60).actions == ()
    warm = scene.decide(state=first.state, time=NOW + 10 * 60)
    assert (started(warm), scaled(warm)) == ({"big": {"node-0": 8}}, {"chat": {"node-1": 2}})
