"""The output that the guides show is what the commands print for the example files."""

import pytest
from typer.testing import CliRunner

from gpuplan.cli.app import app
from tests.docs.pages import ROOT, blocks

CLUSTER = """
nodes: [{name: node, count: 5, gpus: 8}]
pools: [{gpu_type: A100, price: 1.5}]
services: [{name: chat, min_gpus: 1, max_gpus: 16, swap_cap: 4}]
"""


@pytest.mark.parametrize("command", ["report", "replay"])
def test_a_guide_shows_real_output(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GPUPLAN_CONFIG", raising=False)
    (tmp_path / "gpuplan.yaml").write_text(CLUSTER)
    CliRunner().invoke(app, ["import", str(ROOT / "data/sacct.txt"), str(ROOT / "data/demand.csv")])
    printed = " ".join(CliRunner().invoke(app, [command], catch_exceptions=False).stdout.split())
    shown = [" ".join(block.split()) for block in blocks(f"docs/guides/{command}.md", "text")]
    assert shown
    assert [block for block in shown if block not in printed] == []
