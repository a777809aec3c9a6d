"""The Kubernetes manager against a real API server, scheduler and controllers."""

# ruff: noqa: F811

import time

import pandas as pd
import pytest

from gpuplan.config.connections import KubernetesSettings
from gpuplan.config.settings import Settings
from gpuplan.ingest.export import ReadOptions
from gpuplan.ingest.jobs import job_table
from gpuplan.integrations.exports import read_file
from gpuplan.integrations.interface import ReleaseResult
from gpuplan.integrations.kubernetes.api import KubernetesApi
from gpuplan.integrations.kubernetes.kubectl_export import COMMAND
from gpuplan.integrations.kubernetes.manager import Kubernetes
from gpuplan.integrations.kubernetes.recorded_attempts import RecordedAttempt
from gpuplan.integrations.kubernetes.workloads import Workloads
from gpuplan.model.snapshot import ScaleService, StartJob, StopJob, WithdrawJob
from tests.live.kubernetes_rig import (  # noqa: F401
    DEPLOY,
    HPAS,
    PODS,
    cluster,
    control_plane,
    until,
)

CHAT = {"name": "chat", "deployment": "default/chat", "replica_gpus": 2, "max_gpus": 12, "swap_cap": 12}
SCALED_OBJECTS = "/apis/keda.sh/v1alpha1/namespaces/default/scaledobjects"


@pytest.fixture
def manage(cluster, tmp_path):
    return lambda **settings: Kubernetes(Settings.load(cluster.configure(tmp_path, **settings)))


def look(manager, later=0):
    snapshot = manager.observe(time.time() + later)
    assert min(snapshot.free_gpus().values()) >= 0
    return snapshot


def running(snapshot):
    return {attempt.job.id: attempt.nodes for attempt in snapshot.running}


def start(cluster, manager, name, nodes):
    assert manager.apply([StartJob(f"default/{name}", nodes)]) == []
    until(lambda: look(manager) and cluster.gpus_of(name) == nodes)
    look(manager)


def test_a_start_that_a_crash_cut_short_counts_at_once_and_is_finished_by_the_next_look(cluster, manage):
    cluster.submit("gang", 8, pods=2)
    nodes = {"n1": 8, "n3": 8}
    manager, api = manage(), KubernetesApi(KubernetesSettings(kubeconfig=cluster.kubeconfig))
    gang = Workloads(manager._settings, api.items).get("default/gang")
    gang.start(api, RecordedAttempt(number=0, started=time.time(), nodes=nodes))
    assert running(look(manager)) == {"default/gang": nodes}
    until(lambda: look(manager) and cluster.gpus_of("gang") == nodes)


def test_a_stopped_job_keeps_its_gpus_until_its_pods_are_gone_and_starts_again_elsewhere(cluster, manage):
    manager = manage()
    cluster.submit("a", 8, image="stubborn", job={"backoffLimit": 0})
    template = cluster.job("a")["spec"]["template"]
    start(cluster, manager, "a", {"n2": 8})
    assert manager.apply([StopJob("default/a"), StopJob("default/a")]) == []
    stopped = look(manager)
    assert [(job.id, job.managed) for job in stopped.waiting] == [("default/a", True)]
    assert [(a.nodes, a.job.managed) for a in stopped.running] == [({"n2": 8}, False)]
    assert cluster.job("a")["spec"]["template"] == template

    cluster.call("DELETE", PODS, {"gracePeriodSeconds": 0})
    start(cluster, manager, "a", {"n3": 8})
    cluster.finish("a")
    ended = [(a.number, a.nodes, a.outcome) for a in manager.ended_since(0)]
    assert ended == [(0, {"n2": 8}, "preempted"), (1, {"n3": 8}, "completed")]


def test_an_export_gives_the_rows_that_a_connected_cluster_records(cluster, manage, tmp_path):
    manager = manage()
    cluster.submit("planned", 4, pods=2, says={"kind": "training", "params_b": 7})
    start(cluster, manager, "planned", {"n1": 4, "n2": 4})
    cluster.submit("unplanned", 2, queue=None, job={"suspend": False})
    until(lambda: cluster.gpus_of("unplanned"))
    cluster.finish("planned")
    cluster.finish("unplanned")
    (tmp_path / "jobs.json").write_text(cluster.kubectl(*COMMAND.split()[1:]).stdout)
    imported = read_file(tmp_path / "jobs.json", manager._settings, ReadOptions()).table
    assert imported["gpus"].tolist() == [8, 2]
    pd.testing.assert_frame_equal(imported, job_table(manager.ended_since(0), (), 0))


