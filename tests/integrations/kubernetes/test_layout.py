import random
from collections import Counter

import pytest

from gpuplan.integrations.kubernetes.devices import PodRequests
from gpuplan.integrations.kubernetes.layout import gpus_in, gpus_used, pack, shape_of
from gpuplan.model.cluster import Node

NODES = [Node(f"n{number}", 8) for number in range(3)]


def stage(*sizes):
    return Counter(PodRequests(gpus, 2 * gpus, 0) for gpus in sizes)


@pytest.mark.parametrize(
    ("stages", "nodes", "gpus"),
    [
        ([stage(2, 2, 2)], 3, 2),
        ([stage(2, 2, 2, 2)], 2, 4),
        ([stage(1, 2, 2)], 1, 5),
        ([stage(2, 4, 4)], 2, 6),
        ([stage(8, 4, 4)], 2, 8),
        ([stage(2), stage(8, 8)], 2, 8),
        ([stage(8), stage(2, 2, 2, 2, 2, 2, 2, 2)], 2, 8),
    ],
)
def test_a_job_asks_for_the_same_gpus_of_each_node(stages, nodes, gpus):
    assert shape_of(stages, NODES) == (nodes, PodRequests(gpus, 2 * gpus, 0))


def test_like_pods_that_cannot_share_evenly_still_fit():
    # Five pods of four GPUs are two, two and one.
    assert shape_of([stage(4, 4, 4, 4, 4)], NODES) == (3, PodRequests(8, 16, 0))


def test_pods_that_no_nodes_hold_have_no_shape():
    assert shape_of([stage(5, 5, 5, 5)], NODES) is shape_of([stage(9, 1)], NODES) is None


@pytest.mark.parametrize("seed", range(40))
def test_pods_find_their_places_in_whatever_order_they_appear(seed):
    rng, nodes = random.Random(seed), [Node(f"n{number}", 8) for number in range(8)]
    sizes = [rng.choice([1, 2, 3, 4, 8]) for _ in range(rng.randint(2, 8))]
    count, each = shape_of([stage(*sizes)], nodes)
    room = Counter(gpus_used([stage(*sizes)], {node.name: each.gpus for node in nodes[:count]}))
    assert room.total() == gpus_in(stage(*sizes))
    while sizes:
        rng.shuffle(sizes)
        room[pack(sizes, room)[0]] -= sizes.pop(0)
    assert set(room.values()) == {0}
