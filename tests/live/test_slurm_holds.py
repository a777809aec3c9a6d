"""Whose hold it is, what users may do with their jobs, and sharing nodes with jobs that Slurm starts."""

import time
from contextlib import closing
from pathlib import Path

import pytest

from gpuplan.config.settings import Settings
from gpuplan.controller.loop import EventLoop
from gpuplan.integrations.interface import ReleaseResult
from gpuplan.integrations.slurm import holds
from gpuplan.integrations.slurm.manager import Slurm
from gpuplan.model.snapshot import StartJob, StopJob, WithdrawJob
from tests.live.slurm_rig import slurm, slurm_rig, ticks_until, until  # noqa: F401

# ruff: noqa: F811

FIRST_PLUGIN = Path(__file__).parents[1] / "compatibility" / "release_0_1" / "job_submit.lua"


@pytest.fixture
def config(slurm, tmp_path):
    return slurm.config(tmp_path)


@pytest.fixture
def loop(config):
    with closing(EventLoop(config)) as loop:
        yield loop


@pytest.fixture
def manager(config):
    return Slurm(Settings.load(config))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(holds, "RIVAL_AFTER_SECONDS", 0)


def runs(slurm, *jobs):
    return lambda: {slurm.states()[job] for job in jobs} == {"RUNNING"}


def is_held(slurm, job):
    return slurm.field("%Q")[job] == "0" and slurm.states()[job] not in ("RUNNING", "COMPLETING")


def assert_left_alone(slurm, loop, manager, *jobs):
    """The planner starts a later job, and then hands the cluster back."""
    later = slurm.submit()
    assert {action.job_id for action in ticks_until(loop, runs(slurm, later))} == {later}
    assert not manager.release().failed
    assert [job for job in jobs if not is_held(slurm, job)] == []


@pytest.mark.parametrize(
    ("user", "options"),
    [("", ()), ("alice", ()), ("", ("State=SpecialExit",))],
    ids=["root", "owner", "special"],
)
def test_a_job_that_is_requeued_on_hold_stays_held_until_its_owner_releases_it(
    slurm, loop, manager, user, options
):
    job = slurm.submit("--comment=mine")
    ticks_until(loop, lambda: runs(slurm, job)() and slurm.shown(job)[1] == "mine")
    slurm.run("scontrol", "requeuehold", *options, job, user=user)
    until(lambda: is_held(slurm, job))
    slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now+2")
    assert_left_alone(slurm, loop, manager, job)
    assert slurm.shown(job) == ("", "mine")

    slurm.run("scontrol", "release", job, user="alice")
    assert is_held(slurm, job)
    assert [type(action) for action in ticks_until(loop, runs(slurm, job))] == [StartJob]


def test_a_requeue_on_hold_stands_even_before_the_pins_note_has_gone(slurm, loop, manager):
    job = slurm.submit()
    assert not manager.apply([StartJob(job, {"n1": 1})])
    slurm.wait_for("RUNNING", job)
    slurm.run("scontrol", "requeuehold", job)
    until(lambda: is_held(slurm, job))
    assert_left_alone(slurm, loop, manager, job)


def test_slurms_hold_after_an_exit_code_stands(slurm, loop, manager):
    with slurm.configured(("KillWait=2", "KillWait=2\nRequeueExitHold=7")):
        options = ("--parsable", "-p", "planned", "--gres=gpu:1")
        exits = slurm.run("sbatch", *options, "--wrap=exit 7", user="alice").strip()
        ticks_until(loop, lambda: slurm.states()[exits] == "SPECIAL_EXIT")
        assert_left_alone(slurm, loop, manager, exits)


def test_slurms_hold_after_too_many_failed_launches_stands(slurm, loop, manager):
    if " 22." in slurm.run("sinfo", "--version"):
        pytest.skip("22.05 does not count a prolog's failures, and the rig can cause no others")
    prolog = slurm.folder / "prolog"
    prolog.write_text(f'#!/bin/sh\n[ ! -e "{slurm.folder}/fail-$SLURM_JOB_ID" ]\n')
    prolog.chmod(0o755)
    with slurm.configured(
        ("SchedulerParameters=", f"Prolog={prolog}\nSchedulerParameters=nohold_on_prolog_fail,")
    ):
        slurm.run("scontrol", "reconfigure")
        job = slurm.submit()
        (slurm.folder / f"fail-{job}").touch()

        def tried_again():
            slurm.run("scontrol", "update", "NodeName=n[1-4]", "State=RESUME", check=False)
            if not (is_over := "JobHoldMaxRequeue" in slurm.run("squeue", "--json")):
                manager.apply([WithdrawJob(job)])
                manager.apply([StartJob(job, {"n1": 1})])
            return is_over

        until(tried_again, 60)
        assert_left_alone(slurm, loop, manager, job)
    slurm.run("scontrol", "reconfigure")


