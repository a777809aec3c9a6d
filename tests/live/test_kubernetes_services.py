"""Every kind of service, on its real definition. The demand is synthetic, in a real Prometheus.

The controllers of Deployments, StatefulSets and HPAs are real. LeaderWorkerSet and KServe have stand-ins, and
no KEDA runs.
"""

# ruff: noqa: F811

import threading
from contextlib import suppress

import pytest
from typer.testing import CliRunner

from gpuplan.cli.app import app
from gpuplan.config.settings import Settings
from gpuplan.controller.handover import hand_back
from gpuplan.model.errors import OutageError
from gpuplan.model.snapshot import ScaleService
from tests.live import crds, kinds
from tests.live.kubernetes_rig import cluster, control_plane, pod_spec, until  # noqa: F401
from tests.live.prometheus_rig import prometheus  # noqa: F401
from tests.live.serving_operators import (
    DEPLOYMENTS,
    HPAS,
    INFERENCE_SERVICES,
    LEADER_WORKER_SETS,
    SCALED_OBJECTS,
    STATEFUL_SETS,
    KServe,
    LeaderWorkerSetOperator,
)
from tests.live.test_kubernetes import CHAT, look, manage  # noqa: F401
from tests.live.test_kubernetes_lent_gpus import JOB, SERVING, SOFT, announce_launch, metrics, status  # noqa: F401
from tests.live.test_kubernetes_runtime import TWO_HOURS, VALLEY, plan, served  # noqa: F401

NODES = ["n1", "n2", "n3", "n4"]
FOUR_NODES = [{"name": "gpu", "names": NODES, "gpus": 8}]


@pytest.fixture(scope="module")
def definitions(control_plane, reference_data, metrics):
    crds.install(control_plane, reference_data, "lws", "kserve", "keda")


@pytest.fixture(autouse=True)
def operators(definitions, cluster):
    def run():
        while not over.wait(0.1):
            with suppress(OutageError):
                LeaderWorkerSetOperator(cluster).run_once()
                KServe(cluster).run_once()

    over, thread = threading.Event(), threading.Thread(target=run)
    thread.start()
    yield
    over.set()
    thread.join()
    for resource in (STATEFUL_SETS, LEADER_WORKER_SETS, INFERENCE_SERVICES, SCALED_OBJECTS):
        cluster.call("DELETE", resource.path("default"), {"propagationPolicy": "Background"})


def create(cluster, resource, spec, **metadata):
    kinds.create(cluster, resource, "chat", spec, metadata)


def spec_of(cluster, resource, name="chat"):
    return cluster.call("GET", resource.path("default", name))["spec"]


def deployment(cluster, replicas, gpus):
    cluster.deploy("chat", replicas, gpus, **SERVING)


def stateful_set(cluster, replicas, gpus, **more):
    template = {"metadata": {"labels": {"app": "chat"}}, "spec": pod_spec(gpus, **SERVING)}
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": "chat"}}, "template": template}
    create(cluster, STATEFUL_SETS, spec | more)


