"""The forecasters as MLflow models, for `mlflow.pyfunc.load_model`.

Every registered model imports `Forecaster` from here, so neither name may change.
"""

from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.pyfunc.model import PythonModel, PythonModelContext

from gpuplan.config.services import ServiceSettings
from gpuplan.forecast import demand, run_time
from gpuplan.forecast.demand.backtesting import QUANTILE_COLUMNS
from gpuplan.ingest.demand import DEMAND_COLUMNS
from gpuplan.ingest.jobs import JOB_COLUMNS, TIME_COLUMNS, job_specs, to_instants, to_times
from gpuplan.ingest.readers.jobs import JOB_DEFAULTS


class Forecaster(PythonModel):
    """A stored model of run times or of demand, which takes a table and gives one."""

    def load_context(self, context: PythonModelContext) -> None:
        config, files = context.model_config, Path(context.artifacts["files"])
        if config["forecaster"] == "run-time":
            self._predict = partial(_run_times, run_time.RunTimeModel.load(files))
        else:
            self._predict = partial(_demand, demand.DemandModel.load(files), config)

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        return self._predict(model_input)


def _run_times(model: run_time.RunTimeModel, given: pd.DataFrame) -> pd.DataFrame:
    """Forecast the jobs that have no `run_seconds`. Any others are the recent history."""
    jobs = given.reindex(columns=list(dict.fromkeys([*JOB_COLUMNS, *given]))).astype(object)
    jobs["outcome"] = jobs["outcome"].mask(jobs["run_seconds"].isna(), "waiting")
    times = {column: pd.to_datetime(jobs[column], utc=True) for column in TIME_COLUMNS}
    jobs = jobs.assign(**times).fillna(JOB_DEFAULTS).astype(JOB_COLUMNS).sort_values("submitted")
    now, asked = to_instants(jobs["submitted"]).max(), jobs[jobs["outcome"] == "waiting"].sort_index()
    curves = run_time.RunTimeForecaster(model, jobs, now).forecast(list(job_specs(asked)), now)
    return asked[["id"]].assign(
        p50_seconds=[curve.quantile(0.5) for curve in curves],
        p90_seconds=[curve.quantile(0.9) for curve in curves],
    )


def _demand(model: demand.DemandModel, config: dict[str, Any], given: pd.DataFrame) -> pd.DataFrame:
    """Forecast each service's quantiles for the week after the last sample."""
    samples = given.assign(time=pd.to_datetime(given["time"], utc=True)).astype(DEMAND_COLUMNS)
    samples, step = samples.sort_values("time"), config["step_seconds"]
    now, tables = to_instants(samples["time"]).max() + step, []
    for service in map(ServiceSettings.model_validate, config["services"]):
        forecast = demand.forecast(model, samples, service, now, step)
        table = pd.DataFrame(forecast.quantiles, columns=list(QUANTILE_COLUMNS.values()))
        table.insert(0, "time", to_times(forecast.start + step * table.index.to_series()))
        table.insert(1, "service", service.name)
        tables.append(table)
    return pd.concat(tables, ignore_index=True)
