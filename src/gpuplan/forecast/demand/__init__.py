"""Demand for real-time services: a weekly profile, rescaled by the recent level, with LightGBM quantiles."""

from gpuplan.forecast.demand.backtesting import backtest, calibration, metrics
from gpuplan.forecast.demand.model import DemandForecaster, DemandModel, forecast
from gpuplan.forecast.demand.training import train

__all__ = ["DemandForecaster", "DemandModel", "backtest", "calibration", "forecast", "metrics", "train"]
