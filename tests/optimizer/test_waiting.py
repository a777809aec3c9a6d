import pickle

import pytest

from gpuplan import plan
from gpuplan.model.cluster import Node, Pool, Team
from gpuplan.model.plan import Plan, ServiceHolding
from gpuplan.optimizer.explanations import reasons
from tests.optimizer.builders import cluster, gpus, job, one_node, random_ruled_problem, service

RED = (Team("red", quota=4, borrow=2),)
HOG = job("hog", 8, 6, holding=gpus(*range(8)))


def wait_of(problem, name="j", mode="fast"):
    return next(wait for wait in plan(problem, mode).waits if wait.id == name)


def starts(problem):
    return {wait.id: wait.expected_start for wait in plan(problem, "fifo").waits}


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (one_node(job("j", 1, 1, gpu_memory_gb=80), pools=(Pool("default", 1, 40),)), "80 GB of GPU memory"),
        (cluster([Node("n", 8, cpus=8)], job("j", 1, 1, cpus=9)), "needs 9 CPUs"),
        (cluster([Node("n", 8, memory_gb=8)], job("j", 1, 1, memory_gb=9)), "needs 9 GB of memory"),
        (cluster([Node("n", 8, island="a"), Node("m", 8)], job("j", 16, 1)), "one island"),
        (cluster([Node("n", 8), Node("m", 2)], job("j", 4, 1, nodes=("m",))), "may use only node m"),
        (cluster([Node("n", 8, state="failed"), Node("m", 2)], job("j", 4, 1)), "while node n has failed"),
        (one_node(job("j", 8, 1, team="red"), teams=RED), "quota of team red allows 6 with borrowing"),
        (one_node(service([1, 1], min_gpus=1), job("j", 8, 1)), "minimum of service chat leaves 7"),
        (one_node(job("huge", 9, 1), job("j", 1, 1, after=("huge",))), "job huge, which can never start"),
        (one_node(job("i", 1, 1, after=("j",)), job("j", 1, 1, after=("i",))), "job i, which can never"),
    ],
)
def test_a_job_that_cannot_start_is_told_what_rules_it_out(problem, reason):
    wait = wait_of(problem)
    assert wait.expected_start is None
    assert reason in wait.reason


@pytest.mark.parametrize("hours", [2, 6], ids=["planned for later", "left waiting"])
@pytest.mark.parametrize(
    ("nodes", "running", "waiting", "reason"),
    [
        ([Node("n", 8)], {}, {"after": ("hog",)}, "It depends on job hog"),
        ([Node("n", 8)], {"team": "red"}, {"team": "red"}, "team red has 4 of its quota of 6 in job hog"),
        ([Node("n", 8, cpus=8)], {"cpus": 6}, {"cpus": 4}, "not 4 CPUs beside job hog"),
        (
            [Node("n", 8, memory_gb=8)],
            {"memory_gb": 6},
            {"memory_gb": 4},
            "not 4 GB of memory beside job hog",
        ),
        ([Node("n", 4), Node("m", 4, state="drained")], {}, {}, "room, but node m is drained"),
        ([Node("n", 8)], {"holding": gpus(0, 2, 4, 6)}, {}, "4 GPUs are free, but not side by side"),
    ],
)
def test_a_job_starts_when_its_named_blocker_ends(hours, nodes, running, waiting, reason):
    hog = job("hog", 4, hours, **{"holding": gpus(0, 1, 2, 3), **running})
    wait = wait_of(cluster(nodes, hog, job("j", 4, 1, **waiting), teams=RED))
    assert wait.expected_start == hours
    assert reason in wait.reason


@pytest.mark.parametrize("step", [2, 9])
def test_an_earliest_start_is_the_expected_one(step):
    wait = wait_of(one_node(job("j", 1, 1, release_step=step)))
    assert wait.expected_start == step
    assert wait.reason.startswith(f"It may not start before step {step}")


def test_a_service_that_holds_the_gpus_is_named():
    wait = wait_of(one_node(service([8, 8, 0, 0]), job("j", 8, 1)))
    assert (wait.expected_start, wait.reason) == (2, "The GPUs that it needs are held by service chat.")


def test_past_the_horizon_jobs_queue_in_order_and_fill_gaps():
    queue = job("half", 4, 3), job("whole", 8, 2), job("filler", 4, 3), job("last", 1, 1)
    assert starts(one_node(HOG, *queue)) == {"half": 6, "whole": 9, "filler": 6, "last": 11}


def test_past_the_horizon_a_job_follows_its_dependency_at_the_pools_speed():
    queue = job("second", 1, 1, after=("first",)), job("first", 1, 10)
    assert starts(one_node(HOG, *queue, pools=(Pool("default", speed=2),))) == {"second": 11, "first": 6}


def test_a_backlog_of_months_still_queues():
    queue = job("a", 4, 1000), job("b", 4, 2000), job("c", 4, 500), job("d", 8, 100), job("e", 8, 1)
    assert starts(one_node(HOG, *queue)) == {"a": 6, "b": 6, "c": 1006, "d": 2006, "e": 2106}


def test_past_the_horizon_a_service_repeats_its_day():
    chat = service([0] * 2 + [8] * 12 + [0] * 10)
    problem = one_node(chat, job("j", 8, 3, release_step=24))
    assert wait_of(problem).expected_start == 24 + 14


def test_nothing_is_explained_until_it_is_read_and_starts_need_no_words(monkeypatch):
    monkeypatch.setattr(reasons, "Reasons", None)
    with monkeypatch.context() as patch:
        patch.setattr(reasons, "runs_of", None)
        made = plan(one_node(HOG, job("j", 1, 1)))
    assert made.explanation.starts == {"j": 6}


def test_a_plan_sent_to_another_process_can_still_explain_itself():
    made = plan(one_node(HOG, job("j", 1, 1)))
    assert "job hog" in pickle.loads(pickle.dumps(made)).waiting[0].reason


@pytest.mark.parametrize("mode", ["fast", "fifo"])
def test_every_job_that_does_not_start_now_is_explained(mode):
    for seed in range(100):
        problem = random_ruled_problem(seed)
        made = plan(problem, mode)
        waits = {wait.id: wait for wait in made.waits}
        assert waits.keys() == {j.id for j in problem.jobs if made.start_of(j.id) != 0}
        for j in (j for j in problem.jobs if j.id in waits):
            start, reason = waits[j.id].expected_start, waits[j.id].reason
            assert (start is None) == ("never" in reason or "cannot fit" in reason), (seed, reason)
            assert "  " not in reason and " ." not in reason and " ," not in reason, (seed, reason)
            if start is not None and made.start_of(j.id) is None:
                assert start >= max(problem.horizon_steps, j.release_step), seed


def test_a_job_that_is_kept_out_for_its_risk_is_told_whose_gpus_it_might_hold():
    problem = one_node(service([0, 0]), job("wild", 4, 1))
    draft = Plan("fast", 0, (), (), (ServiceHolding("chat", ((), ())),))
    (waiting,) = reasons.explained(problem, draft, {"wild": reasons.Verdict.RISK}).waiting
    assert "needed by service chat, and is not worth that risk" in waiting.reason
