"""The examples in the reasons' docstrings, which the manual shows, are what a job is really told."""

from dataclasses import replace

from gpuplan import plan
from gpuplan.model.cluster import Node, Team
from gpuplan.model.problem import MaintenanceSteps
from gpuplan.model.snapshot import UsageLimit
from gpuplan.optimizer.explanations.reasons import Verdict, explained
from tests.optimizer.builders import cluster, gpus, job, one_node, service
from tools.reference.pages.waiting import reasons


def train(**fields):
    return job("train", 4, 2, holding=gpus(0, 1, 2, 3), **fields)


def told(problem, verdict=None, limits=()):
    """Job j's reason. With a verdict, it is left waiting although it has room."""
    draft = plan(problem, "fifo")
    if verdict:
        draft = replace(draft, jobs=tuple(placed for placed in draft.jobs if placed.id != "j"))
        draft = explained(problem, draft, {"j": verdict}, limits)
    return draft.explanation.reasons["j"]


def test_each_example_is_a_real_reason():
    small, chat = job("j", 4, 2), service([4] * 4)
    limit = UsageLimit("QOS normal's MaxJobsPerUser of 2", 2, {"train": 1, "tune": 1, "j": 1})
    real = [
        told(one_node(job("j", 32, 1))),
        told(one_node(train(), job("j", 4, 1, after=("train",)))),
        told(one_node(job("j", 4, 1, release_step=3))),
        told(one_node(train(), job("tune", 1, 2), job("j", 1, 1)), Verdict.NO_ROOM, [limit]),
        told(one_node(train(team="red"), job("j", 4, 1, team="red"), teams=(Team("red", quota=6),))),
        told(one_node(small, maintenance=(MaintenanceSteps("firmware", 1, 2, ("n",)),))),
        told(cluster([Node("n", 8, cpus=24)], train(cpus=12), job("j", 4, 1, cpus=16))),
        told(one_node(replace(train(), hours=9), chat, small)),
        told(cluster([Node("n", 4), Node("m", 4, state="drained")], train(), small)),
        told(one_node(chat, small), Verdict.RISK),
        told(one_node(small, horizon_steps=1), Verdict.RANKED),
    ]
    examples = [example for _, example in reasons()]
    assert len(examples) == len(real)
    assert [example for example in examples if not any(text.startswith(example) for text in real)] == []
