from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuplan.forecast.run_time.model import RunTimeForecaster
from gpuplan.forecast.run_time.training import train
from gpuplan.model.forecasts import KNOT_SECONDS
from gpuplan.model.jobs import Attempt
from gpuplan.model.units import DAY, HOUR, MINUTE, WEEK
from tests.forecast.run_time.builders import NOW, busy_cluster, curve, job, runs, table

LORA = {"variant": "lora", "params_b": 8, "tokens": 2e8}


@pytest.fixture(scope="module")
def model():
    return train(table(busy_cluster()), NOW)


def test_with_no_history_the_range_is_wide():
    forecast = curve([], model=train(table(), NOW))
    assert forecast.quantile(0.5) == pytest.approx(HOUR, rel=0.01)
    assert forecast.quantile(0.9) > 100 * forecast.quantile(0.1)


def test_with_no_history_the_limit_answers():
    forecast = curve([], job(limit_seconds=10 * HOUR))
    assert forecast.quantile(0.5) == pytest.approx(3 * HOUR, rel=0.01)
    assert forecast.at(np.array(9 * HOUR)) > 0 == forecast.at(np.array(12 * HOUR))


@pytest.mark.parametrize("outcome", ["completed", "failed", "cancelled"])
def test_every_ending_that_frees_gpus_by_itself_is_a_run_time(outcome):
    assert curve(runs(30, 10 * MINUTE, outcome)).quantile(0.5) == pytest.approx(10 * MINUTE, rel=0.15)


@pytest.mark.parametrize("outcome", ["timeout", "preempted"])
def test_an_attempt_cut_short_is_a_lower_bound(outcome):
    assert curve(runs(30, 5 * HOUR, outcome)).quantile(0.1) > 5 * HOUR


def test_siblings_that_still_run_outweigh_a_past_of_short_jobs():
    short, burst = runs(100, 10 * MINUTE), runs(20, None, first=NOW - 8 * HOUR, every=1)
    assert curve(short + burst, burst[10].job).quantile(0.5) > 8 * HOUR


def test_once_some_of_a_burst_have_ended_the_rest_are_known():
    mixed = runs(40, MINUTE) + runs(40, 2 * DAY, first=NOW - 30 * DAY + MINUTE)
    ended, waiting = runs(8, 3 * HOUR, first=NOW - 4 * HOUR, every=1), job(submitted=NOW - 4 * HOUR + 8)
    before, after = (
        np.subtract(*curve(past, waiting).at(np.array([2, 4.5]) * HOUR)) for past in (mixed, mixed + ended)
    )
    assert before < 0.1
    assert after > 0.7


def test_a_jobs_own_age_is_left_to_the_caller():
    past, (running,) = runs(30, HOUR), runs(1, None, first=NOW - DAY)
    assert curve([*past, running], running.job).quantile(0.9) == pytest.approx(
        curve(past, running.job).quantile(0.9), rel=0.02
    )


@pytest.mark.parametrize("apart", ["team", "gpus", "user", "name"])
def test_a_job_follows_the_peers_most_like_it(apart):
    def kind(word, gpus):
        return {"team": {"team": word}, "gpus": {"gpus": gpus}}.get(apart, {"description": {apart: word}})

    quick, slow = kind("quick", 1), kind("slow", 8)
    past = runs(40, MINUTE, first=NOW - 3 * DAY, **quick) + runs(40, 9 * HOUR, first=NOW - 3 * DAY, **slow)
    assert curve(past, job(**quick)).quantile(0.5) < HOUR < curve(past, job(**slow)).quantile(0.5)


def test_small_jobs_teach_how_far_off_the_arithmetic_is_for_a_large_one():
    small, large = job(description=LORA), job(description=LORA | {"tokens": 2e9})
    past = runs(30, 3 * curve([], small).quantile(0.5), description=LORA)
    assert curve(past, large).quantile(0.5) == pytest.approx(3 * curve([], large).quantile(0.5), rel=0.15)


def test_the_booster_fades_far_from_the_jobs_that_it_saw(model):
    def correction(tokens):
        asked = job(team="a", description={"params_b": 7, "tokens": tokens})
        return np.abs(curve([], asked, model).chances - curve([], asked).chances).max()

    assert correction(3e10) < correction(1e8) / 20


def test_no_history_of_short_jobs_rules_out_a_week():
    past = runs(500, MINUTE)
    forecast = curve(past, model=train(table(past), NOW))
    assert 0 < forecast.at(np.array(WEEK)) < 1e-3
    assert 2 * WEEK > forecast.quantile(0.1, age=WEEK) > WEEK


values = st.one_of(st.floats(), st.booleans(), st.sampled_from(["", "lora", "gptq", "7", "many", "H100"]))
names = st.sampled_from(
    ["params_b", "tokens", "tokens_out", "variant", "algorithm", "seq_len", "gpu_type", "user"]
)


@settings(max_examples=150)
@given(st.dictionaries(names, values), st.integers(1, 4096), st.none() | st.floats(1, 1e9))
def test_whatever_a_job_says_its_curve_falls_and_is_zero_only_past_its_limit(model, said, gpus, limit):
    asked = job(gpus=gpus, limit_seconds=limit, description=said)
    chances = curve(runs(5, HOUR, description=said), asked, model).chances
    assert (np.diff(chances, prepend=1) <= 0).all()
    assert ((chances > 0) == ((limit or np.inf) >= KNOT_SECONDS)).all()


def test_a_job_that_started_larger_is_a_peer_of_that_size():
    forecaster = RunTimeForecaster(None, table(), NOW - 30 * DAY)
    larger = [replace(attempt, nodes={"node-0": 4}) for attempt in runs(20, HOUR)]
    for attempt in larger:
        forecaster.submitted(attempt.job)
        forecaster.ended(attempt)
    np.testing.assert_allclose(
        forecaster.forecast([job(gpus=4)], NOW)[0].chances, curve(larger, job(gpus=4)).chances
    )


def test_hearing_of_an_event_twice_changes_nothing():
    past = runs(10, HOUR)
    forecaster = RunTimeForecaster(None, table(past), NOW)
    for attempt in past:
        forecaster.submitted(attempt.job)
        forecaster.started(Attempt(attempt.job, attempt.started))
        forecaster.ended(attempt)
    np.testing.assert_array_equal(forecaster.forecast([job()], NOW)[0].chances, curve(past).chances)


def test_no_jobs_get_no_curves():
    assert RunTimeForecaster(None, table(), NOW).forecast([], NOW) == []
