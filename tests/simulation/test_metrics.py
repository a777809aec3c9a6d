import pytest

from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.services import DemandSample, Holding
from gpuplan.model.units import HOUR, MINUTE
from gpuplan.reports.replay_findings import details, headline
from gpuplan.simulation.metrics import Trace, replay_metrics
from tests.scheduler.builders import NOW, chat, cluster

JOB = JobSpec("a", 4, submitted=NOW, priority=2)


def judged(held=((0, 4),), wanted=(), jobs=(JOB,), attempts=(), **service):
    """Two hours on 16 GPUs. `held` and `wanted` are (minute, GPUs)."""
    settings = cluster(chat(max_gpus=8, **service), nodes=2)
    holdings = {"chat": [Holding(NOW + at * MINUTE, {"node-1": gpus}) for at, gpus in held]}
    demand = {"chat": [DemandSample(NOW + at * MINUTE, "chat", gpus) for at, gpus in wanted]}
    queued = {job.id: HOUR for job in jobs}
    return replay_metrics(
        Trace(settings, NOW, NOW + 2 * HOUR, jobs, attempts, holdings, demand, {}, {}, queued)
    )


def test_the_worst_five_minutes_and_the_longest_shortfall_may_be_different_spells():
    # Four GPUs are missing for two minutes. Later, one and then half of one for thirty.
    found = judged(wanted=[(0, 4), (10, 8), (12, 4), (60, 5), (70, 4.5), (90, 4)]).services["chat"]
    assert found.worst_five_minutes == pytest.approx(4 * 2 / 5 / 8)
    assert found.longest_shortfall_minutes == 30
    assert found.unmet_demand == pytest.approx(28 / (4 * 120 + 28))


def test_the_worst_five_minutes_may_span_two_bursts():
    found = judged(wanted=[(0, 4), (9, 8), (10, 4), (13, 8), (14, 4)]).services["chat"]
    assert found.worst_five_minutes == pytest.approx(4 * 2 / 5 / 8)
    assert found.longest_shortfall_minutes == 1


def test_a_replica_serves_nothing_while_it_warms_up():
    found = judged(held=[(0, 2), (30, 8)], wanted=[(0, 2), (30, 8)], warmup_minutes=10).services["chat"]
    assert (found.warmup_gpu_hours, found.longest_shortfall_minutes) == (1, 10)
    assert found.worst_five_minutes == pytest.approx(6 / 8)


def test_stopped_work_is_lost_and_work_past_the_end_does_not_count():
    stopped = Attempt(JOB, NOW, {"node-0": 4}, 0, NOW + 0.5 * HOUR, "preempted")
    found = judged(attempts=[stopped, Attempt(JOB, NOW + HOUR, {"node-0": 4}, 1, NOW + 9 * HOUR)])
    assert (found.lost_gpu_hours, found.batch_gpu_hours, found.priority_weighted_gpu_hours) == (2, 4, 8)
    assert (found.mean_wait_hours, found.utilization) == (1, 4 / 32)


def test_the_report_counts_stops_and_the_work_that_they_lose():
    # Two attempts of half an hour are thrown away, and an hour is kept.
    cut = [
        Attempt(JOB, NOW + n * HOUR / 2, {"node-0": 4}, n, NOW + (n + 1) * HOUR / 2, "preempted")
        for n in (0, 1)
    ]
    found = judged(attempts=[*cut, Attempt(JOB, NOW + HOUR, {"node-0": 4}, 2, NOW + 2 * HOUR)])
    table = next(table for table in details({"FIFO": found}) if table.title == "Stops and work lost")
    assert table.rows == [("FIFO", "2", "2", "4", "100.0%")]


def test_the_report_shows_the_worst_five_minutes():
    found = {"FIFO": judged(wanted=[(0, 4), (10, 8), (15, 4)])}
    [table] = (table for table in details(found) if table.title == "Service chat")
    assert table.rows[0][table.header.index("Worst 5 minutes")] == "50%"
    assert "Unmet demand" in headline(found).header


def test_a_job_that_grows_does_no_more_work():
    # On twice its GPUs, an hour does the work of 1.8.
    found = judged(attempts=[Attempt(JOB, NOW, {"node-0": 8}, 0, NOW + HOUR)])
    assert (found.batch_gpu_hours, found.lost_gpu_hours) == (pytest.approx(4 * 1.8), 0)


def test_jobs_that_never_start_wait_until_the_end_and_are_shown_in_bands_of_size():
    jobs = [
        JobSpec(f"j{gpus}", gpus, submitted=NOW + at * HOUR)
        for gpus, at in [(1, 0), (3, 0), (4, 1), (16, 1.5)]
    ]
    found = judged(jobs=jobs)
    assert found.never_started == 4
    table = next(table for table in details({"FIFO": found}) if "size" in table.title)
    assert (table.header, table.rows) == (
        ("Policy", "1", "3-4", "16"),
        [("FIFO", "2.0 h", "1.5 h", "0.50 h")],
    )
