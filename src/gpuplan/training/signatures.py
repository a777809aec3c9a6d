"""The signature and the input example that MLflow shows for each registered model.

Inputs are of MLflow's type `any`. Its other types would refuse much that a table may rightly hold: times with
a zone, integers where a fraction is allowed, and empty cells among integers. The model converts them itself.
"""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import pandas as pd
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema
from mlflow.types.schema import AnyType

from gpuplan.forecast.demand.backtesting import QUANTILE_COLUMNS
from gpuplan.forecast.priors.description import Description
from gpuplan.ingest.demand import DEMAND_COLUMNS
from gpuplan.ingest.jobs import JOB_COLUMNS

# MLflow drops a column that is not listed, so this has every one that a forecast may depend on.
_JOB_INPUTS = (*JOB_COLUMNS, "name", "user", *(field.name for field in fields(Description)))
EXAMPLE_DAYS = 8


def _inputs(required: Iterable[str], optional: Iterable[str] = ()) -> Schema:
    needed = dict.fromkeys(required, True)
    columns = needed | {name: False for name in optional if name not in needed}
    anything = AnyType()  # type: ignore[no-untyped-call]
    return Schema([ColSpec(anything, name, is_required) for name, is_required in columns.items()])


SIGNATURES = {
    "run-time": ModelSignature(
        _inputs(["id", "submitted", "gpus"], _JOB_INPUTS),
        Schema([ColSpec("string", "id"), ColSpec("double", "p50_seconds"), ColSpec("double", "p90_seconds")]),
    ),
    "demand": ModelSignature(
        _inputs(DEMAND_COLUMNS),
        Schema(
            [
                ColSpec("datetime", "time"),
                ColSpec("string", "service"),
                *(ColSpec("double", column) for column in QUANTILE_COLUMNS.values()),
                ColSpec("boolean", "is_peak"),
            ]
        ),
    ),
}


def input_example(forecaster: str, config: Mapping[str, Any]) -> pd.DataFrame:
    """A synthetic table that the model takes. No real job or demand is shown to all who can see MLflow."""
    if forecaster == "run-time":
        return pd.DataFrame(
            {
                "id": ["example-ended", "example-waiting"],
                "submitted": ["2026-03-02T09:00:00Z", "2026-03-02T12:00:00Z"],
                "gpus": 8,
                "run_seconds": [5400, None],
                "team": "example",
                "kind": "training",
                "limit_seconds": 14400,
            }
        )
    service, times = config["services"][0], pd.date_range("2026-03-02", periods=24 * EXAMPLE_DAYS, freq="h")
    share = 0.5 - 0.3 * np.cos(2 * np.pi * times.hour.to_numpy() / 24)
    gpus = (share * service["max_gpus"]).round(2)
    return pd.DataFrame({"time": times.strftime("%Y-%m-%dT%H:%MZ"), "service": service["name"], "gpus": gpus})
