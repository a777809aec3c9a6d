"""Crashes, rivals and outages: no job is lost or started twice, and no GPU is booked twice."""

import itertools
import multiprocessing
import os
import signal
import socket
from collections import Counter
from contextlib import closing

import pytest

from gpuplan.config.settings import Settings
from gpuplan.controller import loop as loop_module
from gpuplan.controller.loop import EventLoop
from gpuplan.controller.writer import commit
from gpuplan.installation import Installation, open_installation
from gpuplan.integrations.kubernetes.api import KubernetesApi
from gpuplan.integrations.slurm.commands import SlurmCommands
from gpuplan.model.errors import GpuplanError, OutageError
from gpuplan.scheduler import safeguards
from gpuplan.scheduler.parameters import SchedulerParameters
from gpuplan.storage.audit import read_audit
from gpuplan.storage.journal import Journal
from gpuplan.training.champions import Models
from tests.live.kubernetes_rig import cluster, control_plane  # noqa: F401
from tests.live.slurm_rig import slurm, slurm_rig, until  # noqa: F401

FORK = multiprocessing.get_context("fork")
POOLS = {"slurm": "n1", "kubernetes": "n3"}


class OnSlurm:
    client = SlurmCommands, "run"

    def __init__(self, rig, folder):
        self.rig, self.config = rig, rig.config(folder, grace=3)

    def is_a_change(self, _, *command):
        return command[0] == "scontrol" and "show" not in command

    def submit(self, count):
        return [self.rig.submit(gpus=8) for _ in range(count)]

    def nodes_of(self, jobs):
        states, nodes = self.rig.states(), self.rig.field("%N")
        return {job: nodes[job] for job in jobs if states[job] == "RUNNING"}

    def starts(self, jobs):
        until(lambda: set(jobs) <= set(self.rig.start_counts()))
        return {count for job, count in self.rig.start_counts().items() if job in jobs}

    def end(self, jobs):
        self.rig.cancel(*jobs)


class OnKubernetes:
    client = KubernetesApi, "call"

    def __init__(self, rig, folder):
        self.rig, self.config, self._names = (
            rig,
            rig.configure(folder),
            (f"job-{n}" for n in itertools.count()),
        )

    def is_a_change(self, _, method, *rest):
        return method != "GET"

    def submit(self, count):
        names = list(itertools.islice(self._names, count))
        for name in names:
            self.rig.submit(name, gpus=8)
        return names

    def nodes_of(self, jobs):
        return {job: node for job in jobs for node in self.rig.gpus_of(job)}

    def starts(self, jobs):
        pods = self.rig.call("GET", "/api/v1/namespaces/default/pods")["items"]
        counts = Counter(pod["metadata"]["labels"]["job-name"] for pod in pods)
        return {counts[job] for job in jobs}

    def end(self, jobs):
        for job in jobs:
            self.rig.finish(job)


@pytest.fixture(params=["slurm", "kubernetes"])
def site(request, tmp_path):
    if request.param == "slurm":
        return OnSlurm(request.getfixturevalue("slurm"), tmp_path)
    return OnKubernetes(request.getfixturevalue("cluster"), tmp_path)


@pytest.fixture
def on_slurm(slurm, tmp_path):  # noqa: F811
    return OnSlurm(slurm, tmp_path)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    def at_once(state, reasons, now, _parameters=None):
        return safeguards.backed_off(state, reasons, now, SchedulerParameters(first_backoff=0))

    for module in ("controller.writer", "scheduler.cycle"):
        monkeypatch.setattr(f"gpuplan.{module}.backed_off", at_once)
    monkeypatch.setattr(loop_module, "load_models", lambda _: Models())


def run_until_started(site, jobs, loop):
    def all_run():
        loop.tick()
        return len(nodes := site.nodes_of(jobs)) == len(jobs) and nodes

    nodes = until(all_run)
    assert len(set(nodes.values())) == len(jobs)


def tick_and_die(config, owner, method, counts, times):
    """`kill -9` itself just after that many calls."""
    real, calls = getattr(owner, method), itertools.count(1)

    def fatal(*arguments, **keywords):
        result = real(*arguments, **keywords)
        if counts(*arguments) and next(calls) == times:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, method, fatal)
    EventLoop(config).tick()


def test_a_planner_that_is_killed_at_any_stage_loses_and_repeats_nothing(site):
    def always(*_):
        return True

    stages = [(Installation, "record", always, 1), (Journal, "add_intent", always, 1)]
    stages += [(*site.client, site.is_a_change, times) for times in (1, 2, 3)]
    for stage in [*stages, (Journal, "record_outcomes", always, 1)]:
        jobs = site.submit(3)
        (doomed := FORK.Process(target=tick_and_die, args=(site.config, *stage))).start()
        doomed.join()
        assert doomed.exitcode == -signal.SIGKILL, stage
        with closing(EventLoop(site.config)) as loop:
            run_until_started(site, jobs, loop)
        assert site.starts(jobs) == {1}, stage
        site.end(jobs)


