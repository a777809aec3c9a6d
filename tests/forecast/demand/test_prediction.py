import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from gpuplan.forecast.demand.model import forecast
from gpuplan.forecast.demand.training import train
from gpuplan.ingest.demand import demand_table
from gpuplan.ingest.jobs import to_instants
from gpuplan.model.units import DAY, HOUR, MINUTE, WEEK, iso
from tests.forecast.demand.builders import (
    MONDAY,
    STEP,
    at,
    chat,
    office_hours,
    quantile_at,
    synthetic,
    table,
)


def about(gpus):
    return pytest.approx(gpus, rel=0.15)


def test_a_week_is_forecast_from_the_start_of_the_present_step():
    week = forecast(None, office_hours(MONDAY), chat(), MONDAY + 10 * MINUTE, STEP)
    assert (week.start, week.quantiles.shape, week.warning) == (MONDAY, (336, 9), None)
    night, monday, saturday = (quantile_at(week, MONDAY + hours * HOUR) for hours in (3, 12, 5 * 24 + 12))
    assert (night, monday, saturday) == (about(4), about(20), about(4))


def test_later_samples_change_neither_the_model_nor_the_forecast():
    samples = synthetic(MONDAY - 2 * WEEK, MONDAY + DAY, every_seconds=600)
    later = to_instants(samples["time"]) > MONDAY - STEP

    def quantiles(given):
        return forecast(train(given, [chat()], MONDAY, STEP), given, chat(), MONDAY, STEP).quantiles

    assert np.array_equal(
        quantiles(samples[~later]), quantiles(samples.assign(gpus=samples["gpus"] + 99 * later))
    )


def test_an_hourly_sample_already_tells_the_second_half_of_its_hour():
    samples = synthetic(MONDAY - 2 * WEEK, MONDAY + DAY, every_seconds=HOUR)
    present, following = forecast(None, samples, chat(), MONDAY + STEP, STEP).quantiles[:2]
    assert set(present) == set(samples.loc[to_instants(samples["time"]) == MONDAY, "gpus"])
    assert following[0] < following[-1]


@pytest.mark.parametrize(
    ("samples", "reason"),
    [
        (demand_table([]), "less than a week"),
        (office_hours(MONDAY, weeks=0.5), "less than a week"),
        (office_hours(MONDAY - 6 * HOUR), "no demand sample since 2026-03-01T17:00:00Z"),
    ],
)
def test_a_service_keeps_its_peak_without_fit_samples(samples, reason):
    week = forecast(train(samples, [chat()], MONDAY, STEP), samples, chat(), MONDAY, STEP)
    assert np.all(week.quantiles == 40)
    assert reason in week.warning


def test_a_service_keeps_its_peak_at_times_of_day_that_were_never_recorded():
    samples = office_hours(MONDAY)
    week = forecast(None, samples[~samples["time"].dt.hour.between(2, 6)], chat(), MONDAY, STEP)
    assert (quantile_at(week, MONDAY + 4 * HOUR), quantile_at(week, MONDAY + 12 * HOUR)) == (40, about(20))
    assert "some times of day" in week.warning


def test_a_gap_is_not_learned_as_low_demand():
    samples = office_hours(MONDAY)
    times = to_instants(samples["time"])
    week = forecast(None, samples[~times.between(MONDAY - WEEK, MONDAY - 2 * DAY)], chat(), MONDAY, STEP)
    assert quantile_at(week, MONDAY + 12 * HOUR) == about(20)


def test_a_surge_raises_the_next_steps_without_retraining_and_beyond_the_peak():
    now = MONDAY + 13 * HOUR
    samples = synthetic(MONDAY - 4 * WEEK, now)
    model = train(samples, [chat()], MONDAY, STEP)
    surge = samples.assign(
        gpus=samples["gpus"] * np.where(to_instants(samples["time"]) >= now - 2 * HOUR, 2, 1)
    )
    usual, raised = (forecast(model, given, chat(), now, STEP).quantile(0.9)[0] for given in (samples, surge))
    assert raised > max(1.6 * usual, chat().max_gpus)


@pytest.mark.parametrize(
    ("now", "opening"),
    [("2026-03-28T12:00Z", "2026-03-30T07:00Z"), ("2026-10-24T12:00Z", "2026-10-26T08:00Z")],
)
def test_the_profile_follows_the_local_clock_across_a_change(now, opening):
    samples = office_hours(at(now), zone="Europe/Berlin")
    week = forecast(None, samples, chat(time_zone="Europe/Berlin"), at(now), STEP)
    assert (quantile_at(week, at(opening) - STEP), quantile_at(week, at(opening))) == (about(4), about(20))


