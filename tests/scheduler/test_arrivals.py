"""The plan leaves room for the jobs that history says will come."""

import pytest

from gpuplan.model.forecasts import ArrivalClass
from tests.scheduler.builders import Scene, cluster, started

pytestmark = pytest.mark.parametrize("decide", [Scene.decide, Scene.decide_in_full])


def with_short_jobs_arriving(nodes=1):
    scene = Scene(cluster(nodes=nodes))
    scene.arrivals = (ArrivalClass(per_hour=4, gpus=1, hours=0.5),)
    return scene


def test_a_long_job_does_not_take_the_last_node_from_the_short_ones_to_come(decide):
    assert started(decide(Scene(cluster()).waits("long", 8, hours=100)))
    assert not started(decide(with_short_jobs_arriving().waits("long", 8, hours=100)))


def test_it_starts_if_that_leaves_them_room(decide):
    assert started(decide(with_short_jobs_arriving(nodes=2).waits("long", 8, hours=100)))


def test_a_short_job_may_take_the_last_node(decide):
    assert started(decide(with_short_jobs_arriving().waits("short", 8, hours=0.5)))


def test_the_long_job_starts_once_its_own_wait_costs_more(decide):
    assert started(decide(with_short_jobs_arriving().waits("long", 8, hours=100, waited=240)))