def leader_worker_set(cluster, replicas, gpus, size=2, **more):
    group = {"size": size, "workerTemplate": {"spec": pod_spec(gpus // 2, **SERVING)}, **more}
    create(cluster, LEADER_WORKER_SETS, {"replicas": replicas, "leaderWorkerTemplate": group})


def inference_service(cluster, replicas, gpus, scaler="hpa", **more):
    predictor = {"minReplicas": replicas, **pod_spec(gpus, **SERVING), **more}
    annotations = {"serving.kserve.io/autoscalerClass": scaler}
    create(cluster, INFERENCE_SERVICES, {"predictor": predictor}, annotations=annotations)


@pytest.mark.parametrize(
    ("kind", "make", "size"),
    [
        ("Deployment", deployment, 8),
        ("StatefulSet", stateful_set, 8),
        ("LeaderWorkerSet", leader_worker_set, 16),
        ("InferenceService", inference_service, 8),
    ],
)
def test_each_kind_lends_takes_back_and_is_released_at_its_peak(
    cluster, plan, metrics, tmp_path, kind, make, size
):
    cluster.reset(NODES)
    make(cluster, 32 // size, size)
    until(lambda: served(cluster) == 32)
    cluster.configure(tmp_path, nodes=FOUR_NODES, services=[CHAT | {"kind": kind}])
    init = ["init", "kubernetes", "--kubeconfig", str(cluster.kubeconfig), "-c", str(tmp_path / "first.yaml")]
    assert CliRunner().invoke(app, init).exit_code == 0
    [found] = Settings.load(tmp_path / "first.yaml").services
    assert (found.kind, found.deployment, found.replica_gpus, found.max_gpus) == (
        kind,
        "default/chat",
        size,
        32,
    )
    chat = {"name": "chat", "kind": kind, "deployment": "default/chat", "replica_gpus": size}
    chat |= {"max_gpus": 32, "swap_cap": 96, "metrics": {"replica_concurrency": 128}}
    cluster.submit("wide", 8, pods=2, says=SOFT, job=TWO_HOURS, **JOB)
    shadow = plan(nodes=FOUR_NODES, services=[chat], queues=[{"name": "batch"}], prometheus=metrics)
    shadow.now = VALLEY
    assert len(shadow.tick().actions) == 2 and served(cluster) == 32
    shadow.loop.close()

    planner = plan(nodes=FOUR_NODES, services=[chat | {"apply": True}], prometheus=metrics)
    planner.now = VALLEY
    planner.run_until(lambda: len(cluster.gpus_of("wide")) == 2)
    assert (served(cluster), planner.starts()) == (16, [("wide", cluster.gpus_of("wide"))])
    seen = status(planner)
    assert ([job.id for job in seen.jobs], seen.services[0].placed_gpus) == (["default/wide"], 16)

    announce_launch(planner, 24)
    planner.run_until(lambda: served(cluster) == 32)
    assert planner.stops() == ["wide"]

    cluster.kubectl("delete", "job/wide")
    cluster.submit("next", 8, says=SOFT, job=TWO_HOURS, **JOB)
    announce_launch(planner, 1)
    planner.run_until(lambda: cluster.gpus_of("next"))
    cluster.finish("next")
    assert not hand_back(planner.loop.settings, "operator").failed
    until(lambda: served(cluster) == 32)


def test_a_stateful_set_lends_the_node_of_its_highest_ordinal(cluster, plan, metrics):
    stateful_set(cluster, 3, 8, ordinals={"start": 9})
    until(lambda: served(cluster) == 24)
    nodes = {pod["metadata"]["name"]: pod["spec"]["nodeName"] for pod in cluster.pods("chat")}
    chat = CHAT | {"kind": "StatefulSet", "replica_gpus": 8, "max_gpus": 24, "swap_cap": 24, "apply": True}
    planner = plan(services=[chat | {"metrics": {"replica_concurrency": 128}}], prometheus=metrics)
    planner.now = VALLEY
    cluster.submit("a", 8, job=TWO_HOURS, **JOB)
    planner.run_until(lambda: cluster.gpus_of("a") == {nodes["chat-11"]: 8})
    assert {pod["metadata"]["name"] for pod in cluster.pods("chat")} == {"chat-9", "chat-10"}


def test_a_group_with_only_some_of_its_pods_is_not_counted_and_a_leader_needs_no_gpu(cluster, manage):
    leader_worker_set(cluster, 2, 16, size=3, leaderTemplate={"spec": pod_spec(0)})
    until(lambda: served(cluster) == 24)
    wide = CHAT | {"kind": "LeaderWorkerSet", "replica_gpus": 16, "max_gpus": 16, "swap_cap": 16}
    snapshot = look(manage(services=[wide]))
    [partial], state = snapshot.running, snapshot.services["chat"]
    assert (state.placed_gpus, state.pod_gpus, state.yielding) == (16, 8, {partial.job.id})
    assert (state.replicas, snapshot.waiting) == ([snapshot.holdings["chat"]], [])


@pytest.mark.parametrize(("scaler", "floor", "replicas"), [("hpa", 3, 3), ("none", 3, 3), ("external", 1, 3)])
def test_kserve_keeps_what_gpuplan_sets(cluster, manage, scaler, floor, replicas):
    manager = manage(services=[CHAT | {"kind": "InferenceService", "apply": True}])
    inference_service(cluster, 1, 2, scaler, maxReplicas=6)
    until(lambda: served(cluster) == 2)
    assert manager.apply([ScaleService("chat", {"n1": 6})]) == []
    until(lambda: served(cluster) == 2 * replicas)
    assert spec_of(cluster, INFERENCE_SERVICES)["predictor"]["minReplicas"] == floor
    assert scaler != "hpa" or spec_of(cluster, HPAS, "chat-predictor")["minReplicas"] == 3
    assert not [each.what for each in manager.check() if "chat" in each.what and each.level != "ok"]


def test_kserve_runs_one_replica_under_a_floor_of_none(cluster, manage):
    inference_service(cluster, 1, 2)
    until(lambda: served(cluster) == 2)
    cluster.call(
        "PATCH", INFERENCE_SERVICES.path("default", "chat"), {"spec": {"predictor": {"minReplicas": 0}}}
    )
    snapshot = look(manage(services=[CHAT | {"kind": "InferenceService"}]))
    assert (snapshot.services["chat"].placed_gpus, snapshot.running) == (2, [])


@pytest.mark.parametrize(("annotation", "grows"), [("paused", False), ("paused-scale-in", True)])
def test_a_pause_of_the_scaled_object_that_kserve_makes_is_honoured(cluster, manage, annotation, grows):
    manager = manage(services=[CHAT | {"kind": "InferenceService", "apply": True}])
    inference_service(cluster, 2, 2, "keda", maxReplicas=6)
    until(lambda: served(cluster) == 4)
    scaled_object(cluster, annotation, "true", target="chat-predictor")
    state = look(manager).services["chat"]
    assert (state.may_shrink, state.most_gpus) == (False, 12 if grows else 4)
    assert f"autoscaling.keda.sh/{annotation}" in manager.apply([ScaleService("chat", {})])[0].reason


def scaled_object(cluster, annotation="paused", value="false", target="chat", **spec):
    spec |= {"scaleTargetRef": {"name": target}, "triggers": [{"type": "cpu", "metadata": {}}]}
    create(cluster, SCALED_OBJECTS, spec, annotations={f"autoscaling.keda.sh/{annotation}": value})


@pytest.mark.parametrize(
    ("annotation", "value", "shrinks", "grows"),
    [
        ("paused", "true", False, False),
        ("paused", "false", True, True),
        ("paused-replicas", "0", False, False),
        ("paused-scale-in", "true", False, True),
        ("paused-scale-out", "true", False, False),
    ],
)
def test_a_pause_of_keda_is_honoured(cluster, manage, annotation, value, shrinks, grows):
    manager = manage(services=[CHAT | {"apply": True}])
    cluster.deploy("chat", 2, nodeSelector={"kubernetes.io/hostname": "host-n1"})
    scaled_object(cluster, annotation, value, minReplicaCount=2)
    state = look(manager).services["chat"]
    assert (state.may_shrink, state.most_gpus) == (shrinks, 200 if grows else 4)
    for gpus, is_allowed in ((2, shrinks), (8, grows)):
        refusals = manager.apply([ScaleService("chat", {"n1": gpus})])
        assert (spec_of(cluster, SCALED_OBJECTS)["minReplicaCount"] == gpus // 2) == is_allowed
        assert is_allowed or f"autoscaling.keda.sh/{annotation}" in refusals[0].reason


def test_keda_keeps_a_floor_above_its_idle_count(cluster, manage):
    cluster.deploy("chat", 2)
    scaled_object(cluster, minReplicaCount=2, idleReplicaCount=0)
    assert manage(services=[CHAT | {"apply": True}]).apply([ScaleService("chat", {})]) == []
    assert spec_of(cluster, SCALED_OBJECTS)["minReplicaCount"] == 1


def test_no_job_is_stopped_for_a_service_that_keda_leaves_idle(cluster, plan, metrics):
    cluster.deploy("chat", 4, nodeSelector={"kubernetes.io/hostname": "host-n1"})
    scaled_object(cluster, minReplicaCount=4, idleReplicaCount=0)
    chat = CHAT | {"apply": True, "metrics": {"replica_concurrency": 32}}
    planner = plan(services=[chat], prometheus=metrics)
    planner.now = VALLEY
    cluster.submit("soft", 8, pods=2, says=SOFT, job=TWO_HOURS)
    planner.run_until(lambda: cluster.gpus_of("soft"))
    cluster.call("PATCH", DEPLOYMENTS.path("default", "chat", "scale"), {"spec": {"replicas": 0}})
    until(lambda: not served(cluster))
    announce_launch(planner, 9)
    assert "ScaledObject default/chat leaves it idle" in " ".join(status(planner).warnings)
    assert len(planner.actions) == 1


@pytest.mark.parametrize(
    ("labels", "annotations", "tool"),
    [
        ({"helm.toolkit.fluxcd.io/name": "chat"}, {"meta.helm.sh/release-name": "chat"}, "Flux"),
        ({"app.kubernetes.io/instance": "chat"}, {}, "Argo CD"),
        ({"app.kubernetes.io/instance": "chat"}, {"meta.helm.sh/release-name": "chat"}, None),
    ],
)
def test_doctor_tells_gitops_from_a_plain_helm_install(cluster, manage, labels, annotations, tool):
    cluster.deploy("chat", 0)
    marks = {"metadata": {"labels": labels, "annotations": annotations}}
    cluster.call("PATCH", DEPLOYMENTS.path("default", "chat"), marks)
    synced = [each.what for each in manage(services=[CHAT]).check() if "syncs it" in each.what]
    assert [tool in what for what in synced] == [True] * bool(tool)
