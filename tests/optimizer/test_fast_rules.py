"""The fast planner under the optional rules. Steps last an hour."""

import pytest

from gpuplan.model.cluster import Node, Team
from gpuplan.model.plan import Plan
from gpuplan.model.problem import MaintenanceSteps
from gpuplan.model.score import score
from gpuplan.optimizer.heuristic.solve import solve_fast
from gpuplan.optimizer.heuristic.workspace import Workspace
from gpuplan.optimizer.planner import plan
from tests.optimizer.builders import cluster, gpus, job, one_node, random_ruled_problem, service


def stops_of(made):
    return {entry.id: entry.stop for entry in made.jobs if entry.stop is not None}


def objective(space, solution):
    draft = Plan("fast", 0, tuple(space.placed_jobs(solution)), (), tuple(space.holdings(solution)))
    return score(space.problem, draft).objective


def test_the_search_climbs_the_real_objective():
    for seed in range(200):
        space = Workspace(random_ruled_problem(seed))
        best, idle = solve_fast(space), space.idle
        gained = objective(space, best) - objective(space, idle)
        assert best.worth - idle.worth == pytest.approx(gained, abs=1e-6), seed


@pytest.mark.usefixtures("no_search")
def test_a_job_takes_the_island_that_no_service_wants():
    nodes = [Node(name, 2, island=island) for name, island in zip("abcn", "xyxy", strict=True)]
    made = plan(cluster(nodes, service([1] * 4, size=2), job("wide", 4, 2)))
    assert made.jobs[0].gpus == gpus(0, 1, node="a") + gpus(0, 1, node="c")


@pytest.mark.usefixtures("no_search")
def test_a_chain_runs_in_its_own_order_whatever_each_link_is_worth():
    chain = job("c", 1, 1, priority=9, after=("b",)), job("b", 1, 1, priority=3, after=("a",)), job("a", 1, 1)
    made = plan(one_node(*chain))
    assert [made.start_of(name) for name in "abc"] == [0, 1, 2]


@pytest.mark.parametrize(("fewest", "swap_cap"), [(0, 1), (0, 4), (2, 1), (2, 4)])
def test_a_service_leaves_a_node_before_its_window(fewest, swap_cap):
    chat = service([2] * 8, size=4, min_gpus=fewest, swap_cap=swap_cap)
    problem = cluster(
        [Node("n", 4), Node("m", 4)], chat, maintenance=(MaintenanceSteps("patch", 4, 6, ("n",)),)
    )
    assert score(problem, plan(problem)).shortfall == 0


def test_a_service_with_nowhere_to_go_sits_out_a_window():
    # Leaving and coming back at one GPU a step would lose far more than the window's one step.
    problem = one_node(service([4] * 8, swap_cap=1), maintenance=(MaintenanceSteps("patch", 4, 5, ("n",)),))
    assert score(problem, plan(problem)).shortfall == 4


def test_a_service_keeps_drained_gpus_through_a_lull():
    problem = cluster([Node("n", 4, state="drained")], service([4, 0, 0, 4], size=4))
    assert score(problem, plan(problem)).shortfall == 0


def test_only_the_humblest_job_is_stopped_and_only_when_the_service_needs_it():
    running = [
        job(name, 2, 9, holding=gpus(first, first + 1), priority=priority, checkpointable=True)
        for name, first, priority in (("dear", 0, 2), ("humble", 2, 1))
    ]
    assert stops_of(plan(one_node(service([0, 0, 2, 2], size=4), *running, size=4))) == {"humble": 2}


def test_a_team_takes_back_a_whole_node_from_a_borrower():
    running = [job(f"b{i}", 1, 9, holding=gpus(i), team="blue", checkpointable=True) for i in range(4)]
    teams = Team("red", quota=4), Team("blue", quota=0, borrow=4)
    made = plan(one_node(*running, job("owed", 4, 9, team="red"), size=4, teams=teams))
    assert (made.start_of("owed"), stops_of(made)) == (0, {f"b{i}": 0 for i in range(4)})


def test_a_job_with_much_to_lose_is_not_stopped():
    running = job("long", 4, 9, holding=gpus(0, 1, 2, 3), checkpointable=True, lost_hours=50)
    assert stops_of(plan(one_node(service([0, 0, 1, 0], size=4), running, size=4))) == {}
