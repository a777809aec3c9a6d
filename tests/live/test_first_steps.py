"""`gpuplan init`, then `gpuplan doctor`, on each real manager, and the guides' further steps on Slurm."""

# ruff: noqa: F811

import os
import shlex
import socket
import subprocess
import time
from contextlib import closing

import pytest
import yaml
from typer.testing import CliRunner

from gpuplan.cli.app import app
from gpuplan.config.settings import Settings
from gpuplan.controller.loop import EventLoop
from gpuplan.storage.state_folder import beat, last_beat, operating_modes
from tests.docs.pages import blocks
from tests.harness import GPUPLAN, environment
from tests.live.kubernetes_rig import cluster, control_plane, pod_spec  # noqa: F401
from tests.live.prometheus_rig import prometheus, vllm  # noqa: F401
from tests.live.slurm_rig import slurm, slurm_rig, ticks_until, until  # noqa: F401

CONNECT, SLURM = "docs/guides/connect.md", "docs/guides/slurm.md"


@pytest.fixture
def config(tmp_path):
    return tmp_path / "gpuplan.yaml"


@pytest.fixture
def gpuplan(config):
    def run(*arguments):
        return CliRunner().invoke(app, [*map(str, arguments), "-c", str(config)], catch_exceptions=False)

    return run


@pytest.fixture
def slurm_on_the_path(slurm_rig, tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    for command in ("sinfo", "squeue", "scontrol", "sacct", "sacctmgr", "sprio", "id"):
        script = folder / command
        script.write_text(f'#!/bin/sh\nexec {shlex.join([*slurm_rig.prefix(), command])} "$@"\n')
        script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


def test_slurm_is_discovered_in_shadow_and_applying_needs_a_watchdog(slurm_on_the_path, gpuplan, config):
    assert "Nodes: 4, GPUs: 32" in gpuplan("init", "slurm").output
    settings = Settings.load(config)
    pools = {node.name: node.pool for node in settings.cluster_nodes()}
    whole = {"n1": "a100", "n2": "a100", "n3": "h100", "n4": "h100"}
    assert pools == whole | {f"{node}@shard": f"{pool}-shard" for node, pool in whole.items()}
    assert settings.pool("a100-shard").gpu_share == 0.5
    assert operating_modes(settings) == ("shadow",)
    assert (result := gpuplan("doctor")).exit_code == 0, result.output

    config.write_text(config.read_text().replace('"planned", apply: false', '"planned", apply: true'))
    result = gpuplan("doctor")
    assert result.exit_code == 1 and "Fix: Run `gpuplan watchdog`" in result.output
    beat(settings.state_dir, "watchdog")
    assert (result := gpuplan("doctor")).exit_code == 0, result.output


def test_the_guides_lead_from_shadow_mode_to_holding_and_back(slurm, slurm_on_the_path, gpuplan, config):
    """The event loop stands for `gpuplan up`, which adds only servers to it."""

    def follow(block):
        results = [gpuplan(*shlex.split(line)[1:]) for line in block.splitlines()]
        assert not any(result.exit_code for result in results), [result.output for result in results]
        return " ".join(" ".join(result.output for result in results).split())

    def edit(example):
        config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | yaml.safe_load(example)))

    def factors():
        return [int(factor) for factor in slurm.run("sprio", "--noheader", "--format=%S").split()]

    connect, up, look, watch, hand_back = blocks(CONNECT, "sh")
    make_operator, check, restore, take_over = blocks(SLURM, "sh")
    by_priority, by_holding = blocks(SLURM, "yaml")
    assert "Errors: 0, warnings: 0" in follow(connect)
    slurm.wait_for("RUNNING", filler := slurm.submit("--nodes=4", gpus=8, partition="gpu"))
    waiting = [slurm.submit(gpus=8, partition="gpu") for _ in range(2)]
    until(lambda: factors() == [0, 0])

    assert up == "gpuplan up\n"
    with closing(EventLoop(config)) as loop:
        assert loop.tick().mode == "shadow"
        assert "Waiting: 2" in follow(look) and factors() == [0, 0]

        edit(by_priority)
        slurm.run("sacctmgr", "-i", "modify", "user", "planner", "set", "AdminLevel=None")
        refused = gpuplan("doctor").output
        slurm.run(*shlex.split(make_operator.replace("gpuplan", "planner")), "-i")
        assert "lacks operator rights" in refused and "gpu is steered by priority" in follow(check)
        ticks_until(loop, lambda: min(factors()) > 10**9)
        assert "has its own priority back" in follow(restore) and factors() == [0, 0]
        slurm.cancel(*waiting)

        edit(by_holding)
        assert blocks(CONNECT, "text")[0] in gpuplan("doctor").output
        command = [GPUPLAN, *shlex.split(watch)[1:]]
        with subprocess.Popen(command, cwd=config.parent, env=environment()) as watchdog:
            try:
                until(lambda: last_beat(loop.settings.state_dir, "watchdog"), seconds=120)
                assert "Watchdog ok" in follow(take_over)
            finally:
                watchdog.terminate()
        job = slurm.submit(gpus=8)
        ticks_until(loop, lambda: "Expected to start" in slurm.shown(job)[1])
        assert slurm.field("%r")[job] == "JobHeldUser"
        slurm.cancel(filler)
        ticks_until(loop, lambda: slurm.states()[job] == "RUNNING")
        assert [slurm.shown(job)[0]] == slurm.nodes(job)

        pause, release, resume = hand_back.splitlines()
        follow(pause)
        job = slurm.submit()
        assert (loop.tick().mode, slurm.states()[job]) == ("shadow", "HELD")
        assert f"Job {job} is back in Slurm's hands" in follow(release)
        slurm.wait_for("RUNNING", job)
        follow(resume)
        assert loop.tick().mode == "apply"


def test_a_system_that_is_down_hides_no_other(slurm_on_the_path, gpuplan, config):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        gpuplan("init", "slurm", "--prometheus", f"http://127.0.0.1:{closed.getsockname()[1]}")
        result = gpuplan("doctor")
    assert "Slurm answers, with 32 GPUs" in result.output and "Prometheus\n  error" in result.output
    assert result.exit_code == 1


def test_kubernetes_is_discovered_and_a_services_metrics_are_checked(cluster, prometheus, gpuplan, config):
    (container,) = pod_spec(2)["containers"]
    cluster.deploy("chat", replicas=3, containers=[{**container, "args": ["--model", "org/llama"]}])
    cluster.submit("train", gpus=4)
    result = gpuplan("init", "kubernetes", "--kubeconfig", cluster.kubeconfig, "--prometheus", prometheus.url)
    assert "Nodes: 3, GPUs: 24, queues: 1, services: 1" in result.output
    settings = Settings.load(config)
    assert [(s.deployment, s.replica_gpus, s.max_gpus) for s in settings.services] == [("default/chat", 2, 6)]
    assert operating_modes(settings) == ("shadow",)

    result = gpuplan("doctor")
    assert result.exit_code == 1 and "Kubernetes\n  ok" in result.output
    prometheus.serve(vllm("org/llama", lambda _: 1.5, time.time() - 600, time.time() + 600))
    result = gpuplan("doctor")
    assert result.exit_code == 0 and "chat wants 3.0 GPUs now" in result.output, result.output
