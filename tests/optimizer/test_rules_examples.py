"""One tiny problem for each optional rule, with its best plan worked out by hand.

Steps last an hour, and work is worth half for each hour that it is put off.
"""

import pytest

from gpuplan import load_problem
from gpuplan.model.cluster import Node, Pool, Team, node_of
from gpuplan.model.problem import MaintenanceSteps
from gpuplan.optimizer.planner import plan
from tests.optimizer.builders import SCENARIOS, cluster, gpus, job, one_node, service

TWO_POOLS = [Node("n", 2, "slow"), Node("m", 2, "quick")]
HOG = {"holding": gpus(0, 1), "lost_hours": 0.25}
SURGE = service([0, 0, 2, 2], size=2)

# Each has a problem, the start and nodes of each job placed, and the objective.
EXAMPLES = {
    "a quicker pool does two hours' work in one": (
        cluster(TWO_POOLS, job("a", 2, 2), pools=(Pool("quick", speed=2),)),
        {"a": (0, "m")},
        4,
    ),
    "the cheaper pool breaks a tie": (
        cluster(TWO_POOLS, job("a", 2, 1), pools=(Pool("slow", price=4), Pool("quick", price=1))),
        {"a": (0, "m")},
        2 * (1 - 0.001 / 4),
    ),
    "a model too large for the quick pool takes the slow one": (
        cluster(TWO_POOLS, job("a", 2, 2, gpu_memory_gb=40), pools=(Pool("quick", 2, gpu_memory_gb=24),)),
        {"a": (0, "n")},
        2 + 1,
    ),
    "six GPUs and three do not fit in eight": (
        one_node(job("six", 6, 1), job("three", 3, 1)),
        {"six": (0, "n"), "three": (1, "n")},
        6 + 3 / 2,
    ),
    "two nodes of four share an island": (
        cluster([Node("far", 8, island="b"), Node("n", 8), Node("m", 6)], job("a", 8, 1, gpus_per_node=4)),
        {"a": (0, "m n")},
        8,
    ),
    "a job waits for its named node": (
        cluster([Node("n", 2), Node("m", 2)], job("old", 2, 1, **HOG), job("a", 2, 1, nodes=("n",))),
        {"old": (0, "n"), "a": (1, "n")},
        2 + 1,
    ),
    "free GPUs are not enough without CPUs": (
        cluster([Node("n", 8, cpus=8)], job("a", 1, 1, cpus=6), job("b", 2, 1, cpus=6)),
        {"b": (0, "n"), "a": (1, "n")},
        2 + 1 / 2,
    ),
    "or without memory": (
        cluster(
            [Node("n", 8, memory_gb=64)], job("old", 2, 2, memory_gb=60, **HOG), job("a", 4, 1, memory_gb=8)
        ),
        {"old": (0, "n"), "a": (2, "n")},
        3 + 4 / 4,
    ),
    "a team stays under its cap": (
        one_node(job("a", 2, 1, team="t"), job("b", 1, 1, team="t"), teams=(Team("t", quota=2),)),
        {"a": (0, "n"), "b": (1, "n")},
        2 + 1 / 2,
    ),
    "a team borrows idle GPUs at half their worth": (
        one_node(job("a", 4, 1, team="t"), teams=(Team("t", quota=2, borrow=2),)),
        {"a": (0, "n")},
        4 - 2 * 0.5,
    ),
    "the team that has used less goes first": (
        one_node(
            job("a", 8, 1, team="heavy"),
            job("b", 8, 1, team="light"),
            teams=(Team("heavy", used=9), Team("light")),
        ),
        {"b": (0, "n"), "a": (1, "n")},
        8 * 2 + 8 * 0.5 / 2,
    ),
    "a deadline beats a higher priority": (
        one_node(job("a", 8, 1, priority=2), job("due", 8, 1, deadline_step=1)),
        {"due": (0, "n"), "a": (1, "n")},
        8 + 16 / 2,
    ),
    "a job follows its dependency, which waits for its earliest start": (
        one_node(job("b", 4, 1, after=("a",)), job("a", 1, 1, release_step=1)),
        {"a": (1, "n"), "b": (2, "n")},
        1 / 2 + 4 / 4,
    ),
    "a cycle waits for ever": (
        one_node(job("a", 1, 1, after=("b",)), job("b", 1, 1, after=("a",)), job("c", 1, 1)),
        {"c": (0, "n")},
        1,
    ),
    "only the short job fits before maintenance": (
        one_node(job("long", 4, 2), job("short", 4, 1), maintenance=(MaintenanceSteps("w", 1, 2, ("n",)),)),
        {"short": (0, "n"), "long": (2, "n")},
        4 + 4 / 4 + 4 / 8,
    ),
    "a service leaves a node before its maintenance": (
        cluster(
            [Node("n", 2), Node("m", 2)],
            service([2, 2, 2], size=2, swap_cap=4),
            maintenance=(MaintenanceSteps("w", 1, 3, ("n",)),),
        ),
        {},
        0,
    ),
    "drained and failed nodes take no job": (
        cluster(
            [Node("d", 2, state="drained"), Node("f", 2, state="failed"), Node("n", 2)],
            job("a", 2, 1, priority=2),
            job("b", 2, 1),
        ),
        {"a": (0, "n"), "b": (1, "n")},
        4 + 2 / 2,
    ),
    "a checkpointable job is stopped just in time for a service": (
        one_node(job("old", 2, 9, checkpointable=True, **HOG), SURGE, size=2),
        {"old": (0, "n")},
        2 + 1 - 2 * 0.25,
    ),
    "no other job is": (
        one_node(job("old", 2, 9, **HOG), SURGE, size=2),
        {"old": (0, "n")},
        2 * 1.875 - 8 * 4,
    ),
    "a borrower is stopped for the team that is owed its GPUs": (
        one_node(
            job("old", 2, 9, team="guest", checkpointable=True, **HOG),
            job("a", 2, 4, team="owner"),
            size=2,
            teams=(Team("guest", quota=0, borrow=2), Team("owner", quota=2)),
        ),
        {"old": (0, "n"), "a": (0, "n")},
        2 * 1.875 - 2 * 0.25,
    ),
}
# The MILP counts GPUs by pool, so it starts this job at once, on the other node's.
LOOSE_BOUNDS = {"a job waits for its named node": 2 + 2}


@pytest.mark.parametrize("mode", ["fast", "full"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_best_plan_is_found(name, mode):
    problem, places, objective = EXAMPLES[name]
    made = plan(problem, mode)
    assert {j.id: (j.start, " ".join(sorted(set(map(node_of, j.gpus))))) for j in made.jobs} == places
    assert made.objective == pytest.approx(objective)
    assert made.warnings == ()
    if mode == "full":
        assert made.bound == pytest.approx(LOOSE_BOUNDS.get(name, objective), abs=1e-3)


def test_full_mode_makes_a_stop_that_only_pays_in_value():
    problem = one_node(job("old", 2, 9, checkpointable=True, **HOG), job("a", 2, 1, priority=9), size=2)
    made = plan(problem, "full")
    assert [(entry.id, entry.start, entry.stop) for entry in made.jobs] == [("old", 0, 0), ("a", 0, None)]
    assert made.objective == pytest.approx(18 - 2 * 0.25)


def test_the_example_file_meets_its_deadline_and_stops_its_sweep():
    made = plan(load_problem(SCENARIOS.parent / "rules.yaml"))
    assert (made.waiting, made.warnings) == ((), ())
    assert [entry.id for entry in made.jobs if entry.stop is not None] == ["sweep"]
