"""The simple policies that gpuplan is compared with. Each obeys the same rules, swap caps included.

None of them weighs risk or grows a job, and in none does one pool hold up another.
"""

from gpuplan.scheduler.baselines.autoscaling import least_attained_service, reactive, reactive_shortest_first
from gpuplan.scheduler.baselines.reserving import (
    backfill,
    backfill_in,
    fifo,
    first_fit,
    first_fit_in,
    shortest_first,
)
from gpuplan.scheduler.baselines.windows import LendingWindow, best_window, night_window

__all__ = [
    "LendingWindow",
    "backfill",
    "backfill_in",
    "best_window",
    "fifo",
    "first_fit",
    "first_fit_in",
    "least_attained_service",
    "night_window",
    "reactive",
    "reactive_shortest_first",
    "shortest_first",
]
