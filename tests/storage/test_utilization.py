import numpy as np
import pandas as pd
import pytest

from gpuplan.ingest.jobs import to_times
from gpuplan.ingest.utilization import completed
from gpuplan.model.units import DAY, HOUR, MINUTE
from gpuplan.storage.utilization import Utilization

START = 1_772_409_600


def two_hours(**columns):
    times = to_times(pd.Series(START + MINUTE * np.arange(1, 121)))
    return completed(pd.DataFrame({"time": times, "node": "n", "gpu": "0", **columns}))


def test_samples_are_stored_once_and_gain_measures(engine):
    store = Utilization(engine, "real")
    assert (store.add(two_hours(busy=0.5)), store.add(two_hours(tensor=0.25))) == (120, 0)
    pd.testing.assert_frame_equal(store.read(), two_hours(busy=0.5, tensor=0.25))
    assert len(store.read(START + HOUR, START + HOUR + MINUTE)) == 2
    assert Utilization(engine, "synthetic").read().empty


def test_old_samples_are_folded_into_means_for_each_job(engine):
    store, busy = Utilization(engine, "real"), np.linspace(0, 1, 120)
    store.add(two_hours(busy=busy, job=["a"] * 33 + ["b"] * 87))
    assert store.job_means(START)["busy"].sum() == pytest.approx(busy[:33].mean() + busy[33:].mean())
    assert [store.fold(START + days * DAY) for days in (6, 8, 8, 36)] == [0, 120 - 25, 0, 25 - 3]
    folded = store.read()
    assert folded["busy"].tolist() == pytest.approx([busy[:33].mean(), busy[33:60].mean(), busy[60:].mean()])
    assert (folded["job"].tolist(), folded["tensor"].count()) == (["a", "b", "b"], 0)
