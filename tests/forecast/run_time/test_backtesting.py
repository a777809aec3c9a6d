import math
import runpy

import numpy as np
import pytest

from gpuplan.forecast.run_time.backtesting import backtest, calibration, metrics
from gpuplan.forecast.run_time.training import train
from gpuplan.ingest.jobs import to_times
from gpuplan.model.jobs import Attempt
from gpuplan.model.units import DAY, HOUR, WEEK
from tests.forecast.run_time.builders import NOW, job, runs, table
from tests.ingest.job_files import read_jobs


def log_normal_jobs(limit=math.inf):
    seconds = np.random.default_rng(0).lognormal(np.log(HOUR), 1, 2000)
    return table(
        runs(1, min(needed, limit), "timeout" if needed > limit else "completed", NOW - 900 * number)[0]
        for number, needed in enumerate(seconds, start=200)
    )


def test_the_naive_guesses_use_only_jobs_that_had_ended():
    ended = [
        runs(1, hours * HOUR, first=NOW - (9 - day) * DAY)[0] for day, hours in enumerate([100, 1, 2, 4])
    ]
    unfinished = runs(1, 50 * HOUR, first=NOW - HOUR)
    (row,) = backtest(None, table(ended + unfinished + runs(1, 60, first=NOW)), NOW, NOW + 1).itertuples()
    # The 100-hour job was submitted first and ended last.
    assert row.last_three_seconds == pytest.approx((2 * 4 * 100) ** (1 / 3) * HOUR)
    assert row.history_median_seconds == 3 * HOUR


def test_each_job_has_one_row_whatever_became_of_it():
    requeued = job("requeued", NOW - 5 * HOUR)
    attempts = [
        Attempt(requeued, NOW - 5 * HOUR, ended=NOW - 4 * HOUR, outcome="preempted"),
        Attempt(requeued, NOW - 3 * HOUR, number=1, ended=NOW - HOUR, outcome="completed"),
        Attempt(job("running", NOW - 2 * HOUR), NOW - 2 * HOUR),
        Attempt(job("failed", NOW - HOUR), NOW - HOUR, ended=NOW, outcome="failed"),
    ]
    rows = backtest(None, table(attempts, [job("waiting", NOW - 1)]), NOW - DAY, NOW)
    assert rows["id"].tolist() == ["requeued", "running", "failed", "waiting"]
    assert rows["lower_bound"].tolist() == [True, True, False, True]
    assert rows["loss"].notna().tolist() == [True, True, True, False]
    assert np.isfinite(list(metrics(rows).values())).all()


def test_an_empty_window_supports_no_figure():
    rows = backtest(None, table(runs(5, HOUR)), NOW, NOW + DAY)
    assert metrics(rows)["jobs"] == 0
    assert math.isnan(metrics(rows)["loss"])
    assert calibration(rows)["observed"].isna().all()


@pytest.mark.parametrize("limit", [math.inf, 2 * HOUR], ids=["all ended", "a quarter timed out"])
def test_forecasts_are_calibrated_and_lower_bounds_do_not_bias_them(limit):
    # The true median is an hour. Dropping the quarter that timed out would make it 44 minutes.
    jobs, start = log_normal_jobs(limit), NOW - 12 * DAY
    rows = backtest(train(jobs, start), jobs, start, NOW)
    assert rows["p50_seconds"].median() == pytest.approx(HOUR, rel=0.12)
    seen = calibration(rows).query("level <= 0.7")
    np.testing.assert_allclose(seen["observed"], seen["level"], atol=0.05)


def test_the_loss_prefers_the_model_of_the_true_history():
    jobs, start = log_normal_jobs(2 * HOUR), NOW - 12 * DAY
    histories = jobs, jobs.assign(outcome="completed"), jobs.assign(run_seconds=jobs["run_seconds"] / 20)
    true, *wrong = (metrics(backtest(train(past, start), jobs, start, NOW))["loss"] for past in histories)
    assert true < min(wrong)


def test_the_referee_agrees_with_the_figures_on_a_real_trace(reference_data):
    referee, folder = (
        runpy.run_path(str(reference_data / "referee/replay.py")),
        reference_data / "replay/itp02",
    )
    case, jobs = referee["Case"](folder), read_jobs(folder / "jobs.csv")
    allocations = referee["baseline"](case, strict=False)
    starts = dict.fromkeys(case.jobs, case.end + WEEK) | {part.workload: part.start for part in allocations}
    jobs["started"] = to_times(jobs["id"].map(starts))
    rows = backtest(train(jobs, case.start), jobs, case.start, case.end)

    theirs = referee["forecast_figures"](case, allocations, rows.set_index("id").to_dict("index"))
    assert {name: metrics(rows)[name] for name in theirs} == pytest.approx(theirs, abs=0.002)
    assert theirs["log_error"] < min(theirs["log_error_of_last_three"], theirs["log_error_of_history_median"])
    assert 0.85 <= theirs["p90_coverage"] <= 0.95
