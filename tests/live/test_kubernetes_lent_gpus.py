"""Lent GPUs come back, though pods that bypass the queue wait for them. The demand is synthetic."""

# ruff: noqa: F811

import time

import pytest
import yaml

from gpuplan.controller.handover import hand_back
from gpuplan.controller.status.overview import read_status
from gpuplan.model.snapshot import ScaleService, StartJob, WithdrawJob
from gpuplan.model.units import DAY, HOUR, MINUTE, iso
from tests.live.kubernetes_rig import DEPLOY, PODS, cluster, control_plane, pod_spec, until  # noqa: F401
from tests.live.prometheus_rig import prometheus, vllm  # noqa: F401
from tests.live.test_kubernetes import CHAT, look, manage, running  # noqa: F401
from tests.live.test_kubernetes_runtime import TWO_HOURS, VALLEY, plan, served  # noqa: F401

SERVING, JOB = {"priorityClassName": "gpuplan-serving"}, {"priorityClassName": "gpuplan-job"}
SOFT = {"checkpointable": True}
# The planner's clock is hours ahead, and a pod's grace period must not be over by that clock.
STUBBORN = {"image": "stubborn", "terminationGracePeriodSeconds": 86400}


@pytest.fixture(scope="module")
def metrics(prometheus, control_plane):
    control_plane.kubectl("apply", "-f", DEPLOY / "priority-classes.yaml")
    prometheus.serve(vllm("chat", lambda at: 1.5, VALLEY - 15 * DAY, VALLEY + HOUR, every=600))
    return {"url": prometheus.url, "window_seconds": 1200}


@pytest.fixture
def lend(cluster, plan, metrics):
    """Twelve replicas of two GPUs fill the cluster, and two would do."""

    def planner(swap_cap=48, **pod):
        cluster.deploy("chat", 12, **pod)
        chat = {"name": "chat", "deployment": "default/chat", "apply": True}
        chat |= {"replica_gpus": 2, "min_gpus": 4, "max_gpus": 24, "swap_cap": swap_cap}
        made = plan(services=[chat | {"metrics": {"replica_concurrency": 32}}], prometheus=metrics)
        made.now = VALLEY
        return made

    return planner


def announce_launch(planner, gpus):
    """Demand rises from 3 GPUs by that many."""
    document = yaml.safe_load(planner.config.read_text())
    document["services"][0]["events"] = [{"start": iso(VALLEY), "end": iso(VALLEY + DAY), "gpus": gpus}]
    planner.config.write_text(yaml.safe_dump(document))
    planner.now += MINUTE


def leave_pending(cluster, count, gpus):
    for number in range(count):
        metadata = {"name": f"bare-{number}", "labels": {"app": "bare"}}
        cluster.call("POST", PODS, {"metadata": metadata, "spec": pod_spec(gpus)})
    until(lambda: all(pod["status"].get("conditions") for pod in cluster.pods("bare")))
    assert not cluster.gpus_of("bare")


def borrow(cluster, planner, *names):
    planner.run_until(lambda: all(map(cluster.gpus_of, names)))
    planner.tick()


def preempted(cluster):
    """The pods that the real scheduler has preempted since the nodes were made."""
    since = cluster.call("GET", "/api/v1/nodes/n1")["metadata"]["resourceVersion"]
    events = cluster.call("GET", "/api/v1/events", query={"fieldSelector": "reason=Preempted"})["items"]
    return {e["involvedObject"]["name"] for e in events if int(e["metadata"]["resourceVersion"]) > int(since)}


def begin_in_order(cluster, *owners):
    """Of like nodes, the scheduler preempts on the one whose victim began last. It breaks a tie by chance."""
    for hours_ago, owner in enumerate(reversed(owners)):
        [pod] = cluster.pods(owner)
        cluster.set_status(pod, startTime=iso(round(time.time() - hours_ago * HOUR)))


def status(planner):
    planner.now += 2 * MINUTE
    planner.tick()
    return read_status(planner.loop.settings, planner.now)


