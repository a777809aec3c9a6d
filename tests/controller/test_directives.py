"""Operators' directives, with the real event loop and database around a cluster manager in memory."""

import pytest

from gpuplan.controller.directives.giving import Operator, carry_out
from gpuplan.controller.directives.preview import preview
from gpuplan.controller.loop import EventLoop
from gpuplan.controller.solving import propose
from gpuplan.controller.status.overview import read_status
from gpuplan.installation import open_installation
from gpuplan.model.errors import InputError
from gpuplan.model.units import DAY, HOUR
from gpuplan.storage.audit import read_audit
from gpuplan.storage.directives import read_directives, with_events
from gpuplan.training.champions import Models
from tests.installations import Clock, config_of, small_cluster

WHOLE_POOL = {"gpus": 16, "pools": ("slow",)}


def opened(site):
    return open_installation(site.loop.settings, site.clock, read_only=True)


def command(site, name, *arguments, note=""):
    with opened(site) as installation:
        return carry_out(installation, note, lambda operator: getattr(operator, name)(*arguments))[0]


def tried(installation, name, *arguments):
    change = getattr(operator := Operator(installation), name)(*arguments)
    return preview(installation, Models(), operator.before, change.applied_to(operator.before))


def listed(site):
    return [each.text for each in read_status(site.loop.settings, site.clock()).directives]


@pytest.fixture
def queue(site):
    """One job fills the pool for ten minutes, and two like jobs wait behind it."""
    site.submit("ahead", hours=1 / 6, limit_seconds=600, **WHOLE_POOL)
    site.cycle(after=0)
    for name, hours in [("short", 1), ("long", 4)]:
        site.submit(name, hours=hours, limit_seconds=hours * HOUR, **WHOLE_POOL)
    site.cycle(after=1)
    return site


@pytest.mark.parametrize(("job", "priority"), [("long", 100), ("short", 0.01)])
def test_a_priority_reorders_the_standing_plan_within_its_step(queue, job, priority):
    assert queue.shown("short").start.expected < queue.shown("long").start.expected
    with opened(queue) as installation:
        found = tried(installation, "prioritize", job, priority)
    command(queue, "prioritize", job, priority)
    assert queue.cycle(after=0), "the directive alone is an event"
    assert [(move.id, move.after) for move in found.moves] == [
        (name, queue.shown(name).start.expected) for name in ("long", "short")
    ]
    queue.cycle(after=600)
    assert (list(queue.running), queue.shown(job).priority) == (["long"], priority)


def test_a_proposal_from_before_a_directive_is_not_followed(site, reluctant_heuristic):
    site.submit("long", 32, hours=100, checkpointable=True, limit_seconds=100 * HOUR)
    site.configure(nodes=[{"name": "n", "count": 4, "gpus": 8}], planning={"time_limit_seconds": 20})
    site.cycle()
    site.wait(3 * HOUR)
    site.submit("urgent", 8, priority=20, limit_seconds=HOUR)
    site.cycle()
    with opened(site) as installation:
        assert propose(installation, Models()).stops == ("long",)
    command(site, "prioritize", "long", 1000)
    assert site.cycle(after=1).actions == ()


def test_a_hold_outlasts_a_restart_keeps_followers_waiting_and_is_logged(site, monkeypatch):
    monkeypatch.setenv("GPUPLAN_ACTOR", "on-call")
    site.submit("first")
    site.submit("second", after=("first",))
    command(site, "hold", "first", note="Wrong data.")
    site.restart()
    site.cycle()
    assert (site.running, listed(site)) == ({}, ["Job first is held."])
    assert site.shown("first").reason.startswith("on-call as ")
    assert site.shown("second").reason == "It depends on job first, which waits for an operator."
    command(site, "unhold", "first")
    site.cycle(after=0)
    assert (list(site.running), listed(site)) == (["first"], [])
    with opened(site) as installation:
        entries = [entry for entry in read_audit(installation.engine, subject="first") if entry.actor]
    assert [(entry.action, entry.reason, entry.actor.split()[0]) for entry in entries] == [
        ("hold", "Directive 1: Job first is held. Wrong data.", "on-call"),
        ("undo", "Directive 1 no longer holds: Job first is held.", "on-call"),
    ]


