"""Synthetic pods that belong to no queued workload."""

import pandas as pd
import pytest

from gpuplan.config.settings import Settings
from gpuplan.integrations.kubernetes.attempts import ended_attempts
from gpuplan.integrations.kubernetes.objects import timestamp
from gpuplan.integrations.kubernetes.pod_names import with_owners
from gpuplan.integrations.kubernetes.snapshot import KubernetesSnapshotBuilder
from gpuplan.integrations.kubernetes.workloads import Workloads
from tests.integrations.kubernetes.test_hardware import node

SETTINGS = Settings(nodes=[{"name": "n", "gpus": 8}], kubernetes={})


def pod(name, created, ended, phase="Succeeded", owner="Workflow", deleted=None, **status):
    owners = [
        {
            "apiVersion": "batch/v1" if owner == "Job" else "x/v1",
            "kind": owner,
            "name": "w",
            "uid": "w",
            "controller": True,
        }
    ]
    metadata = {
        "namespace": "ml",
        "name": name,
        "uid": name,
        "creationTimestamp": timestamp(created),
        "ownerReferences": owners,
    }
    if deleted:
        metadata |= {"deletionTimestamp": timestamp(deleted + 30), "deletionGracePeriodSeconds": 30}
    spec = {"nodeName": "n-0", "containers": [{"resources": {"limits": {"nvidia.com/gpu": "2"}}}]}
    containers = [{"state": {"terminated": {"finishedAt": timestamp(ended)}}}] if ended else []
    return {
        "metadata": metadata,
        "spec": spec,
        "status": {"phase": phase, "containerStatuses": containers, **status},
    }


def history(*pods):
    workloads = Workloads(SETTINGS, lambda resource: pods if resource.plural == "pods" else [])
    return [(a.started, a.ended, a.gpus, a.outcome) for a in ended_attempts(workloads, 0)]


DISRUPTED = [{"type": "DisruptionTarget", "status": "True"}]


@pytest.mark.parametrize(
    ("pods", "expected"),
    [
        ([pod("a", 10, 50), pod("b", 10, 60)], [(10, 60, 4, "completed")]),
        ([pod("a", 10, 50), pod("b", 10, 40, "Failed")], [(10, 50, 4, "failed")]),
        ([pod("a", 10, 50), pod("b", 10, 20, "Failed"), pod("c", 25, 50)], [(10, 50, 4, "completed")]),
        ([pod("a", 10, 20), pod("b", 30, 40, "Failed")], [(10, 20, 2, "completed"), (30, 40, 2, "failed")]),
        ([pod("a", 10, 20, "Failed", reason="DeadlineExceeded")], [(10, 20, 2, "timeout")]),
        ([pod("a", 10, 20, "Failed", conditions=DISRUPTED)], [(10, 20, 2, "preempted")]),
        ([pod("a", 10, 20, deleted=25)], [(10, 20, 2, "completed")]),
        ([pod("a", 10, 20, deleted=15)], []),
        ([pod("a", 10, 20), pod("b", 10, None, "Running")], []),
        ([pod("a", 10, 20, owner="Job")], []),
    ],
    ids=[
        "together",
        "one fails",
        "a failure is replaced",
        "one after another",
        "out of time",
        "its node is reclaimed",
        "cleaned up",
        "deleted while it ran",
        "one still runs",
        "left behind by a Job",
    ],
)
def test_the_outcome_of_an_owners_pods(pods, expected):
    assert history(*pods) == expected


def test_volcanos_job_is_not_taken_for_the_job_of_kubernetes():
    worker = pod("a", 10, 20, owner="Job")
    worker["metadata"]["ownerReferences"][0]["apiVersion"] = "batch.volcano.sh/v1alpha1"
    assert history(worker) == [(10, 20, 2, "completed")]


def test_samples_of_a_pod_go_to_the_workload_with_the_longest_name_that_begins_it():
    pods = ["bert-worker-0", "bert-large-master-0", "bertha-worker-0"]
    samples = pd.DataFrame({"job": "", "namespace": "ml", "pod": pods})
    owners = with_owners(samples, ["ml/pytorchjob/bert", "ml/pytorchjob/bert-large"])["job"]
    assert owners.tolist() == ["ml/pytorchjob/bert", "ml/pytorchjob/bert-large", ""]


@pytest.mark.parametrize(("now", "room", "warnings"), [(110, 8, 0), (200, 6, 1)])
def test_the_gpus_of_pods_that_outlive_their_job_are_not_counted_on(now, room, warnings):
    left = pod("a", 10, None, "Running", owner="Job")
    failed = {"type": "Failed", "status": "True", "lastTransitionTime": timestamp(100)}
    metadata = {"namespace": "ml", "name": "w", "uid": "w", "creationTimestamp": timestamp(5)}
    job = {"metadata": metadata, "spec": {"template": left}, "status": {"conditions": [failed]}}
    objects = {"pods": [left], "jobs": [job], "nodes": [node({"nvidia.com/gpu": "8"}, name="n-0")]}
    cluster = KubernetesSnapshotBuilder(Workloads(SETTINGS, lambda of: objects.get(of.plural, [])), now, 300)
    snapshot = cluster.snapshot()
    assert (cluster.room, snapshot.free_gpus()) == ({"n-0": room}, {"n-0": 6})
    assert snapshot.warnings == ["Job ml/w has ended, but its pods still hold GPUs; delete it."] * warnings
