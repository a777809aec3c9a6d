"""`gpuplan init`, then `gpuplan doctor`, on each real manager."""

import os
import shlex
import socket
import time

import pytest
from typer.testing import CliRunner

from gpuplan.cli.app import app
from gpuplan.config.settings import Settings
from gpuplan.storage.state_folder import beat, operating_modes
from tests.live.kubernetes_rig import cluster, control_plane, pod_spec  # noqa: F401
from tests.live.prometheus_rig import prometheus, vllm  # noqa: F401
from tests.live.slurm_rig import slurm_rig  # noqa: F401


@pytest.fixture
def config(tmp_path):
    return tmp_path / "gpuplan.yaml"


@pytest.fixture
def gpuplan(config):
    def run(*arguments):
        return CliRunner().invoke(app, [*map(str, arguments), "-c", str(config)], catch_exceptions=False)

    return run


@pytest.fixture
def slurm_on_the_path(slurm_rig, tmp_path, monkeypatch):  # noqa: F811
    (folder := tmp_path / "bin").mkdir()
    for command in ("sinfo", "squeue", "scontrol", "sacct", "sacctmgr", "id"):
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


def test_a_system_that_is_down_hides_no_other(slurm_on_the_path, gpuplan, config):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        gpuplan("init", "slurm", "--prometheus", f"http://127.0.0.1:{closed.getsockname()[1]}")
        result = gpuplan("doctor")
    assert "Slurm answers, with 32 GPUs" in result.output and "Prometheus\n  error" in result.output
    assert result.exit_code == 1


def test_kubernetes_is_discovered_and_a_services_metrics_are_checked(cluster, prometheus, gpuplan, config):  # noqa: F811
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
