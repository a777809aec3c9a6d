"""Machines that share a real PostgreSQL and no folder: the switch, the heartbeats and the locks."""

# ruff: noqa: F811

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from unittest.mock import patch

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import text

from gpuplan.config.settings import Settings
from gpuplan.controller import loop as loop_module
from gpuplan.controller import writer
from gpuplan.controller.loop import EventLoop
from gpuplan.installation import open_installation
from gpuplan.model.errors import GpuplanError
from gpuplan.model.units import DAY, HOUR
from gpuplan.storage import shared_state
from gpuplan.storage.audit import read_audit
from gpuplan.storage.database import open_database, registry_lock, writer_lock
from gpuplan.storage.postgres import Lock, advisory_lock
from gpuplan.storage.state_folder import beat, last_beat, position, set_position
from gpuplan.training.champions import Models
from gpuplan.web.app import create_app
from tests.compatibility.probes import run
from tests.harness import eventually, gpuplan
from tests.installations import config_of, small_cluster
from tests.live.postgres_rig import database_url, postgres  # noqa: F401


@pytest.fixture
def machine(tmp_path, database_url, monkeypatch):
    """Gives a machine's configuration, by name. Its cluster is simulated."""
    monkeypatch.setattr(loop_module, "load_models", lambda _: Models())

    def config(name, **more):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        small = {"nodes": [{"name": "node", "gpus": 8}], "services": [], "database": {"url": database_url}}
        return config_of(small_cluster(folder, **small | more), folder)

    return config


def commit(config):
    with open_installation(Settings.load(config)) as installation:
        return writer.commit(installation, Models()).mode


def tick(config):
    with closing(EventLoop(config)) as loop:
        return loop.tick().mode


def status(config):
    return json.loads(run("status", "--json", "-c", config).out)


@contextmanager
def outage(postgres):
    postgres.stop()
    try:
        yield
    finally:
        postgres.start()


@contextmanager
def clock_off_by(seconds, config):
    """The machine's clock is wrong, and so is the time of a switch that it sets meanwhile."""
    real = time.time
    with patch("time.time", lambda: real() + seconds):
        yield
    for switch in config.parent.glob("switch.*"):
        os.utime(switch, (switch.stat().st_mtime + seconds,) * 2)


def test_a_pause_binds_a_fresh_worker_and_its_copy_does_not_outlast_a_resume(machine, monkeypatch):
    monkeypatch.setenv("GPUPLAN_ACTOR", "on-call")
    assert tick(machine("head")) == "apply"
    assert run("pause", "-c", machine("head")).status == 0
    assert (tick(machine("head")), commit(machine("worker"))) == ("shadow", "shadow")
    assert status(machine("reader"))["mode"] == "paused"

    assert run("resume", "-c", machine("laptop")).status == 0
    # A copy has new file times, which must not pass for a new pause.
    shutil.copytree(
        machine("worker").parent, machine("copy").parent, copy_function=shutil.copy, dirs_exist_ok=True
    )
    assert [commit(machine(name)) for name in ("worker", "copy", "head")] == ["apply"] * 3
    with open_database(Settings.load(machine("reader"))) as engine:
        logged = [
            (r.action, r.actor.partition(" as ")[0]) for r in read_audit(engine) if r.cause == "operator"
        ]
    assert logged == [("pause", "on-call"), ("resume", "on-call")]


def test_a_pause_binds_a_worker_that_was_already_waiting_for_the_lock(machine):
    commit(machine("worker"))
    head, waiting = Settings.load(machine("head")), text("SELECT count(*) FROM pg_locks WHERE NOT granted")
    with open_database(head) as engine, ThreadPoolExecutor() as pool:
        with writer_lock(engine, head.state_dir), engine.connect() as connection:
            mode = pool.submit(commit, machine("worker"))
            eventually(lambda: connection.scalar(waiting))
            assert run("pause", "-c", machine("laptop")).status == 0
        assert mode.result() == "shadow"


def test_a_pause_while_a_worker_decides_stops_its_actions(machine, monkeypatch):
    tick(machine("head"))
    forecast = Models.forecast

    def slowly(*given):
        assert run("pause", "-c", machine("laptop")).status == 0
        return forecast(*given)

    monkeypatch.setattr(Models, "forecast", slowly)
    with open_installation(Settings.load(machine("worker"))) as installation:
        committed = writer.commit(installation, Models())
    assert committed.actions
    assert "gpuplan was paused while it decided." in committed.warnings


@pytest.mark.parametrize("skew", [-DAY, DAY])
def test_a_pause_during_an_outage_is_passed_on_unless_a_resume_follows_it(machine, postgres, skew):
    head, laptop, worker = map(machine, ("head", "laptop", "worker"))
    tick(head)
    assert run("resume", "-c", laptop).status == 0
    for is_overruled in (False, True):
        with outage(postgres), clock_off_by(skew, head):
            result = run("pause", "-c", head)
        assert (result.status, "has reached the database" in result.out) == (0, True)
        if is_overruled:
            assert run("resume", "-c", laptop).status == 0
        with clock_off_by(skew, head):
            status(head)
        assert commit(worker) == ("apply" if is_overruled else "shadow")
        assert run("resume", "-c", laptop).status == 0
        status(head)


def test_a_command_that_failed_on_an_operators_machine_has_no_later_effect(machine, postgres):
    tick(machine("head"))
    with outage(postgres):
        assert run("pause", "-c", machine("laptop")).status == 1
    assert (status(machine("laptop"))["mode"], commit(machine("worker"))) == ("apply", "apply")


