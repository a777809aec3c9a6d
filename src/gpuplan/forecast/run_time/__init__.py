"""Run times as survival curves: for each time after a job's start, the chance that it still runs.

1. `priors.run_time` guesses from the job's description or its time limit.
2. `baseline` updates that guess from the job's peers, which `history_index` finds. This needs no training, so
   a sibling's ending moves the next forecast at once.
3. LightGBM corrects the curve in each bin of run time. `features` and `votes` are its inputs, and
   `correction` applies its scores.
4. `training` fits that booster, keeps it only if it passes a trial, and calibrates the tail beyond 3 days.

A curve reaches from a second to 194 days, and is zero only past the job's time limit. It has four points
to each doubling, so a quantile can lie up to 19% past that limit.
"""

from gpuplan.forecast.run_time.backtesting import backtest, calibration, metrics
from gpuplan.forecast.run_time.model import RunTimeForecaster, RunTimeModel
from gpuplan.forecast.run_time.training import train

__all__ = ["RunTimeForecaster", "RunTimeModel", "backtest", "calibration", "metrics", "train"]
