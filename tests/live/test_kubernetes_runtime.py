"""The whole runtime on a real control plane. The services' demand is synthetic, in a real Prometheus."""

# ruff: noqa: F811

import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import yaml

from gpuplan.config.settings import Settings
from gpuplan.controller.handover import hand_back
from gpuplan.controller.loop import EventLoop
from gpuplan.installation import open_installation
from gpuplan.model.errors import OutageError
from gpuplan.model.snapshot import StartJob, StopJob
from gpuplan.model.units import DAY, HOUR, MINUTE
from gpuplan.training.learners import read_learners
from gpuplan.training.retraining import retrain_model
from tests.live.kubernetes_rig import DEPLOYMENTS, HPAS, PODS, cluster, control_plane, until  # noqa: F401
from tests.live.prometheus_rig import prometheus, vllm  # noqa: F401

GPUPLAN = Path(sys.executable).with_name("gpuplan")
# The planner's clock runs ahead of the cluster's, from the start of a step.
VALLEY = (time.time() // HOUR + 2) * HOUR
PEAK, SURGE = VALLEY + 6 * HOUR, VALLEY + 20 * MINUTE
TWO_HOURS = {"activeDeadlineSeconds": 7200}


def daily(at):
    """In replicas of four GPUs."""
    return 5.5 if (at - PEAK) % DAY < 8 * HOUR else 1.6


def surging(at):
    return daily(at) * (3 if at >= SURGE else 1)


@pytest.fixture(scope="module")
def metrics(prometheus):
    span = VALLEY - 15 * DAY, PEAK + HOUR
    prometheus.serve(vllm("daily", daily, *span, every=600), vllm("surging", surging, *span, every=600))
    return {"url": prometheus.url, "window_seconds": 1200}


class Planner:
    """The event loop, and the actions that it has applied."""

    def __init__(self, config):
        self.config, self.now, self.actions = config, None, []
        self.loop = EventLoop(config, lambda: self.now or time.time())

    def tick(self):
        if (committed := self.loop.tick()) and committed.mode == "apply":
            self.actions += committed.actions
        return committed

    def run_until(self, condition):
        until(lambda: (self.tick(), condition())[1])

    def starts(self):
        return [(a.job_id.removeprefix("default/"), a.nodes) for a in self.actions if isinstance(a, StartJob)]

    def stops(self):
        return [a.job_id.removeprefix("default/") for a in self.actions if isinstance(a, StopJob)]


@pytest.fixture
def plan(cluster, tmp_path):
    with ExitStack() as loops:

        def planner(**settings):
            made = Planner(cluster.configure(tmp_path, **settings))
            loops.enter_context(closing(made.loop))
            return made

        yield planner


@pytest.fixture
def lend(cluster, plan, metrics):
    """A service that fills the cluster, seen in its valley."""

    def planner(model, apply=True, **settings):
        cluster.deploy("chat", 6, gpus=4)
        band = {"replica_gpus": 4, "min_gpus": 4, "max_gpus": 24, "swap_cap": 24, "warmup_minutes": 10}
        reading = {"model": model, "replica_concurrency": 32}
        chat = {"name": "chat", "deployment": "default/chat", "apply": apply, "metrics": reading, **band}
        made = plan(services=[chat], prometheus=metrics, **settings)
        made.now = VALLEY
        return made

    return planner


def served(cluster):
    return sum(cluster.gpus_of("chat").values())


def test_shadow_mode_decides_and_changes_nothing(cluster, lend):
    planner = lend("daily", apply=False, queues=[{"name": "batch"}])
    cluster.submit("a", 8, job=TWO_HOURS)
    until(lambda: cluster.job("a")["status"])
    until(lambda: cluster.call("GET", f"{DEPLOYMENTS}/chat")["status"].get("availableReplicas") == 6)

    def everything():
        return cluster.job("a"), cluster.call("GET", f"{DEPLOYMENTS}/chat"), cluster.pods("chat")

    before, committed = everything(), planner.tick()
    assert committed.mode == "shadow"
    assert {type(action).__name__ for action in committed.actions} == {"ScaleService", "StartJob"}
    with open_installation(planner.loop.settings) as installation:
        assert not installation.cluster.release().done
    assert everything() == before


def test_jobs_start_in_the_planned_order_on_the_planned_nodes_and_are_learned_from(cluster, plan):
    planner = plan(teams=[{"name": "lab", "namespaces": ["default"], "max_priority": 100}])
    cluster.submit("last", 8, pods=3, job=TWO_HOURS)
    cluster.submit("gang", 8, pods=2, says={"priority": 100}, job=TWO_HOURS)
    cluster.submit(
        "picky", 8, says={"priority": 50}, job=TWO_HOURS, nodeSelector={"kubernetes.io/hostname": "host-n3"}
    )
    cluster.submit("nowhere", 1, says="{broken", nodeSelector={"disk": "tape"})
    warnings = " ".join(planner.tick().warnings)
    assert "default/nowhere: its description is ignored" in warnings
    assert "default/nowhere cannot start: no node matches" in warnings
    assert dict(planner.starts()) == {"gang": {"n1": 8, "n2": 8}, "picky": {"n3": 8}}
    for name in ("gang", "picky", "last"):
        planner.run_until(lambda name=name: cluster.gpus_of(name) == dict(planner.starts()).get(name))
        assert name == "last" or cluster.job("last")["spec"]["suspend"]
        cluster.finish(name)
    planner.tick()
    assert len(planner.starts()) == 3

    with open_installation(planner.loop.settings) as installation:
        jobs, learner = installation.history.jobs(), read_learners(installation)[0]
    learned = learner.table.query("outcome == 'completed'")
    assert dict(zip(jobs["id"], jobs["gpus"], strict=True)) == {
        "default/gang": 16,
        "default/picky": 8,
        "default/last": 24,
    }
    assert (set(jobs["outcome"]), set(jobs["team"])) == ({"completed"}, {"lab"})
    assert (learner.origin, sorted(learned["id"])) == ("real", sorted(jobs["id"]))
    assert retrain_model(planner.loop.settings, learner).version == "1"


def test_an_hpa_gets_only_a_floor(cluster, lend):
    planner = lend("daily")
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "chat"}
    spec = {"scaleTargetRef": target, "minReplicas": 6, "maxReplicas": 8}
    cluster.call("POST", HPAS, {"metadata": {"name": "chat"}, "spec": spec})
    cluster.submit("a", 8, job=TWO_HOURS)
    planner.tick()
    assert cluster.call("GET", f"{HPAS}/chat")["spec"]["minReplicas"] == 4
    assert (cluster.replicas("chat"), cluster.job("a")["spec"]["suspend"]) == (6, True)

    # With no metrics server here, the test scales down in the HPA's stead.
    cluster.call("PATCH", f"{DEPLOYMENTS}/chat/scale", {"spec": {"replicas": 4}})
    until(lambda: len(cluster.call("GET", PODS)["items"]) == 4)
    planner.now += 2 * MINUTE
    planner.run_until(lambda: cluster.gpus_of("a"))


