import itertools
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuplan.model.checker import violations
from gpuplan.model.score import score
from gpuplan.optimizer.heuristic.solve import SizedOrder, build_in_order, market_of, solve_fast
from gpuplan.optimizer.heuristic.workspace import Workspace
from gpuplan.optimizer.milp.relaxation import Relaxation
from gpuplan.optimizer.planner import plan
from tests.optimizer.brute_force import TINY, best_objective, count_plans
from tests.optimizer.builders import as_document, load_referee, random_pooled_problem, random_problem

seeds = st.integers(0, 2**32)
problems = seeds.map(random_problem) | seeds.map(random_pooled_problem)


@settings(max_examples=400)
@given(problems, st.sampled_from(["fast", "fifo"]))
def test_plans_are_legal_and_repeatable(problem, mode):
    made = plan(problem, mode)
    assert violations(problem, made) == []
    assert plan(problem, mode) == made


@settings(max_examples=200)
@given(problems)
def test_the_kernels_value_a_plan_as_the_score_does(problem):
    space = Workspace(problem)
    constant = Relaxation(problem, space.gpu_index, space.waiting, space.jobs).constant
    assert solve_fast(space).worth + constant == pytest.approx(plan(problem).objective, abs=1e-6)


@given(problems)
def test_gpu_prices_bound_the_plan(problem):
    space = Workspace(problem)
    relaxation = Relaxation(problem, space.gpu_index, space.waiting, space.jobs)
    assert relaxation.bound_at(market_of(space, 100).price) >= plan(problem).objective - 1e-6


@settings(max_examples=200)
@given(problems)
def test_an_order_with_sizes_rebuilds_its_plan(problem):
    space = Workspace(problem)
    found = solve_fast(space)
    order = tuple(space.waiting[job].id for job in found.schedule.order)
    sizes = {job.id: len(job.gpus) for job in space.placed_jobs(found)}
    assert build_in_order(space, SizedOrder(order, sizes)).worth >= found.worth - 1e-6


def in_every_set_of_nodes(search, document, size, is_free):
    """The referee takes whole nodes greedily, and misses some that add up. This offers it every set."""
    nodes = document["nodes"]
    sets = ([node for i, node in enumerate(nodes) if bits >> i & 1] for bits in range(2 ** len(nodes)))
    return next(filter(None, (search({"nodes": some}, size, is_free) for some in sets)), None)


def test_the_referee_agrees(reference_data, monkeypatch):
    referee = load_referee(reference_data)
    monkeypatch.setattr(referee, "free_block", partial(in_every_set_of_nodes, referee.free_block))
    for seed in range(300):
        problem = random_problem(seed)
        document, fifo = as_document(problem), plan(problem, "fifo").to_dict()
        made = plan(problem, "full" if seed < 2 else "fast", time_limit=5)
        assert list(referee.violations(document, made.to_dict())) == []
        assert list(referee.false_claims(document, made.to_dict())) == []
        assert score(problem, made).utilization == pytest.approx(
            referee.score(document, made.to_dict())["utilization"]
        )
        placed = [{key: entry[key] for key in ("id", "start", "gpus")} for entry in fifo["jobs"]]
        assert {"jobs": placed, "services": fifo["services"]} == referee.fifo(document)


@pytest.mark.parametrize("make", [random_problem, random_pooled_problem])
def test_the_bound_is_above_brute_force_which_is_above_the_plan(make):
    candidates = (make(seed, **TINY) for seed in itertools.count())
    contended = (
        p for p in candidates if len(p.services) == 1 and len(plan(p).jobs) > 1 and count_plans(p) < 9000
    )
    for problem in itertools.islice(contended, 4):
        fast, full = plan(problem), plan(problem, "full")
        best = best_objective(problem)
        assert not any("MILP" in warning for warning in full.warnings)
        assert full.bound + 1e-6 >= best >= full.objective - 1e-6
        assert full.objective >= fast.objective
