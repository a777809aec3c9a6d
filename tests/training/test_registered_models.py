"""Registered models as their users see them, through `mlflow.pyfunc.load_model`."""

import json
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.scoring_server import invocations

from gpuplan.config.settings import Settings
from gpuplan.forecast.demand import DemandModel
from gpuplan.forecast.run_time import RunTimeModel
from gpuplan.model.errors import InputError
from gpuplan.training.registry import Registry, package
from gpuplan.training.tracking import MlflowRun, open_mlflow
from tests.compatibility.probes import MODELS
from tests.compatibility.recorded import unpack

JOBS = pd.DataFrame(
    {
        "id": ["ended", "plain", "large"],
        "submitted": ["2025-03-03T09:00Z", "2025-03-03T12:00Z", "2025-03-03T12:00Z"],
        "gpus": [1, 1, 4],
        "run_seconds": [600, None, None],
    }
)
HOURS = pd.date_range("2025-02-17", periods=14 * 24, freq="h")
DEMAND = pd.DataFrame({"time": HOURS, "service": "chat", "gpus": 2 + HOURS.hour // 8})
TIMES = pd.to_datetime(JOBS["submitted"])
DESCRIBED = {"kind": "training", "params_b": 8, "tokens": [None, 2e8, 4e9], "variant": "lora"}
ACCEPTED = {
    "run-time": [
        JOBS,
        JOBS[["id", "submitted", "gpus"]],
        JOBS.assign(id=[1, 2, 3], gpus=[1.0, 1.0, 4.0], limit_seconds=900, priority=2),
        JOBS.assign(submitted=TIMES.dt.tz_convert("Asia/Tokyo"), deadline=pd.NaT),
        JOBS.assign(submitted=TIMES.dt.tz_localize(None), team=pd.Categorical(["a", "a", None])),
        JOBS.assign(team=["a", "a", None], max_gpus=[None, 2, 8], checkpointable=[True, None, False]).astype(
            {"id": "string", "team": "string", "max_gpus": "Int64", "checkpointable": "boolean"}
        ),
        JOBS.assign(user=["u", "u", "v"], name=["sweep-1", "sweep-2", None], colour="red"),
        JOBS.assign(**DESCRIBED),
        JOBS.astype(object).set_axis([7, 7, 3]),
        JOBS.head(1),
        JOBS.head(0),
        JOBS.assign(submitted=[None, *JOBS["submitted"][1:]]),
    ],
    "demand": [
        DEMAND,
        DEMAND.assign(time=HOURS.tz_localize("America/Chicago"), gpus=DEMAND["gpus"].astype("float32")),
        DEMAND.assign(time=HOURS.strftime("%Y-%m-%dT%H:%M+02:00"), note="extra").convert_dtypes(),
        DEMAND.assign(service=pd.Categorical(DEMAND["service"]), gpus=DEMAND["gpus"].where(HOURS.hour != 3)),
        DEMAND.tail(5),
    ],
}


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """For each forecaster, release 0.1's model, and the same trained files as they are packaged now."""
    folder, found = unpack(tmp_path_factory.mktemp("models")) / "simulated", {}
    with open_mlflow(Settings.load(folder / "gpuplan.yaml")) as client:
        for forecaster, load in {"run-time": RunTimeModel.load, "demand": DemandModel.load}.items():
            name, run = MODELS[forecaster], MlflowRun(client, "", "", folder / forecaster)
            old = mlflow.pyfunc.load_model(client.get_model_version_download_uri(name, "1"))
            package(run, forecaster, Registry(client, name).load("1", load).model.save, old.model_config)
            found[forecaster] = old, mlflow.pyfunc.load_model(str(run.folder / "model")), run.folder / "model"
    return found


@pytest.mark.parametrize(
    ("forecaster", "index"),
    [(name, index) for name, tables in ACCEPTED.items() for index in range(len(tables))],
)
def test_a_table_that_release_0_1_took_gets_the_same_forecast(twins, forecaster, index):
    (old, new, _), table = twins[forecaster], ACCEPTED[forecaster][index]
    expected = old.predict(table)
    pd.testing.assert_frame_equal(new.predict(table)[expected.columns], expected)


def test_pandas_own_missing_value_is_taken_too(twins):
    model = twins["run-time"][1]
    pd.testing.assert_frame_equal(model.predict(JOBS.convert_dtypes()), model.predict(JOBS))


def test_the_limits_of_an_inference_job_reach_the_model(tmp_path):
    run = MlflowRun(None, "", "", tmp_path)
    package(run, "run-time", RunTimeModel().save, {})
    model = mlflow.pyfunc.load_model(str(tmp_path / "model"))
    job = JOBS.tail(1).assign(kind="batch_inference", params_b=8, tokens_out=1e8)
    free, one_at_a_time = (model.predict(t)["p50_seconds"].item() for t in (job, job.assign(concurrency=1)))
    assert one_at_a_time > 10 * free


def test_columns_that_describe_a_job_reach_the_model(twins):
    model = twins["run-time"][1]
    assert not np.allclose(*(model.predict(t)["p50_seconds"] for t in (JOBS, JOBS.assign(**DESCRIBED))))


@pytest.mark.parametrize("forecaster", ACCEPTED)
def test_the_input_example_gives_the_signatures_outputs_also_when_served(twins, forecaster):
    _, model, folder = twins[forecaster]
    result = model.predict(model.input_example)
    assert list(result) == model.metadata.get_output_schema().input_names()
    assert len(result) and result.notna().all(axis=None)
    request = Path(folder, "serving_input_example.json").read_text()
    served = invocations(request, "application/json", model, model.metadata.get_input_schema())
    assert len(json.loads(served.response)["predictions"]) == len(result)


@pytest.mark.parametrize(
    ("forecaster", "column"),
    [("run-time", name) for name in ("id", "submitted", "gpus")] + [("demand", name) for name in DEMAND],
)
def test_a_missing_column_is_named(twins, forecaster, column):
    with pytest.raises(MlflowException, match=rf"missing inputs \['{column}'\]"):
        twins[forecaster][1].predict(ACCEPTED[forecaster][0].drop(columns=column))


@pytest.mark.parametrize(
    ("forecaster", "table", "column"),
    [
        ("run-time", JOBS.assign(submitted="soon"), "submitted"),
        ("run-time", JOBS.assign(submitted=None), "submitted"),
        ("run-time", JOBS.assign(gpus=[1, None, 2]), "gpus"),
        ("run-time", JOBS.assign(id=None), "id"),
        ("run-time", JOBS.assign(limit_seconds="long"), "limit_seconds"),
        ("demand", DEMAND.assign(gpus="many"), "gpus"),
        ("demand", DEMAND.head(0), "time"),
    ],
)
def test_a_column_with_a_bad_value_is_named(twins, forecaster, table, column):
    with pytest.raises(InputError, match=f"`{column}`"):
        twins[forecaster][1].predict(table)


def test_a_fallback_to_the_peak_is_in_the_result(twins, caplog):
    model = twins["demand"][1]
    assert not model.predict(DEMAND)["is_peak"].any()
    assert not model.predict(model.input_example)["is_peak"].any()
    for table in (DEMAND.tail(48), DEMAND.assign(service="misspelt")):
        assert model.predict(table)["is_peak"].all()
    assert "chat has less than a week of demand history" in caplog.text


def test_what_programs_did_with_a_demand_forecast_still_works(twins):
    result = twins["demand"][1].predict(DEMAND)
    assert len(result.dropna()) == len(result.groupby(["service", "time"]).mean()) == len(result)