def test_a_launch_gets_its_gpus_back_from_jobs_and_from_the_bare_pods_that_slip_in(cluster, lend):
    planner = lend(**SERVING)
    for name in "abc":
        cluster.submit(name, 4, says=SOFT, job=TWO_HOURS, **JOB)
    cluster.submit("firm", 2, job=TWO_HOURS, **JOB)
    borrow(cluster, planner, "a", "b", "c", "firm")
    leave_pending(cluster, 3, gpus=4)
    announce_launch(planner, 18)
    planner.tick()
    until(lambda: sum(cluster.gpus_of("bare").values()) == 12)
    planner.run_until(lambda: served(cluster) == 22)

    assert sorted(planner.stops()) == ["a", "b", "c"]
    assert until(lambda: len(preempted(cluster)) == 3) and all("bare" in pod for pod in preempted(cluster))
    assert cluster.gpus_of("firm")
    planner.tick()  # The replicas' landing is news, so the warning does not linger until the clock's cycle.
    assert read_status(planner.loop.settings, planner.now).services[0].placed_gpus == 22
    [chat] = (seen := status(planner)).services
    assert (chat.placed_gpus, chat.now.floor) == (22, 22)
    assert not any("floor" in warning for warning in seen.warnings)
    planner.now += 2 * MINUTE
    assert planner.tick().state.swaps_spent == {"chat": 14 + 12}


def test_a_wide_job_gets_the_nodes_that_the_service_gave_up_and_gives_them_back(cluster, lend):
    planner = lend(**SERVING)
    cluster.submit("firm", 2, job=TWO_HOURS, **JOB)
    borrow(cluster, planner, "firm")
    leave_pending(cluster, 3, gpus=8)
    cluster.submit("wide", 8, pods=2, says=SOFT, job=TWO_HOURS, **JOB)
    planner.run_until(lambda: len(cluster.gpus_of("wide")) == 2)
    assert (len(planner.starts()), served(cluster)) == (2, 6)
    assert not cluster.gpus_of("bare")

    announce_launch(planner, 18)
    planner.tick()
    until(lambda: cluster.gpus_of("bare"))
    planner.run_until(lambda: served(cluster) == 22)
    assert planner.stops() == ["wide"] and cluster.gpus_of("firm")
    assert all("bare" in pod for pod in until(lambda: preempted(cluster)))
    assert status(planner).services[0].now.floor == 22


def test_a_wide_job_gets_the_nodes_that_a_service_gives_up_one_at_a_time(cluster, lend):
    planner = lend(swap_cap=8, **SERVING)
    due = {"deadline": iso(VALLEY + 2 * HOUR + 20 * MINUTE)}
    cluster.submit("wide", 8, pods=2, says=SOFT | due, job=TWO_HOURS, **JOB)
    leave_pending(cluster, 3, gpus=8)
    planner.tick()
    until(lambda: cluster.gpus_of("bare"))
    planner.now += planner.loop.settings.step_seconds
    planner.run_until(lambda: len(cluster.gpus_of("wide")) == 2)
    assert served(cluster) == 8 and not cluster.gpus_of("bare")


def test_without_the_classes_no_job_is_stopped_for_gpus_that_bare_pods_would_take(cluster, lend):
    planner = lend()
    for name in "abc":
        cluster.submit(name, 4, says=SOFT, job=TWO_HOURS)
    borrow(cluster, planner, *"abc")
    leave_pending(cluster, 3, gpus=4)
    announce_launch(planner, 18)
    warnings = " ".join(status(planner).warnings)
    assert (planner.stops(), served(cluster)) == ([], 12)
    assert "chat is below its floor: its replicas have 12 of 22 GPUs" in warnings
    assert "default/bare-0" in warnings and "gpuplan-serving" in warnings

    cluster.call("DELETE", PODS, query={"labelSelector": "app=bare"})
    planner.run_until(lambda: served(cluster) >= 22)


def test_without_the_classes_no_service_is_shrunk_for_a_job_whose_nodes_bare_pods_would_take(cluster, lend):
    planner = lend()
    leave_pending(cluster, 3, gpus=8)
    cluster.submit("wide", 8, pods=2, job=TWO_HOURS)
    warnings = " ".join(status(planner).warnings)
    assert (planner.actions, cluster.replicas("chat")) == ([], 12)
    assert "default/bare-0" in warnings and "default/wide" in warnings and "gpuplan-job" in warnings


def test_replicas_wait_for_a_stopped_jobs_pods_and_so_spare_a_job_that_cannot_be_stopped(cluster, lend):
    planner = lend(**SERVING)
    cluster.submit("soft", 8, says=SOFT, job=TWO_HOURS, **JOB, **STUBBORN)
    borrow(cluster, planner, "soft")
    cluster.submit("firm", 8, job=TWO_HOURS, **JOB)
    borrow(cluster, planner, "firm")
    [leaving] = cluster.pods("soft")
    begin_in_order(cluster, "soft", "firm")
    before = len(planner.actions)

    announce_launch(planner, 12)
    for _ in range(3):
        assert status(planner).services[0].placed_gpus == 8
    assert (len(planner.actions) - before, planner.stops(), cluster.replicas("chat")) == (1, ["soft"], 4)

    cluster.end_pod(leaving["metadata"]["name"])
    planner.run_until(lambda: served(cluster) == 16)
    assert cluster.gpus_of("firm") and not preempted(cluster)
    assert [type(action) for action in planner.actions[before + 1 :]] == [ScaleService]


