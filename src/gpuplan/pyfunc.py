"""The forecasters as MLflow models, for `mlflow.pyfunc.load_model`.

Every registered model imports `Forecaster` from here, so neither name may change.
"""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.pyfunc.model import PythonModel, PythonModelContext

from gpuplan.config.services import ServiceSettings
from gpuplan.forecast import demand, run_time
from gpuplan.forecast.demand.backtesting import QUANTILE_COLUMNS
from gpuplan.ingest.demand import DEMAND_COLUMNS
from gpuplan.ingest.jobs import JOB_COLUMNS, TIME, job_specs, to_instants, to_times
from gpuplan.ingest.readers.jobs import JOB_DEFAULTS
from gpuplan.model.errors import InputError

log = logging.getLogger(__name__)


class Forecaster(PythonModel):
    """A stored model of run times or of demand, which takes a table and gives one.

    The run-time model forecasts each job without `run_seconds`, and takes the others as its recent history.
    The demand model forecasts each step of the week after the last sample. `is_peak` marks the steps in which
    it fell back to the service's `max_gpus`. A time may be text, and is UTC unless it has a zone.

    Versions that release 0.1 registered have no input signature and no `is_peak`.
    """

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
    for name in ("id", "gpus"):
        if given[name].isna().any():
            raise InputError(f"The column `{name}` has an empty cell. Every job needs one.")
    jobs = given.reindex(columns=list(dict.fromkeys([*JOB_COLUMNS, *given]))).astype(object)
    jobs["outcome"] = jobs["outcome"].mask(jobs["run_seconds"].isna(), "waiting")
    jobs = _typed(jobs.fillna(JOB_DEFAULTS), JOB_COLUMNS).sort_values("submitted")
    now, asked = to_instants(jobs["submitted"]).max(), jobs[jobs["outcome"] == "waiting"].sort_index()
    if asked["submitted"].isna().any():
        raise InputError(
            "The column `submitted` has an empty cell. Every job that is to be forecast needs one."
        )
    curves = run_time.RunTimeForecaster(model, jobs, now).forecast(list(job_specs(asked)), now)
    return asked[["id"]].assign(
        p50_seconds=[curve.quantile(0.5) for curve in curves],
        p90_seconds=[curve.quantile(0.9) for curve in curves],
    )


def _demand(model: demand.DemandModel, config: dict[str, Any], given: pd.DataFrame) -> pd.DataFrame:
    """Forecast each service's quantiles for the week after the last sample.

    `is_peak` marks the steps for which the samples gave no forecast, and the log says why.
    """
    samples, step = _typed(given, DEMAND_COLUMNS).sort_values("time"), config["step_seconds"]
    if samples["time"].isna().all():
        raise InputError("The table has no sample with a `time`. Give a week or more of demand.")
    now, tables = to_instants(samples["time"]).max() + step, []
    for service in map(ServiceSettings.model_validate, config["services"]):
        forecast = demand.forecast(model, samples, service, now, step)
        table = pd.DataFrame(forecast.quantiles, columns=list(QUANTILE_COLUMNS.values()))
        table.insert(0, "time", to_times(forecast.start + step * table.index.to_series()))
        table.insert(1, "service", service.name)
        is_flat_at_peak = (forecast.quantiles == service.max_gpus).all(axis=1)
        tables.append(table.assign(is_peak=is_flat_at_peak & bool(forecast.warning)))
        if forecast.warning:
            log.warning("%s", forecast.warning)
    return pd.concat(tables, ignore_index=True)


def _typed(table: pd.DataFrame, types: Mapping[str, Any]) -> pd.DataFrame:
    """The table with these columns converted. The signature lets any value through."""
    converted = {}
    for name, kind in types.items():
        try:
            column = pd.to_datetime(table[name], utc=True) if kind == TIME else table[name]
            converted[name] = column.where(column.notna()).astype(kind)  # No float is made of `pd.NA`.
        except (TypeError, ValueError, OverflowError) as error:
            wanted = "times, like 2026-03-02T12:00Z" if kind == TIME else f"values of type {kind}"
            raise InputError(f"The column `{name}` must hold {wanted} ({error}).") from None
    return table.assign(**converted)
