import json

import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from rich.console import Console
from typer.testing import CliRunner

from gpuplan import load_problem, plan
from gpuplan.cli.app import app
from gpuplan.model.cluster import Node, Pool
from gpuplan.model.plan import PlacedJob, Plan
from gpuplan.reports.plan_chart import COLOURS, save_grid_chart
from gpuplan.reports.plan_grid import draw_plan
from tests.optimizer.builders import SCENARIOS, cluster, gpus, job, one_node, service


def drawn(problem, made=None):
    console = Console(width=80, color_system=None)
    with console.capture() as capture:
        console.print(draw_plan(problem, made or plan(problem), plan(problem, "fifo"), 80))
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


def test_a_waiting_job_is_shown_with_its_start_and_reason():
    text = drawn(one_node(job("hog", 8, 6, holding=gpus(*range(8))), job("next", 8, 1)))
    assert "next: expected in 6 h (step 6)\nThe GPUs that it needs are held by job hog." in text


def test_a_stop_and_a_faster_pool_shorten_what_is_drawn(tmp_path):
    jobs = job("old", 1, 4, holding=gpus(0), checkpointable=True), job("new", 1, 4)
    problem = one_node(*jobs, size=2, pools=(Pool("default", speed=2),))
    made = Plan("fast", 0, (PlacedJob("old", 0, gpus(0), stop=1), PlacedJob("new", 0, gpus(1))), (), ())
    text = drawn(problem, made)
    assert "n/0 J...\nn/1 Jj.." in text
    assert "Stopped to give GPUs back: old at step 1" in text
    assert [entry["stop"] for entry in made.to_dict()["jobs"]] == [1, None]
    save_grid_chart(problem, made, tmp_path / "grid.png")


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
