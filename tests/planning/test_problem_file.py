import json
import re

import pytest

from gpuplan import InputError, load_problem

NODE = {"name": "n", "gpus": 8}
JOB = {"id": "j", "gpus": 2, "hours": 1}
SERVICE = {"name": "chat", "min_gpus": 0, "max_gpus": 4, "swap_cap": 2, "demand": [1] * 48}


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
    ],
)
def test_a_malformed_problem_names_its_field(tmp_path, fields, message):
    path = tmp_path / "problem.json"
    path.write_text(json.dumps({"nodes": [NODE]} | fields))
    with pytest.raises(InputError, match=re.escape(message)):
        load_problem(path)
