"""With a long queue, a cycle acts first and draws its plan afterwards. Here two jobs count as long."""

# ruff: noqa: F811

import pytest

from gpuplan.controller import writer
from gpuplan.installation import open_installation
from gpuplan.integrations.kubernetes.manager import Kubernetes
from gpuplan.model.snapshot import Refusal
from gpuplan.scheduler import cycle
from gpuplan.storage.audit import read_audit
from tests.live.kubernetes_rig import cluster, control_plane, until  # noqa: F401
from tests.live.test_kubernetes_runtime import plan  # noqa: F401


@pytest.fixture
def planner(cluster, plan, monkeypatch):
    """It has run one cycle, and since then four jobs have come for the three nodes."""
    monkeypatch.setattr(writer, "LONG_QUEUE", 2)
    (planner := plan()).tick()
    for job in "abcd":
        cluster.submit(job, 8)
    return planner


def stored(planner):
    with open_installation(planner.loop.settings, read_only=True) as installation:
        return installation.journal.last_cycle("apply"), read_audit(installation.engine)


def test_jobs_are_started_once_and_before_the_queue_is_drawn(cluster, planner, monkeypatch):
    draw, starts_by_queue = cycle.draw, {}

    def watched(context, *more):
        starts_by_queue[len(context.snapshot.waiting)] = len(stored(planner)[1])
        return draw(context, *more)

    monkeypatch.setattr(cycle, "draw", watched)
    planner.tick()
    last, audit = stored(planner)
    assert starts_by_queue == {0: 0, 1: 3}
    assert [entry.subject for entry in audit if entry.applied] == [a.job_id for a in planner.actions]
    assert len(last.plan.jobs) == 4
    planner.run_until(lambda: all(cluster.gpus_of(job) for job, _ in planner.starts()))


def test_a_refused_start_is_backed_off(planner, monkeypatch):
    monkeypatch.setattr(Kubernetes, "apply", lambda _, actions: [Refusal(a, "No.") for a in actions])
    planner.tick()
    assert len(stored(planner)[0].context.scheduler_state.backoffs) == 3


def test_nothing_is_applied_that_the_checker_refuses(planner, monkeypatch):
    def refuse(problem, plan):
        raise ValueError("illegal")

    monkeypatch.setattr("gpuplan.scheduler.drawing.checked", refuse)
    with pytest.raises(ValueError, match="illegal"):
        planner.tick()
    assert stored(planner)[1] == []
