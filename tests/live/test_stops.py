"""A job is stopped for another on a real Slurm and a real Kubernetes: it has its notice, and later resumes.

The test decides each stop. The event loop does all that follows, and must decide nothing against it.
"""

# ruff: noqa: F811

import time
from contextlib import closing

import pytest

from gpuplan.config.settings import Settings
from gpuplan.controller.loop import EventLoop
from gpuplan.integrations.kubernetes.manager import Kubernetes
from gpuplan.integrations.slurm.manager import Slurm
from gpuplan.model.snapshot import StartJob, StopJob
from tests.live.kubernetes_rig import PODS, cluster, control_plane  # noqa: F401
from tests.live.slurm_rig import slurm, slurm_rig, ticks_until, until  # noqa: F401

# It logs each start and signal with its time. `on_notice` is what it does after logging USR1.
SCRIPT = """#!/bin/bash
{directive}
log() {{ echo "$1 $(date +%s.%N)" >> "events-$SLURM_JOB_ID"; }}
export -f log
trap 'log shell-USR1; {on_notice}' USR1
trap 'log shell-TERM' TERM
srun bash -c 'trap "log step-USR1" USR1; trap "log step-TERM" TERM; log start; while :; do sleep 0.2; done' &
while :; do sleep 0.2; done
"""
NOTICE = 12
START_GRACE = 8


def trapping(slurm, *options, directive="", on_notice=":"):
    (slurm.folder / "home" / "job.sh").write_text(SCRIPT.format(directive=directive, on_notice=on_notice))
    options = ["-p", "planned", "--gres=gpu:8", "--time=60", '--comment={"checkpointable": true}', *options]
    return slurm.run("sbatch", "--parsable", *options, "job.sh", user="alice").strip()


def events(slurm, job):
    path = slurm.folder / "home" / f"events-{job}"
    lines = path.read_text().splitlines() if path.exists() else []
    return [(name, float(at)) for name, at in map(str.split, lines)]


def names(slurm, job):
    return [name for name, _ in events(slurm, job)]


@pytest.fixture
def config(slurm, tmp_path):
    nodes = [{"name": "a100", "names": ["n1", "n2"], "gpus": 8}]
    return slurm.config(tmp_path, grace=START_GRACE, nodes=nodes, pools=[{"manager": "slurm"}])


def running(slurm, config, *options, **script):
    manager, job = Slurm(Settings.load(config)), trapping(slurm, *options, **script)
    assert not manager.apply([StartJob(job, {"n1": 8})])
    until(lambda: events(slurm, job) and slurm.start_counts()[job])  # The accounting has its command line.
    return manager, job


def outcomes(manager, job):
    return [attempt.outcome for attempt in manager.ended_since(0) if attempt.job.id == job]


def test_slurm_gives_a_job_its_own_signal_then_sigterm_and_its_gpus_to_the_next(slurm, config):
    manager, victim = running(slurm, config, f"--signal=B:USR1@{NOTICE}")
    bystander, urgent = slurm.submit(gpus=8, checkpointable=True), slurm.submit(gpus=8)
    assert not manager.apply([StartJob(bystander, {"n2": 8})])
    began = time.time()
    assert not manager.apply([StopJob(victim), StartJob(urgent, {"n1": 8})])
    assert time.time() - began < NOTICE / 2
    assert not manager.apply([StopJob(victim)])

    with closing(EventLoop(config)) as loop:
        assert ticks_until(loop, lambda: slurm.states()[urgent] == "RUNNING") == []
        assert (slurm.nodes(urgent), slurm.states()[bystander]) == (["n1"], "RUNNING")
        assert sorted(names(slurm, victim)) == ["shell-TERM", "shell-USR1", "start", "step-TERM"]
        at = dict(events(slurm, victim))
        assert at["shell-TERM"] - at["shell-USR1"] > NOTICE - 2 > START_GRACE

        slurm.cancel(urgent)
        resumed = ticks_until(loop, lambda: names(slurm, victim).count("start") == 2)
    assert resumed == [StartJob(victim, {"n1": 8})]
    assert outcomes(manager, victim) == ["preempted"]

    until(lambda: slurm.start_counts()[victim] == 2)
    assert not manager.apply([StopJob(victim)])
    until(lambda: names(slurm, victim).count("shell-USR1") == 2)


@pytest.mark.parametrize("on_notice", ["exit 0", "exit 1", "scontrol requeue $SLURM_JOB_ID"])
def test_a_slurm_job_that_leaves_on_its_notice_resumes(slurm, config, on_notice):
    manager, job = running(slurm, config, directive="#SBATCH --signal=B:USR1@300", on_notice=on_notice)
    assert not manager.apply([StopJob(job)])
    with closing(EventLoop(config)) as loop:
        actions = ticks_until(loop, lambda: names(slurm, job).count("start") == 2)
    assert [(type(action), action.job_id) for action in actions] == [(StartJob, job)]
    assert outcomes(manager, job) == ["preempted"]


def test_a_slurm_job_that_is_cancelled_during_its_notice_stays_cancelled(slurm, config):
    manager, job = running(slurm, config, "--signal=USR1@300")
    assert not manager.apply([StopJob(job)])
    until(lambda: names(slurm, job) == ["start", "step-USR1"])
    slurm.run("scancel", job, user="alice")
    until(lambda: not manager.observe(time.time()).waiting)
    slurm.wait_for("CANCELLED", job)


