from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gpuplan.ingest.jobs import as_of, to_instants
from gpuplan.model.units import DAY, HOUR, WEEK
from gpuplan.simulation.synthetic.demand import synthetic_demand
from gpuplan.simulation.synthetic.jobs import synthetic_jobs
from gpuplan.training import learners
from gpuplan.training.champions import Models, load_models
from gpuplan.training.drift import Drift, check_drift, cooling_down, note_retrain, recent_score
from gpuplan.training.learners import BacktestScore, demand_learner, run_time_learner, run_time_score
from tests.installations import MONDAY_NOON, small_cluster

SETTINGS = small_cluster(Path("unused"))
START, LATER = MONDAY_NOON - 3 * WEEK, MONDAY_NOON + 2 * DAY


def jobs_until(now, seed, factor=1):
    jobs = synthetic_jobs(SETTINGS, START, now, seed)
    jobs.loc[to_instants(jobs["submitted"]) > MONDAY_NOON, "run_seconds"] *= factor
    return run_time_learner(as_of(jobs, now), "synthetic")


def demand_until(now, seed, factor=1):
    samples = synthetic_demand(SETTINGS, START, now, seed)
    samples.loc[to_instants(samples["time"]) > MONDAY_NOON, "gpus"] *= factor
    return demand_learner(samples, "synthetic", SETTINGS)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("history", "shift"), [(jobs_until, 3), (demand_until, 2)])
def test_a_shift_either_way_is_drift_and_a_steady_history_is_not(history, shift, seed):
    before, trial_start = history(MONDAY_NOON, seed), MONDAY_NOON - 4 * DAY
    model = before.train(trial_start)
    promised = before.score(before.backtest(model, trial_start, MONDAY_NOON))
    for factor in (1, shift, 1 / shift):
        observed = recent_score(history(LATER, seed, factor), model, MONDAY_NOON)
        drift = Drift(before.forecaster, before.score_format, promised, observed)
        assert (drift.judged, drift.found) == (True, factor != 1)


def test_jobs_that_still_run_count_towards_the_error():
    rng = np.random.default_rng(0)
    seconds, age = HOUR * rng.lognormal(1, 1, 4000), rng.uniform(0, 12 * HOUR, 4000)
    backtest = pd.DataFrame({"run_seconds": np.minimum(seconds, age), "lower_bound": age < seconds}).assign(
        team="a",
        submitted=pd.Timestamp(0),
        level=0.5,
        loss=0.0,
        p50_seconds=HOUR,
        last_three_seconds=HOUR,
        history_median_seconds=HOUR,
    )
    misses = np.abs(np.log(seconds / HOUR))
    assert np.median(misses[seconds < age]) < 0.8 * np.median(misses)
    assert run_time_score(backtest).error == pytest.approx(np.median(misses), rel=0.05)


@pytest.mark.parametrize(("evidence", "found"), [(5, False), (15, False), (200, True)])
def test_the_same_gap_is_drift_only_with_enough_evidence(evidence, found):
    assert (
        Drift(
            "run-time",
            learners.RUN_TIME_FORMAT,
            BacktestScore(0.3, 0.9, 200),
            BacktestScore(0.5, 0.7, evidence),
        ).found
        == found
    )


def test_whatever_forecasts_is_held_to_its_own_trial(with_champions, clock):
    models = load_models(with_champions)
    assert [(drift.judged, drift.has_new_history) for drift in check_drift(with_champions, models)] == [
        (False, False)
    ] * 2
    clock.now += 2 * DAY
    champions, priors = check_drift(with_champions, models), check_drift(with_champions, Models())
    assert [(drift.judged, drift.found, drift.has_new_history) for drift in champions] == [
        (True, False, True)
    ] * 2
    # The error is read off a grid, so two forecasters may tie on it.
    better, worse = champions[0].promised, priors[0].promised
    assert better.error <= worse.error
    assert abs(better.p90_coverage - 0.9) < abs(worse.p90_coverage - 0.9)


def test_before_any_trial_there_is_nothing_to_drift_from(installation):
    assert check_drift(installation, Models()) == []


def test_a_retrain_starts_a_cool_down_of_six_hours(installation, clock):
    assert not cooling_down(installation)
    note_retrain(installation)
    # A machine whose clock is behind sees a retrain that seems not to have begun yet.
    for hours, expected in [(-0.1, True), (0, True), (5, True), (6, False)]:
        clock.now = MONDAY_NOON + hours * HOUR
        assert cooling_down(installation) == expected
