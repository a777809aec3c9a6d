import json
import math

import numpy as np
import pandas as pd
import pytest

from gpuplan.forecast.demand import training
from gpuplan.forecast.demand.backtesting import QUANTILE_COLUMNS, backtest, calibration, metrics
from gpuplan.forecast.demand.model import DemandModel, forecast
from gpuplan.forecast.demand.training import train
from gpuplan.ingest.demand import demand_table
from gpuplan.model.errors import GpuplanError
from gpuplan.model.units import DAY, MINUTE, WEEK
from tests.forecast.demand.builders import MONDAY, STEP, chat, synthetic, table


@pytest.fixture(scope="module")
def samples():
    return synthetic(MONDAY - 4 * WEEK, MONDAY + 3 * WEEK)


@pytest.fixture(scope="module")
def model(samples):
    return train(samples, [chat(), chat(name="new")], MONDAY, STEP)


def test_on_synthetic_demand_it_is_calibrated_and_beats_last_week_and_the_bare_profile(model, samples):
    learned, bare = (backtest(m, samples, [chat()], MONDAY, MONDAY + 3 * WEEK, STEP) for m in (model, None))
    figures = metrics(learned)
    assert figures["weighted_error"] < 0.9 * figures["weighted_error_of_last_week"]
    assert figures["loss"] < metrics(bare)["loss"]
    observed = calibration(learned).set_index("level")["observed"]
    assert 0.85 <= observed[0.9] == figures["p90_coverage"] <= 0.96
    assert observed[0.995] >= 0.985


def test_the_next_step_is_sharper_than_the_same_time_tomorrow(model, samples):
    week = forecast(model, samples, chat(), MONDAY + DAY / 2, STEP)
    width = week.quantile(0.9) - week.quantile(0.1)
    assert width[0] < 0.8 * width[48]


def wandering(until):
    """Synthetic demand every ten minutes, which jumps to a new level about every three hours."""
    random, times = np.random.default_rng(0), np.arange(until - 4 * WEEK, until + 1, 10 * MINUTE)
    return table(times, random.uniform(5, 35, len(times))[np.cumsum(random.random(len(times)) < 1 / 18)])


def test_a_burst_in_a_step_that_is_only_partly_known_raises_the_next_forecast():
    past = wandering(MONDAY - STEP)
    past.loc[past.index[-7:], "gpus"] = 10.0
    burst = past.assign(gpus=past["gpus"].mask(past.index == past.index[-1], 30.0))
    trained, forecaster = (
        train(past, [chat()], MONDAY, STEP),
        lambda *given: forecast(*given, chat(), MONDAY, STEP),
    )
    assert forecaster(trained, burst).quantile(0.9)[0] > forecaster(trained, past).quantile(0.9)[0] + 3
    assert np.array_equal(forecaster(None, burst).quantiles, forecaster(None, past).quantiles)


def test_boosters_that_lose_on_recent_days_are_not_used(samples, monkeypatch):
    boost = training._boost

    def guessing(examples, level):
        booster, unseen = boost(examples, level)
        return booster, np.random.default_rng(0).normal(0, 20, len(unseen))

    monkeypatch.setattr(training, "_boost", guessing)
    lost = train(samples, [chat()], MONDAY, STEP)
    assert not lost.services["chat"].weights.any()
    assert np.array_equal(*(forecast(m, samples, chat(), MONDAY, STEP).quantiles for m in (lost, None)))


def test_a_model_of_format_1_weighs_every_lead_by_its_days(model, tmp_path):
    model.save(tmp_path)
    manifest = json.loads((tmp_path / "demand.json").read_text())
    stored = {"tails": manifest["services"]["chat"]["tails"], "days": 42}
    (tmp_path / "demand.json").write_text(json.dumps(manifest | {"version": 1, "services": {"chat": stored}}))
    assert DemandModel.load(tmp_path).services["chat"].weights.tolist() == [0.75] * 5


def test_a_backtest_repeats_the_forecasts_of_its_origins_and_stops_at_its_end(model, samples):
    rows = backtest(model, samples, [chat(), chat(name="new")], MONDAY, MONDAY + 3 * STEP, STEP)
    assert len(rows) == 3 + 2 + 1
    assert (
        rows["p90"][:3].tolist() == forecast(model, samples, chat(), MONDAY, STEP).quantile(0.9)[:3].tolist()
    )
    assert rows["actual"][:3].tolist() == samples["gpus"][4 * 336 :][:3].tolist()
    assert rows["last_week"][:3].tolist() == samples["gpus"][3 * 336 :][:3].tolist()


def test_metrics_are_shares_of_the_demand():
    # Every quantile says 10. Demand of 8 and 12 misses by 4 in 20, and the pinball loss is half that.
    rows = pd.DataFrame(
        {"actual": [8, 12], "last_week": [2, 16]} | dict.fromkeys(QUANTILE_COLUMNS.values(), 10)
    )
    assert metrics(rows) == pytest.approx(
        {
            "weighted_error": 0.2,
            "weighted_error_of_last_week": 0.5,
            "p90_coverage": 0.5,
            "p98_coverage": 0.5,
            "loss": 0.1,
        }
    )


def test_with_no_history_a_model_still_saves_and_a_backtest_has_no_figures(tmp_path):
    nothing = demand_table([])
    train(nothing, [chat()], MONDAY, STEP).save(tmp_path)
    model = DemandModel.load(tmp_path)
    assert model.parameters()["trees"] == 0
    assert math.isnan(metrics(backtest(model, nothing, [chat()], MONDAY, MONDAY + DAY, STEP))["loss"])


def test_a_saved_model_forecasts_the_same(model, samples, tmp_path):
    model.save(tmp_path)
    loaded = DemandModel.load(tmp_path)
    assert np.array_equal(*(forecast(m, samples, chat(), MONDAY, STEP).quantiles for m in (model, loaded)))
    assert loaded.parameters() == model.parameters()
    assert sum(loaded.importance().values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("demand-p50.txt", lambda text: text[: len(text) // 2], "damaged"),
        ("demand.json", lambda text: text[:40], "damaged"),
        ("demand.json", lambda text: "[]", "damaged"),
        ("demand.json", lambda text: text.replace('"tails": [', '"tails": [[1],'), "damaged"),
        ("demand.json", lambda text: text.replace('"version": 2', '"version": 3'), "Upgrade gpuplan"),
        ("demand.json", lambda text: text.replace('"weights": [', '"weights": [2,'), "damaged"),
    ],
)
def test_a_broken_or_newer_model_is_refused(model, tmp_path, name, damage, message):
    model.save(tmp_path)
    (tmp_path / name).write_text(damage((tmp_path / name).read_text()))
    with pytest.raises(GpuplanError, match=message):
        DemandModel.load(tmp_path)


def test_a_missing_model_is_refused(tmp_path):
    with pytest.raises(GpuplanError, match="missing"):
        DemandModel.load(tmp_path / "absent")
