"""Cases on which the live scheduler, FIFO, the solvers and the simulation must all give one answer."""

from dataclasses import fields

import pytest

from gpuplan.config.problem_file import JobEntry
from gpuplan.ingest.demand import demand_table
from gpuplan.ingest.jobs import JOB_COLUMNS, job_table
from gpuplan.model.cluster import Node
from gpuplan.model.jobs import Attempt, JobRequest, JobSpec
from gpuplan.model.placement import find_block
from gpuplan.model.problem import MaintenanceSteps
from gpuplan.model.units import DAY, HOUR, iso
from gpuplan.optimizer.planner import plan
from gpuplan.scheduler.admission import Admission
from gpuplan.scheduler.baselines import backfill, fifo, first_fit
from gpuplan.scheduler.cycle import cycle
from gpuplan.scheduler.parameters import DEFAULT_PARAMETERS
from gpuplan.simulation.loading import case_of_history
from gpuplan.simulation.sizing import SizingOption, SizingTargets, run_trial
from tests.optimizer import builders as problems
from tests.scheduler.builders import NOW, Scene, cluster, started

every_mode = pytest.mark.parametrize("mode", ["fifo", "fast"])
every_policy = pytest.mark.parametrize("policy", [cycle, fifo, first_fit, backfill])
UNEVEN = {"a": 4, "b": 6, "c": 2}


@every_mode
def test_a_plan_finds_whole_nodes_that_add_up(mode):
    # Taking nodes greedily gives 4 + 2, and no more fits. Only 6 + 2 makes 8.
    problem = problems.cluster([Node(*node) for node in UNEVEN.items()], problems.job("wide", 8, 1))
    (placed,) = plan(problem, mode).jobs
    assert (placed.start, {gpu[0] for gpu in placed.gpus}) == (0, {"b", "c"})


@every_policy
def test_a_policy_finds_whole_nodes_that_add_up(policy):
    scene = Scene(cluster(nodes=[{"name": name, "gpus": gpus} for name, gpus in UNEVEN.items()]))
    assert started(scene.waits("wide", 8, hours=1).decide(policy)) == {"wide": {"b-0": 6, "c-0": 2}}


@every_mode
def test_shares_of_a_cpu_that_add_up_fit_in_a_plan(mode):
    # In floating point, 0.1 + 0.2 is more than 0.3.
    jobs = problems.job("a", 1, 1, cpus=0.1), problems.job("b", 1, 1, cpus=0.2)
    made = plan(problems.cluster([Node("n", 8, cpus=0.3)], *jobs), mode)
    assert made.start_of("a") == made.start_of("b") == 0


@every_policy
def test_shares_of_a_cpu_that_add_up_fit_under_a_policy(policy):
    scene = Scene(cluster(nodes=[{"name": "n", "gpus": 8, "cpus": 0.3}]))
    scene.waits("a", 1, hours=1, cpus=0.1).waits("b", 1, hours=1, cpus=0.2)
    assert set(started(scene.decide(policy))) == {"a", "b"}


@every_mode
@pytest.mark.parametrize(("hours", "start"), [(2, 0), (2.1, 3)])
def test_a_planned_job_may_end_just_as_maintenance_opens(mode, hours, start):
    window = MaintenanceSteps("firmware", 2, 3, ("n",))
    problem = problems.one_node(problems.job("job", 8, hours), maintenance=(window,))
    assert plan(problem, mode).start_of("job") == start


@every_policy
@pytest.mark.parametrize(("limit", "starts"), [(2 * HOUR, True), (2 * HOUR + 1, False)])
def test_a_live_job_may_end_just_as_maintenance_opens(policy, limit, starts):
    window = {"name": "firmware", "start": iso(NOW + 2 * HOUR), "end": iso(NOW + 3 * HOUR)}
    scene = Scene(cluster(maintenance=[window])).waits("job", 8, hours=2, spread=0.5, limit_seconds=limit)
    assert bool(started(scene.decide(policy))) == starts


@pytest.mark.parametrize(
    ("gpus", "per_node", "block"),
    [(8, 4, {"a": 4, "b": 4}), (2, 4, {"a": 2}), (6, 4, None)],
    ids=["two nodes", "fewer than one node's share", "no whole number of nodes"],
)
def test_a_block_has_all_of_a_jobs_gpus_or_there_is_none(gpus, per_node, block):
    assert find_block([Node("a", 8), Node("b", 8)], {"a": 8, "b": 8}, gpus, per_node) == block


def test_of_two_islands_that_fit_alike_the_first_listed_wins_even_if_its_first_node_is_full():
    nodes = [Node("a1", 4, island="a"), Node("b1", 4, island="b"), Node("a2", 4, island="a")]
    assert find_block(nodes, {"a1": 0, "b1": 4, "a2": 4}, 4) == {"a2": 4}


@pytest.mark.parametrize(("pools", "is_crowded_out"), [(("busy",), True), (("idle",), False)])
def test_a_job_is_crowded_out_only_of_nodes_that_it_may_use(pools, is_crowded_out):
    nodes = [{"name": name, "gpus": 8, "cpus": 8, "pool": name} for name in ("busy", "idle")]
    scene = Scene(cluster(nodes=nodes)).runs("hog", {"busy-0": 1}, hours=9, cpus=8)
    settings, snapshot, _ = scene.waits("job", 1, hours=1, cpus=4, pools=pools).inputs()
    admission = Admission(settings, snapshot, DEFAULT_PARAMETERS)
    assert admission.is_crowded_out(snapshot.waiting[0]) == is_crowded_out


def ran(name, **needs):
    return Attempt(JobSpec(name, 1, submitted=NOW, **needs), NOW, ended=NOW + HOUR, outcome="completed")


@pytest.mark.parametrize("need", ["gpu_memory_gb", "cpus", "memory_gb"])
def test_a_replay_leaves_out_a_job_that_no_node_suits(need):
    nodes = [{"name": "n", "gpus": 8, "cpus": 40, "memory_gb": 40}]
    settings = cluster(nodes=nodes, pools=[{"name": "default", "gpu_memory_gb": 40}])
    jobs = job_table([ran("greedy", **{need: 41}), ran("modest", **{need: 40})], [], NOW)
    case = case_of_history(settings, jobs, demand_table([]), NOW, NOW + DAY)
    assert list(case.arrivals["id"]) == ["modest"]


def test_a_sweep_knows_that_a_cluster_without_the_right_pool_is_too_small():
    nodes = [{"name": "old", "gpus": 8, "pool": "old"}, {"name": "new", "gpus": 8, "pool": "new"}]
    pools = [{"name": "old", "gpu_memory_gb": 40}, {"name": "new", "gpu_memory_gb": 80}]
    jobs = job_table([ran("large", gpu_memory_gb=60)], [], NOW)
    case = case_of_history(cluster(nodes=nodes, pools=pools), jobs, demand_table([]), NOW, NOW + DAY)
    trial = run_trial(case, SizingTargets(1, None, {}), SizingOption("first-fit", {"old": 1, "new": 0}, None))
    assert trial.misses == ("too small for job large (1 GPUs)",)


def test_every_field_of_a_request_is_in_problem_files_and_in_the_job_table():
    declared = {field.name for field in fields(JobRequest)}
    assert declared <= JobEntry.model_fields.keys()
    # The table has one `pool`, and the nodes that a job names mean nothing once it has ended.
    assert declared - JOB_COLUMNS.keys() == {"pools", "nodes"}
