"""When a job earns nodes of its own."""

import numpy as np
import pytest

from gpuplan.model.forecasts import ArrivalClass
from gpuplan.model.units import HOUR
from gpuplan.scheduler.state import Progress, SchedulerState
from gpuplan.simulation.metrics import replay_metrics
from tests.scheduler.builders import NOW, Scene, cluster, started
from tests.simulation.builders import replayed, written_case


def behind_small_jobs(**job):
    scene = Scene(cluster(nodes=2)).runs("a", {"node-0": 1}, hours=2).runs("b", {"node-1": 1}, hours=2)
    scene.arrivals = (ArrivalClass(per_hour=0.25, gpus=1, hours=2),)
    return scene.waits("wide", 16, **job)


def test_a_brief_job_earns_a_reservation_sooner_than_a_long_one():
    assert behind_small_jobs(hours=0.1, waited=6).decide().state.reservations
    assert not behind_small_jobs(hours=30, waited=6).decide().state.reservations
    assert behind_small_jobs(hours=30, waited=48).decide().state.reservations


def test_a_stopped_job_earns_its_reservation_anew():
    state = SchedulerState(progress={"wide": Progress(HOUR, NOW - HOUR / 2)})
    assert not behind_small_jobs(hours=30, waited=48).decide(state=state).state.reservations


def test_a_small_job_with_room_yields_to_later_arrivals_for_a_day_and_a_half():
    def starts_after(hours):
        scene = Scene(cluster(nodes=11)).runs("old", {f"node-{n}": 8 for n in range(10)}, hours=500)
        scene.arrivals = (ArrivalClass(per_hour=16, gpus=1, hours=0.5),)
        return list(started(scene.waits("long", 8, hours=100, waited=hours).decide()))

    assert (starts_after(35), starts_after(36)) == ([], ["long"])


@pytest.mark.parametrize("seed", range(2))
def test_wide_jobs_that_run_for_minutes_are_not_starved_in_an_overloaded_synthetic_pool(seed):
    random, first, hours = np.random.default_rng(seed), -120, 120

    def jobs(name, count, gpus, run_hours):
        times = np.sort(random.uniform(first, hours, count))
        return [
            (f"{name}-{n}", at, gpus, random.lognormal(np.log(run_hours), 0.7)) for n, at in enumerate(times)
        ]

    case = written_case(cluster(nodes=9), hours, jobs("small", 150, 8, 12) + jobs("wide", 200, 32, 0.1))
    ours, first_fit = (replay_metrics(replayed(case, policy)) for policy in ("fast", "first-fit"))
    assert ours.mean_wait_hours < first_fit.mean_wait_hours
    assert ours.waits_by_gpus["32"].max_hours < 36 < first_fit.waits_by_gpus["32"].max_hours


def test_nodes_are_reserved_beside_a_job_that_spans_two_pools():
    pools = [{"name": name, "gpus": 8, "pool": name} for name in "ab"]
    scene = Scene(cluster(nodes=pools)).runs("spread", {"a-0": 1, "b-0": 1}, hours=5, managed=False)
    reserved = scene.waits("wide", 8, hours=1, waited=200).publish().state.reservations
    assert [held.job_id for held in reserved.values()] == ["wide"]


def test_a_job_that_spans_two_pools_loads_each_with_its_own_part():
    pools = [{"name": name, "gpus": 8, "pool": name} for name in "ab"]
    scene = Scene(cluster(nodes=pools)).runs("spread", {"a-0": 4, "b-0": 4}, hours=50, managed=False)
    proposal = scene.waits("job", 4, hours=20).propose()
    assert proposal.warning is None and proposal.cost is not None