def test_a_holiday_is_forecast_as_a_day_off():
    now, good_friday = at("2026-04-01T00:00Z"), at("2026-04-03T12:00Z")
    week = forecast(None, office_hours(now), chat(holidays="de"), now, STEP)
    assert (quantile_at(week, good_friday - DAY), quantile_at(week, good_friday)) == (about(20), about(4))


@pytest.mark.parametrize(("change", "gpus"), [({"factor": 1.5}, 30), ({"gpus": 15}, 35)])
def test_an_announced_event_raises_its_own_steps(change, gpus):
    start = MONDAY + 11 * HOUR
    service = chat(events=[{"start": iso(start), "end": iso(start + HOUR), **change}])
    week = forecast(None, office_hours(MONDAY), service, MONDAY, STEP)
    medians = [quantile_at(week, start + steps * STEP) for steps in (-1, 0, 1, 2)]
    assert medians == [about(20), about(gpus), about(gpus), about(20)]


def test_a_past_event_is_not_expected_again():
    samples = office_hours(MONDAY)
    samples.loc[to_instants(samples["time"]) >= MONDAY - DAY, "gpus"] *= 9
    service = chat(events=[{"start": iso(MONDAY - DAY), "end": iso(MONDAY), "factor": 3}])
    assert quantile_at(forecast(None, samples, service, MONDAY, STEP), MONDAY + 12 * HOUR) == about(20)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"holidays": "Germany"}, "ISO code"),
        ({"holidays": "US-ZZ"}, "ISO code"),
        ({"events": [{"start": "2026-03-02T10:00Z", "end": "2026-03-02T09:00Z", "gpus": 1}]}, "after start"),
        ({"events": [{"start": "2026-03-02T10:00Z", "end": "2026-03-02T11:00Z"}]}, "changes nothing"),
        ({"events": [{"start": "2026-03-02T10:00", "end": "2026-03-02T11:00Z", "gpus": 1}]}, "timezone"),
    ],
)
def test_unclear_holidays_and_events_are_refused(given, message):
    with pytest.raises(ValidationError, match=message):
        chat(**given)


@pytest.mark.parametrize("gpus", [0, 4])
def test_constant_demand_needs_no_headroom(gpus):
    samples = office_hours(MONDAY, weeks=2).assign(gpus=float(gpus))
    assert np.all(
        forecast(train(samples, [chat()], MONDAY, STEP), samples, chat(), MONDAY, STEP).quantiles == gpus
    )


@settings(max_examples=15)
@given(
    seed=st.integers(0, 1000),
    days=st.integers(0, 20),
    every=st.sampled_from([7 * MINUTE, HOUR, 3 * HOUR, DAY]),
    step=st.sampled_from([5 * MINUTE, STEP, 50 * MINUTE, 4 * HOUR]),
    zone=st.sampled_from(["UTC", "America/Santiago", "Asia/Kathmandu"]),
    kept=st.sampled_from([0.3, 0.9, 1]),
)
def test_any_history_gives_ordered_quantiles_for_a_week(seed, days, every, step, zone, kept):
    random = np.random.default_rng(seed)
    now = MONDAY + random.uniform(0, 52 * WEEK)
    times = np.arange(now // DAY * DAY - days * DAY, now, every)
    times = times[random.random(len(times)) < kept]
    samples = table(times, random.pareto(1.5, len(times)).round())
    service = chat(time_zone=zone)
    week = forecast(train(samples, [service], now - 2 * DAY, step), samples, service, now, step)
    assert week.start <= now < week.start + step
    assert len(week.quantiles) * step >= WEEK
    assert np.all(np.isfinite(week.quantiles))
    assert np.all(np.diff(week.quantiles, prepend=0) >= 0)


def test_a_surge_is_covered_even_where_past_errors_never_lasted():
    samples = office_hours(MONDAY + 12 * HOUR)
    samples["gpus"] *= np.random.default_rng(0).lognormal(0, 0.1, len(samples))
    samples.loc[samples.index[-3:], "gpus"] = 40
    assert forecast(None, samples, chat(), MONDAY + 12 * HOUR, STEP).quantile(0.9)[0] > 36