def test_jobs_that_are_submitted_on_hold_stay_held(slurm, loop, manager):
    with_gpus, without = slurm.submit("--hold", kind="training"), slurm.submit("--hold", gpus=0)
    assert_left_alone(slurm, loop, manager, with_gpus, without)
    assert f"Someone else holds job {with_gpus}" in " ".join(manager.observe(time.time()).warnings)

    slurm.run("scontrol", "release", with_gpus, without, user="alice")
    slurm.wait_for("RUNNING", without)
    assert [(job.id, job.kind) for job in manager.observe(time.time()).waiting] == [(with_gpus, "training")]
    ticks_until(loop, runs(slurm, with_gpus))


def test_users_hold_and_release_their_jobs_and_arrays_but_cannot_start_them(slurm, loop, manager):
    job, array = slurm.submit(), slurm.submit("--array=1-3")
    tasks = [f"{array}_{task}" for task in (1, 2, 3)]
    slurm.run("scontrol", "update", f"JobId={tasks[0]}", "JobName=apart")
    slurm.run("scontrol", "hold", job, array, user="alice")
    slurm.run("scontrol", "release", job, user="bob", check=False)
    slurm.run("scontrol", "update", f"JobId={job}", "Comment=new #gpuplan:1:1:0:", user="alice")
    assert_left_alone(slurm, loop, manager, job, *tasks)
    [refusal] = manager.apply([StartJob(job, {"n1": 1})])
    assert "does not wait for gpuplan" in refusal.reason
    # What gpuplan would send, had it read the job just before the hold.
    slurm.run("scontrol", "update", f"JobId={job}", "Comment=new", user="planner", check=False)
    slurm.run("scontrol", "release", job, user="planner", check=False)
    assert slurm.shown(job) == ("", "new #gpuplan:held:0")

    slurm.run("scontrol", "release", job, array, user="alice")
    assert all(is_held(slurm, each) for each in (job, *tasks))
    ticks_until(loop, lambda: runs(slurm, job, *tasks)() and slurm.shown(job)[1] == "new")


def test_an_arrays_running_tasks_are_unharmed_by_a_hold_and_a_release(slurm, loop):
    array = slurm.submit("--array=1-6", "--comment=mine", gpus=8)
    first, last = f"{array}_1", f"{array}_6"
    ticks_until(loop, runs(slurm, first, f"{array}_4"))
    slurm.run("scontrol", "hold", array, user="alice")
    slurm.run("scontrol", "release", array, user="alice")
    ticks_until(loop, lambda: slurm.field("%k")[first] == "mine" and "Expected" in slurm.field("%k")[last])
    assert (slurm.field("%Q")[first] != "0", slurm.states()[last]) == (True, "HELD")


def test_root_can_release_its_own_job(slurm):
    job = slurm.submit(user="")
    slurm.run("scontrol", "hold", job)
    slurm.run("scontrol", "release", job)
    slurm.wait_for("RUNNING", job)


def test_a_start_that_the_owner_puts_off_after_a_requeue_stays_put_off(slurm, loop, manager):
    job = slurm.submit()
    ticks_until(loop, runs(slurm, job))
    slurm.run("scontrol", "requeue", job, user="alice")
    slurm.wait_for("PENDING", job)
    slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now+5hours", user="alice")
    assert ticks_until(loop, lambda: is_held(slurm, job)) == [WithdrawJob(job)]
    assert manager.observe(time.time()).waiting[0].earliest > time.time() + 4 * 3600


def test_release_needs_no_multifactor_priority(slurm, manager):
    with slurm.configured(("priority/multifactor", "priority/basic")):
        slurm.wait_for("RUNNING", slurm.submit("--nodes=4", gpus=8, partition="gpu"))
        for job in (slurm.submit() for _ in range(2)):
            assert manager.release() == ReleaseResult([f"Job {job} is back in Slurm's hands."], [])


def test_a_job_that_its_owner_holds_while_it_is_pinned_gives_up_its_nodes(slurm, manager):
    ahead = slurm.submit("--nodelist=n1", gpus=8, partition="gpu")
    slurm.wait_for("RUNNING", ahead)
    job = slurm.submit(gpus=8)
    assert not manager.apply([StartJob(job, {"n1": 8})])
    slurm.run("scontrol", "hold", job, user="alice")
    slurm.cancel(ahead)
    seen = manager.observe(time.time())
    assert (seen.waiting, seen.running) == ([], [])
    assert not manager.apply([WithdrawJob(job)])
    assert slurm.shown(job) == ("", " #gpuplan:held:0")


def test_the_first_plugin_still_holds_jobs_for_gpuplan(slurm, loop, manager):
    with slurm.with_plugin(FIRST_PLUGIN.read_text()):
        options = ("--parsable", "-p", "planned", "--gres=gpu:1")
        plain = slurm.run("sbatch", *options, "--wrap=sleep 600 # df -H", user="alice").strip()
        stopped, long = slurm.submit(checkpointable=True), slurm.submit(f"--comment={'x' * 1020}")
        own_holds = [slurm.submit("--hold"), slurm.submit("-H"), slurm.submit("--hold", gpus=0)]
        ticks_until(loop, runs(slurm, plain, stopped, long))
        assert any("has not marked 5 GPU jobs" in found.what for found in manager.check())
        assert not manager.apply([StopJob(stopped)])
        assert [action.job_id for action in ticks_until(loop, runs(slurm, stopped))] == [stopped]
        slurm.run("scontrol", "requeuehold", plain)
        until(lambda: is_held(slurm, plain))
        assert_left_alone(slurm, loop, manager, plain, *own_holds)

        last = slurm.submit()
        until(lambda: manager.release().done)
        slurm.wait_for("RUNNING", last)


