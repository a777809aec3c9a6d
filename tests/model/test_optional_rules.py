"""The checker, its warnings and the score, on plans written by hand. Steps last an hour."""

import pytest

from gpuplan.model.checker import inherited_faults, missed_deadlines, violations
from gpuplan.model.cluster import Node, Pool, Team
from gpuplan.model.plan import PlacedJob, Plan, ServiceHolding, WaitingJob
from gpuplan.model.problem import MaintenanceSteps
from gpuplan.model.score import score
from tests.optimizer.builders import cluster, gpus, job, one_node, service

N, M = Node("n", 4), Node("m", 4)
OLD = PlacedJob("old", 0, gpus(3))


def old(hours=2, **fields):
    return job("old", 1, hours, holding=gpus(3), **fields)


def new(start, *indexes):
    return PlacedJob("new", start, gpus(*indexes or (0,)))


def stopped(step):
    return PlacedJob("old", 0, gpus(3), step)


def chat(*steps):
    return ServiceHolding("chat", steps)


def plan_of(problem, *entries):
    placed = tuple(entry for entry in entries if isinstance(entry, PlacedJob))
    waiting = tuple(WaitingJob(j.id) for j in problem.jobs if j.id not in {entry.id for entry in placed})
    return Plan("fast", 0, placed, waiting, tuple(e for e in entries if isinstance(e, ServiceHolding)))


ON_M = PlacedJob("new", 0, gpus(0, node="m"))
IDLE_CHAT = service([0, 0], size=4)
# Each has a problem, a legal plan, a plan that breaks the rule, and what the checker says of that.
RULES = {
    "gpu memory": (
        cluster(
            [Node("n", 4, "small"), M], job("new", 1, 1, gpu_memory_gb=40), pools=(Pool("small", 1, 24),)
        ),
        [ON_M],
        [new(0)],
        "more GPU memory than pool small",
    ),
    "a slow pool": (
        cluster([N], job("a", 1, 1), job("new", 1, 1), pools=(Pool("default", speed=0.5),)),
        [PlacedJob("a", 0, gpus(0)), new(2)],
        [PlacedJob("a", 0, gpus(0)), new(1)],
        "shares n/0",
    ),
    "islands": (
        cluster([N, M, Node("far", 4, island="b")], job("new", 2, 1, gpus_per_node=1)),
        [PlacedJob("new", 0, ("n/0", "m/0"))],
        [PlacedJob("new", 0, ("n/0", "far/0"))],
        "not inside one island",
    ),
    "named nodes": (
        cluster([N, M], job("new", 1, 1, nodes=("m",))),
        [ON_M],
        [new(0)],
        "not one of its nodes",
    ),
    "cpus": (
        cluster([Node("n", 4, cpus=8)], old(cpus=6), job("new", 1, 1, cpus=3)),
        [OLD, new(2)],
        [OLD, new(1)],
        "over its 8 CPUs at step 1",
    ),
    "memory, already over": (
        cluster([Node("n", 4, memory_gb=8)], old(memory_gb=9), job("a", 1, 1), job("new", 1, 1, memory_gb=1)),
        [OLD, PlacedJob("a", 0, gpus(0))],
        [OLD, new(0)],
        "over its 8 GB of memory",
    ),
    "team cap": (
        cluster([N], old(team="t"), job("new", 2, 1, team="t"), teams=(Team("t", quota=1, borrow=1),)),
        [OLD, new(2, 0, 1)],
        [OLD, new(1, 0, 1)],
        "team t over its 2 GPUs",
    ),
    "dependency": (
        cluster([N], old(), job("new", 1, 1, after=("old", "long-gone"))),
        [OLD, new(2)],
        [OLD, new(1)],
        "before old has ended",
    ),
    "dependency left waiting": (
        cluster([N], job("a", 1, 1), job("new", 1, 1, after=("a",))),
        [],
        [new(3)],
        "before a has ended",
    ),
    "dependency stopped": (
        cluster([N], old(checkpointable=True), job("new", 1, 1, after=("old",))),
        [stopped(1)],
        [stopped(1), new(3)],
        "before old has ended",
    ),
    "drained": (
        cluster([Node("n", 4, state="drained"), M], old(), job("new", 1, 1)),
        [OLD, ON_M],
        [OLD, new(0)],
        "which is drained",
    ),
    "drained, for a service": (
        cluster([Node("n", 4, state="drained")], service([1, 1], size=4)),
        [chat(gpus(3), gpus(3))],
        [chat((), gpus(3))],
        "step 1: gains n/3, whose node is drained",
    ),
    "failed, for a service": (
        cluster([Node("n", 4, state="failed")], service([1, 1], size=4)),
        [chat((), ())],
        [chat(gpus(3), gpus(3))],
        "step 0: gains n/3, whose node is failed",
    ),
    "maintenance past the horizon": (
        cluster([N], job("new", 1, 5), maintenance=(MaintenanceSteps("w", 6, 7, ("n",)),)),
        [new(1)],
        [new(2)],
        "runs into maintenance w",
    ),
    "maintenance, for a service": (
        cluster([N], IDLE_CHAT, maintenance=(MaintenanceSteps("w", 1, 2, ("n",)),)),
        [chat(gpus(3), gpus(3))],
        [chat((), gpus(3))],
        "under maintenance",
    ),
    "no stop without consent": (cluster([N], old()), [OLD], [stopped(1)], "only a running, checkpointable"),
    "a stop comes before the end": (
        cluster([N], old(checkpointable=True)),
        [stopped(0)],
        [stopped(2)],
        "may not stop at step 2",
    ),
    "a stop frees GPUs from its step": (
        cluster([N], old(checkpointable=True), job("new", 1, 1)),
        [stopped(1), new(1, 3)],
        [stopped(1), new(0, 3)],
        "shares n/3",
    ),
}


