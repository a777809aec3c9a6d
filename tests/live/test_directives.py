"""Each operator's command on real Slurm and real Kubernetes. A dry run must agree with what then happens."""

# ruff: noqa: F811

import json
import re
import time
from contextlib import closing
from datetime import UTC, datetime

import pytest

from gpuplan.controller import loop as loop_module
from gpuplan.controller.loop import EventLoop
from gpuplan.integrations.slurm import holds
from gpuplan.model.snapshot import StartJob
from gpuplan.model.units import DAY, HOUR
from gpuplan.training import champions
from tests.compatibility.probes import output, run
from tests.live.kubernetes_rig import PODS, cluster, control_plane, pod_spec  # noqa: F401
from tests.live.prometheus_rig import prometheus, vllm  # noqa: F401
from tests.live.slurm_rig import slurm, slurm_rig, ticks_until, until  # noqa: F401

SLURM_NODES = {"name": "gpu", "names": ["n1", "n2", "n3", "n4"], "gpus": 8}
CAN_PATCH = "auth", "can-i", "patch", "nodes", "--as=system:serviceaccount:gpuplan:gpuplan"


@pytest.fixture(autouse=True)
def _plain(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    for module in (loop_module, champions):
        monkeypatch.setattr(module, "load_models", lambda _: champions.Models())


class Site:
    """A real cluster with its event loop. Each job takes one whole node, or them all."""

    def open(self, config):
        self.config, self.loop, self.started = config, EventLoop(config), {}

    def command(self, *words):
        return output(*words, "--config", self.config)

    def status(self):
        return json.loads(self.command("status", "--json"))

    def tick(self):
        actions = committed.actions if (committed := self.loop.tick()) else ()
        self.started |= {each.job_id: set(each.nodes) for each in actions if isinstance(each, StartJob)}

    def run_until(self, condition):
        until(lambda: (self.tick(), condition())[1])

    def previewed(self, *words):
        """Try a command out, and then give it. Returns `{job: (without it, with it)}` from the dry run."""
        before = self.status()["directives"]
        self.said = self.command(*words, "--dry-run")
        assert self.status()["directives"] == before
        self.command(*words)
        rows = (re.split(r"\s{2,}", line.strip()) for line in self.said.splitlines())
        return {row[0]: (row[2], row[3]) for row in rows if len(row) == 5 and row[1].isdecimal()}

    def agrees(self, moves):
        """The next cycle starts the jobs that were to start now, and no other that was named."""
        self.tick()
        starts = {job for job, (_, start) in moves.items() if start == "now"}
        assert self.started.keys() & moves.keys() == starts
        self.run_until(lambda: all(map(self.runs, starts)))
        assert not any(map(self.runs, moves.keys() - starts))
        return starts


class SlurmSite(Site):
    nodes = ("n1", "n2", "n3", "n4")

    def __init__(self, rig, folder):
        self.rig, self.folder = rig, folder

    def configure(self, **more):
        self.open(self.rig.config(self.folder, nodes=[SLURM_NODES], pools=[], **more))

    def submit(self, everything=False, hours=1):
        return self.rig.submit(f"--nodes={4 if everything else 1}", f"--time={hours * 60}", gpus=8)

    def runs(self, job):
        return self.rig.states()[job] == "RUNNING"

    def reopen(self, node):
        self.rig.run("scontrol", "delete", "ReservationName=gpuplan-drain-1")

    def bypass(self, node):
        """Ask for a node without going through gpuplan. Returns a function that says whether it was given."""
        job = self.rig.submit(f"--nodelist={node}", partition="gpu", user="bob")
        until(lambda: self.rig.field("%r")[job] != "None" or self.runs(job))
        return lambda: self.runs(job)


class KubernetesSite(Site):
    nodes = ("n1", "n2", "n3")

    def __init__(self, rig, folder):
        self.rig, self.folder, self.count = rig, folder, 0

    def configure(self, may_close=True, **more):
        config = self.rig.configure(self.folder, **more)
        self.rig.grant({"queues": [{"name": "batch", "apply": True}], **more}, closeNodes=may_close)
        self.open(config)

    def submit(self, everything=False, hours=1):
        self.count += 1
        limit = {"activeDeadlineSeconds": hours * 3600}
        self.rig.submit(f"job-{self.count}", 8, pods=3 if everything else 1, job=limit)
        return f"default/job-{self.count}"

    def runs(self, job):
        return bool(self.rig.gpus_of(job.removeprefix("default/")))

    def node(self, name):
        return self.rig.call("GET", f"/api/v1/nodes/{name}")

    def reopen(self, node):
        self.rig.kubectl("uncordon", node)

    def bypass(self, node):
        spec = pod_spec(1, nodeSelector={"kubernetes.io/hostname": f"host-{node}"})
        self.rig.call("POST", PODS, {"metadata": {"name": "bypasser"}, "spec": spec})

        def pod():
            return self.rig.call("GET", f"{PODS}/bypasser")

        until(lambda: pod()["status"].get("conditions"))
        return lambda: "nodeName" in pod()["spec"]


@pytest.fixture
def on_slurm(slurm, tmp_path):
    yield (site := SlurmSite(slurm, tmp_path))
    site.loop.close()


@pytest.fixture
def on_kubernetes(cluster, tmp_path):
    yield (site := KubernetesSite(cluster, tmp_path))
    site.loop.close()


@pytest.fixture(params=["slurm", "kubernetes"])
def site(request):
    return request.getfixturevalue(f"on_{request.param}")


def test_a_priority_lets_a_longer_job_go_first(site):
    site.configure()
    short, long = site.submit(everything=True), site.submit(everything=True, hours=4)
    moves = site.previewed("priority", long, 100)
    assert (moves[short][0], site.agrees(moves)) == ("now", {long})


def test_a_held_job_is_passed_and_starts_when_it_is_let_go(site):
    site.configure()
    held = site.submit()
    moves = site.previewed("hold", held, "--note", "Its data is not ready.")
    assert (moves, site.agrees(moves)) == ({held: ("now", "not planned")}, set())
    other = site.submit()
    site.run_until(lambda: site.runs(other))
    shown = json.loads(site.command("explain", held, "--json"))
    assert "holds it. Its data is not ready." in shown["job"]["reason"] and not site.runs(held)
    assert site.agrees(site.previewed("unhold", held)) == {held}


def test_a_costly_job_starts_only_once_it_is_approved(site):
    site.configure(approval={"above_gpu_hours": 20})
    costly, cheap = site.submit(hours=3), site.submit(hours=2)
    site.run_until(lambda: site.runs(cheap))
    assert "may take 24 GPU-hours, which is over 20" in site.command("explain", costly)
    assert site.agrees(site.previewed("approve", costly)) == {costly}


@pytest.mark.parametrize("close", [False, True])
def test_a_drain_keeps_jobs_off_its_nodes_until_it_is_undone(site, close):
    site.configure()
    jobs = [site.submit() for _ in site.nodes]
    moves = site.previewed("drain", "n1", "--hours", 3, *["--close"] * close)
    [late] = moves
    assert (moves[late][0], site.agrees(moves)) == ("now", set())
    site.run_until(lambda: sum(map(site.runs, jobs)) == len(jobs) - 1)
    assert set().union(*site.started.values()) == set(site.nodes) - {"n1"}
    assert site.agrees(site.previewed("undo", 1)) == {late}
    assert site.started[late] == {"n1"}


def test_closed_nodes_take_no_other_work_either(site):
    site.configure()
    site.command("drain", "n[1-2]", "--hours", 3, "--close")
    was_given = site.bypass("n2")
    site.tick()
    assert not was_given()
    site.command("undo", 1)
    until(was_given)


def test_nodes_that_someone_opens_are_closed_again(site):
    site.configure()
    site.command("drain", "n2", "--hours", 3, "--close")
    site.tick()
    site.reopen("n2")
    site.loop.close()  # Or it would read Slurm's reservations only a minute later.
    site.tick()
    assert not site.bypass("n2")()


def test_slurm_jobs_that_a_release_let_go_are_held_again(on_slurm):
    site, rig = on_slurm, on_slurm.rig
    site.configure(approval={"above_gpu_hours": 20})
    rig.wait_for("RUNNING", ahead := rig.submit("--nodes=4", gpus=8, partition="gpu", user="bob"))
    costly, held = site.submit(hours=3), site.submit()
    site.command("hold", held)
    site.tick()
    site.command("release")
    rig.wait_for("PENDING", costly, held)
    site.command("resume")
    site.run_until(lambda: {rig.states()[job] for job in (costly, held)} == {"HELD"})
    rig.cancel(ahead)
    site.command("unhold", held)
    site.run_until(lambda: site.runs(held))
    assert rig.states()[costly] == "HELD"


def test_slurm_keeps_a_job_whose_limit_reaches_a_later_closing(on_slurm):
    site = on_slurm
    site.configure()
    job = site.submit(everything=True, hours=4)
    later = datetime.fromtimestamp(time.time() + 3.9 * HOUR, UTC).isoformat()
    moves = site.previewed("drain", "n1", "--from", later, "--hours", 2, "--close")
    assert (moves[job][0], site.agrees(moves)) == ("now", set())
    assert "gpuplan-drain-1" in site.rig.run("scontrol", "show", "reservation")


def test_a_held_job_is_not_left_to_slurm_beside_a_busy_partition(on_slurm, monkeypatch):
    site, rig = on_slurm, on_slurm.rig
    monkeypatch.setattr(holds, "RIVAL_AFTER_SECONDS", 0)
    site.configure(approval={"above_gpu_hours": 20})
    rig.wait_for("RUNNING", rig.submit("--nodes=4", gpus=8, partition="gpu", user="bob"))
    held, costly, other = rig.submit("--array=1-2", gpus=8), site.submit(hours=3), site.submit()
    site.command("hold", held)
    rig.submit("--nodes=4", gpus=8, partition="gpu", user="bob")
    ticks_until(site.loop, lambda: rig.states()[other] == "PENDING")
    assert {rig.states()[job] for job in (f"{held}_1", f"{held}_2", costly)} == {"HELD"}


def test_a_priority_reorders_a_queue_that_slurm_starts_and_a_hold_is_refused_there(slurm, tmp_path):
    config = slurm.config(tmp_path, control="priority", nodes=[SLURM_NODES], pools=[])
    whole = {"gpus": 8, "partition": "gpu"}
    slurm.wait_for("RUNNING", ahead := slurm.submit("--nodes=4", **whole))
    first, second = (slurm.submit("--nodes=4", f"--time={minutes}", **whole) for minutes in (120, 600))
    assert "scontrol hold" in run("hold", first, "-c", config).err
    assert "No service is called" in run("announce", "chat", "--hours=1", "--factor=2", "-c", config).err
    assert re.search(
        rf"(?s)sooner: 1.*{second}.*later: 1", output("priority", second, 50, "--dry-run", "-c", config)
    )
    output("priority", second, 50, "-c", config)
    with closing(EventLoop(config)) as loop:
        ticks_until(loop, lambda: int(slurm.field("%Q")[second]) > int(slurm.field("%Q")[first]))
    slurm.cancel(ahead)
    slurm.wait_for("RUNNING", second)


def test_the_planner_cordons_for_the_window_and_leaves_another_cordon_alone(on_kubernetes):
    site, now = on_kubernetes, time.time()
    site.configure()
    site.rig.kubectl("cordon", "n2")
    later = datetime.fromtimestamp(now + HOUR, UTC).isoformat()
    site.command("drain", "n1", "n2", "--from", later, "--hours", 1, "--close")
    cordoned = []
    for hours in (0, 1.5, 2.5):
        with closing(EventLoop(site.config, lambda hours=hours: now + hours * HOUR)) as loop:
            loop.tick()
        cordoned.append([name for name in site.nodes if site.node(name)["spec"].get("unschedulable")])
    assert cordoned == [["n2"], ["n1", "n2"], ["n2"]]


def test_without_the_right_to_cordon_the_drain_holds_and_says_so(on_kubernetes):
    site = on_kubernetes
    site.configure(may_close=False)
    until(lambda: "no" in site.rig.kubectl(*CAN_PATCH, check=False).stdout)
    result = run("drain", "n1", "--hours", 1, "--close", "-c", site.config)
    assert (result.status, "were not closed" in result.err, "cannot patch" in result.err) == (1, True, True)
    site.tick()
    status = site.status()
    assert len(status["directives"]) == 1 and any("yet to be closed" in w for w in status["warnings"])


def test_an_announced_event_gives_a_service_the_gpus_that_a_job_would_have_had(on_kubernetes, prometheus):
    """The demand is synthetic: a steady 1.6 replicas of four GPUs."""
    site, now = on_kubernetes, time.time()

    def steady(at):
        """Recent samples come each minute, or they would pass for stale."""
        return 1.6 if at > now - HOUR or at % 600 == 0 else None

    prometheus.serve(vllm("steady", steady, now - 15 * DAY, now + HOUR))
    site.rig.deploy("chat", 2, gpus=4)
    band = {"replica_gpus": 4, "min_gpus": 4, "max_gpus": 24, "swap_cap": 24}
    chat = {"name": "chat", "deployment": "default/chat", "apply": True, **band}
    chat["metrics"] = {"model": "steady", "replica_concurrency": 32}
    site.configure(services=[chat], prometheus={"url": prometheus.url, "window_seconds": 1200})
    job = site.submit()
    moves = site.previewed("announce", "chat", "--hours", 6, "--factor", 3.5)
    assert (moves[job][0], site.agrees(moves)) == ("now", set())
    assert re.search(r"chat\s+\d+ -> 24\s", site.said)
    site.run_until(lambda: sum(site.rig.gpus_of("chat").values()) == 24)
