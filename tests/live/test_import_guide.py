"""The commands of the guides to importing and to Prometheus that need a real server."""

import shlex
import time

import pytest
import yaml
from typer.testing import CliRunner

from gpuplan.cli.app import app
from tests.cli.test_import_guide import shown
from tests.docs.pages import blocks
from tests.harness import write_config
from tests.live.kubernetes_rig import cluster, control_plane  # noqa: F401
from tests.live.prometheus_rig import prometheus, vllm  # noqa: F401


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GPUPLAN_CONFIG", raising=False)

    def output_of(line):
        result = CliRunner().invoke(app, shlex.split(line)[1:], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return output_of


def test_the_guides_export_from_kubernetes_is_imported(cluster, run, tmp_path):  # noqa: F811
    cluster.submit("train", gpus=4)
    export, command = shown("sh", "kubectl get").splitlines()
    _, *arguments, _, file = shlex.split(export)
    (tmp_path / file).write_text(cluster.kubectl(*arguments).stdout)
    assert f"{file}: 1 job, submitted" in run(command)


def test_the_guides_service_is_checked_and_its_demand_imported(prometheus, run, tmp_path):  # noqa: F811
    guide = "docs/guides/prometheus.md"
    prometheus.serve(vllm("llama-70b", lambda _: 1.5, time.time() - 600, time.time() + 600))
    example = yaml.safe_load(blocks(guide, "yaml")[0])
    write_config(tmp_path, services=example["services"], prometheus={"url": prometheus.url})
    assert "chat wants 1.0 GPUs now" in run(blocks(guide, "sh")[0])
    assert "demand samples, from" in run(shown("sh", "--prometheus"))
