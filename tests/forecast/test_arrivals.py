"""Arrivals forecast from small synthetic job tables."""

import pytest

from gpuplan.forecast.arrivals import forecast_arrivals
from gpuplan.ingest.jobs import job_table
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.units import DAY, HOUR

START = 20_000 * DAY


def run(name, hour, hours, gpus=1, **request):
    job = JobSpec(name, gpus, submitted=START + hour * HOUR, **request)
    return Attempt(job, job.submitted, ended=job.submitted + hours * HOUR, outcome="completed")


def forecast(attempts, hour, waiting=()):
    now = START + hour * HOUR
    return forecast_arrivals(job_table(attempts, waiting, now), now)


def test_each_size_length_and_pool_has_its_own_class():
    steady = [run(f"s{hour}", hour, 0.5) for hour in range(48)]
    arrays = [run(f"a{i}", i // 6 * 24, 6, gpus=8, priority=3, pools=("fast",)) for i in range(12)]
    small, large = forecast(steady + arrays, hour=48)
    assert (small.per_hour, small.gpus, small.hours, small.burst, small.pools) == (1, 1, 0.5, 1, ())
    assert (large.per_hour, large.gpus, large.hours, large.priority) == (0.25, 8, 6, 3)
    assert (large.burst, large.pools) == (6, ("fast",))


def test_unfinished_jobs_do_not_make_jobs_seem_short():
    # Of these 20-hour jobs, 19 still run and 10 wait. Twelve have yet to be submitted.
    waiting = [JobSpec(f"w{i}", 1, submitted=START + 47 * HOUR) for i in range(10)]
    [only] = forecast([run(f"j{hour}", hour, 20) for hour in range(60)], 48, waiting)
    assert (only.per_hour, only.hours) == pytest.approx((58 / 48, 20))


def test_what_happens_later_changes_nothing():
    def classes(hours):
        return forecast([run(f"j{hour}", hour, 2 if hour % 4 else hours) for hour in range(60)], hour=48)

    assert classes(hours=50) == classes(hours=500) != ()


@pytest.mark.parametrize(("jobs", "hour"), [(0, 48), (5, 48), (100, 12)])
def test_little_history_forecasts_no_arrivals(jobs, hour):
    assert forecast([run(f"j{i}", 0, 1) for i in range(jobs)], hour) == ()


def test_jobs_that_end_at_once_still_have_a_length():
    at_once = [run(f"s{hour}", hour, 0) for hour in range(48)]
    brief, _ = forecast([*at_once, run("long", 0, 20)], hour=48)
    assert 0 < brief.hours < 0.001