def test_jobs_borrow_in_the_valley_and_the_replicas_are_ready_before_the_peak_despite_an_overrun(
    cluster, lend
):
    planner = lend("daily")
    cluster.submit("punctual", 4, job=TWO_HOURS)
    cluster.submit("overrunning", 8, says={"checkpointable": True}, job=TWO_HOURS)
    planner.run_until(lambda: cluster.gpus_of("punctual") and cluster.gpus_of("overrunning"))
    assert 8 <= served(cluster) <= 12
    cluster.finish("punctual")

    for planner.now in (VALLEY + HOUR, VALLEY + 3 * HOUR):
        planner.tick()
    assert cluster.gpus_of("overrunning")
    for planner.now in (PEAK - HOUR, PEAK - 30 * MINUTE, PEAK - 10 * MINUTE):
        planner.tick()
    until(lambda: served(cluster) == 24)
    assert planner.stops() == ["overrunning"]


def test_a_threefold_surge_stops_lending_and_only_the_checkpointable_job(cluster, lend):
    planner = lend("surging")
    cluster.submit("firm", 4, job=TWO_HOURS)
    cluster.submit("soft", 8, says={"checkpointable": True}, job=TWO_HOURS)
    planner.run_until(lambda: cluster.gpus_of("firm") and cluster.gpus_of("soft"))
    planner.tick()
    cluster.submit("late", 4, job=TWO_HOURS)
    planner.now = SURGE + MINUTE
    planner.run_until(lambda: served(cluster) == 20)
    assert planner.stops() == ["soft"]
    assert cluster.gpus_of("firm")
    assert cluster.job("soft")["spec"]["suspend"] and cluster.job("late")["spec"]["suspend"]


