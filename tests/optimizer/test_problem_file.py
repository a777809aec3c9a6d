import json
import re

import pytest

from gpuplan import InputError, load_problem
from gpuplan.model.cluster import Pool, Team
from gpuplan.model.problem import MaintenanceSteps
from tests.optimizer.builders import SCENARIOS

NODE = {"name": "n", "gpus": 8}
JOB = {"id": "j", "gpus": 2, "hours": 1}
SERVICE = {"name": "chat", "min_gpus": 0, "max_gpus": 4, "swap_cap": 2, "demand": [1] * 48}
WINDOW = {"name": "w", "start_step": 1, "end_step": 2, "nodes": ["n"]}


def test_the_example_of_every_rule_loads():
    problem = load_problem(SCENARIOS.parent / "rules.yaml")
    assert problem.pool("h100") == Pool("h100", speed=2, gpu_memory_gb=80, price=4)
    assert problem.teams[0] == Team("vision", quota=12, borrow=4, used=900)
    assert problem.maintenance == (MaintenanceSteps("firmware", 6, 8, ("h-2",)),)
    assert [job.id for job in problem.jobs if job.checkpointable] == ["sweep"]


def test_yaml_keeps_names_as_written_and_fills_in_defaults(tmp_path):
    path = tmp_path / "problem.yaml"
    path.write_text("version: 1\nnodes: [{name: no, gpus: 8}]\njobs: [{id: 007, gpus: 2, hours: 1.5}]")
    problem = load_problem(str(path))
    assert (problem.nodes[0].name, problem.jobs[0].id, problem.jobs[0].hours) == ("no", "007", 1.5)
    assert (problem.step_minutes, problem.horizon_steps) == (30, 48)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"version": 2}, "version: this gpuplan reads version 1"),
        ({"nodes": []}, "nodes: "),
        ({"nodes": [NODE, NODE]}, "nodes: 'n' appears 2 times"),
        ({"nodes": [NODE | {"gpus": 40_000}]}, "over the limit of 32,768"),
        ({"nodes": [NODE | {"gpus": 30_000}], "horizon_steps": 2000}, "use fewer, longer steps"),
        ({"half_life_hours": 0}, "half_life_hours: "),
        ({"jobs": [JOB | {"hours": -1}]}, "jobs[0].hours: "),
        ({"jobs": [JOB | {"hours": float("nan")}]}, "jobs[0].hours: "),
        ({"jobs": [JOB | {"priorty": 2}]}, "did you mean 'priority'"),
        ({"jobs": [JOB | {"max_gpus": 1}]}, "jobs[0]: max_gpus (1) is below gpus (2)"),
        ({"jobs": [JOB | {"holding": ["n/8"]}]}, "jobs[0].holding: there is no GPU 'n/8'"),
        ({"services": [SERVICE | {"demand": [1]}]}, "services[0].demand: has 1 values"),
        ({"services": [SERVICE | {"min_gpus": 5}]}, "services[0]: min_gpus (5) is above max_gpus (4)"),
        ({"services": [SERVICE | {"replica_gpus": 8}]}, "services[0]: replica_gpus (8) is above"),
        ({"services": [SERVICE | {"pool": "a"}]}, "services[0].pool: 'a' is not in the nodes' pools"),
        (
            {"nodes": [NODE | {"pool": "h10"}], "pools": [{"name": "h100"}]},
            "nodes[0].pool: 'h10' is not in pools; did you mean 'h100'?",
        ),
        ({"nodes": [NODE | {"state": "down"}]}, "nodes[0].state: "),
        ({"pools": [{"name": "a", "speed": 0}]}, "pools[0].speed: "),
        ({"pools": [{"name": str(number)} for number in range(65)]}, "pools: Tuple should have at most 64"),
        ({"teams": [{"name": "t"}] * 2}, "teams: 't' appears 2 times"),
        ({"teams": [{"name": "t", "borrow": 1}]}, "teams[0]: borrow counts GPUs above a quota"),
        ({"maintenance": [WINDOW | {"nodes": ["m"]}]}, "maintenance[0].nodes: 'm' is not in nodes"),
        ({"maintenance": [WINDOW | {"end_step": 1}]}, "maintenance[0]: end_step (1) is not after"),
        ({"jobs": [JOB | {"pools": ["a"]}]}, "jobs[0].pools: 'a' is not in pools"),
        ({"jobs": [JOB | {"team": "t"}]}, "jobs[0].team: 't' is not in teams"),
        ({"jobs": [JOB | {"nodes": ["m"]}]}, "jobs[0].nodes: 'm' is not in nodes"),
        ({"jobs": [JOB | {"gpus": 6, "gpus_per_node": 4}]}, "jobs[0]: gpus_per_node (4) must divide"),
        ({"jobs": [JOB | {"after": ["k"]}]}, "jobs[0].after: 'k' is not in jobs"),
        ({"jobs": [JOB | {"after": ["j"] * 200_001}]}, "over the limit of 200,000"),
        (
            {"jobs": [JOB | {"after": ["k"]}, JOB | {"id": "k", "after": ["j"]}]},
            "jobs[0].after: is a cycle (j after k after j)",
        ),
    ],
)
def test_a_malformed_problem_names_its_field(tmp_path, fields, message):
    path = tmp_path / "problem.json"
    path.write_text(json.dumps({"nodes": [NODE]} | fields))
    with pytest.raises(InputError, match=re.escape(message)):
        load_problem(path)
