import json
from pathlib import Path

import pytest

import gpuplan
from gpuplan.model.plan import proposal_of
from gpuplan.model.score import score
from gpuplan.optimizer.planner import solve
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


def test_full_mode_improves_on_a_plain_build_and_its_proposal_keeps_the_gain():
    problem = gpuplan.load_problem(SCENARIOS / "oversubscribed.json")
    full = solve(problem, "full", moves=0)
    assert solve(problem, moves=0).objective < full.objective
    assert full.bound == pytest.approx(BOUNDS["oversubscribed"], rel=1e-3)
    assert solve(problem, proposal=proposal_of(full), moves=0).objective == pytest.approx(full.objective)
