"""Every argument of every public call, given what it cannot take."""

import inspect
import math
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpuplan
from gpuplan import Case, InputError, Problem
from tests.api.builders import CHAT, CONFIG, START, content, job_frame
from tests.simulation.builders import save_case

ODD = [None, True, -1, 10**400, math.nan, "", "?", "a\0b", "~nobody-at-all/x", "x" * 5000, b"x", 1j, object()]
ODD += [
    [],
    [None],
    [[]],
    {},
    {1: object()},
    {"x"},
    len,
    np.zeros((2, 2)),
    np.array(1),
    pd.DataFrame(),
    pd.NaT,
]
ODD += [Path("missing/missing"), Path(), Problem]


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Each call, with arguments that it takes."""
    monkeypatch.chdir(tmp_path)
    problem, case = Problem.from_dict(content()), Case.from_frames(CONFIG, job_frame())
    plan = gpuplan.plan(problem, "fifo")
    return {
        "from_dict": (Problem.from_dict, {"content": content()}),
        "save": (problem.save, {"path": "problem.yaml"}),
        "load_problem": (gpuplan.load_problem, {}),
        "export_problem": (gpuplan.export_problem, {}),
        "plan": (gpuplan.plan, {"problem": problem, "mode": "fifo"}),
        "start_of": (plan.start_of, {}),
        "plan table": (plan.to_frame, {}),
        "chart": (plan.plot().save, {}),
        "from_frames": (Case.from_frames, {"config": CONFIG, "jobs": job_frame()}),
        "load_case": (gpuplan.load_case, {"folder": save_case(case._case, tmp_path / "case")}),
        "history": (gpuplan.load_case, {}),
        "replay": (gpuplan.replay, {"case": case, "policies": ["fifo"]}),
        "replay table": (gpuplan.replay(case, ["fifo"]).to_frame, {}),
        "estimate": (gpuplan.estimate, {"method": "lora", "params": "8B", "tokens": "1B"}),
    }


def test_no_argument_raises_anything_but_an_input_error(calls):
    escaped = []
    for call, (function, good) in calls.items():
        for name in inspect.signature(function).parameters:
            with pytest.raises(InputError):
                function(**good | {name: object()})
            for value in ODD:
                try:
                    with suppress(InputError):
                        function(**good | {name: value})
                except Exception as error:
                    escaped.append(f"{call}({name}={value!r:.30}): {error!r:.80}")
    assert escaped == []


@pytest.mark.parametrize(
    ("call", "given", "message"),
    [
        (
            "plan",
            {"problem": content()},
            "problem: must be a Problem, not a dict. Make one with Problem.from",
        ),
        ("plan", {"mode": "quick"}, "mode: 'quick' is unknown; use fast, full, fifo"),
        ("plan", {"time_limit": "10"}, "time_limit: must be a number, not '10'"),
        ("plan", {"time_limit": math.nan}, "must be above 0"),
        ("load_problem", {"path": content()}, "path: must be a path, not a dict"),
        ("save", {"path": "missing/problem.json"}, "missing/problem.json: cannot be written"),
        ("chart", {"path": "plan.png"}, "plan.png: a chart is saved as SVG"),
        ("plan table", {"by": "gpu"}, "by: must be one of 'job', 'service', not 'gpu'"),
        ("from_frames", {"config": {"nodes": CONFIG["nodes"]}}, "config: start: is missing"),
        ("from_frames", {"config": CONFIG | {"end": START}}, "end: must be after start"),
        ("from_frames", {"config": CONFIG | {"services": [CHAT]}}, "demand: must be a DataFrame, since"),
        ("from_frames", {"demand": pd.DataFrame()}, "demand: config has no services"),
        ("load_case", {"config": "gpuplan.yaml"}, "give either a case folder, or config="),
        ("load_case", {"start": "2026-03-02"}, "^start: '2026-03-02' has no time zone"),
        ("replay", {"case": "case"}, "case: must be a Case, not 'case'. Make one with load_case"),
        ("replay", {"policies": "fast"}, "policies: must be a list or a dict, not 'fast'"),
        ("replay", {"policies": []}, "policies: is empty"),
        ("replay", {"policies": ["first_fit"]}, "a function or one of fast, .*first-fit, .* not 'first_fit'"),
        ("replay", {"policies": [lambda jobs: jobs, lambda jobs: jobs]}, "two are named '<lambda>'"),
        ("estimate", {"params": 8}, "params: '8' is not a size from 1M to 10T. Write it like 8B"),
        ("estimate", {"tokens": None}, "lora needs a count of tokens. Give tokens, such as 200M"),
        ("estimate", {"gpus": 2.5}, "gpus: must be a whole number"),
        ("estimate", {"details": {"seqlen": 1}}, "'seqlen' does not apply to lora"),
    ],
)
def test_a_likely_mistake_is_told_its_fix(calls, call, given, message):
    function, good = calls[call]
    with pytest.raises(InputError, match=message):
        function(**good | given)


@pytest.mark.parametrize("kind", [Problem, Case])
def test_a_constructor_points_to_the_way_in(kind):
    with pytest.raises(InputError, match=f"make one with .*{kind.__name__}.from_"):
        kind(content())
