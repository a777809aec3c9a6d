"""Demand for real-time services: a weekly profile, rescaled by the recent level, with LightGBM quantiles."""

from gpuplan.forecasting.demand.backtesting import backtest, calibration, metrics
from gpuplan.forecasting.demand.model import DemandModel
from gpuplan.forecasting.demand.prediction import forecast
from gpuplan.forecasting.demand.training import train

__all__ = ["DemandModel", "backtest", "calibration", "forecast", "metrics", "train"]
