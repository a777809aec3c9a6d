"""The output that the guides show is what the commands print for the example files."""

import pytest
from typer.testing import CliRunner

from gpuplan.cli.app import app
from tests.docs.pages import blocks, set_up_tutorial


@pytest.mark.parametrize("command", ["report", "replay"])
def test_a_guide_shows_real_output(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GPUPLAN_CONFIG", raising=False)
    set_up_tutorial(tmp_path)
    CliRunner().invoke(app, ["import", "data/sacct.txt", "data/demand.csv"])
    printed = " ".join(CliRunner().invoke(app, [command], catch_exceptions=False).stdout.split())
    shown = [" ".join(block.split()) for block in blocks(f"docs/guides/{command}.md", "text")]
    assert shown
    assert [block for block in shown if block not in printed] == []
