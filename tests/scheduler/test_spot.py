"""Spot pools: who may go there, and what a node's notice does."""

from dataclasses import replace

import pytest

from gpuplan.ingest.demand import demand_table
from gpuplan.ingest.jobs import job_table
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.spot import kept_off_spot
from gpuplan.model.units import HOUR, MINUTE
from gpuplan.scheduler.cycle import cycle, propose
from gpuplan.scheduler.state import SchedulerState
from gpuplan.simulation.cluster import SimulatedCluster
from gpuplan.simulation.loading import case_of_history
from tests.scheduler.builders import NOW, Scene, cluster, started, stopped

NODES = [{"name": "own", "gpus": 8, "pool": "own"}, {"name": "spot", "count": 2, "gpus": 8, "pool": "spot"}]
SETTINGS = cluster(
    nodes=NODES, pools=[{"name": "spot", "spot": True}], queues=[{"name": "saves", "checkpointable": True}]
)


def live(scene, spot=("spot-0", "spot-1"), interrupted=()):
    scene.drained |= set(interrupted)
    settings, snapshot, forecasts = scene.inputs()
    snapshot = kept_off_spot(replace(snapshot, interrupted=frozenset(interrupted)), spot, settings.may_stop)
    return settings, snapshot, forecasts, SchedulerState()


def three_jobs():
    scene = Scene(SETTINGS).runs("busy", {"own-0": 8}, 9).waits("plain", 8, 1, waited=5)
    return scene.waits("marked", 8, 1, checkpointable=True).waits("queued", 8, 1, queue="saves")


def test_only_checkpointable_jobs_start_on_spot():
    assert set(started(cycle(*live(three_jobs())))) == {"marked", "queued"}


def test_the_same_holds_in_a_replay():
    scene, simulated = three_jobs(), SimulatedCluster(SETTINGS)
    for job in scene.running[0].job, *scene.waiting:
        simulated.submit(job, HOUR)
    simulated.observe(NOW)
    simulated.start("busy", {"own-0": 8}, NOW)
    decision = cycle(SETTINGS, simulated.observe(NOW), scene.inputs()[2], SchedulerState())
    assert set(started(decision)) == {"marked", "queued"}


def test_a_simulated_job_that_names_only_spot_pools_does_not_get_any_pool_instead():
    scene, simulated = Scene(SETTINGS).waits("plain", 1, 1), SimulatedCluster(SETTINGS)
    simulated.submit(JobSpec("plain", 1, submitted=NOW, pools=("spot",)), HOUR)
    assert not started(cycle(SETTINGS, simulated.observe(NOW), scene.inputs()[2], SchedulerState()))


def test_a_spot_node_among_others_of_its_pool_is_avoided():
    scene = Scene(SETTINGS).runs("busy", {"own-0": 8}, 9).waits("a", 8, 1, waited=1).waits("b", 8, 1)
    assert started(cycle(*live(scene, spot=["spot-0"]))) == {"a": {"spot-1": 8}}


@pytest.mark.parametrize("spot", ["node-0", "node-1"])
def test_a_checkpointable_job_leaves_the_other_nodes_to_jobs_that_need_them(spot):
    scene = Scene(cluster(nodes=2)).waits("saves", 8, 1, waited=5, checkpointable=True).waits("plain", 8, 9)
    starts = started(cycle(*live(scene, spot=[spot])))
    assert starts["saves"] == {spot: 8} and "plain" in starts


def test_a_spot_pool_is_filled_first():
    scene = Scene(SETTINGS).waits("saves", 8, 1, waited=0.1, checkpointable=True).waits("plain", 8, 9)
    assert started(cycle(*live(scene)))["plain"] == {"own-0": 8}


def test_a_job_that_fits_only_on_spot_is_told_so():
    scene = Scene(SETTINGS).waits("wide", 16, 1).waits("named", 1, 1, pools=("spot",)).waits("vast", 64, 1)
    scene.waits("observed", 16, 1, managed=False)
    inputs = live(scene)
    assert set(inputs[1].unplanned) == {"wide", "named"}
    assert "fits only on spot nodes" in inputs[1].unplanned["wide"]
    assert inputs[1].waiting[-1] == scene.waiting[-1]
    assert not started(cycle(*inputs, publish=True))


@pytest.mark.parametrize("with_milp", [False, True])
@pytest.mark.parametrize("age", [MINUTE / HOUR, 5])
def test_a_notice_stops_the_checkpointable_jobs_of_its_node_and_starts_none_there(age, with_milp):
    scene = Scene(SETTINGS).runs("saves", {"spot-0": 4}, 9, age=age, checkpointable=True)
    scene.runs("observed", {"spot-0": 2}, 9, managed=False)
    scene.runs("elsewhere", {"spot-1": 8}, 9, checkpointable=True).runs("busy", {"own-0": 8}, 9)
    scene.waits("next", 2, 1, checkpointable=True, priority=50, waited=3)
    inputs = live(scene, interrupted=["spot-0"])
    decision = cycle(*inputs, propose(*inputs) if with_milp else None, publish=True)

    (stop,) = (action for action in decision.actions if action.job_id == "saves")
    assert stopped(decision) == ["saves"] and not started(decision)
    assert stop.reason.text == "Its spot node spot-0 is about to be taken away."


def test_a_replay_leaves_out_a_job_that_fits_only_on_spot_and_says_so():
    sizes = {"small": (8, False), "wide": (16, False), "saves": (16, True)}
    jobs = [JobSpec(name, gpus, submitted=NOW, checkpointable=saves) for name, (gpus, saves) in sizes.items()]
    ran = job_table([Attempt(job, NOW, ended=NOW + HOUR, outcome="completed") for job in jobs], [], NOW)
    case = case_of_history(SETTINGS, ran, demand_table([]), NOW, NOW + 2 * HOUR)
    assert set(case.jobs["id"]) == {"small", "saves"}
    assert any("Spot pools take only checkpointable jobs" in note for note in case.notes)
