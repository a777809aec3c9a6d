"""A replica moves out of a job's way, though it is slow to go and the scheduler likes its node best."""

# ruff: noqa: F811

from unittest.mock import Mock

import pytest
import yaml

from gpuplan.config.settings import Settings
from gpuplan.controller.writer import commit
from gpuplan.installation import open_installation
from gpuplan.integrations.kubernetes.manager import Kubernetes
from gpuplan.model.snapshot import ScaleService, StartJob
from gpuplan.storage.database import open_database
from gpuplan.storage.journal import Journal
from gpuplan.training.champions import Models
from tests.live.kubernetes_rig import JOBS, cluster, control_plane, until  # noqa: F401
from tests.live.test_kubernetes import CHAT, look
from tests.live.test_kubernetes_runtime import TWO_HOURS, VALLEY, plan, served  # noqa: F401

APPLIED = CHAT | {"apply": True}
# One move spends its whole swap cap.
ONE_REPLICA = APPLIED | {"min_gpus": 2, "max_gpus": 2, "swap_cap": 4}
MOVE = [ScaleService("chat", {"n2": 2}), StartJob("default/a", {"n1": 8})]


@pytest.fixture
def old(cluster):
    """The name of the one replica, whose node a job needs."""
    cluster.submit("a", 8, job=TWO_HOURS)
    return cluster.block_with_a_replica("chat")


@pytest.fixture
def manager(cluster, tmp_path):
    settings = Settings.load(cluster.configure(tmp_path, services=[APPLIED]))
    with open_database(settings) as engine:
        yield Kubernetes(settings, journal=Journal(engine), may_wait=True)


@pytest.fixture
def moving(cluster, manager, old):
    """A manager that has begun the move."""
    assert manager.apply(MOVE) == []
    assert (held(manager), cluster.replicas("chat")) == (2, 0)
    return manager


def held(manager, later=0):
    return sum(look(manager, later).holdings["chat"].values())


def replan(config):
    """What the replan flow does at a step's start."""
    with open_installation(Settings.load(config), lambda: VALLEY) as installation:
        return commit(installation, Models())


def test_the_move_outlasts_a_replan_and_a_restart_and_is_charged_once(cluster, plan, old):
    first = plan(services=[ONE_REPLICA])
    first.now = VALLEY
    first.run_until(first.starts)
    assert (first.starts(), replan(first.config).actions) == ([("a", {"n1": 8})], ())
    first.loop.close()
    second = plan(services=[ONE_REPLICA])
    second.now = VALLEY + 30
    assert second.tick().state.swaps_spent == {"chat": 4} and cluster.replicas("chat") == 0

    cluster.end_pod(old)
    second.run_until(lambda: cluster.gpus_of("a") == {"n1": 8} and served(cluster) == 2)
    assert second.actions == []


def test_a_replan_with_no_event_loop_to_finish_the_move_does_not_wait(cluster, tmp_path, old):
    committed = replan(cluster.configure(tmp_path, services=[ONE_REPLICA]))
    assert ([type(a) for a in committed.actions], cluster.replicas("chat")) == ([ScaleService, StartJob], 1)


def test_a_replan_in_shadow_finishes_the_move_of_a_planner_that_has_stopped(cluster, tmp_path, moving):
    config = yaml.safe_load((path := tmp_path / "gpuplan.yaml").read_text())
    path.write_text(yaml.safe_dump(config | {"services": [CHAT], "queues": [{"name": "batch"}]}))
    assert (replan(path).mode, cluster.replicas("chat")) == ("shadow", 1)


def test_a_move_that_cannot_be_stored_does_not_wait(cluster, manager, old, monkeypatch):
    monkeypatch.setattr(Journal, "put", Mock(side_effect=OSError("The disk is full.")))
    with pytest.raises(OSError, match="full"):
        manager.apply(MOVE)
    assert cluster.replicas("chat") == 1


def test_after_a_minute_the_service_comes_first_and_the_job_is_stuck(cluster, moving):
    assert held(moving, later=61) == 2
    until(lambda: cluster.gpus_of("chat") == {"n1": 2})
    assert "other pods have taken its GPUs" in look(moving).stuck["default/a"]


def test_the_replica_comes_back_at_once_if_the_job_is_deleted(cluster, moving):
    cluster.call("DELETE", f"{JOBS}/a", {"propagationPolicy": "Background"})
    assert (held(moving), cluster.replicas("chat")) == (2, 1)


def test_a_refused_request_for_the_replica_is_made_again(cluster, moving):
    cluster.grant({"services": [CHAT]})
    scaling = "patch", "deployments", "--subresource=scale", "--as=system:serviceaccount:gpuplan:gpuplan"
    until(lambda: cluster.kubectl("auth", "can-i", *scaling, check=False).returncode)
    assert any("chat could not be given back" in warning for warning in look(moving, later=61).warnings)
    cluster.grant({"services": [APPLIED]})
    until(lambda: look(moving, later=61) and cluster.replicas("chat") == 1)


@pytest.mark.parametrize(
    ("holding", "at_once", "in_the_end"),
    [({}, 0, 0), ({"n3": 2}, 0, 1), ({"n2": 2, "n3": 2}, 2, 2)],
    ids=["shrunk", "moved again", "grown"],
)
def test_a_later_decision_waits_only_if_it_too_is_a_move(cluster, moving, holding, at_once, in_the_end):
    assert moving.apply([ScaleService("chat", holding)]) == []
    assert (held(moving), cluster.replicas("chat")) == (2 * in_the_end, at_once)
    assert (held(moving, later=61), cluster.replicas("chat")) == (2 * in_the_end, in_the_end)


def test_a_number_that_someone_else_has_set_meanwhile_stands(cluster, moving):
    cluster.kubectl("scale", "deployment/chat", "--replicas=2")
    assert (held(moving, later=61), cluster.replicas("chat")) == (4, 2)


def test_a_service_that_also_grows_waits_for_no_job(cluster, manager, old):
    assert manager.apply([ScaleService("chat", {"n2": 2, "n3": 2}), MOVE[1]]) == []
    assert cluster.replicas("chat") == 2
