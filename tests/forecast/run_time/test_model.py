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


def bursts_and_loners(burst_seconds, lone_seconds, days):
    """Synthetic jobs of one team and size. Every three hours come eight in a burst, or three apart."""
    attempts, random = [], np.random.default_rng(0)
    for first in np.arange(NOW + days.start * DAY, NOW + days.stop * DAY, 3 * HOUR).tolist():
        in_burst = random.random() < 0.5
        count, seconds, every = (8, burst_seconds, 2) if in_burst else (3, lone_seconds, HOUR)
        attempts += runs(count, seconds, first=first, every=every)
    return attempts


def test_the_booster_tells_jobs_apart_by_how_they_arrive():
    jobs, start = table(bursts_and_loners(10 * MINUTE, 5 * HOUR, range(-30, 0))), NOW - 7 * DAY
    with_booster, without = (metrics(backtest(m, jobs, start, NOW)) for m in (train(jobs, start), None))
    assert with_booster["log_error"] < 0.7 * without["log_error"]


def test_described_jobs_get_the_whole_correction_where_it_wins():
    def tuning(seconds, packed, first):
        said = {"params_b": 7, "tokens": 1e8, "padding_free": packed}
        return runs(300, seconds, first=first, description=said)

    history = tuning(5 * MINUTE, True, NOW - 30 * DAY) + tuning(5 * HOUR, False, NOW - 30 * DAY + 30 * MINUTE)
    manifest = train(table(history), NOW).manifest
    assert (manifest.blend, manifest.described_blend) == (0.5, 1.0)


def test_a_booster_that_loses_on_the_latest_jobs_is_dropped():
    def history(swapped_from):
        """Heavy calibration is the slow kind until that hour, and the quick kind from then on."""
        attempts = []
        for hour, heavy in enumerate((np.random.default_rng(0).random(800) < 0.5).tolist()):
            seconds = 20 * MINUTE if heavy == (hour < swapped_from) else MINUTE
            said = {"calibration": "heavy" if heavy else "light"}
            attempts += runs(1, seconds, first=NOW - (800 - hour) * HOUR, description=said)
        return table(attempts)

    steady, swapped = train(history(800), NOW), train(history(600), NOW)
    assert steady.booster is not None
    assert swapped.booster is None
    assert swapped.parameters()["blend"] == 0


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
    assert trained.parameters()["examples"] <= 7500 < 2 * trained.parameters()["jobs"]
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
    (saved / "run-time.json").write_text(json.dumps({"format": 3, "new": True}))
    with pytest.raises(GpuplanError, match="Upgrade gpuplan"):
        RunTimeModel.load(saved)


def test_a_folder_that_cannot_be_written_is_named(model, saved):
    with pytest.raises(GpuplanError, match="cannot save"):
        model.save(saved / "run-time.json")


def test_the_reference_lists_the_22_features(model):
    page = (Path(__file__).parents[3] / "docs/reference/estimates.md").read_text()
    listed = re.findall(r"`(\w+)`", re.search(r"features of a training job\n\n(.*)", page)[1])
    of_other_kinds = {"kind", "algorithm", "calibration", "bits", "tokens_in", "tokens_out"}
    computed_from_the_rest = {"bin", "prior", "baseline"}
    assert len(listed) == 22
    assert set(listed) == set(model.importance()) - of_other_kinds - computed_from_the_rest
