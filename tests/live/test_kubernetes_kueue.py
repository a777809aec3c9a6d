"""gpuplan as an AdmissionCheck, on Kueue's real definitions. Kueue itself is a stand-in."""

# ruff: noqa: F811

import subprocess
import sys
import time
from pathlib import Path

import pytest

from gpuplan.controller.handover import hand_back
from gpuplan.integrations.kubernetes.manager import Kubernetes
from gpuplan.integrations.kubernetes.objects import annotations, condition, is_terminating, labels
from gpuplan.integrations.kubernetes.resources import PODS
from gpuplan.integrations.kubernetes.workloads import kueue as kueue_module
from tests.live.kinds import create_for_all, events_of, gpus_of, kueue_job, operate, plan, refused, template  # noqa: F401
from tests.live.kubernetes_rig import control_plane, until  # noqa: F401
from tests.live.operators import CHECKS, FLAVORS, WORKLOADS, Kueue
from tests.live.test_kubernetes_moves import ONE_REPLICA

GPUPLAN = Path(sys.executable).with_name("gpuplan")


@pytest.fixture
def kueue(operate):
    return operate(Kueue)[0]


@pytest.fixture
def cluster(control_plane, kueue):
    return control_plane


def workload(cluster, name):
    found = cluster.call("GET", WORKLOADS.path("default"))["items"]
    return next((each for each in found if each["metadata"]["name"] == f"job-{name}"), {})


def has_quota(cluster, name):
    return bool(condition(workload(cluster, name), "QuotaReserved"))


def fill(cluster, *nodes):
    """Work that bypasses every queue takes these nodes."""
    for node in nodes:
        cluster.submit(
            f"on-{node}",
            8,
            queue=None,
            job={"suspend": False},
            nodeSelector={"kubernetes.io/hostname": f"host-{node}"},
        )
        until(lambda node=node: cluster.gpus_of(f"on-{node}"))


def test_a_job_that_is_held_back_gives_its_quota_to_one_that_can_start_and_gets_it_back_at_once(
    cluster, kueue, plan
):
    kueue.quota, planner = 16, plan("Kueue")
    fill(cluster, "n1", "n2")
    kueue_job(cluster, "large")
    planner.run_until(lambda: has_quota(cluster, "large") and "Waiting" in events_of(cluster, "large"))
    planner.run_for(1)
    assert has_quota(cluster, "large"), "nobody else wants it"

    kueue_job(cluster, "small", pods=1)
    planner.run_until(lambda: gpus_of(cluster, "small"))
    assert not has_quota(cluster, "large")
    assert workload(cluster, "large")["status"]["admissionChecks"][0]["retryCount"] == 1

    # Its delay is two minutes, which is longer than the test would wait.
    for name in ("small", "on-n1"):
        cluster.finish(name)
    planner.run_until(lambda: gpus_of(cluster, "large") == {"n1": 8, "n3": 8})
    cluster.finish("large")
    planner.run_until(
        lambda: not any("gpuplan" in str(labels(n)) for n in cluster.call("GET", "/api/v1/nodes")["items"])
    )


def test_a_job_beyond_its_quota_is_not_started_though_gpus_are_free(cluster, kueue, plan):
    kueue.quota, planner = 8, plan("Kueue")
    for name in "ab":
        kueue_job(cluster, name, pods=1)
        planner.run_until(lambda: gpus_of(cluster, "a"))
    planner.run_for(1)
    assert not planner.started_on("default/b")
    cluster.finish("a")
    planner.run_until(lambda: gpus_of(cluster, "b"))