@pytest.mark.parametrize(("problem", "legal", "illegal", "message"), RULES.values(), ids=RULES)
def test_the_checker_tells_a_breach_from_a_legal_plan(problem, legal, illegal, message):
    assert violations(problem, plan_of(problem, *legal)) == []
    (found,) = violations(problem, plan_of(problem, *illegal))
    assert message in found


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (cluster([Node("n", 4, state="failed")], old()), "Job old runs on n, which has failed"),
        (cluster([Node("n", 4, state="failed")], service([1], size=4)), "chat has lost n/3"),
        (cluster([Node("n", 4, cpus=2)], old(cpus=3)), "more than its 2 CPUs"),
        (cluster([N], old(team="t"), teams=(Team("t", quota=0),)), "Team t holds 1 GPUs, over its cap of 0"),
        (
            cluster([N], old(), maintenance=(MaintenanceSteps("w", 1, 2, ("n",)),)),
            "maintenance w starts, at step 1",
        ),
    ],
)
def test_an_inherited_fault_is_a_warning_and_no_breach(problem, message):
    (found,) = inherited_faults(problem)
    assert message in found
    assert violations(problem, plan_of(problem, *[OLD] if problem.jobs else [chat(())])) == []


@pytest.mark.parametrize(
    ("deadline", "entries", "objective", "warning"),
    [
        (2, [new(1)], 1 / 2, None),
        (2, [new(2)], 1 / 4 - 33, "at step 2: it ends at step 3."),
        (4, [], -33, "at step 4: it does not finish in this plan."),
        (5, [], 0, None),
    ],
)
def test_a_missed_deadline_costs_its_work_and_four_cluster_hours(deadline, entries, objective, warning):
    problem = one_node(job("new", 1, 1, deadline_step=deadline))
    made = plan_of(problem, *entries)
    assert score(problem, made).objective == pytest.approx(objective)
    assert missed_deadlines(problem, made) == (
        [f"Job new is to miss its deadline {warning}"] if warning else []
    )


@pytest.mark.parametrize(
    ("problem", "entries", "objective"),
    [
        # Two hours' work is done in the first, in the dearest pool.
        (one_node(job("new", 1, 2), pools=(Pool("default", speed=2, price=3),)), [new(0)], 2 * 0.999),
        # A team that has used nothing counts double.
        (one_node(job("new", 1, 1, team="a"), teams=(Team("a"), Team("b", used=5))), [new(0)], 2),
        # One of its two GPUs is borrowed, in step 1.
        (one_node(job("new", 2, 1, team="a"), teams=(Team("a", 1, 1),)), [new(1, 0, 1)], (2 - 0.5) / 2),
        (one_node(old(3, checkpointable=True, lost_hours=0.25)), [stopped(1)], 1 - 0.25),
        (one_node(old(deadline_step=1)), [OLD], 1.5),
        (
            one_node(service([1, 1]), maintenance=(MaintenanceSteps("w", 1, 2, ("n",)),)),
            [chat(gpus(7), gpus(7))],
            -8,
        ),
    ],
)
def test_the_score_of_each_rule(problem, entries, objective):
    assert score(problem, plan_of(problem, *entries)).objective == pytest.approx(objective)