def test_a_copied_folder_that_was_once_resumed_does_not_resume(machine):
    commit(machine("worker"))
    assert run("pause", "-c", machine("laptop")).status == 0
    # As release 0.1 left it, with the new times of a copy.
    set_position(machine("head").parent, "running")
    beat(machine("head").parent, "planner")
    assert (status(machine("head"))["mode"], commit(machine("worker"))) == ("paused", "shadow")


def test_a_pause_that_only_reaches_the_folder_outlasts_an_exchange_under_way(machine, monkeypatch):
    tick(head := machine("head"))
    undelivered, pauses = shared_state._undelivered, []

    def overtaken(*given):
        found = undelivered(*given)
        pauses[:] = pauses or [gpuplan(head.parent, "pause", PGPASSWORD="wrong").returncode]
        return found

    monkeypatch.setattr(shared_state, "_undelivered", overtaken)
    assert (tick(head), pauses, commit(machine("worker"))) == ("shadow", [0], "shadow")


def test_a_pause_is_passed_on_after_the_clock_was_put_right(machine, postgres):
    tick(head := machine("head"))
    assert run("resume", "-c", head).status == 0
    with outage(postgres), clock_off_by(-600, head):
        assert run("pause", "-c", head).status == 0
    assert (tick(head), commit(machine("worker"))) == ("shadow", "shadow")


@pytest.mark.parametrize(
    ("schedules", "is_overruled", "expected"),
    [(True, False, (0, "apply")), (True, True, (0, "shadow")), (False, False, (1, "shadow"))],
)
def test_a_resume_during_an_outage_holds_only_if_it_succeeded_and_nothing_followed(
    machine, monkeypatch, schedules, is_overruled, expected
):
    tick(head := machine("head", prefect={"url": "http://127.0.0.1:1/api", "schedules": schedules}))
    assert run("pause", "-c", head).status == 0
    with monkeypatch.context() as cut_off:
        cut_off.setenv("PGPASSWORD", "wrong")
        result = run("resume", "-c", head)
    if is_overruled:
        assert run("pause", "-c", machine("laptop")).status == 0
    status(head)
    assert (result.status, commit(machine("worker"))) == expected


def test_a_pause_from_before_the_database_was_shared_or_restored_still_holds(machine):
    head = machine("head")
    set_position(head.parent, "paused")
    beat(head.parent, "planner")
    assert (tick(head), commit(machine("worker"))) == ("shadow", "shadow")

    assert run("pause", "-c", head).status == 0
    with open_installation(Settings.load(machine("restorer"))) as installation:
        installation.journal.put(shared_state.SWITCH, {"position": "running", "time": time.time() - HOUR})
    assert (tick(head), commit(machine("fresh"))) == ("shadow", "shadow")


def test_a_database_that_no_planner_has_used_confirms_nothing(machine):
    status(machine("laptop"))
    result = run("pause", "-c", machine("laptop"))
    assert (result.status, "could not be reached" in result.err) == (1, True)
    assert commit(machine("worker")) == "shadow"


def test_a_database_that_hangs_does_not_hold_up_a_pause(machine, monkeypatch):
    monkeypatch.setattr(shared_state, "ANSWER_SECONDS", 0.2)
    tick(head := machine("head"))
    with open_database(Settings.load(head)) as engine, advisory_lock(engine, Lock.SHARED_STATE):
        result = run("pause", "-c", head)
        assert (result.status, "gave no answer" in result.out, position(head.parent)) == (0, True, "paused")


@pytest.mark.parametrize("skew", [-DAY, DAY])
def test_a_reader_sees_a_workers_heartbeat_whatever_their_clocks_say(machine, skew):
    reader, worker = Settings.load(machine("reader")), machine("worker")
    health = TestClient(create_app(lambda: reader), base_url="http://127.0.0.1")
    assert not health.get("/health").json()["planner"]
    began = time.time()
    with clock_off_by(skew, worker):
        commit(worker)
    assert health.get("/health").json()["planner"]
    with clock_off_by(skew, machine("other")):
        status(machine("other"))
    assert began - 30 < last_beat(machine("other").parent, "planner") - skew < time.time() + 30


def test_a_worker_puts_a_move_off_only_while_an_event_loop_polls(machine, monkeypatch):
    def may_wait():
        settings = Settings.load(machine("worker", slurm={}))
        with patch("gpuplan.installation.RealCluster") as cluster, open_installation(settings):
            return cluster.call_args.args[-1]

    commit(machine("another worker"))
    assert not may_wait()
    tick(machine("head"))
    assert may_wait()
    monkeypatch.setattr(shared_state, "LOOP_SILENCE", -HOUR)
    assert not may_wait()


def test_the_registrys_lock_reaches_other_machines(machine):
    first, second = (Settings.load(machine(name)) for name in ("first", "second"))
    with registry_lock(first), pytest.raises(TimeoutError), registry_lock(second, wait=False):
        pass
    with registry_lock(second, wait=False):
        pass


def test_a_lost_database_is_refused_although_a_fresh_worker_has_made_it_again(machine):
    tick(head := machine("head"))
    with open_database(Settings.load(head)) as engine, engine.begin() as connection:
        connection.exec_driver_sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    commit(machine("worker"))
    with pytest.raises(GpuplanError, match="emptied and created again"):
        tick(head)
    (head.parent / "database.json").unlink()
    assert tick(head) == "apply"
