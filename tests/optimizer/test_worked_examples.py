"""Answers derived by hand. Steps last an hour, and work is worth 1, 1/2, 1/4, ... by step."""

import pytest

from gpuplan.model.cluster import Node
from gpuplan.optimizer.planner import plan
from tests.optimizer.builders import cluster, gpus, job, one_node, service

pytestmark = pytest.mark.parametrize("mode", ["fast", "full"])


def counts(made):
    return [len(held) for held in made.services[0].gpus]


def test_a_short_job_borrows_the_night_and_a_long_one_does_not(mode):
    # The service needs 2 of 8 GPUs for two steps, then 6. The long job would leave it 2 short.
    problem = one_node(service([2, 2, 6, 6]), job("long", 4, 4), job("night", 4, 2))
    made = plan(problem, mode)
    assert (made.start_of("night"), made.start_of("long")) == (0, None)
    assert made.objective == pytest.approx(4 * (1 + 1 / 2))
    assert "chat" in made.waiting[0].reason


def test_the_more_valuable_job_goes_first(mode):
    made = plan(one_node(job("low", 8, 1), job("high", 8, 1, priority=3)), mode)
    assert (made.start_of("high"), made.start_of("low")) == (0, 1)
    assert made.objective == pytest.approx(3 * 8 + 8 / 2)
    assert made.bound == (pytest.approx(28, rel=1e-3) if mode == "full" else None)


def test_a_job_doubles_when_gpus_are_idle(mode):
    # Twice doubled, it does its 8 GPU-hours in step 0.
    made = plan(one_node(job("elastic", 2, 4, max_gpus=8, speedup=2)), mode)
    assert (len(made.jobs[0].gpus), made.objective) == (8, pytest.approx(8))


def test_a_service_drops_below_demand_where_that_gains(mode):
    # Two unmet GPU-hours cost 2 × 8 × 0.1, and let in a job worth 4. The minimum keeps the bigger job out.
    chat = service([6, 6], priority=0.1, min_gpus=2)
    made = plan(one_node(chat, job("small", 4, 1), job("all", 8, 1, priority=9)), mode)
    assert counts(made) == [4, 6]
    assert made.objective == pytest.approx(4 - 1.6)


def test_a_service_ramps_early_and_within_what_is_left_of_its_cap(mode):
    # It can gain 1 GPU in step 0 and 2 in each later step, so it is 1 short of 7 in step 2.
    made = plan(one_node(service([1, 1, 7, 7], swap_cap=2, swaps_spent=1)), mode)
    assert counts(made) == [2, 4, 6, 7]
    assert made.objective == pytest.approx(-8)


def test_a_service_moves_aside_for_a_block(mode):
    # Its GPU splits the node into runs of 3 and 4. Moving it takes both swaps of step 0.
    made = plan(one_node(service([1, 1], holding=gpus(3), swap_cap=2), job("wide", 7, 1)), mode)
    assert (made.start_of("wide"), counts(made)) == (0, [1, 1])


def test_fractional_demand_is_met_with_whole_replicas(mode):
    chat = service([2, 2.5, 2.5], replica_gpus=2, max_gpus=4)
    assert counts(plan(one_node(chat, job("filler", 6, 1)), mode)) == [2, 4, 4]


def test_a_block_waits_for_scattered_running_jobs(mode):
    made = plan(one_node(job("old", 2, 2, holding=gpus(2, 5)), job("new", 3, 1)), mode)
    assert made.start_of("new") == 2


def test_whole_nodes_of_mixed_sizes_add_up(mode):
    nodes = [Node("big", 8), Node("a", 6), Node("b", 6)]
    (placed,) = plan(cluster(nodes, job("wide", 12, 1)), mode).jobs
    assert set(placed.gpus) == {*nodes[1].gpu_names(), *nodes[2].gpu_names()}


def test_a_job_keeps_to_its_pool_and_shape(mode):
    nodes = [Node("x", 8, "old"), Node("a", 4, "new"), Node("b", 4, "new")]
    (placed,) = plan(cluster(nodes, job("pairs", 4, 1, pools=("new",), gpus_per_node=2)), mode).jobs
    assert sorted(gpu[0] for gpu in placed.gpus) == ["a", "a", "b", "b"]


def test_nodes_and_horizons_may_exceed_64(mode):
    jobs = job("old", 1, 70, holding=gpus(69)), job("rack", 72, 2)
    made = plan(one_node(*jobs, size=72, horizon_steps=100, half_life_hours=100), mode)
    assert made.start_of("rack") == 70


@pytest.mark.parametrize(("held", "expected"), [(0, [2, 4, 4]), (8, [6, 4, 4])])
def test_a_service_outside_its_band_returns_at_its_cap_with_a_warning(mode, held, expected):
    chat = service([4] * 3, holding=gpus(*range(held)), min_gpus=4, max_gpus=4, swap_cap=2)
    made = plan(one_node(chat), mode)
    assert counts(made) == expected
    assert "outside its band" in made.warnings[0]
