import pytest

from gpuplan.model.jobs import JobSpec
from gpuplan.model.services import DemandSample
from gpuplan.model.snapshot import ScaleService, ServiceUsage, StartJob, StopJob
from gpuplan.model.units import HOUR, MINUTE
from gpuplan.simulation.cluster import SimulatedCluster
from tests.scheduler.builders import NOW, chat, cluster


@pytest.fixture
def simulated():
    simulated = SimulatedCluster(cluster(chat(warmup_minutes=15), nodes=2))
    simulated.submit(JobSpec("job", submitted=NOW + MINUTE, gpus=8), run_seconds=HOUR)
    return simulated


def test_a_job_is_unknown_until_submitted_and_ends_after_its_run_time(simulated):
    assert not simulated.observe(NOW).waiting
    simulated.observe(NOW + 2 * MINUTE)
    simulated.apply([StartJob("job", {"node-0": 8})])
    assert simulated.next_event() == NOW + 62 * MINUTE
    assert not simulated.observe(NOW + 2 * HOUR).running
    assert [attempt.ended for attempt in simulated.ended_since(NOW)] == [NOW + 62 * MINUTE]


def test_applying_twice_starts_a_job_once(simulated):
    for time in (NOW + MINUTE, NOW + 2 * MINUTE):
        simulated.observe(time)
        simulated.apply([StartJob("job", {"node-0": 8})])
    assert [attempt.started for attempt in simulated.observe(NOW + 3 * MINUTE).running] == [NOW + MINUTE]


def test_a_stopped_job_runs_again_from_its_beginning(simulated):
    for minutes, action in [(1, StartJob("job", {"node-0": 8})), (50, StopJob("job"))]:
        simulated.observe(NOW + minutes * MINUTE)
        simulated.apply([action])
    simulated.apply([StartJob("job", {"node-0": 8})])
    assert simulated.next_event() == NOW + 110 * MINUTE
    assert [attempt.number for attempt in simulated.observe(NOW + HOUR).running] == [1]


def test_booking_a_gpu_twice_is_caught(simulated):
    simulated.observe(NOW + MINUTE)
    with pytest.raises(RuntimeError, match="node-1"):
        simulated.apply([StartJob("job", {"node-1": 8})])


def test_demand_is_known_a_step_late(simulated):
    simulated.report_demand([DemandSample(NOW, "chat", 3)])
    simulated.observe(NOW + 29 * MINUTE)
    assert not simulated.demand_since(NOW)
    simulated.observe(NOW + 30 * MINUTE)
    assert len(simulated.demand_since(NOW)) == 1


def test_a_reading_counts_warm_up_but_not_demand_above_the_peak(simulated):
    simulated.report_demand([DemandSample(NOW, "chat", 20)])
    for minutes, gpus in [(0, 2), (30, 8)]:
        simulated.observe(NOW + minutes * MINUTE)
        simulated.apply([ScaleService("chat", {"node-1": gpus})])
    # Six of eight GPUs are cold for half of the second step.
    assert simulated.observe(NOW + 90 * MINUTE).readings == {"chat": ServiceUsage(wanted=8, unmet=3)}
