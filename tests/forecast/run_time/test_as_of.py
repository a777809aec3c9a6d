"""Nothing after a time can change a forecast before it, and every way to a forecast gives the same one."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from gpuplan.forecast.run_time.backtesting import backtest
from gpuplan.forecast.run_time.model import RunTimeForecaster
from gpuplan.forecast.run_time.training import train
from gpuplan.model.units import DAY, HOUR
from tests.forecast.run_time.builders import NOW, busy_cluster, runs, table

TRAINED, CUT = NOW - 5 * DAY, NOW - 3 * DAY + 1
ATTEMPTS = busy_cluster()
FORECASTS = ["id", "p50_seconds", "p90_seconds", "last_three_seconds", "history_median_seconds"]


def another_future(cut):
    """The same until `cut`. Then other jobs arrive, and each start, ending and outcome differs."""
    attempts = runs(50, 77, first=cut + 1, every=60, team="a")
    for attempt in ATTEMPTS:
        if attempt.job.submitted <= cut:
            started = attempt.started + HOUR * (attempt.started > cut)
            changed = replace(attempt, started=started, ended=attempt.ended + DAY, outcome="cancelled")
            attempts.append(changed if attempt.ended > cut else attempt)
    return table(attempts)


def unfinished(now):
    return [a.job for a in ATTEMPTS if a.job.submitted <= now < a.ended]


def chances(forecaster, now):
    return np.array([curve.chances for curve in forecaster.forecast(unfinished(now), now)])


@pytest.fixture(scope="module")
def model():
    trained = train(table(ATTEMPTS), TRAINED)
    assert trained.parameters()["blend"] > 0
    return trained


def test_the_future_changes_no_model(model):
    other = train(another_future(TRAINED), TRAINED)
    assert other.booster.model_to_string() == model.booster.model_to_string()
    assert other.manifest == model.manifest


def test_the_future_changes_no_live_forecast(model):
    one, other = (RunTimeForecaster(model, jobs, CUT) for jobs in (table(ATTEMPTS), another_future(CUT)))
    assert len(unfinished(CUT)) > 10
    np.testing.assert_array_equal(chances(one, CUT), chances(other, CUT))


def test_the_future_changes_no_backtested_forecast(model):
    one, other = (backtest(model, jobs, TRAINED, NOW) for jobs in (table(ATTEMPTS), another_future(CUT)))
    before = (one["submitted"] <= pd.Timestamp(CUT, unit="s", tz="UTC")).sum()
    assert before > 100
    pd.testing.assert_frame_equal(one[FORECASTS].head(before), other[FORECASTS].head(before))


def test_a_forecaster_that_knows_the_future_does_not_use_it(model):
    # Training asks its questions in just this way.
    knowing, honest = (RunTimeForecaster(model, table(ATTEMPTS), now) for now in (NOW, CUT))
    np.testing.assert_array_equal(chances(knowing, CUT), chances(honest, CUT))


def test_siblings_that_are_heard_of_out_of_order_give_the_same_forecast(model):
    past = [a for a in ATTEMPTS if a.number == 0 and a.ended < CUT]
    # Ties are broken by the order of hearing, so there are none.
    for time in (lambda a: a.job.submitted, lambda a: a.started, lambda a: a.ended):
        past = list({time(a): a for a in past}.values())
    live = RunTimeForecaster(model, table(), CUT)
    for attempt in reversed(past):
        live.ended(attempt)
        live.forecast([attempt.job], CUT)
    fresh = RunTimeForecaster(model, table(past), CUT)
    np.testing.assert_allclose(chances(live, CUT), chances(fresh, CUT))


def test_events_a_fresh_table_and_a_backtest_all_agree(model):
    live, medians = RunTimeForecaster(model, table(ATTEMPTS), TRAINED), {}

    def arrive(attempt):
        live.submitted(attempt.job)
        medians[attempt.job.id] = live.forecast([attempt.job], attempt.job.submitted)[0].quantile(0.5)

    events = [(a.ended, live.ended, a) for a in ATTEMPTS]
    events += [(a.job.submitted, arrive, a) for a in ATTEMPTS if a.number == 0]
    events += [(a.started, live.started, replace(a, ended=None, outcome=None)) for a in ATTEMPTS]
    for time, tell, attempt in sorted(events, key=lambda event: event[0]):
        if TRAINED < time <= CUT:
            tell(attempt)

    fresh = RunTimeForecaster(model, table(ATTEMPTS), CUT)
    np.testing.assert_allclose(chances(live, CUT), chances(fresh, CUT))
    tested = backtest(model, table(ATTEMPTS), TRAINED + 1, CUT)
    assert dict(zip(tested["id"], tested["p50_seconds"], strict=True)) == pytest.approx(medians)
