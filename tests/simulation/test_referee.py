"""A replay's figures are the independent referee's, with stops, sizes, pools and warm-up."""

from dataclasses import asdict

import pytest

from gpuplan.model.units import DAY, HOUR, iso
from gpuplan.reports.replay import write_allocations, write_forecasts
from gpuplan.scheduler.baselines import fifo, least_attained_service
from gpuplan.scheduler.baselines.turn import baseline
from gpuplan.simulation.case import load_case
from gpuplan.simulation.forecasters import LearnedRunTimesAndPresentDemand
from gpuplan.simulation.metrics import replay_metrics
from gpuplan.simulation.replay import simulate
from tests.simulation.builders import referee, replayed

pytestmark = pytest.mark.usefixtures("quick_training")


@baseline
def restless(turn):
    """Stop each checkpointable job every two hours, and start each job on the most GPUs that are free."""
    for attempt in turn.snapshot.running:
        if attempt.job.checkpointable and turn.snapshot.time - attempt.started >= 2 * HOUR:
            turn.stop(attempt)
    for job in turn.snapshot.waiting:
        sizes = [gpus for gpus in (4 * job.gpus, 2 * job.gpus) if gpus <= (job.max_gpus or 0)]
        blocks = (turn.free_block(job, gpus=gpus) for gpus in (*sizes, job.gpus))
        if block := next(filter(None, blocks), None):
            turn.start(job, block)


@pytest.fixture
def judge(reference_data, tmp_path):
    """Replay the first three days of a case in the suite. Gives the case, the trace and the verdict."""

    def run(name, policy):
        folder = reference_data / "suite" / name
        whole = load_case(folder)
        case = whole.until(whole.start + 3 * DAY)
        trace = simulate(case, policy, LearnedRunTimesAndPresentDemand(case))
        write_allocations(trace, tmp_path / "allocations.csv")
        write_forecasts(trace, tmp_path / "forecasts.csv")
        return case, trace, referee(reference_data, folder, tmp_path, iso(case.end))

    return run


def assert_same_figures(trace, judged):
    ours = asdict(replay_metrics(trace))
    assert {key: ours[key] for key in judged} == pytest.approx(judged, abs=1e-5)


def test_stops(judge):
    _, trace, verdict = judge("stoppable-itp02", least_attained_service)
    assert verdict["replay"]["lost_gpu_hours"] > 0
    assert_same_figures(trace, verdict["replay"])


def test_sizes_and_priorities(judge):
    _, trace, verdict = judge("mixed-itp02", restless)
    grown = {attempt.outcome for attempt in trace.attempts if attempt.gpus > attempt.job.gpus}
    assert {"preempted", "completed"} <= grown
    assert_same_figures(trace, verdict["replay"])


def test_warm_up(judge):
    _, trace, verdict = judge("bursty-itp02", least_attained_service)
    assert all(service.warmup_gpu_hours > 0 for service in replay_metrics(trace).services.values())
    assert verdict["replay"]["unmet_demand"] > 0
    assert_same_figures(trace, verdict["replay"])


def test_fifo_and_first_fit_keep_a_queue_for_each_pool_as_the_referees_do(judge):
    case, trace, verdict = judge("partitioned-philly", fifo)
    assert verdict["fifo"]["mean_wait_hours"] > verdict["first_fit"]["mean_wait_hours"]
    assert_same_figures(trace, verdict["replay"])
    assert_same_figures(trace, verdict["fifo"])
    assert_same_figures(replayed(case, "first-fit"), verdict["first_fit"])