def test_a_new_job_of_the_same_name_is_not_held_and_the_old_hold_lapses(site):
    site.submit("job")
    command(site, "hold", "job")
    site.wait(60)
    site.submit("job")
    site.cycle()
    assert (list(site.running), listed(site)) == (["job"], [])
    site.cycle(after=8 * DAY)
    with opened(site) as installation:
        assert read_directives(installation.engine).standing == ()


def test_a_hold_outlasts_its_jobs_absence(site):
    site.submit("job")
    command(site, "hold", "job")
    job = site.waiting.pop("job")
    site.cycle()
    site.cycle(after=DAY)
    site.waiting["job"] = job
    site.cycle()
    assert (site.running, listed(site)) == ({}, ["Job job is held."])


def test_a_second_priority_replaces_the_first(queue):
    for priority in (5, 0.5):
        command(queue, "prioritize", "long", priority)
    assert listed(queue) == ["Job long has priority 0.5."]
    command(queue, "undo", 2)
    queue.cycle(after=0)
    assert (listed(queue), queue.shown("long").priority) == ([], 1)


def test_a_drain_ends_by_itself_and_wakes_the_loop(site):
    site.submit("job", **WHOLE_POOL)
    command(site, "drain", ["n[0-1]"], site.clock(), site.clock() + 20, False)
    site.cycle(after=0)
    assert "gpuplan-drain-1" in site.shown("job").reason
    site.cycle(after=21)
    assert (list(site.running), listed(site)) == (["job"], [])


def test_a_drains_preview_names_the_jobs_that_would_still_be_running(site):
    for name in "ab":
        site.submit(name, 4, hours=9, nodes=("n0",))
    site.cycle()
    with opened(site) as installation:
        found = tried(installation, "drain", ["n0"], site.clock(), site.clock() + HOUR, False)
    assert found.warnings == ("Jobs a and b are to be still running during maintenance gpuplan-drain-1.",)


def test_approval_costs_a_job_in_the_dearest_pool_that_it_may_use(site):
    # 4 GPUs for 10 hours cost 80 in the slow pool, and 200 in the fast one.
    site.configure(
        pools=[{"name": "slow", "price": 2}, {"name": "fast", "price": 5}], approval={"above_cost": 100}
    )
    site.submit("anywhere", 4, limit_seconds=10 * HOUR)
    site.submit("slow", 4, limit_seconds=10 * HOUR, pools=("slow",))
    site.cycle()
    assert list(site.running) == ["slow"]
    assert site.shown("anywhere").reason.endswith(
        "by its time limit, it may cost 200 USD, which is over 100."
    )


@pytest.mark.parametrize("edit", [{}, {"gpus": 8}, {"limit_seconds": 99 * HOUR}, {"limit_seconds": None}])
def test_an_approval_is_for_the_job_that_the_operator_saw(site, edit):
    site.configure(approval={"above_gpu_hours": 0})
    site.submit("job", 4, limit_seconds=10 * HOUR)
    site.cycle()
    command(site, "approve", "job")
    site.edit("job", **edit)
    site.cycle()
    assert bool(site.running) == (not edit)


def test_an_arrays_tasks_are_costed_and_approved_together(site):
    site.configure(approval={"above_gpu_hours": 25})
    for task in range(3):
        site.submit(f"7_{task}", limit_seconds=10 * HOUR, manager="slurm")
    site.cycle()
    assert "its array may take 30 GPU-hours" in site.shown("7_0").reason
    with pytest.raises(InputError, match=r"gpuplan approve 7$"):
        command(site, "approve", "7_0")
    command(site, "approve", "7")
    site.cycle(after=0)
    assert len(site.running) == 3


def test_an_elastic_job_is_costed_at_its_largest_size(site):
    site.configure(approval={"above_gpu_hours": 25})
    site.submit("elastic", 2, max_gpus=16, limit_seconds=10 * HOUR)
    site.cycle()
    assert "may take 160 GPU-hours" in site.shown("elastic").reason


