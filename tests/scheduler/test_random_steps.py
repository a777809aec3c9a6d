"""What must hold of both solvers' answers, on seeded random clusters."""

import random
from collections import Counter

import pytest

from gpuplan.model.cluster import node_of
from gpuplan.model.forecasts import ArrivalClass
from gpuplan.model.units import HOUR
from tests.scheduler.builders import NOW, Scene, chat, cluster, scaled, started, stopped

SEEDS = range(25)


def random_scene(seed):
    rng = random.Random(seed)
    scene = Scene(cluster(chat(max_gpus=12, swap_cap=rng.choice([2, 8])), nodes=4))
    scene.serves("chat", {"node-0": 4}, [rng.randint(1, 4)] * rng.randint(2, 20) + [rng.randint(4, 12)])
    scene.arrivals = (ArrivalClass(rng.uniform(0.1, 2), gpus=2, hours=1),) * rng.randint(0, 1)

    def job():
        return {
            "hours": 2 ** rng.uniform(-1, 6),
            "spread": rng.choice([0.1, 1]),
            "priority": rng.randint(1, 5),
            "checkpointable": rng.random() < 0.5,
        }

    for node in range(1, rng.randint(2, 4)):
        scene.runs(f"old-{node}", {f"node-{node}": rng.choice([2, 6, 8])}, age=rng.uniform(0, 5), **job())
    for number in range(rng.randint(3, 12)):
        gpus = rng.choice([1, 1, 2, 4, 8, 16])
        extra = rng.choice([{}, {}, {"max_gpus": 2 * gpus}, {"deadline": NOW + rng.uniform(5, 50) * HOUR}])
        scene.waits(f"new-{number}", gpus, waited=rng.uniform(0, 12), **job(), **extra)
    return scene


@pytest.mark.parametrize("seed", SEEDS)
def test_the_proposal_costs_no_more_than_the_heuristics_plan_and_no_less_than_the_bound(seed):
    proposal = random_scene(seed).propose()
    assert proposal.bound <= proposal.cost <= proposal.heuristic_cost
    assert (proposal.plan is not None) == (proposal.gain > 0)
    assert proposal == random_scene(seed).propose()


@pytest.mark.parametrize("decide", [Scene.publish, Scene.decide_in_full])
@pytest.mark.parametrize("seed", SEEDS)
def test_the_actions_fit_the_nodes_and_are_step_0_of_the_plan_that_is_shown(seed, decide):
    scene = random_scene(seed)
    decision = decide(scene)
    assert set(stopped(decision)) <= {a.job.id for a in scene.running if a.job.checkpointable}
    jobs = {a.job.id: a.nodes for a in scene.running if a.job.id not in stopped(decision)} | started(decision)
    held = [*jobs.values(), (scene.holdings | scaled(decision))["chat"]]
    assert max(sum(map(Counter, held), Counter()).values()) <= 8
    shown = {job.id: Counter(map(node_of, job.gpus)) for job in decision.drawing.plan.jobs if job.start == 0}
    assert shown == jobs
    assert all(action.reason.text for action in decision.actions)
