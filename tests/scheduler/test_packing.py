"""A job takes the block that later jobs will miss least, in whichever order the nodes are listed."""

import pytest

from tests.scheduler.builders import Scene, chat, cluster, scaled, started

ISLANDS = [
    {"name": "big", "count": 4, "gpus": 8, "island": "west"},
    {"name": "small", "count": 2, "gpus": 8, "island": "east"},
]


@pytest.fixture(params=[list, reversed], ids=["as listed", "reversed"])
def scene_of(request):
    return lambda nodes, *services: Scene(cluster(*services, nodes=list(request.param(nodes))))


def groups(nodes):
    return {node.rpartition("-")[0] for node in nodes}


@pytest.mark.parametrize("gpus", [1, 8, 16])
def test_a_job_takes_the_smallest_island_that_holds_it(scene_of, gpus):
    assert groups(started(scene_of(ISLANDS).waits("job", gpus, hours=9).decide())["job"]) == {"small"}


def test_an_island_is_as_large_as_what_is_free_in_it(scene_of):
    scene = scene_of(ISLANDS).runs("there", {"big-0": 8, "big-1": 8, "big-2": 8}, hours=9)
    assert started(scene.waits("job", 8, hours=9).decide()) == {"job": {"big-3": 8}}


def test_a_service_grows_on_the_smallest_island(scene_of):
    assert groups(scaled(scene_of(ISLANDS, chat()).serves("chat", {}, [4]).decide())["chat"]) == {"small"}


def test_a_reservation_empties_the_smallest_island(scene_of):
    scene = scene_of(ISLANDS).waits("pair", 16, hours=1, waited=200)
    for node in scene.settings.cluster_nodes():
        scene.runs(f"on {node.name}", {node.name: 1}, hours=2)
    assert groups(scene.decide().state.reservations["default"].nodes) == {"small"}


def test_a_job_takes_the_smaller_of_two_like_pools(scene_of):
    pools = [{"name": "big", "count": 4, "gpus": 8, "pool": "a"}, {"name": "small", "gpus": 8, "pool": "b"}]
    assert started(scene_of(pools).waits("job", 8, hours=9).decide()) == {"job": {"small-0": 8}}


def test_a_node_in_use_is_filled_before_an_empty_one_is_broken(scene_of):
    scene = scene_of([{"name": "eight", "gpus": 8}, {"name": "four", "gpus": 4}])
    scene.runs("there", {"eight-0": 2}, hours=9).waits("job", 2, hours=9)
    assert started(scene.decide()) == {"job": {"eight-0": 2}}


@pytest.mark.parametrize("need", ["cpus", "memory_gb"])
def test_a_modest_job_leaves_the_richer_node(scene_of, need):
    scene = scene_of([{"name": "rich", "gpus": 8, need: 512}, {"name": "plain", "gpus": 8, need: 64}])
    assert started(scene.waits("job", 8, hours=9, **{need: 32}).decide()) == {"job": {"plain-0": 8}}


@pytest.mark.parametrize("need", ["cpus", "memory_gb"])
def test_a_hungry_job_strands_no_gpus_if_it_need_not(scene_of, need):
    scene = scene_of([{"name": "a", "gpus": 8, need: 64}, {"name": "b", "gpus": 8, need: 64}])
    scene.runs("heavy", {"a-0": 4}, hours=9, **{need: 40}).runs("light", {"b-0": 3}, hours=9, **{need: 4})
    assert started(scene.waits("hungry", 1, hours=9, **{need: 24}).decide()) == {"hungry": {"b-0": 1}}
