import json
import pickle
from types import MappingProxyType

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuplan
from gpuplan import InputError, Problem
from gpuplan.config.problem_file import ProblemFile
from tests.api.builders import content
from tests.optimizer.builders import SCENARIOS

FILES = [*sorted(SCENARIOS.glob("*.json")), SCENARIOS.parent / "rules.yaml"]
# These are numbers, truths or nothing to YAML, unless they are quoted.
ODD_NAMES = ["007", "null", "~", "no", "1e3", "1,5", "12:30", "a: b", "# c", "<<", "=", "a\tb", "```", "up"]
NAMES = st.sampled_from(ODD_NAMES) | st.text(min_size=1, max_size=6).filter(lambda text: text == text.strip())
WEIGHTS, COUNTS = st.floats(0, 1e6), st.integers(0, 50)


@st.composite
def documents(draw):
    """Valid problems in which any field may be given or left out."""

    def entry(required, **optional):
        return required | draw(st.fixed_dictionaries({}, optional=optional))

    def names(least=0):
        return draw(st.lists(NAMES, min_size=least, max_size=3, unique=True))

    def some(values, least=0):
        return st.lists(st.sampled_from(values), min_size=least, unique=True) if values else st.just([])

    horizon, pools, teams, ids = draw(st.integers(1, 4)), names(), names(), names()
    limit, states = st.none() | WEIGHTS, st.sampled_from(["up", "drained", "failed"])
    nodes = [
        entry(
            {"name": name, "gpus": 4, "pool": draw(st.sampled_from([*pools, "default"]))},
            **{"island": NAMES, "cpus": limit, "memory_gb": limit, "state": states},
        )
        for name in names(1)
    ]
    node_names = [node["name"] for node in nodes]
    gpus = [f"{name}/{index}" for name in node_names for index in range(4)]
    jobs = [
        entry(
            {"id": job_id, "gpus": 2, "hours": draw(st.floats(1e-6, 1e9))},
            **draw(st.sampled_from([{"holding": some(gpus)}, {"release_step": COUNTS}])),
            **dict.fromkeys(("priority", "gpu_memory_gb", "cpus", "memory_gb", "lost_hours"), WEIGHTS),
            kind=st.sampled_from([None, "training", "batch_inference", "quantization"]),
            team=st.sampled_from(["", *teams]),
            max_gpus=st.none() | st.integers(2, 9),
            gpus_per_node=st.sampled_from([None, 1, 2]),
            pools=some(pools),
            nodes=some(node_names),
            after=some(ids[:index]),
            checkpointable=st.booleans(),
            speedup=st.floats(0.1, 10),
            deadline_step=st.none() | COUNTS,
        )
        for index, job_id in enumerate(ids)
    ]
    band = {"min_gpus": 1, "max_gpus": 4, "swap_cap": 2, "pool": nodes[0]["pool"]}
    demand = st.lists(WEIGHTS, min_size=horizon, max_size=horizon)
    lists = {
        "pools": [
            entry({"name": name}, speed=st.floats(0.001, 1000), gpu_memory_gb=limit, price=WEIGHTS)
            for name in pools
        ],
        "teams": [
            entry({"name": name, "quota": draw(COUNTS)}, borrow=COUNTS, share=st.floats(1, 9), used=WEIGHTS)
            for name in teams
        ],
        "services": [
            entry(
                {"name": name, "demand": draw(demand), **band},
                **{"priority": WEIGHTS, "holding": some(gpus), "replica_gpus": st.integers(1, 4)},
            )
            for name in names()
        ],
        "maintenance": [
            {"name": name, "start_step": draw(COUNTS), "end_step": 60, "nodes": draw(some(node_names, 1))}
            for name in names()
        ],
    }
    required = {"horizon_steps": horizon, "nodes": nodes, "jobs": jobs, **lists}
    return entry(required, step_minutes=st.floats(1, 1e4), half_life_hours=st.floats(1, 99), penalty=WEIGHTS)


def holds(whole, part):
    """Whether all that `part` says is in `whole`."""
    if isinstance(part, dict):
        return all(holds(whole[key], value) for key, value in part.items())
    return len(whole) == len(part) and all(map(holds, whole, part)) if type(part) is list else whole == part


@settings(max_examples=150)
@given(documents())
def test_a_problem_goes_to_a_dict_or_a_file_and_back_unchanged(tmp_path_factory, document):
    problem = Problem.from_dict(document)
    assert holds(problem.to_dict(), document)
    assert json.loads(json.dumps(problem.to_dict())) == problem.to_dict()
    assert Problem.from_dict(problem.to_dict()) == problem
    for name in ("round-trip.json", "round-trip.yaml"):
        problem.save(path := tmp_path_factory.getbasetemp() / name)
        assert gpuplan.load_problem(path) == problem


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_every_scenario_goes_to_a_dict_and_back(path):
    problem = gpuplan.load_problem(path)
    assert Problem.from_dict(problem.to_dict()) == problem
    if path.suffix == ".json":
        assert holds(problem.to_dict(), written := json.loads(path.read_text()))
        assert Problem.from_dict(written) == problem


def test_the_dict_has_every_key_of_a_file_and_is_a_copy():
    problem = Problem.from_dict(given := content())
    assert problem.to_dict().keys() == ProblemFile.model_fields.keys()
    given["jobs"].clear()
    problem.to_dict()["services"][0]["demand"].clear()
    assert problem == Problem.from_dict(content()) == pickle.loads(pickle.dumps(problem))


@pytest.mark.parametrize("kind", [tuple, np.array, pd.Series])
def test_a_notebooks_values_are_taken_as_plain_ones(kind):
    given = content(horizon_steps=np.int64(4), step_minutes=np.float32(60))
    given["services"][0]["demand"] = kind([2, 2, 6, 6])
    given["jobs"] = pd.DataFrame(given["jobs"]).to_dict("records")
    assert Problem.from_dict(MappingProxyType(given)) == Problem.from_dict(content())


def holding_itself():
    given = content()
    given["jobs"].append(given)
    return given


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, "problem: must be a dict, not None"),
        ("problem.yaml", "problem: must be a dict, not 'problem.yaml'"),
        ({}, "problem: nodes: is missing"),
        (content(job=[]), "unknown key 'job'; did you mean 'jobs'"),
        (content() | {7: 1}, "unknown key '7'"),
        (content(jobs=[{"id": "a", "gpus": 0, "hours": 1}]), r"jobs\[0\].gpus: .*found '0'"),
        (content(jobs=[{"id": "a", "gpus": 1, "hours": np.nan}]), r"jobs\[0\].hours: .*finite"),
        (content(jobs=[{"id": "a", "gpus": b"x", "hours": 1}]), r"jobs\[0\].gpus: must be .* not a bytes"),
        (
            content(jobs=pd.DataFrame({"id": ["a"]})),
            r'jobs: .* not a DataFrame. Use its to_dict\("records"\)',
        ),
        (content(nodes={"n", "m"}), "nodes: must be .* not a set"),
        (content(jobs=range(10**12)), "over the limit of 3,000,000"),
        (holding_itself(), "holds itself"),
    ],
)
def test_a_wrong_dict_is_refused_by_its_field(given, message):
    with pytest.raises(InputError, match=message):
        Problem.from_dict(given)


def test_a_problem_is_short_to_print():
    shown = "<Problem: 8 GPUs on 1 node, 1 service, 2 jobs (0 running), 4 steps of 60 min>"
    assert repr(Problem.from_dict(content())) == shown
