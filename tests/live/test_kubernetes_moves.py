"""A replica moves out of a job's way, though it is slow to go and the scheduler likes its node best."""

# ruff: noqa: F811

import time

import pytest

from gpuplan.model.snapshot import ScaleService, StartJob
from tests.live.kubernetes_rig import JOBS, PODS, cluster, control_plane, pod_spec, until  # noqa: F401
from tests.live.test_kubernetes import CHAT, look, manage  # noqa: F401
from tests.live.test_kubernetes_runtime import TWO_HOURS, plan, served  # noqa: F401

MOVE = [ScaleService("chat", {"n2": 2}), StartJob("default/a", {"n1": 8})]


@pytest.fixture
def old(cluster):
    """The name of the one replica. It is on n1, and a job needs all of that node."""
    for node in ("n2", "n3"):
        cluster.call("POST", PODS, {"metadata": {"name": node}, "spec": pod_spec(6, nodeName=node)})
    n1 = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["host-n1"]}]}
    liking = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": n1}]}
    cluster.deploy("chat", 1, image="stubborn", affinity={"nodeAffinity": liking})
    cluster.submit("a", 8, job=TWO_HOURS)
    assert cluster.gpus_of("chat") == {"n1": 2}
    return cluster.pods("chat")[0]["metadata"]["name"]


@pytest.fixture
def moving(cluster, manage, old):
    """A manager that has begun the move."""
    manager = manage(services=[CHAT | {"apply": True}])
    assert manager.apply(MOVE) == []
    assert sum(look(manager).holdings["chat"].values()) == 2 and cluster.replicas("chat") == 0
    return manager


def test_the_planner_asks_for_the_new_replica_once_the_job_has_its_node(cluster, plan, old):
    planner = plan(services=[CHAT | {"apply": True, "min_gpus": 2, "max_gpus": 2}])
    planner.run_until(lambda: planner.starts())
    planner.now = time.time() + 30
    for _ in range(3):
        planner.tick()
    assert (planner.starts(), cluster.replicas("chat")) == ([("a", {"n1": 8})], 0)

    cluster.end_pod(old)
    planner.run_until(lambda: cluster.gpus_of("a") == {"n1": 8} and served(cluster) == 2)
    assert [type(action) for action in planner.actions] == [ScaleService, StartJob]


def test_after_a_minute_the_service_comes_first_and_the_job_is_stuck(cluster, moving):
    assert look(moving, later=61).holdings["chat"]
    until(lambda: cluster.gpus_of("chat") == {"n1": 2})
    assert "other pods have taken its GPUs" in look(moving).stuck["default/a"]


def test_the_replica_comes_back_at_once_if_the_job_is_deleted(cluster, moving):
    cluster.call("DELETE", f"{JOBS}/a", {"propagationPolicy": "Background"})
    assert sum(look(moving).holdings["chat"].values()) == 2 and cluster.replicas("chat") == 1


def test_the_replica_comes_back_at_once_if_gpuplan_closes_the_cluster(cluster, moving):
    moving.close()
    assert cluster.replicas("chat") == 1


def test_a_refused_request_for_the_replica_is_made_again(cluster, moving):
    cluster.grant({"services": [CHAT]})
    scaling = "patch", "deployments", "--subresource=scale", "--as=system:serviceaccount:gpuplan:gpuplan"
    until(lambda: cluster.kubectl("auth", "can-i", *scaling, check=False).returncode)
    assert any("chat could not be given back" in warning for warning in look(moving, later=61).warnings)
    cluster.grant({"services": [CHAT | {"apply": True}]})
    until(lambda: look(moving, later=61) and cluster.replicas("chat") == 1)


@pytest.mark.parametrize(("holding", "replicas"), [({}, 0), ({"n2": 2, "n3": 2}, 2)])
def test_a_later_decision_takes_the_place_of_the_move(cluster, moving, holding, replicas):
    assert moving.apply([ScaleService("chat", holding)]) == []
    assert cluster.replicas("chat") == replicas
    look(moving, later=61)
    assert cluster.replicas("chat") == replicas


def test_a_number_that_someone_else_has_set_meanwhile_stands(cluster, moving):
    cluster.kubectl("scale", "deployment/chat", "--replicas=2")
    assert sum(look(moving, later=61).holdings["chat"].values()) == 4 and cluster.replicas("chat") == 2


def test_a_service_that_also_grows_waits_for_no_job(cluster, manage, old):
    manager = manage(services=[CHAT | {"apply": True}])
    assert manager.apply([ScaleService("chat", {"n2": 2, "n3": 2}), MOVE[1]]) == []
    assert cluster.replicas("chat") == 2
