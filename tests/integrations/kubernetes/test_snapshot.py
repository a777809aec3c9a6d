import json

import pytest

from gpuplan.config.connections import KubernetesSettings
from gpuplan.config.settings import Settings
from gpuplan.integrations.kubernetes.attempts import ended_attempts
from gpuplan.integrations.kubernetes.devices import PodRequests
from gpuplan.integrations.kubernetes.discovery import discovery_of
from gpuplan.integrations.kubernetes.manager import Kubernetes
from gpuplan.integrations.kubernetes.node_constraints import admits, constraints_of
from gpuplan.integrations.kubernetes.objects import instant
from gpuplan.integrations.kubernetes.snapshot import KubernetesSnapshotBuilder
from gpuplan.integrations.kubernetes.workloads import Workloads

NOW = instant("2026-12-25T04:00:40Z")
SERVICE = {"name": "svc", "deployment": "default/svc", "max_gpus": 8, "swap_cap": 8}
CLUSTER = {"nodes": [{"name": "gpu", "names": ["n1", "n2", "n3", "n4"], "gpus": 8}], "kubernetes": {}}


@pytest.fixture
def captured(reference_data):
    folder = reference_data / "data/formats/k8s-1.34.3"
    kinds = ("nodes", "jobs", "pods", "deployments")
    return {kind: json.loads((folder / f"{kind}.json").read_text())["items"] for kind in kinds}


def workloads_of(objects, **settings):
    return Workloads(Settings.model_validate(CLUSTER | settings), lambda of: objects.get(of.plural, []))


def snapshot_of(objects, **settings):
    return KubernetesSnapshotBuilder(workloads_of(objects, **settings), NOW, 300).snapshot()


def history_of(objects):
    return {a.job.id.removeprefix("default/"): a for a in ended_attempts(workloads_of(objects), 0)}


def named(objects, name):
    return next(obj for obj in objects if obj["metadata"]["name"] == name)


def test_captured_jobs_are_read_with_their_gangs_and_outcomes(captured):
    read = history_of(captured)
    assert {name: (attempt.gpus, attempt.outcome) for name, attempt in read.items()} == {
        "a": (4, "completed"),
        "b": (8, "completed"),
        "c": (8, "completed"),
        "d": (8, "completed"),
        "e": (8, "completed"),  # Only one of its two pods ever had a node.
        "f": (1, "failed"),
        "g": (4, "completed"),
    }


def test_a_jobs_pods_tell_where_it_ran(captured):
    assert history_of(captured)["d"].nodes == {"n1": 4, "n2": 4}


def test_a_job_without_its_pods_runs_from_its_own_start(captured):
    attempt = history_of(captured | {"pods": []})["c"]
    assert attempt.ended - attempt.started == 3


@pytest.mark.parametrize(
    "note", ["{", '{"uid": "another", "runs": [{"number": 0, "started": 1, "nodes": {}, "ended": 2}]}']
)
def test_a_damaged_or_copied_note_of_runs_is_ignored(captured, note):
    job = named(captured["jobs"], "queued")
    job["metadata"]["annotations"] = {"gpuplan/runs": note}
    assert "queued" not in history_of(captured)


def test_a_terminating_replica_keeps_its_gpu_but_is_not_the_services(captured):
    snapshot = snapshot_of(captured, services=[SERVICE])
    assert snapshot.holdings == {"svc": {"n1": 1, "n2": 1, "n3": 1}}
    assert [(a.nodes, a.job.managed) for a in snapshot.running] == [({"n4": 1}, False)]
    assert [node.state for node in snapshot.nodes] == ["up", "up", "up", "drained"]
    assert [(job.id, job.managed) for job in snapshot.waiting] == [
        ("default/h", False),
        ("default/queued", False),
    ]


def test_every_gpu_pod_counts_whatever_owns_it(captured):
    assert snapshot_of(captured).free_gpus() == {"n1": 7, "n2": 7, "n3": 7, "n4": 7}


def test_replicas_that_are_asked_for_count_as_far_as_open_nodes_have_room(captured):
    captured["deployments"][0]["spec"]["replicas"] = 100
    assert snapshot_of(captured, services=[SERVICE]).holdings == {"svc": {"n1": 8, "n2": 8, "n3": 8}}


