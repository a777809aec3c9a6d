"""What the owners of work see on Kubernetes, and what gpuplan sees of work that it does not queue."""

# ruff: noqa: F811

import time

import pytest

from gpuplan.controller.status.overview import LiveJobs
from gpuplan.installation import open_installation
from gpuplan.integrations.kubernetes.api import KubernetesApi
from gpuplan.integrations.kubernetes.objects import GATE, is_gated, timestamp
from gpuplan.integrations.kubernetes.resources import JOBS, PODS
from tests.live import kinds, operators
from tests.live.kinds import events_of, gpus_of, operate, plan, refused  # noqa: F401
from tests.live.kubernetes_rig import control_plane, pod_spec, until  # noqa: F401


@pytest.fixture
def cluster(control_plane, operate):
    return control_plane


def views(planner):
    with open_installation(planner.loop.settings, read_only=True) as installation:
        jobs = LiveJobs(installation.journal.last_cycle("apply"), "apply", installation.settings).all()
    return {job.id: job for job in jobs}


def test_kubectl_describe_says_why_a_job_waits(cluster, plan):
    planner = plan("Job", teams=[{"name": "lab", "namespaces": ["default"], "max_priority": 2}])
    cluster.submit("first", 8, pods=3, says={"priority": 9})
    planner.run_until(lambda: cluster.gpus_of("first"))
    assert set(events_of(cluster, "first")) == {"Started", "PriorityCapped"}
    cluster.submit("eager", 8, says={"priority": 50})
    cluster.submit("huge", 8, pods=4)
    cluster.submit("misspelt", 8, queue="btach")
    cluster.submit("parked", 8, queue=None)
    planner.run_until(lambda: all(events_of(cluster, name) for name in ("eager", "huge", "misspelt")))
    planner.run_for(0.5)

    eager, huge, misspelt = (events_of(cluster, name) for name in ("eager", "huge", "misspelt"))
    assert eager["Waiting"].startswith("Expected to start from ") and "default/first" in eager["Waiting"]
    assert eager["PriorityCapped"] == "It asked for priority 50, and team lab may have at most 2."
    assert list(huge) == ["CannotFit"] and huge["CannotFit"].startswith("It can never fit")
    assert misspelt == {"NotPlanned": "Job default/misspelt names the queue 'btach', which is not in queues."}
    assert events_of(cluster, "parked") == {}
    assert eager["Waiting"] in cluster.kubectl("describe", "job", "eager").stdout

    view = views(planner)["default/misspelt"]
    assert (view.start, view.end, view.reason) == (None, None, misspelt["NotPlanned"])


def test_a_pod_group_waits_for_all_its_pods(cluster, plan):
    planner = plan("Pod")
    kinds.gated_pod(cluster, "a-0", group="a")
    planner.run_until(lambda: events_of(cluster, "a"))
    assert "has 1 of 2 pods" in events_of(cluster, "a")["NotPlanned"] and not planner.actions
    kinds.gated_pod(cluster, "a-1", gpus=2, group="a")
    planner.run_until(lambda: sum(gpus_of(cluster, "a").values()) == 10)


def test_a_pod_group_with_too_many_pods_is_told_so(cluster, plan):
    for number in range(3):
        kinds.gated_pod(cluster, f"a-{number}", group="a")
    planner = plan("Pod")
    planner.run_until(lambda: events_of(cluster, "a"))
    assert "has 3 pods in its group" in events_of(cluster, "a")["NotPlanned"] and not planner.actions


def test_a_gated_pod_waits_for_its_turn_though_a_job_has_made_it(cluster, plan):
    planner, spec = plan("Job", "Pod"), kinds.job_template("a", 8)["spec"]
    cluster.submit("first", 8, pods=3)
    planner.run_until(lambda: cluster.gpus_of("first"))
    spec["template"]["metadata"]["labels"] |= kinds.QUEUED["labels"]
    spec["template"]["spec"]["schedulingGates"] = [{"name": GATE}]
    kinds.create(cluster, JOBS, "a", spec, {})
    until(lambda: cluster.pods("a"))
    planner.run_for(1)
    [pod] = cluster.pods("a")
    assert is_gated(pod["spec"])

    cluster.finish("first")
    planner.run_until(lambda: cluster.gpus_of("a"))
    planner.run_for(0.5)
    cluster.finish("a")
    planner.run_for(1)
    assert sorted(planner.history()) == [
        ["default/first", 24, "completed"],
        [f"default/pod/{pod['metadata']['name']}", 8, "completed"],
    ]