def test_a_start_for_which_the_quota_does_not_come_back_frees_its_gpus(cluster, kueue, plan, monkeypatch):
    kueue.quota, planner = 16, plan("Kueue")
    fill(cluster, "n1", "n2")
    kueue_job(cluster, "large")
    planner.run_until(lambda: has_quota(cluster, "large"))
    kueue_job(cluster, "small", gpus=1, pods=1)
    planner.run_until(lambda: gpus_of(cluster, "small"))
    monkeypatch.setattr(kueue_module, "QUOTA_SECONDS", 1)
    for name in ("on-n1", "on-n2"):
        cluster.finish(name)
    planner.run_until(lambda: "Withdrawn" in events_of(cluster, "large"))
    assert "Kueue has not given it quota" in events_of(cluster, "large")["Withdrawn"]
    assert planner.history() == [["default/on-n1", 8, "completed"], ["default/on-n2", 8, "completed"]]


def test_a_job_of_which_only_some_pods_start_is_withdrawn(cluster, plan, monkeypatch):
    sync = cluster._sync

    def all_but_one_kubelet(pod):
        if pod["spec"]["nodeName"] != "n2" or is_terminating(pod):
            sync(pod)

    monkeypatch.setattr(cluster, "_sync", all_but_one_kubelet)
    kueue_job(cluster, "a", pods=3)
    planner = plan(kubernetes={"kinds": ["Kueue"], "start_grace_seconds": 2})
    planner.run_until(lambda: "Withdrawn" in events_of(cluster, "a") and not cluster.pods("a"))
    assert planner.history() == []


def test_the_flavor_decides_which_nodes_are_planned(cluster, plan):
    taint = {"key": "reserved", "effect": "NoSchedule"}
    cluster.call(
        "PATCH", "/api/v1/nodes/n2", {"metadata": {"labels": {"tier": "b"}}, "spec": {"taints": [taint]}}
    )
    flavor = {"nodeLabels": {"tier": "b"}, "tolerations": [{"key": "reserved", "operator": "Exists"}]}
    cluster.call("PATCH", FLAVORS.path("", "gpus"), {"spec": flavor})
    kueue_job(cluster, "a", pods=1)
    planner = plan("Kueue")
    planner.run_until(lambda: gpus_of(cluster, "a"))
    assert planner.started_on("default/a") == [{"n2": 8}]


def test_a_job_that_kueue_evicts_is_recorded_as_preempted_and_planned_again(cluster, plan):
    planner = plan("Kueue", "Job")
    kueue_job(cluster, "a")
    planner.run_until(lambda: len(gpus_of(cluster, "a")) == 2)
    planner.run_for(0.5)
    status = workload(cluster, "a")["status"]
    evicted = [
        c | {"status": "True", "reason": "Preempted"} if c["type"] == "Evicted" else c
        for c in status["conditions"]
    ]
    check = {key: status["admissionChecks"][0][key] for key in ("name", "message", "lastTransitionTime")}
    change = {"conditions": evicted, "admissionChecks": [check | {"state": "Pending"}]}
    cluster.call("PATCH", WORKLOADS.path("default", "job-a", "status"), {"status": change})
    planner.run_until(lambda: len(planner.started_on("default/a")) == 2 and len(gpus_of(cluster, "a")) == 2)
    assert planner.history() == [["default/a", 16, "preempted"]]


def answer(cluster, name, state):
    [check] = workload(cluster, name)["status"]["admissionChecks"]
    change = {"status": {"admissionChecks": [check | {"state": state}]}}
    cluster.call("PATCH", WORKLOADS.path("default", f"job-{name}", "status"), change)


def test_a_job_that_already_runs_when_the_check_is_added_runs_on(cluster, kueue, plan):
    kueue.quota, planner = 16, plan("Kueue")
    planner.run_for(0.5)
    kueue_job(cluster, "old")
    until(lambda: has_quota(cluster, "old"))
    answer(cluster, "old", "Ready")
    until(lambda: len(gpus_of(cluster, "old")) == 2)
    answer(cluster, "old", "Pending")  # Kueue adds a new check to every Workload, and leaves it admitted.
    kueue_job(cluster, "new")
    planner.run_for(2)
    assert (planner.actions, len(gpus_of(cluster, "old"))) == ([], 2)
    assert "retryCount" not in workload(cluster, "old")["status"]["admissionChecks"][0]
    assert hand_back(planner.loop.settings, "operator").failed == []