def test_the_watchdog_restores_the_service_once_the_planner_is_dead(cluster, lend):
    planner = lend("daily", schedule={"watchdog_minutes": 0.05})
    cluster.submit("borrower", 8, job=TWO_HOURS)
    planner.run_until(lambda: cluster.gpus_of("borrower"))
    planner.loop.close()
    cluster.finish("borrower")
    cluster.submit("orphan", 4)
    assert served(cluster) == 16
    with subprocess.Popen([GPUPLAN, "watchdog", "--config", planner.config]) as watchdog:
        try:
            until(lambda: served(cluster) == 24 and not cluster.job("orphan")["spec"]["suspend"], 60)
        finally:
            watchdog.kill()


def test_release_frees_every_held_job_and_the_planner_then_stays_out(cluster, plan):
    planner = plan()
    for name in "ab":
        cluster.submit(name, 8, pods=2)
    planner.tick()
    subprocess.run([GPUPLAN, "release", "--config", planner.config], check=True, timeout=60)
    assert not any(cluster.job(name)["spec"]["suspend"] for name in "ab")
    until(lambda: sum(sum(cluster.gpus_of(name).values()) for name in "ab") == 24)
    assert planner.tick().mode == "shadow"


def test_an_outage_of_the_api_server_loses_nothing(cluster, plan):
    planner = plan()
    cluster.submit("first", 8, pods=3)
    planner.run_until(lambda: len(cluster.gpus_of("first")) == 3)
    cluster.submit("second", 8)
    cluster.stop_api_server()
    try:
        with pytest.raises(OutageError, match="Kubernetes does not answer"):
            planner.tick()
    finally:
        cluster.start_api_server()
    planner.tick()
    cluster.finish("first")
    planner.run_until(lambda: cluster.gpus_of("second"))
    assert [name for name, _ in planner.starts()] == ["first", "second"]
    with open_installation(Settings.load(planner.config)) as installation:
        assert installation.history.jobs()[["id", "outcome"]].values.tolist() == [
            ["default/first", "completed"]
        ]


def test_release_also_frees_a_queue_that_has_been_switched_off_since(cluster, plan):
    planner = plan()
    planner.tick()
    cluster.submit("stranded", 8)
    switched_off = cluster.configure(planner.config.parent, queues=[{"name": "batch"}])
    cluster.grant(yaml.safe_load(switched_off.read_text()), rbac={"keepApplyFor": ["batch"]})
    until(lambda: hand_back(Settings.load(switched_off), "operator").done)
    until(lambda: cluster.gpus_of("stranded"))


def test_nothing_is_lent_while_prometheus_is_down_and_lending_then_resumes(cluster, lend, prometheus):
    planner = lend("daily")
    cluster.submit("borrower", 8, job=TWO_HOURS)
    prometheus.stop()
    try:
        assert not planner.tick().actions
    finally:
        prometheus.start()
    planner.now += 30 * MINUTE
    planner.run_until(lambda: cluster.gpus_of("borrower"))
