"""`gpuplan export` on what each real manager reports. The file must load and plan."""

# ruff: noqa: F811

import time
from collections import Counter
from contextlib import closing

import pytest
from typer.testing import CliRunner

import gpuplan
from gpuplan.cli.app import app
from gpuplan.controller.loop import EventLoop
from gpuplan.model.cluster import node_of
from gpuplan.model.units import HOUR, iso
from tests.live.kubernetes_rig import cluster, control_plane, until  # noqa: F401
from tests.live.prometheus_rig import prometheus, vllm  # noqa: F401
from tests.live.slurm_rig import slurm, slurm_rig  # noqa: F401

pytestmark = pytest.mark.usefixtures("quick_training")


def exported(config):
    """The problem's jobs by id, the problem, its plan, and what the command printed."""
    out = config.with_name("now.yaml")
    result = CliRunner().invoke(app, ["export", "-c", str(config), "--out", str(out)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    problem = gpuplan.load_problem(out)
    return (
        {job.id: job for job in problem.jobs},
        problem,
        gpuplan.plan(problem),
        " ".join(result.stdout.split()),
    )


def by_node(holding):
    return Counter(map(node_of, holding))


def test_slurm_is_exported_with_its_jobs_reservations_and_limits(slurm, tmp_path):
    config = slurm.config(tmp_path, teams=[{"name": "red", "quota": 8, "accounts": ["vision"]}])
    running = slurm.submit("--nodes=2", "--time=600", gpus="a100:4")
    with closing(EventLoop(config)) as loop:
        loop.tick()
    slurm.wait_for("RUNNING", running)
    over_quota = slurm.submit(gpus=4)
    follower = slurm.submit(f"--dependency=afterok:{over_quota}", gpus=2)
    array = slurm.submit("--array=1-3", gpus=1, user="bob")
    window = ["ReservationName=firmware", "StartTime=now+3hours", "Duration=60", "Nodes=n3", "Users=root"]
    slurm.run("scontrol", "create", "reservation", *window, "Flags=MAINT")
    slurm.node_down("n4")

    with slurm.limited("qos normal", "MaxJobsPerUser=2"):
        before = slurm.states()
        jobs, problem, plan, printed = exported(config)
        assert slurm.states() == before
    assert by_node(jobs[running].holding) == {"n1": 4, "n2": 4}
    assert jobs.keys() == {running, over_quota, follower, *(f"{array}_{task}" for task in (1, 2, 3))}
    assert jobs[follower].after == (over_quota,)
    assert {node.name for node in problem.nodes if node.state == "up"} & {"n3", "n4"} == {"n3"}
    assert [("n3" in window.nodes, window.start) for window in problem.maintenance] in (
        [(True, 5)],
        [(True, 6)],
    )
    assert plan.start_of(f"{array}_1") == 0
    assert "quota" in plan.to_frame().set_index("id")["reason"][over_quota]
    assert "MaxJobsPerUser of 2" in printed


def test_kubernetes_is_exported_with_its_jobs_services_and_maintenance(cluster, prometheus, tmp_path):
    now = time.time()
    prometheus.serve(vllm("chat", lambda _: 2, now - HOUR, now + HOUR))
    cluster.deploy("chat", 2, gpus=2)
    band = {"min_gpus": 2, "max_gpus": 8, "swap_cap": 4, "replica_gpus": 2}
    config = cluster.configure(
        tmp_path,
        services=[{"name": "chat", "deployment": "default/chat", "metrics": {"model": "chat"}, **band}],
        prometheus={"url": prometheus.url},
        teams=[{"name": "red", "quota": 8, "namespaces": ["default"]}],
        maintenance=[{"name": "firmware", "start": iso(now + 20 * HOUR), "end": iso(now + 21 * HOUR)}],
    )
    cluster.submit("running", 4, pods=2, job={"activeDeadlineSeconds": 7200})
    with closing(EventLoop(config)) as loop:
        until(lambda: (loop.tick(), sum(cluster.gpus_of("running").values()) == 8)[1])
    until(lambda: sum(cluster.gpus_of("chat").values()) == 4)
    cluster.submit("waiting", 4, job={"activeDeadlineSeconds": 3600})

    jobs, problem, plan, _ = exported(config)
    assert cluster.job("waiting")["spec"]["suspend"]
    assert jobs.keys() == {"default/running", "default/waiting"}
    assert by_node(jobs["default/running"].holding) == cluster.gpus_of("running")
    assert by_node(problem.services[0].holding) == cluster.gpus_of("chat")
    assert [window.name for window in problem.maintenance] == ["firmware"]
    rows = plan.to_frame().set_index("id")
    assert rows["start_step"]["default/waiting"] == rows["end_step"]["default/running"]
    assert "quota" in rows["reason"]["default/waiting"]
