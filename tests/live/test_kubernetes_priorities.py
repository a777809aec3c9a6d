"""The shipped PriorityClasses and admission policy on a real API server, and what `doctor` says of them."""

# ruff: noqa: F811

import pytest
import yaml

from gpuplan.integrations.kubernetes.api import RejectedError
from tests.live.kubernetes_rig import DEPLOY, PODS, cluster, control_plane, pod_spec, until  # noqa: F401
from tests.live.test_kubernetes import CHAT, look, manage  # noqa: F401

SERVING, JOB = {"priorityClassName": "gpuplan-serving"}, {"priorityClassName": "gpuplan-job"}
SERVICES = [
    CHAT,
    CHAT | {"name": "a", "kind": "StatefulSet", "deployment": "default/numbered"},
    CHAT | {"name": "b", "kind": "LeaderWorkerSet", "deployment": "default/wide"},
    CHAT | {"name": "c", "kind": "InferenceService", "deployment": "default/llm"},
]
SHIPPED = "priority-classes.yaml", "admission-policy.yaml"


def is_admitted(cluster, metadata=None, namespace="default", gpus=1, **spec):
    pod = {"metadata": {"name": "trial", **(metadata or {})}, "spec": pod_spec(gpus, **spec)}
    try:
        return bool(cluster.call("POST", PODS.replace("default", namespace), pod, {"dryRun": "All"}))
    except RejectedError as error:
        assert "gpuplan plans these GPUs" in str(error)
        return False


@pytest.fixture
def install(cluster, tmp_path):
    def run(**values):
        only = [f"--show-only=templates/{name}" for name in SHIPPED]
        policy = {"enabled": True, **values}
        text = cluster.render({"admissionPolicy": policy, "config": {"services": SERVICES}}, *only)
        (tmp_path / "rendered.yaml").write_text(text)
        assert cluster.kubectl("apply", "-f", tmp_path / "rendered.yaml").stderr == ""
        until(lambda: not is_admitted(cluster))

    yield run
    cluster.kubectl("delete", "--ignore-not-found", *(f"--filename={DEPLOY / name}" for name in SHIPPED))
    until(lambda: is_admitted(cluster))


@pytest.mark.parametrize("name", SHIPPED)
def test_the_plain_manifests_are_what_the_chart_gives(control_plane, name):
    rendered = control_plane.render({"admissionPolicy": {"enabled": True}}, f"--show-only=templates/{name}")
    assert list(yaml.safe_load_all(rendered)) == list(yaml.safe_load_all((DEPLOY / name).read_text()))


def owned(kind, name, **labels):
    owner = {"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": "1", "controller": True}
    return {"metadata": {"ownerReferences": [owner], "labels": labels}}


def labelled(key, value):
    return {"metadata": {"labels": {key: value}}}


def requiring(*terms):
    rules = [[{"key": "pool", "operator": operator, "values": values}] for operator, *values in terms]
    required = {"nodeSelectorTerms": [{"matchExpressions": each} for each in rules]}
    return {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}}


def asking(resource):
    return [{"name": "other", "image": "work", "resources": {"limits": {resource: 1}}}]


