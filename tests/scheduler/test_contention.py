"""Pods that gpuplan does not manage, and services whose replicas cannot all be removed."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from gpuplan.model.snapshot import PendingPod, ServiceState
from gpuplan.model.units import HOUR
from tests.scheduler.builders import NOW, Scene, chat, cluster, scaled, started, stopped

SERVING = {"priority": 20, "preempts_below": 10}


class Contested(Scene):
    """A scene with what only Kubernetes reports."""

    def __init__(self, settings):
        super().__init__(settings)
        self.pending, self.services, self.priorities = [], {}, {}

    def pends(self, gpus, count=1, **more):
        nodes = frozenset(node.name for node in self.settings.cluster_nodes())
        self.pending += [PendingPod(f"bare-{n}", gpus, **{"nodes": nodes} | more) for n in range(count)]
        return self

    def reports(self, yielding=(), **state):
        placed = sum(self.holdings["chat"].values())
        self.services["chat"] = ServiceState(placed, yielding=frozenset(yielding), **state)
        return self

    def terminates(self, job_id):
        self.running = [replace(a, terminating=a.terminating or a.job.id == job_id) for a in self.running]
        return self

    def inputs(self, time=NOW):
        settings, snapshot, forecasts = super().inputs(time)
        known = {"pending": self.pending, "services": self.services, "priorities": self.priorities}
        return settings, replace(snapshot, **known), forecasts


def short_of_gpus(demand=16):
    """The service has one node of three, and wants a second."""
    scene = Contested(cluster(chat(max_gpus=24, swap_cap=24, replica_gpus=4, min_gpus=4), nodes=3))
    return scene.serves("chat", {"node-0": 8}, [demand]).runs("soft", {"node-1": 8}, 50, checkpointable=True)


def test_gpus_that_a_pending_pod_is_about_to_take_are_not_free():
    scene = Contested(cluster(nodes=2)).pends(8, bound_for="node-0").waits("a", 8, 1).waits("b", 8, 1)
    assert list(started(scene.publish()).values()) == [{"node-1": 8}]


def test_in_shadow_a_jobs_own_pending_pods_are_not_in_its_way():
    scene = Contested(cluster()).pends(8, bound_for="node-0", owner="a").waits("a", 8, 1)
    assert started(scene.publish()) == {"a": {"node-0": 8}}


def test_a_service_grows_over_a_pod_that_it_outranks_before_it_stops_a_job():
    scene = short_of_gpus().runs("bare", {"node-2": 8}, 50, managed=False).reports(["bare"], **SERVING)
    decision = scene.publish()
    assert (stopped(decision), scaled(decision)) == ([], {"chat": {"node-0": 8, "node-2": 8}})


@pytest.mark.parametrize(
    ("rival", "state", "gains"),
    [
        ({"gpus": 8}, {}, 0),
        ({"gpus": 4, "count": 3}, {}, 0),
        ({"gpus": 1}, {}, 4),  # It leaves room for one replica of the two.
        ({"gpus": 8, "nodes": frozenset(["node-2"])}, {}, 8),
        ({"gpus": 8}, {"priority": 1, "preempts_below": 1}, 8),
    ],
)
def test_a_job_is_stopped_only_if_the_service_then_gets_a_replica(rival, state, gains):
    scene = short_of_gpus().runs("firm", {"node-2": 8}, 50).pends(**rival).reports(**state)
    scene.priorities = {"firm": 5}
    decision = scene.publish()
    assert stopped(decision) == ["soft"] * bool(gains)
    assert scaled(decision).get("chat", {}).get("node-1", 0) == gains
    assert any("bare-0" in warning for warning in decision.warnings) == (gains < 8)


@pytest.mark.parametrize("decide", [Scene.publish, Scene.decide_in_full])
@pytest.mark.parametrize(("state", "node"), [(SERVING, "node-2"), ({}, "node-1")])
def test_no_job_is_stopped_for_free_gpus_that_an_outranked_pod_is_about_to_take(state, node, decide):
    scene = short_of_gpus().pends(8, bound_for="node-2").reports(**state)
    decision = decide(scene)
    assert stopped(decision) == ["soft"] * (node == "node-1")
    assert scaled(decision) == {"chat": {"node-0": 8, node: 8}}


def test_only_a_job_that_outranks_the_pending_pods_borrows():
    scene = Contested(cluster(chat(max_gpus=16, swap_cap=16), nodes=2)).pends(8)
    scene.serves("chat", {"node-0": 8, "node-1": 8}, [2]).reports()
    scene.waits("plain", 8, 1, waited=5).waits("classed", 8, 1)
    assert not scene.publish().actions
    scene.priorities = {"classed": 10}
    assert list(started(scene.publish())) == ["classed"]


def test_replicas_that_could_preempt_another_job_are_added_once_the_stopped_one_has_gone():
    scene = short_of_gpus().runs("other", {"node-2": 8}, 50, age=0.4, checkpointable=True).reports(**SERVING)
    first = scene.publish()
    assert (stopped(first), scaled(first)) == (["soft"], {})

    waiting = scene.terminates("soft").reports(["soft"], **SERVING).publish(first.state, NOW + 10)
    assert not waiting.actions
    assert {job.id for job in waiting.drawing.plan.jobs} == {"soft", "other"}

    del scene.running[0]
    last = scene.reports(**SERVING).publish(waiting.state, NOW + 20)
    assert (scaled(last), last.state.swaps_spent) == ({"chat": {"node-0": 8, "node-1": 8}}, {"chat": 8})


def test_no_job_is_stopped_for_replicas_that_an_autoscaler_does_not_allow():
    scene = short_of_gpus().runs("firm", {"node-2": 8}, 50).reports(most_gpus=8)
    assert not scene.publish().actions


@pytest.mark.parametrize("decide", [Scene.publish, Scene.decide_in_full])
def test_free_gpus_on_a_node_that_bars_the_replicas_do_not_stand_in_for_a_stop(decide):
    decision = decide(short_of_gpus().reports(barred=frozenset(["node-2"])))
    assert (stopped(decision), scaled(decision)) == (["soft"], {"chat": {"node-0": 8, "node-1": 8}})


@pytest.mark.parametrize("decide", [Scene.publish, Scene.decide_in_full])
@pytest.mark.parametrize(("priority", "age", "starts"), [(10, 1, True), (0, 1, False), (10, 300, False)])
def test_an_overdue_job_preempts_the_pods_that_slipped_into_its_nodes(priority, age, starts, decide):
    scene = Contested(cluster(chat(max_gpus=24, swap_cap=8), nodes=3)).waits("wide", 16, 2, waited=200)
    scene.serves("chat", {"node-1": 8, "node-2": 8}, [2]).priorities = {"wide": priority}
    scene.runs("bare", {"node-0": 8}, 500, age=age, managed=False).reports(["bare"], **SERVING)
    assert ("node-0" in started(decide(scene)).get("wide", ())) == starts


def test_a_paused_service_lends_nothing():
    scene = Contested(cluster(chat(max_gpus=16, swap_cap=16), nodes=2)).waits("a", 8, 1)
    scene.serves("chat", {"node-0": 8, "node-1": 8}, [2])
    assert started(scene.reports().publish())
    assert not scene.reports(may_shrink=False).publish().actions


@pytest.mark.parametrize(
    ("gpus", "job", "left"),
    [(4, {"node-1": 4}, {"node-0": 8, "node-1": 4}), (8, {"node-1": 8}, {"node-0": 4})],
)
def test_a_stateful_set_gives_up_its_highest_ordinals_and_no_more_than_it_must(gpus, job, left):
    service = chat(kind="StatefulSet", replica_gpus=4, min_gpus=4, max_gpus=16, swap_cap=16)
    scene = Contested(cluster(service, nodes=2)).serves("chat", {"node-0": 8, "node-1": 8}, [2])
    decision = scene.reports(replicas=[{"node-0": 4}, {"node-1": 4}] * 2).waits("a", gpus, 1).publish()
    assert (started(decision), scaled(decision)) == ({"a": job}, {"chat": left})


def wide(**changes):
    return chat(kind="LeaderWorkerSet", replica_gpus=16, min_gpus=16, max_gpus=32, swap_cap=32) | changes


def test_a_wide_replica_stops_jobs_only_if_it_gets_all_its_nodes():
    scene = Scene(cluster(wide(), nodes=4)).serves("chat", {"node-0": 8, "node-1": 8}, [32])
    scene.runs("a", {"node-2": 2}, 50, checkpointable=True).runs("firm", {"node-3": 1}, 50)
    assert not scene.publish().actions
    del scene.running[1]
    decision = scene.runs("b", {"node-3": 1}, 50, checkpointable=True).publish()
    assert (sorted(stopped(decision)), sum(scaled(decision)["chat"].values())) == (["a", "b"], 32)


def test_a_replica_wider_than_a_node_needs_its_kind():
    with pytest.raises(ValueError, match="write kind: LeaderWorkerSet"):
        cluster(wide(kind="Deployment"), nodes=4)


def random_scene(seed):
    """Replicas, jobs and bare pods lie anywhere, as a real scheduler may have left them."""
    rng = random.Random(seed)
    kind, pod, pods = rng.choice(
        [("Deployment", 2, 1), ("StatefulSet", 4, 1), ("LeaderWorkerSet", 8, 2), ("LeaderWorkerSet", 4, 3)]
    )
    size, free = pod * pods, Counter({f"node-{n}": 8 for n in range(6)})
    service = chat(
        kind=kind, replica_gpus=size, min_gpus=0, max_gpus=3 * size, swap_cap=rng.randint(1, 3) * size
    )
    scene = Contested(cluster(service | {"warmup_minutes": rng.choice([0, 10])}, nodes=6))

    def take(gpus):
        nodes = [node for node in free if free[node] >= gpus]
        free.subtract(taken := Counter({rng.choice(nodes): gpus} if nodes else {}))
        return taken

    replicas = [sum((take(pod) for _ in range(pods)), Counter()) for _ in range(rng.randint(0, 3))]
    demand = [rng.uniform(0, 3 * size)] * rng.randint(1, 20) + [rng.uniform(0, 3 * size)]
    scene.serves("chat", dict(sum(replicas, Counter())), demand)
    yielding = []
    for number in range(rng.randint(2, 20)):
        if nodes := take(rng.choice([1, 2, 4, 8])):
            sort = rng.choice(["firm", "soft", "soft", "bare", "going"])
            more = {"checkpointable": sort == "soft", "managed": sort in ("firm", "soft")}
            scene.runs(
                name := f"{sort}-{number}", dict(nodes), rng.uniform(1, 30), age=rng.uniform(0, 5), **more
            )
            yielding += [] if more["managed"] else [name]
            scene.terminates(name if sort == "going" else "")
    for number in range(rng.randint(0, 6)):
        deadline = rng.choice([None, NOW + 3 * HOUR])
        scene.waits(
            f"new-{number}", rng.choice([1, 4, 8, 16]), 2, waited=rng.uniform(0, 200), deadline=deadline
        )
    scene.pends(rng.choice([1, 4, 8]), count=rng.randint(0, 2))
    for node in take(4) if seed % 2 else ():
        scene.pending.append(PendingPod("early", 4, frozenset([node]), bound_for=node))
    if seed % 3:
        jobs = (*scene.waiting, *(attempt.job for attempt in scene.running))
        scene.priorities = {job.id: 10 for job in jobs if job.managed}
    ordered = replicas if kind != "Deployment" else ()
    return scene.reports(yielding, pod_gpus=pod, replicas=ordered, **rng.choice([{}, SERVING])), replicas


@pytest.mark.parametrize("decide", [Scene.publish, Scene.decide_in_full])
@pytest.mark.parametrize("seed", range(30))
def test_any_scene_gives_whole_replicas_and_a_plan_that_passes_the_checker(seed, decide):
    scene, replicas = random_scene(seed)
    decision, [service] = decide(scene), scene.settings.services
    holding = Counter((scene.holdings | scaled(decision))["chat"])
    count, rest = divmod(holding.total(), service.replica_gpus)
    assert not rest
    if service.has_ordinals:
        assert sum(replicas[:count], Counter()) <= holding
    staying = [a.nodes for a in scene.running if a.job.managed and a.job.id not in stopped(decision)]
    assert max(sum(map(Counter, [*staying, *started(decision).values()]), holding).values(), default=0) <= 8
    unmanaged = [
        a.nodes for a in scene.running if not a.job.managed and (a.terminating or not scene.priorities)
    ]
    jobs = sum(map(Counter, [*staying, *unmanaged, *started(decision).values()]), Counter())
    assert max(jobs.values(), default=0) <= 8