@pytest.mark.parametrize(
    "setting",
    ["scontrol update PartitionName=planned GraceTime={}", "sacctmgr -i modify qos normal set GraceTime={}"],
)
def test_slurms_grace_time_is_kept(slurm, config, setting):
    manager, job = running(slurm, config)
    slurm.run(*setting.format(4).split())
    try:
        assert not manager.apply([StopJob(job)])
    finally:
        slurm.run(*setting.format(0).split())
    until(lambda: manager.observe(time.time()) and slurm.states()[job] == "HELD")
    at = dict(reversed(events(slurm, job)))
    assert at["shell-TERM"] - at["step-TERM"] > 3


def test_a_slurm_job_with_no_notice_has_sigterm_and_is_not_ready_until_it_has_gone(slurm, config):
    manager, job = running(slurm, config)
    assert not manager.apply([StopJob(job)])
    now = time.time()
    assert [waiting.earliest > now for waiting in manager.observe(now).waiting] == [True]
    until(lambda: manager.observe(time.time()).waiting[0].earliest is None)
    assert sorted(names(slurm, job)) == ["shell-TERM", "start", "step-TERM"]


def test_a_jobs_own_notice_is_bounded_and_only_the_writer_ends_it(slurm, tmp_path):
    config = slurm.config(tmp_path, slurm={"prefix": slurm.prefix(), "max_notice_seconds": 30})
    manager, job = running(slurm, config, "--signal=USR1@60000")
    assert not manager.apply([StopJob(job)])
    Slurm(Settings.load(config), read_only=True).observe(time.time() + 32)
    manager.observe(time.time())
    assert slurm.states()[job] == "RUNNING"
    manager.observe(time.time() + 32)
    slurm.wait_for("HELD", job)


def test_release_requeues_a_slurm_job_that_has_had_notice(slurm, config):
    manager, job = running(slurm, config, "--signal=USR1@300")
    assert not manager.apply([StopJob(job)])
    assert not manager.release().failed
    until(lambda: slurm.states()[job] in ("PENDING", "RUNNING") and "shell-TERM" in names(slurm, job))
    assert "#gpuplan" not in slurm.field("%k")[job]


def test_a_slurm_job_that_cannot_be_requeued_is_not_offered_for_stopping(slurm, tmp_path):
    config = slurm.config(tmp_path, queues=[{"name": "planned", "apply": True, "checkpointable": True}])
    manager, _ = running(slurm, config, "--no-requeue")
    [attempt] = manager.observe(time.time()).running
    assert not Settings.load(config).may_stop(attempt.job)


def test_kubernetes_gives_a_pod_its_grace_period_and_its_gpus_to_the_next(cluster, tmp_path):
    """The rig has no kubelet to send SIGTERM, so this checks the deletion on which a kubelet sends it."""
    cluster.reset(["n1", "n2"])
    nodes = [{"name": "gpu", "names": ["n1", "n2"], "gpus": 8}]
    config = cluster.configure(tmp_path, nodes=nodes, kubernetes={"start_grace_seconds": 3})
    manager, says = Kubernetes(Settings.load(config)), {"checkpointable": True}
    stubborn = {"image": "stubborn", "terminationGracePeriodSeconds": 600}
    cluster.submit("victim", 8, says=says, job={"backoffLimit": 0}, **stubborn)
    cluster.submit("bystander", 8, says=says)
    assert not manager.apply(
        [StartJob("default/victim", {"n1": 8}), StartJob("default/bystander", {"n2": 8})]
    )
    with closing(EventLoop(config)) as loop:
        ticks_until(loop, lambda: cluster.gpus_of("victim") and cluster.gpus_of("bystander"))
        [pod] = cluster.pods("victim")
        path, began = f"{PODS}/{pod['metadata']['name']}", time.time()
        cluster.submit("urgent", 8)
        assert not manager.apply([StopJob("default/victim"), StartJob("default/urgent", {"n1": 8})])
        assert time.time() - began < 5
        assert cluster.call("GET", path)["metadata"]["deletionGracePeriodSeconds"] == 600

        assert ticks_until(loop, lambda: time.time() > began + 7) == []
        assert (cluster.gpus_of("urgent"), cluster.gpus_of("bystander")) == ({}, {"n2": 8})
        cluster.finish("bystander")
        assert ticks_until(loop, lambda: time.time() > began + 9) == []
        [refusal] = manager.apply([StartJob("default/victim", {"n2": 8})])
        assert "still terminating" in refusal.reason

        cluster.set_status(pod, phase="Succeeded")  # It has saved its work, and exits with 0.
        cluster.end_pod(pod["metadata"]["name"])
        actions = ticks_until(loop, lambda: cluster.gpus_of("urgent") and cluster.gpus_of("victim"))
    assert actions == [StartJob("default/victim", {"n2": 8})]
    assert cluster.gpus_of("urgent") == {"n1": 8}
    assert [(a.job.id, a.outcome) for a in manager.ended_since(0) if a.nodes == {"n1": 8}] == [
        ("default/victim", "preempted")
    ]