def test_a_launcher_that_does_not_start_returns_its_job_to_the_queue(cluster, operate, plan):
    operate(operators.RayOperator)
    head = {"template": kinds.template("a", 0, nodeSelector={"disk": "tape"})}
    workers = [{"groupName": "all", "replicas": 1, "template": kinds.template("a", 8)}]
    kinds.ray_job(cluster, "a", rayClusterSpec={"headGroupSpec": head, "workerGroupSpecs": workers})
    planner = plan(kubernetes={"kinds": ["RayJob"], "start_grace_seconds": 2})
    planner.run_until(lambda: "Withdrawn" in events_of(cluster, "a") and not cluster.pods("a"))
    assert planner.history() == []


def test_pods_of_a_kind_that_is_switched_off_are_one_job_with_its_real_outcome(cluster, operate, plan):
    operate(operators.PyTorchOperator)
    cluster.reset(names := [f"n{number}" for number in range(6)])
    planner = plan("Job", nodes=[{"name": "gpu", "names": names, "gpus": 8}])
    for name in ("good", "bad"):
        kinds.pytorch_job(cluster, name, suspend=False, metadata={})
    cluster.call(
        "POST",
        PODS.path("default"),
        {"metadata": {"name": "bare", "labels": {"app": "bare"}}, "spec": pod_spec(1)},
    )
    planner.run_until(
        lambda: [sum(cluster.gpus_of(name).values()) for name in ("good", "bad", "bare")] == [10, 10, 1]
    )
    planner.run_until(lambda: sum(view.gpus for view in views(planner).values() if view.nodes) == 21)
    assert set(views(planner)) == {"default/pytorchjob/good", "default/pytorchjob/bad", "default/pod/bare"}

    # Times are whole seconds, and a pod made in the second that another ends passes for its replacement.
    time.sleep(1)
    ended = {
        "containerStatuses": [
            {"name": "main", "state": {"terminated": {"exitCode": 0, "finishedAt": timestamp(time.time())}}}
        ]
    }
    for name, phase in (("good", "Succeeded"), ("bad", "Failed"), ("bare", "Succeeded")):
        for pod in cluster.pods(name):
            cluster.set_status(pod, phase=phase, **ended)
    cluster.call("DELETE", PODS.path("default", "bare"))  # It is gone before the planner looks.
    planner.run_for(1)
    assert sorted(planner.history()) == [
        ["default/pod/bare", 1, "completed"],
        ["default/pytorchjob/bad", 10, "failed"],
        ["default/pytorchjob/good", 10, "completed"],
    ]


def test_the_event_loop_lists_nothing_once_it_watches_and_lists_again_after_an_outage(
    cluster, plan, monkeypatch
):
    planner, listed, real = plan("Job", "JobSet"), [], KubernetesApi._list
    planner.run_for(0.5)
    monkeypatch.setattr(
        KubernetesApi, "_list", lambda api, resource: listed.append(resource) or real(api, resource)
    )
    cluster.submit("a", 8)
    planner.run_until(lambda: cluster.gpus_of("a"))
    cluster.finish("a")
    planner.run_until(planner.history)
    assert listed == []

    cluster.stop_api_server()
    cluster.start_api_server()
    cluster.submit("b", 8)
    planner.run_until(lambda: cluster.gpus_of("b"))
    assert PODS in listed


def test_observed_work_that_spreads_to_a_second_pool_has_not_ended(cluster, plan):
    nodes = [{"name": name, "names": [name], "gpus": 8, "pool": name} for name in ("n1", "n2")]
    planner = plan("Job", nodes=nodes)
    owner = {"apiVersion": "example.org/v1", "kind": "Flow", "name": "w", "uid": "w", "controller": True}
    for node, expected in (("n1", ["default/flow/w"]), ("n2", ["default/flow/w@n1", "default/flow/w@n2"])):
        metadata = {"name": node, "ownerReferences": [owner], "labels": {"app": node}}
        cluster.call("POST", PODS.path("default"), {"metadata": metadata, "spec": pod_spec(8, nodeName=node)})
        until(lambda node=node: cluster.pods(node)[0]["status"]["phase"] == "Running")
        planner.run_for(0.5)
        assert sorted(views(planner)) == expected
    assert not planner.history()