def test_a_held_task_gives_its_turn_in_a_throttled_array_to_the_next(site):
    for task in range(3):
        site.submit(f"7_{task}", manager="slurm", after=(f"7_{task - 1}",) * (task > 0))
    command(site, "hold", "7_0")
    site.cycle()
    assert list(site.running) == ["7_1"]


def test_a_stopped_job_that_is_held_keeps_its_work_and_its_count_of_stops(site):
    site.submit("long", hours=100, checkpointable=True, limit_seconds=100 * HOUR, **WHOLE_POOL)
    site.cycle()
    site.wait(3 * HOUR)
    site.submit("urgent", priority=1000, limit_seconds=HOUR, **WHOLE_POOL)
    stopped = site.cycle().state.progress
    command(site, "hold", "long")
    assert site.cycle().state.progress == stopped and stopped["long"].stops == 1


def test_a_held_job_that_its_owner_starts_is_warned_of_while_it_runs(site):
    site.submit("job")
    command(site, "hold", "job")
    site.cycle()
    site.start("job", {"n0": 1})
    warning = "The cluster manager has started job job, which waited for an operator."
    assert [warning in site.cycle(after).warnings for after in (60, 60, HOUR)] == [True, True, False]


def test_an_announced_event_is_forecast_at_once_and_its_preview_shows_the_risk(tmp_path, no_champions):
    clock = Clock()
    loop = EventLoop(config_of(small_cluster(tmp_path), tmp_path), clock)
    loop.tick()
    [before] = read_status(loop.settings, clock()).services
    event = before.name, clock() - HOUR, clock() + 2 * HOUR, 1, 100
    with open_installation(loop.settings, clock, read_only=True) as installation:
        old, new = tried(installation, "announce", *event).services[before.name]
        carry_out(installation, "", lambda operator: operator.announce(*event))
        given = read_directives(installation.engine)
        with pytest.raises(InputError, match="Directive 1 already announces an event"):
            Operator(installation).announce(before.name, clock(), clock() + HOUR, 2, 0)
    loop.tick()
    loop.close()
    [after] = read_status(loop.settings, clock()).services
    assert (after.peak.p50 > 100, after.now.gpus) == (True, new.gpus)
    # Of 100 more GPUs for two hours, the service can serve no more than its max_gpus.
    assert new.unserved_gpu_hours - old.unserved_gpu_hours > 2 * (100 - before.max_gpus)
    assert with_events(loop.settings, given).services[0].events[0].gpus == 100


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("hold", ["shrot"], "No job with the id 'shrot' runs or waits. The nearest: short."),
        ("hold", ["ahead"], "has already started"),
        ("hold", ["other"], "gpuplan does not start job other"),
        ("unhold", ["short"], "No hold of gpuplan's is on 'short'"),
        ("prioritize", ["other", 2], "is in no queue that gpuplan plans"),
        ("prioritize", ["short", 0], "must be from 0.001 to 1000"),
        ("prioritize", ["short", float("nan")], "must be from 0.001 to 1000"),
        ("approve", ["short"], "No job needs approval"),
        ("drain", [["n9"], 0, 1, False], "No node is called 'n9'"),
        ("drain", [["n[x]"], 0, 1, False], "write names like"),
        ("drain", [["n0"], 0, 1, False], "which is past"),
        ("drain", [["n0"], 2, 1, False], "must end after it begins"),
        ("drain", [["n0"], 0, float("nan"), False], "must end within 366 days"),
        ("announce", ["chat", 0, 1, 2, 0], "No service is called 'chat'"),
        ("undo", [7], "No directive 7 is in force"),
    ],
)
def test_a_command_that_cannot_work_is_refused_and_stores_nothing(site, name, arguments, message):
    site.submit("ahead")
    site.start("ahead", {"n0": 1})
    site.submit("short")
    site.submit("other", queue="unlisted", managed=False)
    with pytest.raises(InputError, match=message):
        command(site, name, *arguments)
    assert listed(site) == []
