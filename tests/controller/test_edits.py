"""What was planned for a job does not outlive its user's edit."""

from dataclasses import replace

import pytest

from gpuplan.controller.edits import without_edited_jobs
from gpuplan.installation import open_installation
from gpuplan.model.units import DAY, HOUR, MINUTE
from gpuplan.scheduler.state import Backoff, PlannedStart, Progress, SchedulerState, StandingPlan
from gpuplan.training.champions import Models
from tests.scheduler.builders import NOW, Scene, cluster

STATE = SchedulerState(
    plan=StandingPlan(
        "milp", {"job": PlannedStart(0, NOW + HOUR), "other": PlannedStart(1)}, ("job", "other")
    )
)


def after_editing(state, **changes):
    before = Scene(cluster()).waits("job", 2, 1, after=("first",)).waits("other", 2, 1).inputs()[1]
    edited = [replace(before.waiting[0], **changes), before.waiting[1]]
    return without_edited_jobs(state, before, replace(before, time=NOW + MINUTE, waiting=edited))


@pytest.mark.parametrize(
    "changes",
    [
        {"earliest": NOW + DAY},
        {"gpus": 4},
        {"pools": ("p",)},
        {"nodes": ("n",)},
        {"limit_seconds": 60},
        {"after": ("b",)},
    ],
    ids=str,
)
def test_an_edited_job_is_new_to_the_plan(changes):
    plan = after_editing(STATE, **changes).plan
    assert (list(plan.starts), plan.held) == (["other"], ("other",))


def test_a_dependency_that_ends_or_a_stopped_job_that_lingers_is_no_edit():
    assert after_editing(STATE, after=()) == STATE
    stopped = replace(STATE, progress={"job": Progress(HOUR, NOW)})
    assert after_editing(stopped, earliest=NOW + 2 * MINUTE) == stopped


def test_a_new_job_of_the_same_id_inherits_nothing():
    state = replace(
        STATE, progress={"job": Progress(HOUR, NOW)}, backoffs={"job": Backoff(NOW + HOUR, 6, "No.")}
    )
    assert after_editing(state, limit_seconds=60).progress
    resized, replaced = after_editing(state, gpus=4), after_editing(state, submitted=NOW + 30)
    assert (resized.progress, resized.backoffs) == ({}, state.backoffs)
    assert (replaced.progress, replaced.backoffs) == ({}, {})


@pytest.fixture
def reserving(site):
    """Each node runs a small job, and one that has waited for days has the pool `slow` emptied for it."""
    for node in ("n0", "n1", "n2", "n3"):
        site.submit(node, 1, hours=99, limit_seconds=5 * HOUR)
        site.start(node, {node: 1})
    site.submit("wide", 16, pools=("slow",), submitted=site.clock() - 9 * DAY)
    assert set(site.cycle().state.reservations["slow"].nodes) == {"n0", "n1"}
    return site


@pytest.mark.parametrize(
    ("changes", "nodes"),
    [
        ({"earliest": 2e9}, []),
        ({"after": ("n0",)}, []),
        ({"managed": False}, []),
        ({"gpus": 24}, []),
        ({"pools": ("fast",)}, ["n2", "n3"]),
        ({"gpus": 8, "nodes": ("n1",)}, ["n1"]),
        ({"limit_seconds": HOUR}, ["n0", "n1"]),
    ],
    ids=str,
)
def test_a_reservation_follows_an_edit_at_once(reserving, changes, nodes):
    reserving.edit("wide", **changes)
    reserved = reserving.cycle().state.reservations
    assert sorted(node for held in reserved.values() for node in held.nodes) == nodes


def test_a_new_time_limit_changes_the_forecast_at_once(site):
    site.submit("job", limit_seconds=DAY)
    with open_installation(site.loop.settings, site.clock) as installation:
        models = Models()
        assert models.forecast(installation, installation.observe()).run_times["job"].quantile(0.9) > HOUR
        site.edit("job", limit_seconds=10 * MINUTE)
        assert (
            models.forecast(installation, installation.observe()).run_times["job"].quantile(0.9) < 15 * MINUTE
        )
