"""MIG slices, shards and spot nodes, with the event loop on a real Slurm."""

# ruff: noqa: F811

import time
from contextlib import closing

import pytest
import yaml

from gpuplan.config.connections import SlurmSettings
from gpuplan.controller.loop import EventLoop
from gpuplan.integrations.first_config import first_config
from gpuplan.integrations.slurm.manager import Slurm, discover_slurm
from gpuplan.model.snapshot import StartJob, StopJob
from tests.live.slurm_rig import slurm, started_rig, ticks_until, until  # noqa: F401


@pytest.fixture(scope="module")
def slurm_rig():
    with started_rig(mig=True) as rig:
        yield rig


@pytest.fixture
def loop(slurm, tmp_path):
    """With the pools that `init` finds. The a100s are spot."""
    text, _ = first_config({"slurm": discover_slurm(SlurmSettings(prefix=slurm.prefix()))})
    found = yaml.safe_load(text)
    pools = [pool | {"spot": pool["name"] == "a100"} for pool in found["pools"]]
    with closing(EventLoop(slurm.config(tmp_path, nodes=found["nodes"], pools=pools))) as made:
        yield made


def starts(actions):
    return {action.job_id: action.nodes for action in actions if isinstance(action, StartJob)}


def running(slurm, *jobs):
    return lambda: {slurm.states()[job] for job in jobs} == {"RUNNING"}


def test_slices_and_whole_gpus_of_one_machine_are_planned_and_recorded_apart(slurm, loop):
    manager, began = Slurm(loop.settings, read_only=True), int(time.time())
    whole, three = slurm.submit("-wn4", gpus="h100:4"), slurm.submit(gpus="h100_3g.40gb:3")
    actions = ticks_until(loop, running(slurm, whole, three))
    assert starts(actions) == {whole: {"n4": 4}, three: {"n4@3g.40gb": 3}}
    two = slurm.submit(gpus="h100_3g.40gb:2")
    assert not starts(loop.tick().actions)
    free = manager.observe(time.time()).free_gpus()
    assert (free["n4"], free["n4@3g.40gb"]) == (0, 1)

    slurm.cancel(three)
    assert starts(ticks_until(loop, running(slurm, two))) == {two: {"n4@3g.40gb": 2}}
    (ended,) = until(lambda: [a for a in manager.ended_since(began) if a.job.id == three])
    assert (ended.nodes, ended.job.pools) == ({"n4@3g.40gb": 3}, ("h100_3g.40gb",))


def test_shards_and_whole_gpus_take_from_each_other(slurm, loop):
    manager, began = Slurm(loop.settings, read_only=True), int(time.time())
    whole = slurm.submit("-wn3", gpus=5, partition="gpu")
    shard = slurm.submit("--gres=shard:1", "-wn3", gpus=0, partition="gpu")
    slurm.wait_for("RUNNING", whole, shard)
    free = manager.observe(time.time()).free_gpus()
    assert (free["n3"], free["n3@shard"]) == (2, 5)

    slurm.cancel(shard)
    (ended,) = until(lambda: [a for a in manager.ended_since(began) if a.job.id == shard])
    assert (ended.nodes, ended.job.pools) == ({"n3@shard": 1}, ("h100-shard",))


def test_only_checkpointable_jobs_go_on_spot_and_a_drain_stops_them(slurm, loop):
    plain, pinned = (
        slurm.submit(gpus="a100:8"),
        slurm.submit("--no-requeue", gpus="a100:8", checkpointable=True),
    )
    saves = slurm.submit(gpus="a100:8", checkpointable=True)
    assert list(starts(ticks_until(loop, running(slurm, saves)))) == [saves]
    unplanned = Slurm(loop.settings, read_only=True).observe(time.time()).unplanned
    assert set(unplanned) == {plain, pinned} and "fits only on spot nodes" in unplanned[plain]

    (first,) = slurm.nodes(saves)
    slurm.run("scontrol", "update", f"NodeName={first}", "State=DRAIN", "Reason=spot")
    actions = ticks_until(loop, lambda: running(slurm, saves)() and slurm.nodes(saves) != [first])
    assert [a.reason.text for a in actions if isinstance(a, StopJob)] == [
        f"Its spot node {first} is about to be taken away."
    ]
    assert list(starts(actions)) == [saves]


def test_held_jobs_on_shards_are_planned_and_started(slurm, loop):
    plugin = (slurm.folder / "etc" / "job_submit.lua").read_text()
    with slurm.with_plugin(plugin.replace('{ "gpu" }', '{ "gpu", "shard" }')):
        jobs = [slurm.submit("--gres=shard:2", "-wn3", gpus=0) for _ in range(2)]
        assert starts(ticks_until(loop, running(slurm, *jobs))) == {job: {"n3@shard": 2} for job in jobs}
