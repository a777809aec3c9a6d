"""A queue that is steered by priority, and pinning too, on a Slurm with its default scheduling intervals."""

import time
from contextlib import closing

import pytest
from typer.testing import CliRunner

from gpuplan.cli.app import app
from gpuplan.config.settings import Settings
from gpuplan.controller.loop import EventLoop
from gpuplan.integrations.slurm.manager import Slurm
from gpuplan.storage.audit import read_audit
from gpuplan.storage.database import open_database
from tests.live.slurm_rig import slurm, started_rig, ticks_until, until  # noqa: F401

# ruff: noqa: F811

TEAMS = [{"name": "vision", "max_priority": 100}]


@pytest.fixture(scope="module")
def slurm_rig():
    with started_rig(default_intervals=True) as rig:
        yield rig


@pytest.fixture
def config(slurm, tmp_path):
    return slurm.config(tmp_path, control="priority", teams=TEAMS)


def filled(slurm):
    """One job on n1, to be cancelled, and another on all the rest."""
    jobs = [slurm.submit(*nodes, gpus=8, partition="gpu") for nodes in (["-wn1"], ["-N3", "-wn[2-4]"])]
    slurm.wait_for("RUNNING", *jobs)
    return jobs[0]


def factors(slurm):
    rows = slurm.run("sprio", "--noheader", "--format=%i %S").splitlines()
    return {job: int(factor) for job, factor in map(str.split, rows)}


def test_slurm_starts_the_jobs_in_the_plans_order_with_the_planner_gone(slurm, config):
    ahead = filled(slurm)
    routine, urgent, soon = (slurm.submit(gpus=8, partition="gpu", priority=p) for p in (1, 100, 10))
    held = slurm.submit("--hold", gpus=8, partition="gpu", priority=100)
    comments = slurm.field("%k")
    with closing(EventLoop(config)) as loop:
        ticks_until(loop, lambda: len(set(factors(slurm).values())) == 3)
    assert (slurm.field("%k"), slurm.field("%n")[urgent]) == (comments, "")
    status = CliRunner().invoke(app, ["explain", urgent, "--config", str(config)])
    assert "gpuplan sets its priority, and Slurm starts it." in " ".join(status.output.split())
    assert "only observes" not in status.output
    with open_database(loop.settings) as engine:
        assert {(r.action, r.subject) for r in read_audit(engine)} == {
            ("rank", j) for j in (routine, urgent, soon)
        }

    for job in (urgent, soon, routine):
        slurm.cancel(ahead)
        slurm.wait_for("RUNNING", ahead := job)
    assert slurm.states()[held] == "HELD"


def test_an_array_is_ranked_whole_and_an_unchanged_order_changes_nothing(slurm, config):
    ahead = filled(slurm)
    routine = slurm.submit(gpus=8, partition="gpu")
    array = slurm.submit("--array=1-199:2", gpus=8, partition="gpu", priority=100)
    with closing(EventLoop(config)) as loop:
        ticks_until(loop, lambda: factors(slurm).get(array, 0) > factors(slurm).get(routine, 0))
    before = factors(slurm)
    with closing(EventLoop(config)) as restarted:
        assert restarted.tick().actions == ()
    assert factors(slurm) == before
    assert len(before) == 2
    slurm.cancel(ahead)
    slurm.wait_for("RUNNING", f"{array}_1")


def test_release_restores_each_jobs_own_factor(slurm, config):
    filled(slurm)
    plain, favoured, placed, put_on_hold = (slurm.submit(gpus=8, partition="gpu") for _ in range(4))
    own = {plain: 0, favoured: 5000, placed: 2_000_000_000, put_on_hold: 0}
    for job, factor in own.items():
        slurm.run("scontrol", "update", f"JobId={job}", f"SiteFactor={factor}")
    with closing(EventLoop(config)) as loop:
        ticks_until(loop, lambda: len(factors(slurm)) == 4 and min(factors(slurm).values()) > 10**9)
        assert factors(slurm)[placed] == own[placed]
        slurm.run("scontrol", "hold", put_on_hold, user="alice")
        loop.tick()

    result = CliRunner().invoke(app, ["release", "--config", str(config)])
    assert f"Job {favoured} has its own priority back." in result.output
    assert slurm.states()[put_on_hold] == "HELD"
    slurm.run("scontrol", "release", put_on_hold, user="alice")
    assert until(lambda: len(factors(slurm)) == 4 and factors(slurm)) == own


