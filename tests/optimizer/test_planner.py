import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import gpuplan
from gpuplan.model.cluster import Node
from gpuplan.optimizer.heuristic.solve import SizedOrder, build_in_order, improve
from gpuplan.optimizer.heuristic.workspace import Workspace
from gpuplan.optimizer.planner import plan
from tests.optimizer.builders import SCENARIOS, cluster, gpus, job, one_node, service

CONTENDED = one_node(job("low", 8, 1), job("high", 8, 1, priority=3), job("small", 2, 1, max_gpus=8))


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, check=True, **options
    ).stdout


def placements(space, solution):
    return [(placed.id, placed.start, len(placed.gpus)) for placed in space.placed_jobs(solution)]


def test_a_given_order_and_sizes_are_followed_and_unnamed_jobs_come_last():
    space = Workspace(CONTENDED)
    built = build_in_order(space, SizedOrder(("gone", "small", "low"), {"small": 4, "low": 3}))
    assert placements(space, built) == [("small", 0, 4), ("low", 1, 8), ("high", 2, 8)]


def test_the_search_repairs_a_poor_order():
    space = Workspace(CONTENDED)
    poor = build_in_order(space, SizedOrder(("low", "small", "high"), {}))
    assert ("high", 0, 8) in placements(space, improve(space, poor, moves=100))


def test_fifo_reserves_the_peak_and_keeps_list_order():
    made = plan(one_node(service([1, 4, 1]), job("low", 4, 1), job("high", 4, 1, priority=9)), "fifo")
    assert made.services[0].gpus == (gpus(7, 6, 5, 4),) * 3
    assert (made.start_of("low"), made.start_of("high")) == (0, 1)


@pytest.mark.parametrize("mode", ["fast", "fifo"])
@pytest.mark.parametrize(
    ("waiting", "reason"),
    [
        (job("j", 32, 1), "never fit: it needs 32 GPUs, and the cluster has 16"),
        (job("j", 12, 1), "never fit: no node has 12 GPUs, and no whole nodes add up"),
        (job("j", 6, 1, gpus_per_node=2), "never fit: no set of nodes gives 6 GPUs at 2 on each"),
        (job("j", 1, 1, pools=("h100",)), "never fit: no node is in pool h100"),
        (job("j", 1, 1, release_step=9), "may not start before step 9"),
        (job("j", 16, 1), "The GPUs that it needs are held by job hog"),
    ],
)
def test_a_waiting_job_is_told_why(mode, waiting, reason):
    problem = cluster([Node("n", 8), Node("m", 8)], job("hog", 1, 99, holding=gpus(0)), waiting)
    assert reason in plan(problem, mode).waiting[0].reason


def test_a_state_with_clashing_holdings_gets_a_plan_and_warnings():
    clashing = job("a", 1, 1, holding=gpus(7)), job("b", 2, 2, holding=(*gpus(7), "gone/0"))
    made = plan(one_node(service([1, 1]), *clashing))
    assert [len(held) for held in made.services[0].gpus] == [1, 1]
    assert all(word in " ".join(made.warnings) for word in ("both run on n/7", "gone/0", "cannot keep n/7"))


@pytest.mark.parametrize("mode", ["fast", "full", "fifo"])
def test_a_cluster_whose_nodes_are_all_down_gets_an_empty_plan(mode):
    made = plan(cluster([], service([1, 1], holding=()), job("j", 1, 1)), mode)
    assert (made.jobs, made.objective) == ((), -16)


@pytest.mark.parametrize("arguments", [{"mode": "best"}, {"time_limit": 0}, {"time_limit": float("nan")}])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(gpuplan.InputError, match=r"mode|time limit"):
        gpuplan.plan(CONTENDED, **arguments)


def test_a_solver_that_runs_out_of_time_is_stopped_and_the_search_stands():
    made = plan(CONTENDED, "full", time_limit=0.01)
    assert made.warnings == ()
    assert made.bound >= made.objective >= plan(CONTENDED).objective


def test_a_solver_that_cannot_start_gives_a_warning(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "no-python"))
    made = plan(CONTENDED, "full")
    assert "MILP solver failed" in made.warnings[0]
    assert made.start_of("high") == 0


def test_a_model_cut_down_to_size_does_not_supply_the_bound(monkeypatch):
    monkeypatch.setattr("gpuplan.optimizer.milp.solve.MOST_CHOICES", 3)
    best, poor = plan(CONTENDED), SizedOrder(("small", "low", "high"), {})
    monkeypatch.setattr("gpuplan.optimizer.planner.solve_fast", partial(build_in_order, given=poor))
    made = plan(CONTENDED, "full")
    assert made.warnings == ()
    assert made.bound >= best.objective


def test_full_mode_works_in_a_thread():
    with ThreadPoolExecutor() as threads:
        assert threads.submit(plan, CONTENDED, "full").result().warnings == ()


def test_full_mode_runs_a_script_with_no_main_guard_once(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import gpuplan, sys\nprint(gpuplan.plan(gpuplan.load_problem(sys.argv[1]), 'full').warnings)"
    )
    assert python(script, SCENARIOS / "oversubscribed.json") == "()\n"


def test_importing_the_package_loads_no_numpy():
    assert python("-c", "import sys, gpuplan.cli.plan; print('numpy' in sys.modules)") == "False\n"
