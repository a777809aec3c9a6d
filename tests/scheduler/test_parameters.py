import inspect
import re
from dataclasses import fields, replace
from pathlib import Path

from gpuplan import scheduler
from gpuplan.model.units import HOUR
from gpuplan.scheduler.parameters import SchedulerParameters
from tests.scheduler.builders import Scene, cluster, started
from tests.simulation.builders import replayed, start_hours, written_case


def test_less_patience_puts_an_old_job_before_a_shorter_one():
    scene = Scene(cluster()).waits("old", 8, hours=4, waited=5).waits("short", 8, hours=2)
    assert list(started(scene.decide())) == ["short"]
    scene.parameters = SchedulerParameters(patience=HOUR)
    assert list(started(scene.decide())) == ["old"]


def test_a_replay_runs_with_its_cases_parameters():
    # When the first job ends, "old" has waited for five hours, and "short" hardly at all.
    case = written_case(cluster(), 24, [("first", 0, 8, 5.25), ("old", 0.1, 8, 4), ("short", 5.1, 8, 2)])
    impatient = replace(case, parameters=SchedulerParameters(patience=HOUR))
    assert start_hours(replayed(case, "perfect"))["short"] == 5.25
    assert start_hours(replayed(impatient, "perfect"))["old"] == 5.25


def test_the_scheduler_reads_every_parameter():
    source = "".join(path.read_text() for path in Path(scheduler.__file__).parent.rglob("*.py"))
    source += inspect.getsource(SchedulerParameters).replace("self.", "parameters.")
    read = set(re.findall(r"parameters\.(\w+)", source)) - {"hourly_wait_cost"}
    assert read == {f.name for f in fields(SchedulerParameters)}