def test_a_job_without_gpus_passes_at_once(cluster, plan):
    kueue_job(cluster, "a", gpus=0)
    plan("Kueue").run_until(lambda: len(cluster.pods("a")) == 2)


def test_release_lets_a_plain_pod_through(control_plane, operate, plan):
    cluster, pod = control_plane, template("a", 8, schedulingGates=[{"name": "kueue.x-k8s.io/admission"}])
    create_for_all(cluster, CHECKS, "batch", {"controllerName": "gpuplan/planner"})
    made = cluster.call("POST", PODS.path("default"), pod | {"metadata": {"name": "a"}})
    kueue = Kueue(cluster)
    spec = {"podSets": [{"name": "main", "template": pod}]}
    kueue.report(
        kueue.create(made, WORKLOADS, "job-a", {"spec": spec}, PODS), admissionChecks=[kueue._pending()]
    )
    planner = plan("Kueue")
    planner.run_for(0.3)
    planner.loop.close()
    assert hand_back(planner.loop.settings, "operator").done == ["Job default/pod/a is released."]
    assert workload(cluster, "a")["status"]["admissionChecks"][0]["state"] == "Ready"


def test_release_and_the_watchdog_let_every_workload_through(cluster, kueue, plan):
    kueue.quota, planner = 16, plan("Kueue", schedule={"poll_seconds": 0.2, "watchdog_minutes": 0.05})
    fill(cluster, "n1", "n2", "n3")
    for name in ("delayed", "holding"):
        kueue_job(cluster, name)
        planner.run_until(lambda name=name: has_quota(cluster, name))
    planner.loop.close()
    kueue.quota = 1000
    assert len(hand_back(planner.loop.settings, "operator").done) == 2
    until(lambda: cluster.pods("delayed") and cluster.pods("holding"))

    kueue_job(cluster, "later")
    with subprocess.Popen([GPUPLAN, "watchdog", "--config", planner.config]) as watchdog:
        try:
            until(lambda: cluster.pods("later"), 60)
        finally:
            watchdog.kill()
    assert not any(
        "nodeSelector" in pod["spec"] for name in ("delayed", "later") for pod in cluster.pods(name)
    )


def test_a_workload_that_gets_quota_during_a_cycle_keeps_it_until_a_plan_has_seen_it(cluster, kueue, plan):
    kueue.quota, planner = 0, plan("Kueue")
    planner.run_for(0.5)
    for name in "ab":
        kueue_job(cluster, name, pods=1)
    manager = Kubernetes(planner.loop.settings)
    until(lambda: all(workload(cluster, name).get("status") for name in "ab"))
    assert [job.managed for job in manager.observe(time.time()).waiting] == [False, False]
    kueue.quota = 8
    until(lambda: has_quota(cluster, "a") or has_quota(cluster, "b"))
    manager.steer([], lambda _: "")
    assert not any(kueue_module.LAST_FLAVORS in annotations(workload(cluster, name)) for name in "ab")


def test_a_moved_replica_waits_for_a_job_that_kueue_has_yet_to_start(cluster, kueue, plan, monkeypatch):
    old = cluster.block_with_a_replica("chat")
    planner = plan("Kueue", services=[ONE_REPLICA])
    planner.tick()
    kueue_job(cluster, "a", pods=1)
    until(lambda: has_quota(cluster, "a"))
    with monkeypatch.context() as slow:
        slow.setattr(kueue, "run_once", lambda: None)
        planner.run_until(lambda: planner.started_on("default/a"))
        planner.run_for(0.5)
        assert (cluster.pods("a"), cluster.replicas("chat")) == ([], 0)
    planner.run_until(lambda: cluster.pods("a"))
    planner.run_for(0.5)
    assert cluster.replicas("chat") == 0
    cluster.end_pod(old)
    planner.run_until(lambda: gpus_of(cluster, "a") == {"n1": 8} and cluster.gpus_of("chat"))
