"""Odd Jobs and pods that the API server accepts. None may keep the others from being seen and started."""

# ruff: noqa: F811

import json
import time
from contextlib import closing

import pytest

from gpuplan.config.settings import Settings
from gpuplan.controller import loop as loop_module
from gpuplan.controller.loop import EventLoop
from gpuplan.integrations.kubernetes import job_specs
from gpuplan.integrations.kubernetes.manager import Kubernetes
from gpuplan.training.champions import Models
from tests.live.kubernetes_rig import JOBS, PODS, cluster, control_plane, pod_spec, until  # noqa: F401


def asking(**limits):
    return {"containers": [{"name": "main", "image": "work", "resources": {"limits": limits}}]}


def endless_quantities(cluster):
    for name, limits in {
        "gpus": {"nvidia.com/gpu": "1e400"},
        "cpus": {"nvidia.com/gpu": 1, "cpu": "1e400"},
    }.items():
        cluster.submit(name, 1, **asking(**limits))
        cluster.call("POST", PODS, {"metadata": {"name": name}, "spec": asking(**limits)})


def huge_counts(cluster):
    # The missing class keeps its pods, once it is released, from flooding the next test.
    cluster.submit("pods", 8, pods=2**31 - 1, priorityClassName="absent")
    cluster.submit("limit", 1, job={"activeDeadlineSeconds": 2**62})
    cluster.submit("work", 1, says={"params_b": 1e300, "tokens": 1e300, "gpu_memory_gb": 1e300, "x": "\0"})


def an_ending_with_no_time(cluster):
    cluster.submit("foreign", 1, job={"managedBy": "example.com/other"})
    conditions = [{"type": kind, "status": "True"} for kind in ("FailureTarget", "Failed")]
    status = {"conditions": conditions, "startTime": cluster.job("foreign")["metadata"]["creationTimestamp"]}
    cluster.call("PATCH", f"{JOBS}/foreign/status", {"status": status})


def a_note_of_too_many_runs(cluster):
    cluster.submit("noted", 1)
    runs = [{"number": 1_000_000, "started": 1, "nodes": {}, "ended": 2}]
    note = json.dumps({"uid": cluster.job("noted")["metadata"]["uid"], "runs": runs})
    cluster.call("PATCH", f"{JOBS}/noted", {"metadata": {"annotations": {"gpuplan/runs": note}}})


def pods_that_take_centuries_to_go(cluster):
    for node in ("n1", "n2", "n3"):
        spec = pod_spec(1, "stubborn", nodeName=node, terminationGracePeriodSeconds=250 * 365 * 86400)
        cluster.call("POST", PODS, {"metadata": {"name": node}, "spec": spec})
        cluster.call("DELETE", f"{PODS}/{node}")


@pytest.fixture
def loop(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(loop_module, "load_models", lambda _: Models())
    with closing(EventLoop(cluster.configure(tmp_path))) as loop:
        yield loop


@pytest.mark.parametrize(
    "add",
    [
        endless_quantities,
        huge_counts,
        an_ending_with_no_time,
        a_note_of_too_many_runs,
        pods_that_take_centuries_to_go,
    ],
)
def test_other_jobs_start_and_are_released(cluster, loop, add):
    add(cluster)
    cluster.submit("plain", 2)
    until(lambda: [loop.tick(), cluster.gpus_of("plain")][1])
    cluster.submit("waiting", 2)
    Kubernetes(loop.settings).release()
    assert not cluster.job("waiting")["spec"]["suspend"]


def test_the_pods_of_a_job_that_cannot_be_read_keep_their_gpus(cluster, tmp_path, monkeypatch):
    cluster.submit("odd", 8, pods=2, queue=None, job={"suspend": False})
    cluster.submit("plain", 8)
    until(lambda: sum(cluster.gpus_of("odd").values()) == 16)
    read = job_specs.described
    monkeypatch.setattr(
        job_specs, "described", lambda job, *rest: rest[9] if "odd" in job.id else read(job, *rest)
    )
    snapshot = Kubernetes(Settings.load(cluster.configure(tmp_path))).observe(time.time())
    assert sorted(snapshot.free_gpus().values()) == [0, 0, 8]
    assert [job.id for job in snapshot.waiting] == ["default/plain"]
    assert any("default/odd cannot be read" in warning for warning in snapshot.warnings)


def test_gpus_that_only_a_jobs_pods_ask_for_are_not_free(cluster, tmp_path):
    path = "/api/v1/namespaces/default/limitranges"
    limits = [{"type": "Container", "default": {"nvidia.com/gpu": "4"}}]
    cluster.call("POST", path, {"metadata": {"name": "gpus"}, "spec": {"limits": limits}})
    try:
        probe = {"metadata": {"name": "probe"}, "spec": asking()}
        until(lambda: "nvidia.com/gpu" in json.dumps(cluster.call("POST", PODS, probe, {"dryRun": "All"})))
        cluster.submit("defaulted", 0, queue=None, job={"suspend": False}, **asking())
        until(lambda: cluster.gpus_of("defaulted"))
    finally:
        cluster.call("DELETE", f"{path}/gpus")
    snapshot = Kubernetes(Settings.load(cluster.configure(tmp_path))).observe(time.time())
    assert sum(snapshot.free_gpus().values()) == 20
