import json
from pathlib import Path

import pytest

import gpuplan
from gpuplan.model.score import score
from tests.optimizer.builders import SCENARIOS, load_referee

BOUNDS = json.loads((Path(__file__).parents[2] / "benchmarks" / "bounds.json").read_text())
LEAST_QUALITY = dict.fromkeys(BOUNDS, 0.93) | {"busy-256": 0.96, "busy-2048": 0.98}


@pytest.mark.parametrize("name", BOUNDS)
def test_the_fast_plan_beats_fifo_and_nears_the_bound(name):
    problem = gpuplan.load_problem(SCENARIOS / f"{name}.json")
    fast, fifo = (score(problem, gpuplan.plan(problem, mode)) for mode in ("fast", "fifo"))
    assert fast.objective > fifo.objective
    assert fast.value > fifo.value
    assert LEAST_QUALITY[name] <= fast.objective / BOUNDS[name] <= 1.0001


@pytest.mark.parametrize("name", BOUNDS)
def test_the_referee_accepts_the_fast_plan(name, reference_data):
    referee, path = load_referee(reference_data), SCENARIOS / f"{name}.json"
    document, made = json.loads(path.read_text()), gpuplan.plan(gpuplan.load_problem(path)).to_dict()
    assert [*referee.violations(document, made), *referee.false_claims(document, made)] == []


@pytest.mark.usefixtures("no_search")
def test_full_mode_improves_on_a_plain_build():
    problem = gpuplan.load_problem(SCENARIOS / "oversubscribed.json")
    full = gpuplan.plan(problem, "full")
    assert gpuplan.plan(problem).objective < full.objective
    assert full.bound == pytest.approx(BOUNDS["oversubscribed"], rel=1e-3)
