"""Faults that operators have reported of other schedulers."""

import sys

import numpy as np
import pytest

from gpuplan import plan
from gpuplan.model.cluster import Node, Team
from gpuplan.model.problem import MaintenanceSteps
from gpuplan.optimizer.milp.solver_process import Solver, SolverResult
from tests.optimizer.builders import cluster, gpus, job, one_node, service

WHOLE_NODE = gpus(*range(8))
CONTENDED = one_node(job("low", 8, 1), job("high", 8, 1, priority=3))


@pytest.fixture(params=["fast", "full"])
def planned(request):
    return lambda problem: plan(problem, request.param, time_limit=1)


def test_a_blocked_job_does_not_hold_up_another_pool(planned):
    nodes = Node("n", 8, "h100"), Node("m", 8, "a100")
    jobs = job("hog", 8, 2, holding=WHOLE_NODE), job("blocked", 8, 1, priority=9, pools=("h100",))
    alone = planned(cluster(nodes, *jobs))
    together = planned(cluster(nodes, *jobs, job("other", 8, 3, pools=("a100",))))
    assert together.start_of("other") == 0
    assert together.start_of("blocked") == alone.start_of("blocked") == 2


def test_free_gpus_that_no_layout_fits_do_not_admit_a_job(planned):
    hogs = job("a", 1, 9, holding=gpus(0, node="x")), job("b", 1, 30, holding=gpus(0, node="y"))
    (wait,) = planned(cluster([Node(name, 8) for name in "xyz"], *hogs, job("wide", 16, 1))).waits
    assert (wait.id, wait.expected_start) == ("wide", 9)
    assert "22 GPUs are free, but as 7, 7 and 8" in wait.reason


def test_a_job_that_can_never_fit_is_named_and_the_rest_are_planned(planned):
    made = planned(one_node(job("huge", 16, 1, priority=9), job("plain", 8, 1)))
    assert made.start_of("plain") == 0
    assert [(wait.id, wait.expected_start, wait.reason) for wait in made.waits] == [
        ("huge", None, "It can never fit: it needs 16 GPUs, and the cluster has 8.")
    ]


def test_each_waiting_job_can_tell_hours_from_days_and_knows_its_blocker(planned):
    jobs = job("hog", 8, 1, holding=WHOLE_NODE), job("soon", 8, 47, priority=9), job("late", 8, 1)
    assert [(wait.id, wait.expected_start, wait.reason) for wait in planned(one_node(*jobs)).waits] == [
        ("soon", 1, "The GPUs that it needs are held by job hog."),
        ("late", 48, "The GPUs that it needs are planned for job soon."),
    ]


@pytest.mark.parametrize("horizon", [4, 24])
def test_only_a_job_too_long_to_end_before_maintenance_waits_for_it(planned, horizon):
    window = MaintenanceSteps("firmware", 6, 8, ("n",))
    made = planned(
        one_node(job("brief", 4, 2), job("long", 4, 10), maintenance=(window,), horizon_steps=horizon)
    )
    assert made.start_of("brief") == 0
    (wait,) = made.waits
    assert (wait.id, wait.expected_start) == ("long", 8)
    assert "maintenance window firmware" in wait.reason


def test_running_work_that_breaks_the_rules_gets_a_plan_and_a_warning_for_each(planned):
    made = planned(
        cluster(
            [Node("n", 8), Node("m", 2)],
            service([2] * 4, max_gpus=1),
            job("greedy", 2, 3, holding=gpus(0, 1), team="red"),
            job("tardy", 1, 3, holding=gpus(2), deadline_step=1),
            job("exposed", 1, 3, holding=gpus(0, node="m")),
            job("new", 1, 1),
            teams=(Team("red", quota=1),),
            maintenance=(MaintenanceSteps("firmware", 0, 2, ("m",)),),
        )
    )
    assert {entry.id: entry.start for entry in made.jobs} == {"greedy": 0, "tardy": 0, "exposed": 0, "new": 0}
    for words in (
        ("Team red", "over its cap"),
        ("tardy", "deadline"),
        ("exposed", "firmware"),
        ("chat", "band"),
    ):
        assert any(all(word in warning for word in words) for warning in made.warnings), words


def test_a_solver_that_crashes_leaves_the_fast_plan_and_says_so(monkeypatch, tmp_path):
    crashing = tmp_path / "python"
    crashing.write_text("#!/bin/sh\necho out of memory\nexit 1\n")
    crashing.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(crashing))
    made = plan(CONTENDED, "full")
    assert made.objective == plan(CONTENDED).objective
    assert "solver failed (out of memory)" in made.warnings[0]


def test_a_solver_that_calls_an_empty_plan_optimal_is_not_believed(monkeypatch):
    monkeypatch.setattr(Solver, "answer", lambda *_: SolverResult(np.zeros(0, np.int64), stops={}, bound=0.0))
    made = plan(CONTENDED, "full", time_limit=0.5)
    assert (made.objective, made.bound) == (plan(CONTENDED).objective, None)
    assert "bound is below this plan" in made.warnings[0]
