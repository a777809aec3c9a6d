"""The emergency stop on a real Slurm: from another machine, on a full disk, and with a broken file."""

import errno
import json
import os
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from itertools import count
from threading import Event, Thread
from unittest.mock import patch

import pytest

from gpuplan.controller import loop as loop_module
from gpuplan.controller import watchdog as watchdog_module
from gpuplan.controller.configuration import Configuration
from gpuplan.controller.loop import EventLoop
from gpuplan.model.errors import GpuplanError
from gpuplan.storage.state_folder import position
from gpuplan.training.champions import Models
from tests.compatibility.probes import run
from tests.harness import GPUPLAN, gpuplan
from tests.live.postgres_rig import database_url, postgres  # noqa: F401
from tests.live.slurm_rig import slurm, slurm_rig, until  # noqa: F401

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def _no_champions(monkeypatch):
    monkeypatch.setattr(loop_module, "load_models", lambda _: Models())


@pytest.fixture
def machine(slurm, tmp_path):
    """Gives the configuration of a machine, which has a state folder of its own."""

    def config(name, **more):
        (tmp_path / name).mkdir()
        return slurm.config(tmp_path / name, **more)

    return config


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m,nr_inodes=200", "tmpfs", disk], check=True)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@contextmanager
def polling(loop):
    stopping = Event()

    def poll():
        while not stopping.wait(0.2):
            loop.tick()

    (thread := Thread(target=poll)).start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


def ran_once(config):
    with closing(EventLoop(config)) as loop:
        assert loop.tick().mode == "apply"
    return config


def test_a_shared_database_carries_the_switch_to_the_live_planner(slurm, machine, database_url):
    own, other = (machine(name, database={"url": database_url}) for name in ("own", "other"))
    with closing(EventLoop(ran_once(own))) as loop, polling(loop):
        assert "set in the database" in gpuplan(other.parent, "pause").stdout
        until(lambda: position(loop.settings.state_dir) == "paused")
        job = slurm.submit()
        for command, expected in [("release", "released"), ("resume", "running")]:
            assert gpuplan(other.parent, command).returncode == 0
            until(lambda: position(loop.settings.state_dir) == expected)  # noqa: B023
            slurm.wait_for("RUNNING", job)


def test_a_planner_that_is_down_obeys_when_it_is_back(slurm, machine, database_url):
    own, other = (machine(name, database={"url": database_url}) for name in ("own", "other"))
    ran_once(own)
    job = slurm.submit()
    for command, expected in [("release", ("shadow", "released")), ("resume", ("apply", "running"))]:
        assert run(command, "-c", other).status == 0
        slurm.wait_for("RUNNING", job)
        with closing(EventLoop(own)) as loop:
            assert (loop.tick().mode, position(loop.settings.state_dir)) == expected


def test_release_frees_what_another_machine_applied_to(slurm, machine, database_url):
    ran_once(machine("worker", database={"url": database_url}))
    job, laptop = slurm.submit(), machine("laptop", apply=False, database={"url": database_url})
    assert run("release", "-c", laptop).status == 0
    slurm.wait_for("RUNNING", job)

    assert run("resume", "-c", laptop).status == 0
    job = slurm.submit()
    assert "Nothing was held" in run("release", "-c", laptop).out
    assert slurm.states()[job] == "HELD"


def test_a_replan_lets_new_jobs_go_while_released_with_no_event_loop(slurm, machine, database_url):
    from gpuplan.flows.replan import _commit

    worker, laptop = (machine(name, database={"url": database_url}) for name in ("worker", "laptop"))
    assert _commit(Configuration(worker), Models()).mode == "apply"
    assert run("release", "-c", laptop).status == 0
    job = slurm.submit()
    assert _commit(Configuration(worker), Models()).mode == "shadow"
    slurm.wait_for("RUNNING", job)


def test_a_watchdog_hears_a_planner_on_another_machine_and_releases_without_the_database(
    slurm, machine, database_url, postgres, monkeypatch
):
    own, other = (machine(name, database={"url": database_url}) for name in ("own", "other"))
    monkeypatch.setattr(watchdog_module, "POLL_SECONDS", 0)
    watchdog = watchdog_module.watch(Configuration(other))
    # It has been watching for ten minutes, twice its patience.
    with patch("time.time", return_value=time.time() - 600):
        assert next(watchdog) is None
    ran_once(own)
    job = slurm.submit()
    assert next(watchdog) is None
    assert json.loads(run("status", "--json", "-c", own).out)["watchdog"]["alive"]

    postgres.stop()
    try:
        assert next(watchdog) is None
        with patch("time.time", return_value=time.time() + 600):
            assert next(watchdog).done
    finally:
        postgres.start()
    slurm.wait_for("RUNNING", job)


def test_with_the_database_down_only_the_planners_machine_is_sure(slurm, machine, database_url, postgres):
    own, other = (machine(name, database={"url": database_url}) for name in ("own", "other"))
    ran_once(own)
    postgres.stop()
    try:
        for config, status in [(own, 0), (other, 1)]:
            job = slurm.submit()
            assert run("release", "-c", config).status == status
            slurm.wait_for("RUNNING", job)
    finally:
        postgres.start()


def test_with_nothing_shared_release_frees_the_jobs_and_fails(slurm, machine):
    ran_once(machine("own"))
    job, result = slurm.submit(), run("release", "-c", other := machine("other"))
    assert (result.status, "could not be reached" in result.err) == (1, True)
    slurm.wait_for("RUNNING", job)
    assert "Nothing was held" not in run("release", "-c", other).out


def test_a_machine_that_has_only_tried_shadow_mode_does_not_claim_to_stop_the_planner(slurm, machine):
    trial = machine("trial", apply=False)
    with closing(EventLoop(trial)) as loop:
        assert loop.tick().mode == "shadow"
    assert run("pause", "-c", trial).status == 0
    slurm.config(trial.parent)
    result = run("release", "-c", trial)
    assert (result.status, "None has applied" in result.err) == (1, True)


def test_a_watchdog_that_starts_on_a_broken_configuration_says_so_and_releases(slurm, machine):
    config = ran_once(machine("own", schedule={"watchdog_minutes": 0.05}))
    config.write_text("nodes: [")
    job = slurm.submit()
    with subprocess.Popen([GPUPLAN, "watchdog", "-c", config], stderr=subprocess.PIPE, text=True) as watchdog:
        try:
            assert "the last good one stays in force" in watchdog.stderr.readline()
            slurm.wait_for("RUNNING", job)
        finally:
            watchdog.terminate()


def test_on_a_full_disk_the_switch_works_and_with_no_inode_left_it_says_so(slurm, machine, small_disk):
    config = ran_once(machine("own", state_dir=str(small_disk)))
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        (small_disk / "filler").write_bytes(bytes(5_000_000))
    for command, expected in [("pause", "paused"), ("resume", "running"), ("release", "released")]:
        result = gpuplan(config.parent, command)
        assert (result.returncode, result.stderr, position(small_disk)) == (0, "", expected)
    job = slurm.submit()
    with closing(EventLoop(config)) as loop, pytest.raises(GpuplanError):
        loop.tick()  # Its database fails, and it still lets new jobs go.
    slurm.wait_for("RUNNING", job)

    assert gpuplan(config.parent, "resume").returncode == 0
    with suppress(OSError):
        for number in count():
            (small_disk / str(number)).touch()
    job = slurm.submit()
    for command in ("pause", "release"):
        result = gpuplan(config.parent, command)
        assert (result.returncode, "No space left on device" in result.stderr) == (1, True)
        assert "Traceback" not in result.stderr
    slurm.wait_for("RUNNING", job)