def test_a_service_whose_pods_are_of_another_size_is_only_observed(captured):
    snapshot = snapshot_of(captured, services=[SERVICE | {"replica_gpus": 2}])
    assert (snapshot.holdings, sorted(attempt.gpus for attempt in snapshot.running)) == ({}, [1, 3])
    assert "a pod of default/svc asks for 1" in snapshot.warnings[0]


def test_a_gang_with_more_pods_than_there_are_nodes_doubles_up(captured):
    named(captured["jobs"], "queued")["spec"] |= {"parallelism": 6, "completions": 6}
    gang = snapshot_of(captured).waiting[-1]
    assert (gang.gpus, gang.gpus_per_node) == (12, 4)


def test_discovery_finds_the_captured_nodes_and_the_deployment(captured):
    container = captured["deployments"][0]["spec"]["template"]["spec"]["containers"][0]
    container["args"] = ["vllm serve org/model --served-model-name=chat"]
    found = discovery_of(KubernetesSettings(), lambda of: captured.get(of.plural, []))
    assert [(node.gpus, node.memory_gb) for node in found.nodes] == [(8, 512)] * 4
    assert [(s.deployment, s.nodes, s.model) for s in found.services] == [
        ("default/svc", ["n1", "n2", "n3"], "chat")
    ]


def test_sidecars_add_to_a_pods_needs_and_other_init_containers_do_not():
    main = {"resources": {"limits": {"nvidia.com/gpu": "2", "cpu": "8"}, "requests": {"cpu": "1500m"}}}
    sidecar = {"restartPolicy": "Always", "resources": {"requests": {"cpu": "500m", "memory": "1Gi"}}}
    fetch = {"resources": {"limits": {"nvidia.com/gpu": "1", "memory": "4Gi"}}}
    devices = workloads_of({}).inventory.devices
    assert devices.requests(
        {"containers": [main], "initContainers": [sidecar, fetch]}, "default"
    ) == PodRequests(2, 2, 5)


def requiring(key, operator, *values):
    terms = [{"matchExpressions": [{"key": key, "operator": operator, "values": values}]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    return {"affinity": {"nodeAffinity": required}}


@pytest.mark.parametrize(
    ("pod", "is_admitted"),
    [
        ({}, True),
        ({"tolerations": []}, False),
        ({"tolerations": [{"key": "team", "value": "vision"}]}, True),
        ({"tolerations": [{"key": "team", "value": "speech"}]}, False),
        ({"tolerations": [{"operator": "Exists", "effect": "NoExecute"}]}, False),
        ({"nodeSelector": {"zone": "a"}}, True),
        ({"nodeSelector": {"zone": "b"}}, False),
        (requiring("zone", "In", "a", "b"), True),
        (requiring("zone", "NotIn", "a"), False),
        (requiring("rack", "NotIn", "a"), True),
        (requiring("zone", "DoesNotExist"), False),
        (requiring("memory", "Gt", "40"), True),
        (requiring("memory", "Lt", "40"), False),
        (requiring("zone", "Gt", "1"), False),
    ],
)
def test_taints_selectors_and_affinity_decide_which_nodes_a_pod_may_use(pod, is_admitted):
    node = {
        "metadata": {"name": "n1", "labels": {"zone": "a", "memory": "80"}},
        "spec": {"taints": [{"key": "team", "value": "vision", "effect": "NoSchedule"}]},
    }
    assert admits(node, constraints_of({"tolerations": [{"operator": "Exists"}], **pod})) == is_admitted


@pytest.mark.parametrize("text", [None, "", "just words", "[1]", "token: [secret", "clusters: 3"])
def test_an_unusable_kubeconfig_is_named_and_not_quoted(tmp_path, text):
    if text is not None:
        (tmp_path / "config").write_text(text)
    settings = Settings.model_validate(CLUSTER | {"kubernetes": {"kubeconfig": tmp_path / "config"}})
    [finding] = Kubernetes(settings).check()
    assert finding.level == "error"
    assert str(tmp_path / "config") in finding.what and "secret" not in finding.what
