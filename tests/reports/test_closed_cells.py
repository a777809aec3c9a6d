from dataclasses import replace

from rich.console import Console

from gpuplan.model.cluster import Node
from gpuplan.model.plan import PlacedJob, Plan
from gpuplan.model.problem import Job, MaintenanceSteps, Problem
from gpuplan.reports.plan_grid import draw_plan


def test_a_closed_gpu_is_not_drawn_as_idle_and_work_on_a_drained_one_still_shows():
    nodes = Node("a", 1), Node("b", 1, state="drained"), Node("c", 1, state="failed")
    problem = Problem(nodes, jobs=(Job("old", 1, 1.0, holding=("b/0",)),), horizon_steps=6)
    problem = replace(problem, maintenance=(MaintenanceSteps("firmware", 3, 5, ("a", "c")),))
    plan = Plan("fifo", 0, (PlacedJob("old", 0, ("b/0",)),), (), ())
    console = Console(width=80, color_system=None)
    with console.capture() as drawn:
        console.print(draw_plan(problem, plan, plan, 80))
    assert "a/0 ...##.\nb/0 Jj----\nc/0 xxxxxx\n" in drawn.get()
    assert "- drained  # maintenance  x failed" in drawn.get()
