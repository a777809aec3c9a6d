"""Run times as survival curves: a prior, updated by the job's peers, then corrected by LightGBM."""

from gpuplan.forecasting.run_time.backtesting import backtest, calibration, metrics
from gpuplan.forecasting.run_time.fitting import train
from gpuplan.forecasting.run_time.forecaster import RunTimeForecaster
from gpuplan.forecasting.run_time.model import RunTimeModel

__all__ = ["RunTimeForecaster", "RunTimeModel", "backtest", "calibration", "metrics", "train"]
