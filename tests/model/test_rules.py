from dataclasses import replace

import pytest

from gpuplan.model.checker import violations
from gpuplan.model.cluster import Node
from gpuplan.model.plan import PlacedJob, Plan, ServiceHolding, WaitingJob
from tests.optimizer.builders import cluster, gpus, job, service
from tools.reference.pages.rules import checks

NODES = [Node("n", 8), Node("m", 2), Node("x", 2, "other")]
OLD = PlacedJob("old", 0, gpus(0))
NEW = PlacedJob("new", 1, gpus(2, 3))
HELD = (gpus(6, 7),) * 3


def check(old=OLD, new=NEW, held=HELD, job_fields=None, **service_fields):
    chat = replace(service([2, 2, 2], min_gpus=1, max_gpus=4, swap_cap=2), **service_fields)
    jobs = job("old", 1, 2, holding=gpus(0)), job("new", 2, 1, max_gpus=4, release_step=1, **job_fields or {})
    placed = tuple(entry for entry in (old, new) if isinstance(entry, PlacedJob))
    waiting = tuple(entry for entry in (old, new) if isinstance(entry, WaitingJob))
    return violations(
        cluster(NODES, chat, *jobs), Plan("fast", 0, placed, waiting, (ServiceHolding("chat", held),))
    )


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"new": PlacedJob("new", 2, gpus(0, 1, 2, 3))},
        {"new": PlacedJob("new", 1, gpus(1, 4)), "job_fields": {"gpus_per_node": 2}},
        {"held": (gpus(5, 7), gpus(7), gpus(5, 6, 7))},
        {"held": (gpus(6, 7), gpus(5, 6, 7), gpus(4, 5, 6, 7)), "min_gpus": 4},
    ],
)
def test_a_legal_plan_passes(change):
    assert check(**change) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"new": PlacedJob("new", 1, gpus(0, 1))}, "shares n/0"),
        ({"new": PlacedJob("new", 1, gpus(5, 6))}, "shares n/6"),
        ({"new": PlacedJob("new", 1, gpus(1, 2, 3))}, "not one of its sizes"),
        ({"new": PlacedJob("new", 1, gpus(1, 3))}, "not a block"),
        ({"new": PlacedJob("new", 1, ("n/1", "m/0"))}, "not a block"),
        ({"new": PlacedJob("new", 1, gpus(1, 1))}, "names a GPU twice"),
        ({"new": PlacedJob("new", 1, gpus(8, 9))}, "not in the cluster"),
        ({"new": PlacedJob("new", 0, gpus(2, 3))}, "may not start at step 0"),
        ({"new": PlacedJob("new", 3, gpus(2, 3))}, "may not start at step 3"),
        ({"new": PlacedJob("new", 1, ("m/0", "m/1", "x/0", "x/1"))}, "not inside one of its pools"),
        ({"job_fields": {"pools": ("other",)}}, "not inside one of its pools"),
        ({"job_fields": {"gpus_per_node": 1}}, "not a block of its shape"),
        ({"new": None}, "either placed or waiting"),
        ({"old": PlacedJob("old", 0, gpus(1))}, "was moved"),
        ({"old": PlacedJob("old", 1, gpus(0))}, "was moved"),
        ({"old": WaitingJob("old")}, "was dropped"),
        ({"held": HELD[:2]}, "each of 3 steps"),
        ({"held": (gpus(7), (), gpus(7))}, "step 1: 0 GPUs is outside its band"),
        ({"held": (gpus(5, 6, 7),) * 3, "max_gpus": 2}, "step 0: 3 GPUs is outside its band"),
        ({"held": (gpus(7),) * 3, "min_gpus": 4}, "step 0: 1 GPUs is outside its band"),
        ({"held": (gpus(4, 5),) * 3}, "swaps 4 GPUs"),
        ({"held": (gpus(5, 7),) * 3, "swaps_spent": 1}, "step 0: swaps 2 GPUs"),
        ({"held": (("n/7", "x/0"),) * 3}, "outside its pool"),
        ({"held": (("n/7", "m/0"),) * 3, "replica_gpus": 2}, "splits a replica"),
    ],
)
def test_each_broken_rule_is_caught(change, message):
    (found,) = check(**change)
    assert message in found


def test_each_check_states_its_rule_for_the_manual():
    stated = {check.__name__: check.__doc__ for check in checks()}
    assert "_has_shape" in stated
    assert [name for name, rule in stated.items() if not rule] == []
