"""Run times as survival curves: a prior, updated by the job's peers, then corrected by LightGBM."""

from gpuplan.forecast.run_time.backtesting import backtest, calibration, metrics
from gpuplan.forecast.run_time.model import RunTimeForecaster, RunTimeModel
from gpuplan.forecast.run_time.training import train

__all__ = ["RunTimeForecaster", "RunTimeModel", "backtest", "calibration", "metrics", "train"]
