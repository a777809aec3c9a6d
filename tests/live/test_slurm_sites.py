"""Limits, memory, shards, long arrays and a dead slurmdbd: what sites have, on a real Slurm."""

import math
import time
from collections import Counter
from contextlib import closing

import pytest
from typer.testing import CliRunner

from gpuplan.cli.app import app
from gpuplan.config.settings import Settings
from gpuplan.controller.loop import EventLoop
from gpuplan.controller.status.overview import read_status
from gpuplan.integrations.slurm.manager import Slurm
from gpuplan.model.snapshot import StartJob, WithdrawJob
from tests.live.slurm_rig import slurm, slurm_rig, ticks_until, until  # noqa: F401

# ruff: noqa: F811


@pytest.fixture
def loop(slurm, tmp_path):
    with closing(EventLoop(slurm.config(tmp_path))) as loop:
        yield loop


def running(slurm):
    return {job for job, state in slurm.states().items() if state == "RUNNING"}


def started(slurm, loop, count):
    """The jobs that the planner starts, none of which Slurm may refuse."""
    before = running(slurm)
    actions = ticks_until(loop, lambda: len(running(slurm) - before) >= count)
    assert Counter(map(type, actions)) == {StartJob: count}
    return {action.job_id: dict(action.nodes) for action in actions}


def test_an_array_under_max_jobs_per_user_holds_up_nobody(slurm, loop):
    """Bob's QOS has no such limit, and his four jobs start at once."""
    slurm.run("sacctmgr", "-i", "add", "qos", "open")
    slurm.run("sacctmgr", "-i", "modify", "user", "bob", "set", "qos+=open")
    with slurm.limited("qos normal", "MaxJobsPerUser=2"):
        array = slurm.submit("--array=1-200")
        others = [slurm.submit("--qos=open", gpus=4, user="bob") for _ in range(4)]
        assert set(started(slurm, loop, 6)) == {f"{array}_1", f"{array}_2", *others}


def test_an_associations_limit_is_named_and_the_next_task_starts_when_it_frees(slurm, loop):
    with slurm.limited("user alice", "MaxJobs=2"):
        array = slurm.submit("--array=1-200")
        others = [slurm.submit(gpus=4, user="bob") for _ in range(4)]
        assert set(started(slurm, loop, 6)) == {f"{array}_1", f"{array}_2", *others}
        assert "user alice's MaxJobs of 2" in slurm.field("%k")[f"{array}_3"]
        slurm.cancel(f"{array}_1")
        assert set(started(slurm, loop, 1)) == {f"{array}_3"}


@pytest.mark.parametrize(
    ("entity", "limit", "fit", "name"),
    [
        ("qos normal", "MaxJobsPerUser=2", 2, "QOS normal's MaxJobsPerUser of 2"),
        ("qos normal", "MaxTRESPerAccount=gres/gpu=7", 3, "QOS normal's MaxTRESPerAccount of gres/gpu=7"),
        ("qos normal", "GrpTRES=cpu=9", 2, "QOS normal's GrpTRES of cpu=9"),
        ("qos normal", "MaxTRESPerJob=gres/gpu=1", 0, "QOS normal's MaxTRESPerJob of gres/gpu=1"),
        ("account vision", "GrpTRES=gres/gpu:a100=4", 2, "account vision's GrpTRES of gres/gpu:a100=4"),
        ("account vision", "MaxWall=30", 0, "user alice's MaxWall of 30 minutes"),
    ],
)
def test_each_kind_of_limit_is_kept_and_named(slurm, loop, entity, limit, fit, name):
    array = slurm.submit("--array=1-9", "--cpus-per-task=4", gpus="a100:2")
    other = slurm.submit("--time=10", user="bob")
    with slurm.limited(entity, limit):
        assert set(started(slurm, loop, fit + 1)) == {other, *(f"{array}_{n + 1}" for n in range(fit))}
        assert name in slurm.field("%k")[f"{array}_9"]


def test_a_partitions_qos_goes_first_and_jobs_without_gpus_count(slurm, loop):
    slurm.run("sacctmgr", "-i", "add", "qos", "part")
    edit = ("PartitionName=planned ", "PartitionName=planned QOS=part ")
    with (
        slurm.limited("qos normal", "MaxJobsPerUser=1"),
        slurm.limited("qos part", "MaxJobsPerUser=3"),
        slurm.configured(edit),
    ):
        slurm.wait_for("RUNNING", slurm.submit(gpus=0))
        array = slurm.submit("--array=1-9")
        assert len(started(slurm, loop, 2)) == 2
        assert "QOS part's MaxJobsPerUser of 3" in slurm.field("%k")[f"{array}_9"]