def test_a_job_is_stopped_though_gpus_are_free_on_a_node_that_the_replicas_may_not_use(cluster, lend):
    planner = lend(**SERVING)
    cluster.submit("soft", 8, says=SOFT, job=TWO_HOURS, **JOB)
    cluster.submit("brief", 8, job=TWO_HOURS, **JOB)
    borrow(cluster, planner, "soft", "brief")
    cluster.kubectl("taint", "node", *cluster.gpus_of("brief"), "faulty=gpu:NoSchedule")
    cluster.finish("brief")
    [leaving] = cluster.pods("soft")
    announce_launch(planner, 12)
    planner.run_until(lambda: served(cluster) == 16)
    assert planner.stops() == ["soft"] and cluster.job("soft")["spec"]["suspend"]
    # The scheduler also reports a pod as preempted that it finds already terminating.
    assert preempted(cluster) <= {leaving["metadata"]["name"]}


def start_and_grow_over_bare_pods(cluster, manager, oldest_first):
    """A job is started on n1, and a service is grown onto n2. Each is filled by a bare pod of that name."""
    for node in oldest_first:
        spec = pod_spec(8, nodeSelector={"kubernetes.io/hostname": f"host-{node}"}, **STUBBORN)
        cluster.call("POST", PODS, {"metadata": {"name": node, "labels": {"app": node}}, "spec": spec})
    until(lambda: all(map(cluster.gpus_of, oldest_first)))
    begin_in_order(cluster, *oldest_first)
    cluster.deploy("chat", 4, **SERVING)
    cluster.submit("a", 8, job=TWO_HOURS, **JOB)
    assert manager.apply([StartJob("default/a", {"n1": 8}), ScaleService("chat", {"n2": 4, "n3": 8})]) == []


def test_gpus_are_their_next_owners_for_as_long_as_a_preempted_pod_takes_to_go(cluster, manage, metrics):
    manager = manage(services=[CHAT | {"apply": True}])
    start_and_grow_over_bare_pods(cluster, manager, oldest_first=("n1", "n2"))

    def is_steady():
        snapshot = look(manager)
        assert (running(snapshot)["default/a"], snapshot.stuck) == ({"n1": 8}, {})
        assert sum(snapshot.holdings["chat"].values()) == 12 and not snapshot.waiting
        return snapshot

    until(lambda: is_steady() and {"n1", "n2"} <= preempted(cluster))
    assert is_steady().services["chat"].placed_gpus == 8
    # The replicas outrank the job, so they would take its node if that were free before theirs.
    cluster.end_pod("n2")
    until(lambda: is_steady() and served(cluster) == 12)
    cluster.end_pod("n1")
    until(lambda: is_steady() and cluster.gpus_of("a"))


def test_a_job_whose_node_the_scheduler_gives_to_replicas_is_withdrawn_and_starts_elsewhere(
    cluster, manage, plan, metrics
):
    services = [CHAT | {"apply": True}]
    start_and_grow_over_bare_pods(cluster, manage(services=services), oldest_first=("n2", "n1"))
    until(lambda: [pod["status"].get("nominatedNodeName") for pod in cluster.pods("chat")].count("n1") == 2)
    cluster.end_pod("n1")
    until(lambda: cluster.gpus_of("chat") == {"n1": 4, "n3": 8})

    planner = plan(services=services)
    planner.run_until(lambda: not cluster.pods("a"))
    assert [type(action) for action in planner.actions] == [WithdrawJob]
    cluster.end_pod("n2")
    planner.now = time.time() + 2 * MINUTE
    planner.run_until(lambda: cluster.gpus_of("a") == {"n2": 8})
    assert served(cluster) == 12


def test_a_release_lets_the_scheduler_preempt_any_job_that_holds_the_services_gpus(cluster, lend):
    planner = lend(**SERVING)
    cluster.submit("firm", 8, job=TWO_HOURS, **JOB)
    borrow(cluster, planner, "firm")
    hand_back(planner.loop.settings, "operator")
    until(lambda: served(cluster) == 24)
    assert not cluster.gpus_of("firm")
