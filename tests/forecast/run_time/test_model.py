import json
import re
from pathlib import Path

import numpy as np
import pytest

from gpuplan.forecast.run_time.backtesting import backtest, metrics
from gpuplan.forecast.run_time.model import RunTimeModel
from gpuplan.forecast.run_time.training import train
from gpuplan.model.errors import GpuplanError
from gpuplan.model.units import DAY, HOUR, MINUTE
from tests.forecast.run_time.builders import NOW, busy_cluster, curve, job, runs, table


@pytest.fixture(scope="module")
def model():
    return train(table(busy_cluster()), NOW)


@pytest.fixture
def saved(model, tmp_path):
    model.save(tmp_path)
    return tmp_path


def test_the_booster_learns_what_peers_cannot_show():
    # Heavy calibration takes a hundred times as long. With no model size, no arithmetic says so.
    light = runs(300, 5 * MINUTE, description={"calibration": "light"})
    heavy = runs(300, 500 * MINUTE, first=NOW - 30 * DAY + 30 * MINUTE, description={"calibration": "heavy"})
    jobs, start = table(light + heavy), NOW - 20 * DAY
    trained = train(jobs, start)
    with_booster, without = (metrics(backtest(model, jobs, start, NOW)) for model in (trained, None))
    assert with_booster["log_error"] < without["log_error"] / 3
    assert with_booster["loss"] < without["loss"]


@pytest.mark.parametrize(
    "history",
    [
        runs(1, HOUR),
        runs(50, 1e-3),
        runs(200, None),
        runs(200, HOUR, "timeout"),
        runs(400, HOUR, "timeout") + runs(50, HOUR, first=NOW - 3 * DAY),
    ],
    ids=["one job", "instant jobs", "all running", "all timed out", "only the latest ended"],
)
def test_any_history_can_be_trained_on(history):
    forecast = curve(history, model=train(table(history, [job("waiting")]), NOW))
    assert 1 <= forecast.quantile(0.5) <= forecast.quantile(0.9) < np.inf


def test_a_long_history_is_sampled_and_still_learned():
    history = runs(7000, 2 * HOUR, every=5 * MINUTE)
    trained = train(table(history), NOW)
    assert trained.parameters()["examples"] <= 9000 < 2 * trained.parameters()["jobs"]
    assert curve(history, model=trained).quantile(0.5) == pytest.approx(2 * HOUR, rel=0.1)


def test_a_loaded_model_forecasts_the_same(model, saved):
    loaded, asked = RunTimeModel.load(saved), job(team="b")
    np.testing.assert_array_equal(curve([], asked, loaded).chances, curve([], asked, model).chances)
    assert loaded.parameters() == model.parameters()
    assert sum(loaded.importance().values()) == pytest.approx(1)


def test_a_model_with_no_booster_replaces_one_that_had_one(saved):
    train(table(), NOW).save(saved)
    assert RunTimeModel.load(saved).importance() == {}


@pytest.mark.parametrize("name", ["run-time.json", "run-time.booster.txt"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:200])])
def test_a_damaged_model_is_refused_by_name(saved, name, damage):
    damage(saved / name)
    with pytest.raises(GpuplanError, match=name):
        RunTimeModel.load(saved)


def test_a_newer_model_asks_for_an_upgrade(saved):
    (saved / "run-time.json").write_text(json.dumps({"format": 2, "new": True}))
    with pytest.raises(GpuplanError, match="Upgrade gpuplan"):
        RunTimeModel.load(saved)


def test_a_folder_that_cannot_be_written_is_named(model, saved):
    with pytest.raises(GpuplanError, match="cannot save"):
        model.save(saved / "run-time.json")


def test_the_training_card_lists_the_22_features(model):
    card = (Path(__file__).parents[3] / "models" / "training.md").read_text()
    listed = re.findall(r"^\| \d+ \| `(\w+)`", card, re.MULTILINE)
    of_other_kinds = {"kind", "algorithm", "calibration", "bits", "tokens_in", "tokens_out"}
    computed_from_the_rest = {"bin", "prior", "baseline"}
    assert len(listed) == 22
    assert set(listed) == set(model.importance()) - of_other_kinds - computed_from_the_rest
