"""When forecasts are made anew, and that the live controller and replay get the same ones."""

from dataclasses import replace

import numpy as np
import pytest

from gpuplan.forecast import demand, run_time
from gpuplan.forecast.refresh import RefreshSchedule, RunTimeCurves
from gpuplan.ingest.demand import demand_table
from gpuplan.ingest.jobs import job_table
from gpuplan.installation import open_installation
from gpuplan.model.jobs import Attempt
from gpuplan.model.services import DemandSample
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import DAY, HOUR, MINUTE
from gpuplan.simulation.case import Case
from gpuplan.simulation.forecasters import LearnedForecasts
from gpuplan.training.champions import Models
from tests.forecast.run_time.builders import NOW, job, runs, table
from tests.installations import small_cluster


@pytest.fixture
def settings(tmp_path):
    return small_cluster(tmp_path)


@pytest.fixture
def curves(settings):
    made = RunTimeCurves(RefreshSchedule(settings, NOW))
    made.read(None, table(runs(10, HOUR)), NOW)
    return made


def snapshot(time, waiting=(), running=()):
    return Snapshot(time, (), holdings={}, waiting=tuple(waiting), running=tuple(running))


def test_a_job_is_forecast_again_at_intervals_that_double_up_to_a_limit(settings):
    schedule, submitted = RefreshSchedule(settings, NOW), NOW + 9.25 * HOUR
    times = {
        schedule.run_time_span(submitted, submitted + hours * HOUR)[0] for hours in np.arange(0, 60, 0.25)
    }
    assert sorted((time - NOW) / HOUR for time in times) == [9.25, 9.5, 10, 12, 16, 24, 32, 48, 64]


def test_an_array_shares_one_curve_until_a_refresh_shows_how_its_first_jobs_ended(curves):
    first, second, *rest = array = [job(f"task-{number}") for number in range(50)]
    at_first = dict(curves.of(snapshot(NOW, [*array, job("larger", gpus=2)])))
    assert len({at_first[each.id] for each in array}) == 1
    assert at_first["larger"] is not at_first[first.id]

    for ended in (first, second):
        curves.forecaster.ended(Attempt(ended, NOW, ended=NOW + 5 * MINUTE, outcome="completed"))
    assert curves.of(snapshot(NOW + 5 * MINUTE, rest))["task-49"] is at_first["task-49"]
    [refreshed] = set(curves.of(snapshot(NOW + HOUR, rest)).values())
    assert refreshed.quantile(0.5) == pytest.approx(5 * MINUTE, rel=0.3)
    assert curves.of(snapshot(NOW + 1.5 * HOUR, rest))["task-49"] is refreshed


def test_an_edited_job_is_forecast_again_at_the_next_step(curves):
    assert curves.of(snapshot(NOW + HOUR, [job()]))["new"].quantile(0.5) > 30 * MINUTE
    limited = job(limit_seconds=10 * MINUTE)
    assert curves.of(snapshot(NOW + 1.5 * HOUR, [limited]))["new"].quantile(0.5) < 15 * MINUTE


def synthetic_attempts():
    """An array, jobs that arrive within a step, and one that is stopped and starts again with another."""

    def attempt(name, submitted, started, ended, outcome="completed", number=0):
        made = job(name, NOW + submitted * MINUTE)
        return Attempt(made, NOW + started * MINUTE, {}, number, NOW + ended * MINUTE, outcome)

    return [
        attempt("first", 0, 0, 100),
        attempt("task-b", 5, 5, 12),
        attempt("task-a", 5, 5, 40, "preempted"),
        attempt("task-a", 5, 70, 130, number=1),
        attempt("task-c", 5, 12, 130),
        attempt("soon", 20, 70, 75),
        attempt("late", 80, 100, 130),
    ]


def as_numbers(forecasts, seen):
    jobs = [*seen.waiting, *(attempt.job for attempt in seen.running)]
    curves = [forecasts.run_times[each.id].chances for each in jobs]
    return np.concatenate([*curves, forecasts.demand["chat"].quantiles.ravel()])


def test_replay_the_event_loop_and_a_new_process_all_forecast_the_same(settings, monkeypatch):
    monkeypatch.setattr(run_time, "train", lambda *_: run_time.RunTimeModel())
    monkeypatch.setattr(demand, "train", lambda *_: demand.DemandModel())
    past, attempts = table(runs(40, 20 * MINUTE, first=NOW - 3 * DAY)), synthetic_attempts()
    times = NOW + np.arange(-8 * DAY, 3 * HOUR, 10 * MINUTE)
    samples = demand_table([DemandSample(time, "chat", 3 + np.sin(time)) for time in times])
    replay, loop = LearnedForecasts(Case(settings, NOW, NOW + DAY, past, samples)), Models()
    with open_installation(settings) as installation:
        installation.history.add_jobs(past)
        installation.history.add_demand(samples)
        for now in NOW + MINUTE * np.array([0, 5, 12, 20, 30, 40, 60, 70, 75, 80, 90, 100, 120]):
            ended = [a for a in attempts if a.ended == now]
            running = [replace(a, ended=None, outcome=None) for a in attempts if a.started < now < a.ended]
            later = {a.job.id: a.job for a in attempts if a.job.submitted <= now <= a.started}
            seen = snapshot(now, [j for j in later.values() if j not in [a.job for a in running]], running)
            installation.history.add_jobs(job_table(ended, (), now))

            replayed = replay.forecasts(seen, ended)
            for models in (loop, Models()):
                live = models.forecast(installation, seen)
                np.testing.assert_allclose(as_numbers(live, seen), as_numbers(replayed, seen), rtol=1e-9)
                assert live.arrivals == replayed.arrivals != ()
            for started in (a for a in attempts if a.started == now):
                replay.started(replace(started, ended=None, outcome=None))
