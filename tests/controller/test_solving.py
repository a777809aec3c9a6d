"""Solving ahead of a step, and what the event loop makes of the answer, or of the lack of one."""

from dataclasses import replace

import pytest
from filelock import FileLock
from rich.console import Console

from gpuplan import installation as installation_module
from gpuplan.controller.handover import switch_to
from gpuplan.controller.solving import note_answer_due, propose, step_ahead
from gpuplan.controller.status.overview import read_job, read_status
from gpuplan.controller.status.source import open_source
from gpuplan.controller.status.terminal import draw_job
from gpuplan.controller.writer import commit
from gpuplan.installation import open_installation
from gpuplan.model.errors import OutageError, SolverError
from gpuplan.model.snapshot import StartJob, StopJob
from gpuplan.model.units import HOUR
from gpuplan.scheduler import cycle
from gpuplan.storage.audit import read_audit
from gpuplan.training.champions import Models
from tests.installations import config_of
from tests.scheduler.builders import NOW, Scene, cluster
from tests.web import builders

STEP, LEAD = NOW + HOUR, 90


@pytest.fixture
def scene(tmp_path, reluctant_heuristic):
    """A job with days to go fills the cluster, and short, urgent ones wait. Only the MILP would stop it."""
    scene = Scene(cluster(state_dir=tmp_path, planning={"horizon_hours": 4}))
    scene.runs("long", {"node-0": 8}, hours=60, age=3, checkpointable=True, queue="batch")
    for job_id in ("short", "other"):
        scene.waits(job_id, 4, hours=0.5, priority=10, queue="batch")
    return scene


@pytest.fixture
def config(scene, tmp_path, no_champions):
    return config_of(scene.settings, tmp_path)


@pytest.fixture
def installation(scene, clock, monkeypatch):
    shown = builders.Scene(scene.settings.cluster_nodes(), scene.waiting, scene.running)
    monkeypatch.setattr(installation_module, "PersistentCluster", lambda _: shown)
    monkeypatch.setattr(Models, "forecast", lambda *_: scene.inputs()[2])
    clock.now = STEP - LEAD
    with open_installation(scene.settings, clock) as installation:
        yield installation


def done(committed):
    return {(type(action), action.job_id, action.reason.by) for action in committed.actions}


BY_THE_MILP = {(StopJob, "long", "milp"), (StartJob, "short", "milp"), (StartJob, "other", "milp")}


@pytest.mark.parametrize(("before", "step"), [(1, STEP), (LEAD, STEP), (600, None), (0, None), (-5, None)])
def test_only_a_step_that_is_about_to_begin_is_waited_for(scene, before, step):
    assert step_ahead(scene.settings, STEP - before) == step


def test_a_solve_needs_no_lock_and_stores_only_a_proposal(installation):
    with FileLock(installation.settings.state_dir / "writer.lock"):
        proposal = propose(installation, Models(), STEP)
    assert installation.journal.proposal("apply", STEP) == proposal
    assert (installation.journal.last_cycle("apply"), read_audit(installation.engine)) == (None, [])


def test_the_loop_takes_the_answer_up_when_its_step_begins_and_only_once(installation, loop, clock):
    note_answer_due(installation, STEP)
    propose(installation, Models(), STEP)
    assert not loop.tick().actions
    clock.now = STEP
    committed = loop.tick()
    assert (done(committed), committed.warnings) == (BY_THE_MILP, ())
    assert read_status(installation.settings, STEP).decided_by == "milp"
    assert not commit(installation, Models()).actions


def test_explain_says_who_stopped_a_job_and_why(installation):
    propose(installation, Models())
    commit(installation, Models())
    with open_source(installation.settings, STEP) as source:
        detail = read_job(source, "long")
    [stop] = detail.audit
    assert (stop.action, stop.decided_by, stop.cause) == ("stop", "milp", "replan")
    assert "short" in stop.reason
    console = Console(width=300)
    with console.capture() as printed:
        console.print(draw_job(detail))
    assert f"by the MILP. {stop.reason}" in printed.get()