def test_two_planners_at_once_start_each_job_once(site):
    jobs, together = site.submit(3), FORK.Barrier(2)

    def plan():
        loop = EventLoop(site.config)
        together.wait()
        for _ in range(3):
            loop.tick()

    planners = [FORK.Process(target=plan) for _ in range(2)]
    for planner in planners:
        planner.start()
    for planner in planners:
        planner.join()
    assert [planner.exitcode for planner in planners] == [0, 0]
    with closing(EventLoop(site.config)) as loop:
        run_until_started(site, jobs, loop)
    with open_installation(Settings.load(site.config)) as installation:
        logged = Counter(
            entry.subject for entry in read_audit(installation.engine) if entry.action == "start"
        )
    assert (site.starts(jobs), sorted(logged.values())) == ({1}, [1, 1, 1])


def test_the_job_of_a_lost_node_runs_elsewhere_and_the_others_stay_put(on_slurm):
    jobs = on_slurm.submit(2)
    with closing(EventLoop(on_slurm.config)) as loop:
        run_until_started(on_slurm, jobs, loop)
        before = on_slurm.nodes_of(jobs)
        on_slurm.rig.node_down(before[jobs[0]])
        until(lambda: on_slurm.rig.states()[jobs[0]] != "RUNNING")
        # Slurm itself makes a requeued job wait two minutes.
        until(lambda: on_slurm.rig.states()[jobs[0]] != "COMPLETING")
        on_slurm.rig.run("scontrol", "update", f"JobId={jobs[0]}", "StartTime=now")
        run_until_started(on_slurm, jobs, loop)
    after = on_slurm.nodes_of(jobs)
    assert (after[jobs[0]] != before[jobs[0]], after[jobs[1]]) == (True, before[jobs[1]])


def test_planning_resumes_after_an_outage_of_the_controller(on_slurm):
    jobs = on_slurm.submit(2)
    with closing(EventLoop(on_slurm.config)) as loop:
        on_slurm.rig.stop_controller()
        try:
            with pytest.raises(OutageError):
                loop.tick()
        finally:
            on_slurm.rig.start_controller()
        run_until_started(on_slurm, jobs, loop)
    assert on_slurm.starts(jobs) == {1}


def test_jobs_start_while_accounting_is_down_and_reach_the_history_later(on_slurm):
    with closing(EventLoop(on_slurm.config)) as loop, open_installation(loop.settings) as installation:
        on_slurm.rig.stop_accounting()
        try:
            job = on_slurm.rig.submit(seconds=1)
            loop.tick()
            on_slurm.rig.wait_for("COMPLETED", job)
            until(lambda: any("read later" in warning for warning in commit(installation, Models()).warnings))
        finally:
            on_slurm.rig.start_accounting()

        def is_recorded():
            installation.observe()
            return [job, "completed"] in installation.history.jobs()[["id", "outcome"]].to_numpy().tolist()

        until(is_recorded, seconds=90)


def test_nothing_is_applied_while_the_database_is_down_and_planning_then_resumes(site):
    with closing(EventLoop(site.config)) as loop:
        loop.tick()
        loop.close()
        database = loop.settings.state_dir / "gpuplan.db"
        kept, jobs = database.rename(database.with_suffix(".kept")), site.submit(2)
        database.write_text("not a database" * 100)
        with pytest.raises(GpuplanError):
            loop.tick()
        assert not site.nodes_of(jobs)
        kept.replace(database)
        run_until_started(site, jobs, loop)


def test_jobs_start_while_mlflow_and_prefect_are_down(cluster, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.undo()
    site = OnKubernetes(cluster, tmp_path)
    with closing(socket.create_server(("127.0.0.1", 0))) as deaf:
        silent = {"url": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        monkeypatch.setattr(loop_module, "FIRST_LOAD_SECONDS", 0.5)
        with closing(EventLoop(cluster.configure(tmp_path, mlflow=silent, prefect=silent))) as loop:
            run_until_started(site, site.submit(2), loop)


def test_one_installation_plans_both_managers_apart_and_outlasts_eithers_outage(slurm, cluster, tmp_path):  # noqa: F811
    # The two rigs name their nodes alike, so Kubernetes has only n3 and Slurm only n1.
    config = cluster.configure(
        tmp_path,
        nodes=[{"name": pool, "names": [node], "gpus": 8, "pool": pool} for pool, node in POOLS.items()],
        pools=[{"name": pool, "manager": pool} for pool in POOLS],
        queues=[{"name": queue, "apply": True} for queue in ("batch", "planned")],
        slurm={"prefix": slurm.prefix()},
    )
    first, second = slurm.submit(gpus=8), slurm.submit(gpus=8)
    with closing(EventLoop(config)) as loop:
        loop.tick()
        slurm.wait_for("RUNNING", first)
        assert (slurm.nodes(first), slurm.states()[second]) == (["n1"], "HELD")
        slurm.stop_controller()
        try:
            cluster.submit("pod", gpus=8)
            until(lambda: (loop.tick(), cluster.gpus_of("pod") == {"n3": 8})[1], seconds=90)
        finally:
            slurm.start_controller()
