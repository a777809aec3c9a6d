import numpy as np
from numpy.testing import assert_array_equal

from gpuplan.forecast.demand.series import known_series
from gpuplan.model.units import HOUR, MINUTE
from tests.forecast.demand.builders import MONDAY, STEP, table


def test_a_sample_is_known_from_one_step_after_its_time():
    samples = table(MONDAY + np.arange(3) * STEP, [1, 2, 3])
    assert_array_equal(known_series(samples, "chat", MONDAY + 3 * STEP - 1, STEP).gpus, [1, 2])
    assert_array_equal(known_series(samples, "chat", MONDAY + 3 * STEP, STEP).gpus, [1, 2, 3])


def test_a_steps_demand_is_its_maximum_and_a_step_half_known_is_left_out():
    gpus = np.ones(75)
    gpus[[10, 59, 70]] = 5, 7, 9
    series = known_series(table(MONDAY + np.arange(75) * MINUTE, gpus), "chat", MONDAY + 2 * HOUR, STEP)
    assert_array_equal(series.gpus, [5, 7])


def test_each_step_keeps_the_newest_sample_that_was_known_with_it():
    # At 01:30 the sample of 01:00 is known, and it opens a step that is not yet whole.
    samples = table(MONDAY + np.arange(9) * 10 * MINUTE, np.arange(9))
    series = known_series(samples, "chat", MONDAY + 3 * STEP, STEP)
    assert_array_equal(series.gpus, [2, 5])
    assert_array_equal(series.latest, [3, 6])


def test_a_sample_holds_until_the_next():
    samples = table(MONDAY + np.array([0, 40, 70, 100]) * MINUTE, [8, 2, 3, 1])
    assert_array_equal(known_series(samples, "chat", MONDAY + 3 * HOUR, STEP).gpus, [8, 8, 3, 3])


def test_a_long_silence_is_a_gap():
    samples = table(MONDAY + np.array([0, 1, 2, 7, 8]) * HOUR, [1, 2, 3, 4, 5])
    series = known_series(samples, "chat", MONDAY + 9 * HOUR, STEP)
    assert_array_equal(series.gpus, [1, 2, 3, *[np.nan] * 4, 4, 5])


def test_rare_samples_at_odd_times_tell_nothing_of_the_present_step():
    samples = table(MONDAY + np.array([0, 310, 620]) * MINUTE, [1, 2, 3])
    now = MONDAY + 650 * MINUTE
    assert np.isnan(known_series(samples, "chat", now, STEP).at(np.array([now]))).all()


def test_order_repeats_and_other_services_change_nothing():
    samples = table(MONDAY + np.array([2, 0, 1, 1, 1]) * STEP, [3, 1, 2, 2, 9])
    samples.loc[4, "service"] = "search"
    assert_array_equal(known_series(samples, "chat", MONDAY + 2 * HOUR, STEP).gpus, [1, 2, 3])