def test_no_job_is_raised_in_another_partition_or_past_an_older_one_without_gpus(slurm, config):
    other = ("PartitionName=planned", "PartitionName=other Nodes=n[1-4]\nPartitionName=planned")
    with slurm.configured(other), closing(EventLoop(config)) as loop:
        filled(slurm)
        first, moved, last = (slurm.submit(gpus=8, partition="gpu") for _ in range(3))
        ticks_until(loop, lambda: min(factors(slurm).values(), default=0) > 10**9)
        slurm.run("scontrol", "update", f"JobId={moved}", "Partition=other", user="alice")
        both = slurm.submit(gpus=8, partition="gpu,other", priority=100)
        ticks_until(loop, lambda: factors(slurm)[moved] == 0)
        assert factors(slurm)[both] == 0

        slurm.cancel(first, moved, last, both)
        whole = slurm.submit("--exclusive", gpus=0, partition="gpu")
        until(lambda: slurm.field("%r")[whole] == "Resources")
        later = [slurm.submit(gpus=8, partition="gpu") for _ in range(2)]
        assert loop.tick()
        assert factors(slurm) == dict.fromkeys([whole, *later], 0)


def test_the_order_outweighs_large_priority_weights(slurm, config):
    weights = "PriorityType=priority/multifactor\nPriorityWeightJobSize=400000000"
    with slurm.configured(("PriorityType=priority/multifactor", weights)), closing(EventLoop(config)) as loop:
        filled(slurm)
        wide = slurm.submit("--nodes=4", "--exclusive", gpus=8, partition="gpu")
        urgent = slurm.submit(partition="gpu", priority=100)
        priority = until(lambda: (found := slurm.field("%Q"))[urgent] != "0" and found)
        assert int(priority[wide]) - int(priority[urgent]) > 10**8
        ticks_until(loop, lambda: int(slurm.field("%Q")[urgent]) > int(slurm.field("%Q")[wide]) > 10**9)


def test_a_queue_that_is_switched_from_holding_lets_its_held_jobs_go(slurm, tmp_path):
    job, own_hold = slurm.submit("--comment=mine"), slurm.submit("--hold")
    config = slurm.config(tmp_path, queues=[{"name": "planned", "apply": True, "control": "priority"}])
    assert any("the plugin held" in found.what for found in Slurm(Settings.load(config)).check())
    with closing(EventLoop(config)) as loop:
        assert ticks_until(loop, lambda: slurm.states()[job] == "RUNNING") == []
    assert (slurm.shown(job), slurm.states()[own_hold]) == (("", "mine"), "HELD")


def test_doctor_names_the_settings_that_would_defeat_the_order(slurm, config):
    def troubles():
        return [found.what for found in Slurm(Settings.load(config)).check() if found.level != "ok"]

    assert troubles() == []
    multifactor = "PriorityType=priority/multifactor"
    with slurm.configured(
        (multifactor, f"{multifactor}\nPriorityWeightAge=900000000"), ("backfill", "builtin")
    ):
        assert [what[:30] for what in troubles()] == [
            "The priority weights add up to",
            "Slurm does not backfill, so a ",
        ]
    with slurm.configured((multifactor, "PriorityType=priority/basic")):
        assert troubles() == ["Slurm's priority plugin takes no SiteFactor."]


def test_pinned_jobs_start_and_an_idle_poll_is_one_request(slurm, tmp_path):
    jobs = [slurm.submit(gpus=8) for _ in range(5)]
    with closing(EventLoop(slurm.config(tmp_path))) as loop:
        actions = ticks_until(loop, lambda: [slurm.states()[job] for job in jobs].count("RUNNING") == 4)
    assert [action.job_id for action in actions] == jobs[:4]

    manager = Slurm(loop.settings)
    manager.observe(time.time())
    before = slurm.requests()
    for _ in range(5):
        manager.observe(time.time())
    assert slurm.requests() - before == 5
