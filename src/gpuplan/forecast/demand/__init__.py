"""Demand for real-time services: quantiles of the most GPUs wanted in each step of the next week.

1. `series` takes each step's maximum from the samples.
2. `baseline` averages like days into a weekly profile, rescales it by the recent level, and sets the spread
   by the recent errors. These two stages are worked out anew for each forecast.
3. `training` fits three LightGBM boosters to the 10%, 50% and 90% points of the baseline's error.
4. `model` places all nine quantiles, and blends them with a wide prior. Where the boosters lost their trial,
   the prior answers alone.

A forecast may exceed `max_gpus`, and is not smoothed. `gpuplan.model.services.smooth` makes a holding of it.
"""

from gpuplan.forecast.demand.backtesting import backtest, calibration, metrics
from gpuplan.forecast.demand.model import DemandForecaster, DemandModel, forecast
from gpuplan.forecast.demand.training import train

__all__ = ["DemandForecaster", "DemandModel", "backtest", "calibration", "forecast", "metrics", "train"]