def test_a_limit_that_is_not_modelled_pauses_all_the_jobs_under_it(slurm, loop):
    """No job of an hour fits in 30 GPU-minutes."""
    array, sibling = slurm.submit("--array=1-200"), slurm.submit(gpus=8)
    with slurm.limited("user alice", "GrpTRESRunMins=gres/gpu=30"):
        tried = {action.job_id for action in loop.tick().actions}
        others = [slurm.submit(gpus=4, user="bob") for _ in range(4)]
        actions = ticks_until(loop, lambda: running(slurm) == set(others))
        assert {action.job_id for action in actions if isinstance(action, StartJob)} == set(others)
        assert {action.job_id for action in actions if isinstance(action, WithdrawJob)} <= tried
        assert "AssocGrpGRESRunMinutes" in " ".join(read_status(loop.settings, time.time()).warnings)
        assert {slurm.states()[job] for job in (f"{array}_200", sibling)} == {"HELD"}


def test_jobs_that_take_all_of_a_nodes_memory_start_on_unequal_nodes(slurm, loop):
    with slurm.configured(("RealMemory=512000 Gres=gpu:h100", "RealMemory=128000 Gres=gpu:h100")):
        small = slurm.submit("--mem=0", gpus="h100:1")
        assert list(started(slurm, loop, 1)[small]) == ["n3"]
        for _ in range(4):
            slurm.submit("--mem=0")
        assert sorted(node for nodes in started(slurm, loop, 3).values() for node in nodes) == [
            "n1",
            "n2",
            "n4",
        ]


def test_memory_that_slurm_does_not_count_keeps_no_job_waiting(slurm, loop):
    with slurm.configured(("CR_Core_Memory\nDefMemPerCPU=1000", "CR_Core")):
        slurm.submit("--array=1-8", gpus=2)
        slurm.submit("--array=1-8", "--mem=400G", gpus=2)
        assert len(started(slurm, loop, 16)) == 16


def test_gpus_that_shards_occupy_are_not_given_out(slurm, loop):
    shards = [
        slurm.submit("--gres=shard:2", f"-w{node}", gpus=0, partition="gpu") for node in ("n1", "n2", "n3")
    ]
    shards.append(slurm.submit("--gres=shard:2", "--array=1-7", "-wn1", gpus=0, partition="gpu"))
    slurm.wait_for("RUNNING", *shards[:3], f"{shards[3]}_7")
    assert Slurm(loop.settings).observe(time.time()).free_gpus() == {"n2": 7, "n3": 7, "n4": 8}
    job = slurm.submit(gpus=8)
    assert started(slurm, loop, 1) == {job: {"n4": 8}}


def test_a_job_tries_other_nodes_where_slurm_finds_no_room_that_the_plan_can_see(slurm, tmp_path):
    manager = Slurm(Settings.load(slurm.config(tmp_path)))
    slurm.wait_for("RUNNING", slurm.submit("--exclusive=user", "-wn1", gpus=0, partition="gpu", user="bob"))
    job = slurm.submit(gpus=8)
    assert not manager.apply([StartJob(job, {"n1": 8})])
    until(lambda: slurm.field("%r")[job] != "None")
    assert set(manager.observe(time.time() + 61).stuck) == {job}
    assert not manager.apply([WithdrawJob(job)])
    assert manager.observe(time.time()).waiting[0].nodes == ("n2", "n3", "n4")


def test_starts_and_release_go_on_while_slurmdbd_is_down(slurm, loop):
    slurm.stop_accounting()
    try:
        job = slurm.submit()
        assert set(started(slurm, loop, 1)) == {job}
        later = slurm.submit()
        assert not Slurm(Settings.load(slurm.config(loop.settings.state_dir.parent))).release().failed
        slurm.wait_for("RUNNING", later)
    finally:
        slurm.start_accounting()


def test_every_task_of_an_array_of_20000_is_counted(slurm, loop):
    slurm.submit("--array=1-20000", gpus=8)
    assert len(started(slurm, loop, 4)) == 4
    seen = Slurm(loop.settings).observe(time.time())
    assert len(seen.waiting) + sum(seen.unlisted.values()) == 19_996
    status = CliRunner().invoke(
        app, ["status", "--config", str(loop.settings.state_dir.parent / "gpuplan.yaml")]
    )
    assert "19,996" in status.output


def test_the_planners_own_starts_call_for_no_cycle_but_an_arrival_or_an_ending_does(slurm, loop, monkeypatch):
    monkeypatch.setattr("gpuplan.controller.loop.SETTLE_SECONDS", math.inf)
    array = slurm.submit("--array=1-500", gpus=8)
    assert len((first := loop.tick()).actions) == 4
    slurm.wait_for("RUNNING", f"{array}_1", f"{array}_4")
    again, step_start = loop.tick(), loop.settings.step_start
    assert again is None or step_start(again.time) > step_start(first.time)
    slurm.cancel(f"{array}_1")
    assert [action.job_id for action in loop.tick().actions] == [f"{array}_5"]
    slurm.submit(gpus=8)
    assert loop.tick()