def test_a_job_that_does_not_start_is_stuck_and_is_withdrawn_without_a_trace(cluster, manage):
    manager = manage()
    cluster.submit("a", 4, image="slow", job={"backoffLimit": 0})
    before = cluster.job("a")
    manager.apply([StartJob("default/a", {"n1": 4})])
    assert (running(look(manager)), look(manager).stuck) == ({"default/a": {"n1": 4}}, {})
    assert "after 300 s" in look(manager, later=301).stuck["default/a"]
    assert manager.apply([WithdrawJob("default/a")]) == []
    assert cluster.job("a")["spec"] == before["spec"]
    assert "annotations" not in cluster.job("a")["metadata"]
    assert manager.ended_since(0) == []


def test_a_replacement_pod_takes_its_old_place_unless_the_node_is_lost(cluster, manage):
    """Two cases in one, as Kubernetes waits ten seconds before it replaces a pod."""
    manager = manage()
    cluster.submit("gang", 4, pods=2)
    cluster.submit("unlucky", 8)
    start(cluster, manager, "gang", {"n2": 4, "n3": 4})
    start(cluster, manager, "unlucky", {"n1": 8})
    not_ready = {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
    cluster.call("PATCH", "/api/v1/nodes/n1/status", not_ready)
    blip = look(manager)
    assert ([node.name for node in blip.nodes], blip.stuck) == (["n2", "n3"], {})
    assert not any(job.managed for job in blip.waiting)

    for name in ("gang", "unlucky"):
        cluster.call("DELETE", f"{PODS}/{cluster.pods(name)[0]['metadata']['name']}")
    assert running(look(manager))["default/gang"] == {"n2": 4, "n3": 4}
    until(lambda: look(manager).stuck and cluster.gpus_of("gang") == {"n2": 4, "n3": 4})
    assert "has failed" in look(manager).stuck["default/unlucky"]
    manager.apply([WithdrawJob("default/unlucky")])
    assert [(job.id, job.managed) for job in look(manager).waiting] == [("default/unlucky", True)]


def test_no_pod_of_a_gang_passes_its_gate_until_all_of_them_exist(cluster, manage):
    manager, quotas = manage(), "/api/v1/namespaces/default/resourcequotas"
    cluster.call("POST", quotas, {"metadata": {"name": "one"}, "spec": {"hard": {"pods": "1"}}})
    try:
        cluster.call(
            "PATCH", f"{quotas}/one/status", {"status": {"hard": {"pods": "1"}, "used": {"pods": "0"}}}
        )
        cluster.submit("gang", 8, pods=2)
        manager.apply([StartJob("default/gang", {"n1": 8, "n2": 8})])
        until(lambda: cluster.pods("gang"))
        assert "only 1 of 2 exist" in look(manager, later=301).stuck["default/gang"]
        assert cluster.pods("gang")[0]["spec"]["schedulingGates"]
    finally:
        cluster.call("DELETE", f"{quotas}/one")


def test_a_refused_action_stops_no_other(cluster, manage):
    manager = manage(queues=[{"name": "batch", "apply": True}, {"name": "trial"}], services=[CHAT])
    cluster.deploy("chat", 1, nodeSelector={"kubernetes.io/hostname": "host-n1"})
    cluster.call("PATCH", "/api/v1/nodes/n2", {"spec": {"taints": [{"key": "own", "effect": "NoSchedule"}]}})
    cluster.submit("shadowed", 8, queue="trial")
    for name in ("crowded", "intolerant", "fine"):
        cluster.submit(name, 8)
    refused = [
        ScaleService("chat", {}),
        StartJob("default/gone", {"n3": 8}),
        StartJob("default/shadowed", {"n3": 8}),
        StartJob("default/crowded", {"n1": 8}),
        StartJob("default/intolerant", {"n2": 8}),
    ]
    refusals = manager.apply([*refused, StartJob("default/fine", {"n3": 8})])
    assert [refusal.action for refusal in refusals] == refused
    assert (running(look(manager)), cluster.replicas("chat")) == ({"default/fine": {"n3": 8}}, 1)


def test_the_replicas_on_the_named_node_go_and_a_job_takes_their_place(cluster, manage):
    manager = manage(services=[CHAT | {"apply": True}])
    cluster.deploy("chat", 12)
    cluster.submit("a", 8)
    actions = [ScaleService("chat", {"n1": 8, "n3": 4}), StartJob("default/a", {"n2": 8})]
    assert manager.apply(actions) == manager.apply(actions) == []
    until(lambda: look(manager) and cluster.gpus_of("a") == {"n2": 8})
    assert cluster.gpus_of("chat") == look(manager).holdings["chat"] == {"n1": 8, "n3": 4}


def test_an_hpa_gets_only_a_floor_and_release_leaves_it_at_the_peak(cluster, manage):
    manager = manage(services=[CHAT | {"apply": True}])
    cluster.deploy("chat", 2)
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "chat"}
    spec = {"scaleTargetRef": target, "minReplicas": 2, "maxReplicas": 10}
    cluster.call("POST", HPAS, {"metadata": {"name": "chat"}, "spec": spec})

    def floor():
        return cluster.call("GET", f"{HPAS}/chat")["spec"]["minReplicas"]

    assert manager.apply([ScaleService("chat", {"n1": 4, "n2": 2, "n3": 2})]) == []
    assert (floor(), sum(look(manager).holdings["chat"].values())) == (4, 8)
    until(lambda: cluster.replicas("chat") == 4)
    manager.apply([ScaleService("chat", {"n1": 2})])
    assert (floor(), cluster.replicas("chat")) == (1, 4)
    assert "whose own was 2" in manager.release().done[0]
    assert (floor(), manager.release()) == (6, ReleaseResult([], [], []))