def test_the_policy_refuses_only_gpu_pods_that_bypass_the_queue_on_planned_nodes(cluster, install):
    install(nodeSelector={"pool": "planned"})
    admitted = {
        "no GPU": {"gpus": 0},
        "no resources": {"containers": [{"name": "main", "image": "work"}]},
        "another device": {"containers": asking("example.com/nic")},
        "exempt namespace": {"namespace": "kube-system"},
        "gated": {"schedulingGates": [{"name": "gpuplan/placement"}]},
        "gated by Kueue": {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]},
        "admitted by Kueue": labelled("gpuplan/workload", "uid"),
        "released": JOB,
        "serving": SERVING,
        "a Deployment's": owned("ReplicaSet", "chat-5d9", **{"pod-template-hash": "5d9"}),
        "a StatefulSet's": owned("StatefulSet", "numbered"),
        "a LeaderWorkerSet's": labelled("leaderworkerset.sigs.k8s.io/name", "wide"),
        "an InferenceService's": labelled("serving.kserve.io/inferenceservice", "llm"),
        "selects other nodes": {"nodeSelector": {"pool": "spare"}},
        "requires other nodes": requiring(("In", "spare"), ("NotIn", "planned"), ("DoesNotExist",)),
    }
    refused = {
        "bare": {},
        "a slice": {"containers": asking("nvidia.com/mig-1g.10gb")},
        "in an init container": {"gpus": 0, "initContainers": asking("amd.com/gpu")},
        "another's gate": {"schedulingGates": [{"name": "example.com/later"}]},
        "another Deployment's": owned("ReplicaSet", "chat-two-5d9", **{"pod-template-hash": "5d9"}),
        "selects the planned nodes": {"nodeSelector": {"pool": "planned"}},
        "selects by another label": {"nodeSelector": {"zone": "a"}},
        "may use either": requiring(("In", "spare"), ("In", "planned", "spare")),
    }
    assert [case for case, pod in (admitted | refused).items() if is_admitted(cluster, **pod)] == [*admitted]


def test_a_queued_job_runs_under_the_policy_even_after_a_release(cluster, install, manage):
    install()
    cluster.submit("held", 8, **JOB)
    assert manage().release().done == ["Job default/held is released."]
    until(lambda: cluster.gpus_of("held"))


def said(manager, *words):
    found = [each for each in manager.check() if any(word in each.what for word in words)]
    return [(each.level, each.what) for each in found]


def test_doctor_follows_an_installation_of_the_classes_and_the_policy(cluster, install, manage):
    manager, topics = manage(services=[CHAT]), ("PriorityClass", "outrank", "bypass", "admission policy")
    cluster.deploy("chat", 1)
    cluster.submit("plain", 1)
    classes, service, jobs, policy = said(manager, *topics)
    assert classes == ("warning", "There is no PriorityClass gpuplan-serving or gpuplan-job.")
    assert service[0] == jobs[0] == "warning" and "default/plain" in jobs[1]
    assert policy[0] == "ok" and "is off" in policy[1]

    install()
    assert "default/plain after a release" in said(manager, "admission policy")[0][1]
    cluster.reset()
    cluster.deploy("chat", 1, **SERVING)
    cluster.submit("classed", 1, **JOB)
    assert [level for level, _ in said(manager, *topics)] == ["ok"] * 4

    cluster.kubectl("delete", "validatingadmissionpolicybinding/gpuplan-planned-pools")
    cluster.kubectl("delete", "priorityclass/gpuplan-job")
    cluster.kubectl("create", "priorityclass", "gpuplan-job", "--value=30000")
    warnings = " ".join(what for level, what in said(manager, "") if level == "warning")
    for fault in ("must be able to preempt gpuplan-job", "not outrank all queued jobs", "no binding"):
        assert fault in warnings


def test_without_the_right_to_list_classes_the_priorities_are_still_known(cluster, install, manage):
    install()
    cluster.kubectl("delete", "validatingadmissionpolicybinding/gpuplan-planned-pools")
    until(lambda: is_admitted(cluster))
    manager = manage(services=[CHAT])
    cluster.deploy("chat", 12, **SERVING)
    cluster.submit("a", 8, **JOB)
    cluster.call("POST", PODS, {"metadata": {"name": "bare"}, "spec": pod_spec(8)})
    role = cluster.call("GET", path := "/apis/rbac.authorization.k8s.io/v1/clusterroles/gpuplan-observe")
    fewer = [rule for rule in role["rules"] if rule["resources"] != ["priorityclasses"]]
    cluster.call("PATCH", path, {"rules": fewer})
    try:
        until(lambda: said(manager, "list priorityclasses"))
        snapshot = look(manager)
    finally:
        cluster.call("PATCH", path, {"rules": role["rules"]})
    assert (snapshot.services["chat"].priority, snapshot.priorities) == (20000, {"default/a": 10000})
