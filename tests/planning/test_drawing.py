import json

import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from rich.console import Console
from typer.testing import CliRunner

from gpuplan import load_problem, plan
from gpuplan.cli.app import app
from gpuplan.domain.cluster import Node
from gpuplan.reporting.grid_chart import COLOURS, save_grid_chart
from gpuplan.reporting.terminal_grid import draw_plan
from tests.planning.builders import SCENARIOS, cluster, job, one_node, service


def drawn(problem):
    console = Console(width=80, color_system=None)
    with console.capture() as capture:
        console.print(draw_plan(problem, plan(problem), plan(problem, "fifo"), 80))
    return capture.get()


def test_the_grid_reads_without_colour():
    chat = service([1, 1, 2, 2], size=2, min_gpus=1)
    text = drawn(one_node(chat, job("night", 1, 2, kind="training"), size=2))
    assert "n/0 Ttss\nn/1 ssss" in text
    assert "Utilization 100.0% 75.0% +25.0 points" in " ".join(text.split())


def test_a_large_cluster_and_a_long_horizon_fit_the_screen():
    text = drawn(cluster([Node(f"node-{i}", 8) for i in range(256)], job("j", 8, 1), horizon_steps=336))
    assert len(text.splitlines()) < 50
    assert "node-248 +7 ...." in text


def test_names_stay_text():
    text = drawn(one_node(job("[red]x[/red]\x1b[2J", 99, 1)))
    assert "[red]x[/red]?[2J" in text


def test_the_command_prints_only_the_plan_as_json():
    path = SCENARIOS / "mixed-control.json"
    result = CliRunner().invoke(app, ["plan", str(path), "--json"])
    assert json.loads(result.stdout) == plan(load_problem(path)).to_dict()


@pytest.mark.parametrize(("size", "start"), [(8, None), (512, 1.8e9)])
def test_the_chart_colours_each_kind(tmp_path, size, start):
    problem = cluster([Node("$\\ノード$", size)], job("j", size, 3, kind="training"))
    save_grid_chart(problem, plan(problem), tmp_path / "grid.png", start)
    is_training = abs(imread(tmp_path / "grid.png")[..., :3] - to_rgb(COLOURS[0])).max(axis=2) < 0.01
    assert 0.3 < is_training.mean() < 0.75