def test_a_scaled_object_gets_its_own_higher_floor_back(cluster, manage):
    """The resource has KEDA's name and fields, but no KEDA runs."""
    cluster.define("keda.sh", "ScaledObject")
    manager = manage(services=[CHAT | {"deployment": "default/keda", "apply": True}])
    cluster.deploy("keda", 1)
    about = {"apiVersion": "keda.sh/v1alpha1", "kind": "ScaledObject", "metadata": {"name": "keda"}}
    spec = {"scaleTargetRef": {"name": "keda"}, "minReplicaCount": 7}
    cluster.call("POST", SCALED_OBJECTS, about | {"spec": spec})
    manager.apply([ScaleService("chat", {"n1": 6})])
    assert cluster.call("GET", f"{SCALED_OBJECTS}/keda")["spec"]["minReplicaCount"] == 3
    manager.release()
    assert (cluster.call("GET", f"{SCALED_OBJECTS}/keda")["spec"], cluster.replicas("keda")) == (spec, 1)


def test_release_frees_waiting_jobs_undoes_pins_and_returns_the_service_to_its_peak(cluster, manage):
    manager = manage(services=[CHAT | {"apply": True}])
    cluster.deploy("chat", 0)
    cluster.submit("parked", 1, queue=None)
    for name in ("running", "waiting"):
        cluster.submit(name, 2)
    start(cluster, manager, "running", {"n1": 2})
    # A pod with no GPU takes all of the CPUs that this job's pod would need.
    hungry = {"name": "main", "image": "work", "resources": {"limits": {"nvidia.com/gpu": 2, "cpu": 40}}}
    cluster.submit("pinned", 2, containers=[hungry])
    hog = {"name": "main", "image": "work", "resources": {"limits": {"cpu": 40}}}
    cluster.call("POST", PODS, {"metadata": {"name": "hog"}, "spec": {"containers": [hog], "nodeName": "n2"}})
    manager.apply([StartJob("default/pinned", {"n2": 2})])
    until(lambda: look(manager) and any("nodeSelector" in pod["spec"] for pod in cluster.pods("pinned")))

    released = manager.release()
    assert (len(released.done), released.failed) == (4, [])
    until(lambda: cluster.gpus_of("waiting") and cluster.gpus_of("pinned"))
    assert (cluster.replicas("chat"), cluster.gpus_of("running")) == (6, {"n1": 2})
    assert cluster.job("parked")["spec"]["suspend"]
    assert manager.release() == ReleaseResult([], [], [])