@pytest.mark.parametrize(
    "error", [SolverError("No solution."), OutageError("No answer."), ZeroDivisionError()]
)
def test_a_failed_solve_leaves_the_heuristics_plan_and_a_warning(
    installation, scene, loop, clock, monkeypatch, error
):
    def fail(*_):
        raise error

    monkeypatch.setattr(cycle, "improve", fail)
    propose(installation, Models(), STEP)
    scene.running.clear()
    clock.now = STEP
    assert done(loop.tick()) == {(StartJob, "short", "heuristic"), (StartJob, "other", "heuristic")}
    status = read_status(installation.settings, STEP)
    assert (status.decided_by, status.solve) == ("heuristic", None)
    assert any(warning.startswith("The MILP failed") for warning in status.warnings)
    clock.now += installation.settings.step_seconds
    assert not loop.tick().warnings


def test_a_late_answer_is_warned_of_and_followed_as_far_as_it_is_legal(
    installation, scene, loop, clock, monkeypatch
):
    solve, meanwhile = cycle.propose, []

    def slow(*arguments):
        proposal = solve(*arguments)
        clock.now = STEP + 20
        del scene.waiting[1]  # Its owner cancels it.
        meanwhile.append(loop.tick())
        return proposal

    monkeypatch.setattr(cycle, "propose", slow)
    note_answer_due(installation, STEP)
    assert propose(installation, Models(), STEP).starts.keys() == {"short", "other"}
    assert meanwhile[0].warnings == ("The MILP is late, so the heuristic's plan is committed.",)
    committed = commit(installation, Models())
    assert done(committed) == BY_THE_MILP - {(StartJob, "other", "milp")}
    assert committed.warnings[0].startswith("The MILP answered 20 s late")


def test_an_answer_that_cannot_be_followed_stops_no_cycle(installation, scene, monkeypatch):
    propose(installation, Models())
    monkeypatch.setattr(cycle, "follow", lambda *_: 1 / 0)
    scene.running.clear()
    committed = commit(installation, Models())
    assert {by for _, _, by in done(committed)} == {"heuristic"}
    assert "could not be followed (ZeroDivisionError" in committed.warnings[0]


def test_what_was_solved_in_shadow_is_shown_there_and_never_applied(installation):
    switch_to(installation.settings.state_dir, "paused")
    propose(installation, Models())
    for _ in range(2):
        committed = commit(installation, Models())
        assert (committed.mode, done(committed)) == ("shadow", BY_THE_MILP)
    switch_to(installation.settings.state_dir, "running")
    committed = commit(installation, Models())
    assert (committed.mode, committed.actions, committed.state.progress) == ("apply", (), {})


def with_queues(installation, **applied):
    queues = [{"name": name, "apply": apply} for name, apply in applied.items()]
    return replace(
        installation, settings=cluster(slurm={}, queues=queues, state_dir=installation.settings.state_dir)
    )


def test_where_only_some_queues_are_applied_the_answer_is_for_those(installation):
    mixed = with_queues(installation, batch=True, trial=False)
    propose(mixed, Models())
    assert done(commit(mixed, Models())) == BY_THE_MILP
    assert {entry.mode for entry in read_audit(mixed.engine)} == {"apply"}


def test_a_queue_that_is_switched_to_shadow_during_the_solve_is_left_alone(installation):
    assert propose(with_queues(installation, batch=True, trial=True), Models()).stops
    assert not commit(with_queues(installation, batch=False, trial=True), Models()).actions


def test_the_loop_wakes_when_a_jobs_time_comes(installation, scene, loop, clock):
    scene.running.clear()
    scene.waiting[:] = [replace(scene.waiting[0], earliest=clock.now + 10)]
    assert not loop.tick().actions
    clock.now += 9
    assert loop.tick() is None
    clock.now += 1
    assert done(loop.tick()) == {(StartJob, "short", "heuristic")}
