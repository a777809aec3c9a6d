import json
from dataclasses import replace
from datetime import UTC, datetime
from xml.etree import ElementTree

import pytest
from rich.console import Console
from typer.testing import CliRunner

from gpuplan import load_problem, plan
from gpuplan.cli.app import app
from gpuplan.model.cluster import Node, Pool
from gpuplan.model.plan import PlacedJob, Plan
from gpuplan.model.problem import Job, MaintenanceSteps, Problem
from gpuplan.reports.plan_chart import save_plan_chart
from gpuplan.reports.plan_grid import draw_plan
from tests.optimizer.builders import SCENARIOS, cluster, gpus, job, one_node, service

START = datetime(2027, 1, 15, 8, tzinfo=UTC).timestamp()


def drawn(problem, made=None):
    console = Console(width=80, color_system=None)
    with console.capture() as capture:
        console.print(draw_plan(problem, made or plan(problem), plan(problem, "fifo"), 80))
    return capture.get()


def chart(problem, made, folder, **options):
    save_plan_chart(problem, made, folder / "grid.svg", START, **options)
    return ElementTree.parse(folder / "grid.svg").getroot()


def area(shape):
    return float(shape.get("width")) * float(shape.get("height"))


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
    svg = chart(problem, made, tmp_path)
    [mark], [old, _new] = svg.findall("{*}text[@class='stop']"), svg.findall("{*}rect[@class='job outlined']")
    assert float(mark.get("x")) == float(old.get("x")) + float(old.get("width"))
    assert "stopped" in svg.itertext()


def test_the_command_prints_only_the_plan_as_json():
    path = SCENARIOS / "mixed-control.json"
    result = CliRunner().invoke(app, ["plan", str(path), "--json"])
    assert json.loads(result.stdout) == plan(load_problem(path)).to_dict()


def test_a_closed_gpu_is_not_drawn_as_idle_and_work_on_a_drained_one_still_shows():
    nodes = Node("a", 1), Node("b", 1, state="drained"), Node("c", 1, state="failed")
    problem = Problem(nodes, jobs=(Job("old", 1, 1.0, holding=("b/0",)),), horizon_steps=6)
    problem = replace(problem, maintenance=(MaintenanceSteps("firmware", 3, 5, ("a", "c")),))
    plan = Plan("fifo", 0, (PlacedJob("old", 0, ("b/0",)),), (), ())
    console = Console(width=80, color_system=None)
    with console.capture() as capture:
        console.print(draw_plan(problem, plan, plan, 80))
    assert "a/0 ...##.\nb/0 Jj----\nc/0 xxxxxx\n" in capture.get()
    assert "- drained  # maintenance  x failed" in capture.get()


@pytest.mark.parametrize("size", [8, 512])
def test_the_chart_colours_each_kind(tmp_path, size):
    problem = cluster([Node("$\\ノード$", size)], job("j", size, 3, kind="training"))
    svg = chart(problem, plan(problem), tmp_path)
    training = [rect for rect in svg.findall("{*}rect") if "training" in rect.get("class", "").split()]
    assert 0.3 < sum(map(area, training)) / area(svg) < 0.75
    assert ".training { fill: #0072b2; }" in svg.findtext("{*}style")
    assert [key.text for key in svg.findall("{*}g[@class='keys']/{*}text")] == ["training", "idle"]


def test_names_stay_text_in_the_chart(tmp_path):
    problem = cluster([Node("<b>&\x1b", 1)], job('"><script>x</script>\ud800', 1, 4))
    svg = chart(
        problem, Plan("fast", 0, (PlacedJob(problem.jobs[0].id, 0, ("<b>&\x1b/0",)),), (), ()), tmp_path
    )
    assert {"<b>&?", '"><script>x</script>?'} <= set(svg.itertext())
    assert svg.find(".//{*}script") is None


@pytest.mark.parametrize(("applied", "step"), [(True, "committed step ↘"), (False, "shadow step ↘")])
def test_the_chart_says_what_it_shows(tmp_path, applied, step):
    problem = one_node(job("j", 8, 2))
    texts = set(chart(problem, plan(problem), tmp_path, applied=applied).itertext())
    assert {step, "10:00", "4 hours on 8 GPUs: 50% utilization, 1 job placed, 0 left waiting"} <= texts


def test_the_chart_of_a_very_large_cluster_has_a_band_for_each_pool(tmp_path):
    nodes = [Node(f"n{i}", 8, pool="ab"[i % 2]) for i in range(100)]
    problem = cluster(nodes, job("j", 8, 4, pools=("b",)))
    svg = chart(problem, plan(problem), tmp_path)
    [_a, b], [block] = svg.findall("{*}rect[@class='idle']"), svg.findall("{*}rect[@class='job']")
    assert float(block.get("y")) == float(b.get("y"))