def test_a_stopped_job_may_not_return_in_the_second_that_it_was_killed(slurm, loop, manager):
    """Its node would take its new credential for the revoked one, and fail it."""
    job = slurm.submit(checkpointable=True)
    ticks_until(loop, runs(slurm, job))
    assert not manager.apply([StopJob(job)])
    until(lambda: manager.observe(time.time()) and not slurm.shown(job)[0])
    squeue = "squeue", "-h", f"--jobs={job}", "--Format=SubmitTime,EligibleTime"
    requeued, eligible = map(int, slurm.run("env", "SLURM_TIME_FORMAT=%s", *squeue).split())
    assert 2 <= eligible - requeued < 60
    ticks_until(loop, runs(slurm, job))


def test_a_comment_of_1020_characters_is_pinned_held_stopped_and_kept(slurm, loop, manager):
    comment = '{"checkpointable": true, "note": "%s"}' % ("é" * 492)
    assert len(comment.encode()) == 1020
    job = slurm.submit("--hold", f"--comment={comment}")
    slurm.run("scontrol", "release", job, user="alice")
    [start] = ticks_until(loop, lambda: runs(slurm, job)() and slurm.field("%k")[job] == comment)
    assert slurm.field("%n")[job] == next(iter(start.nodes))
    assert not manager.apply([StopJob(job)])
    assert ticks_until(loop, lambda: runs(slurm, job)() and slurm.field("%k")[job] == comment) == [start]


def test_squeue_shows_when_a_job_should_start_and_why_until_it_does(slurm, loop, manager):
    ahead, beside = (slurm.submit("--nodes=2", gpus=8) for _ in range(2))
    ticks_until(loop, runs(slurm, ahead, beside))
    job, other = (slurm.submit("--comment=mine", gpus=8) for _ in range(2))
    loop.tick()
    comment = slurm.field("%k")[job]
    assert comment.startswith("mine #gpuplan:waits:0 Expected to start from 20")
    assert f"job {ahead}" in comment or f"job {beside}" in comment

    slurm.run("scontrol", "hold", job, user="alice")
    manager.release()
    assert slurm.field("%k")[other] == "mine"
    slurm.run("scontrol", "release", job, user="alice")
    slurm.cancel(ahead, other)
    ticks_until(loop, lambda: runs(slurm, job)() and slurm.field("%k")[job] == "mine")


def test_a_job_keeps_its_turn_beside_a_busy_partition_on_the_same_nodes(slurm, loop, impatient):
    ahead = slurm.submit("--nodes=4", gpus=8, partition="gpu", user="bob")
    slurm.wait_for("RUNNING", ahead)
    ours = slurm.submit("--nodes=4", gpus=8)
    time.sleep(1)  # So that it is the older by Slurm's clock.
    theirs = slurm.submit("--nodes=4", "--array=1-5", gpus=8, partition="gpu", user="bob")
    ticks_until(loop, lambda: slurm.states()[ours] == "PENDING")
    assert f"in turn with job {theirs}" in slurm.field("%k")[ours]
    slurm.cancel(ahead)
    slurm.wait_for("RUNNING", ours)

    later = slurm.submit(gpus=8)
    ticks_until(loop, lambda: slurm.states()[later] == "PENDING")
    slurm.run("scontrol", "release", later, user="alice")
    slurm.cancel(theirs)
    ticks_until(loop, lambda: slurm.states()[later] == "HELD")
    slurm.cancel(ours)
    assert [action.job_id for action in ticks_until(loop, runs(slurm, later))] == [later]


def test_a_job_that_is_left_to_slurm_keeps_its_age(slurm, loop, impatient):
    multifactor = "PriorityType=priority/multifactor"
    with slurm.configured((multifactor, f"{multifactor}\nPriorityWeightAge=360000\nPriorityMaxAge=60")):
        slurm.wait_for("RUNNING", slurm.submit("--nodes=4", gpus=8, partition="gpu", user="bob"))
        ours = slurm.submit()
        time.sleep(3)
        theirs = slurm.submit(partition="gpu", user="bob")
        ticks_until(loop, lambda: slurm.states()[ours] == "PENDING")
        priority = slurm.field("%Q")
        assert int(priority[ours]) >= 3 * 100 > int(priority[theirs])


def test_a_job_that_names_two_partitions_can_use_the_other(slurm, loop):
    edit = ("PartitionName=planned Nodes=n[1-4]", "PartitionName=planned Nodes=n[1-2]")
    with slurm.configured(edit):
        ticks_until(loop, runs(slurm, slurm.submit("--nodes=2", gpus=8)))
        job = slurm.submit("--comment=mine", gpus=8, partition="planned,gpu")
        assert ticks_until(loop, runs(slurm, job)) == []
        assert slurm.field("%P %k")[job] == "gpu mine"
