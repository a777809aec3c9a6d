"""From what a service wants to what it must hold, given that it can only change so fast."""

import numpy as np

from gpuplan.domain.units import Floats, Ints


def smooth(
    demand: Floats,
    *,
    min_gpus: int,
    max_gpus: int,
    swap_cap: int,
    replica_gpus: int = 1,
    swap_cost_steps: float = 0.0,
) -> Ints:
    """The least holding, in whole replicas, that covers `demand` and changes by at most `swap_cap` a step.

    A swap wastes a GPU for `swap_cost_steps`, so a valley no longer than two of them is not worth leaving.
    """
    wanted = np.clip(demand, min_gpus, max_gpus) / replica_gpus
    replicas = np.minimum(np.ceil(wanted - 1e-9).astype(np.int64), max_gpus // replica_gpus)
    ramp = np.arange(len(replicas)) * (swap_cap // replica_gpus)
    ramping_up = np.maximum.accumulate((replicas - ramp)[::-1])[::-1] + ramp
    ramping_down = np.maximum.accumulate(replicas + ramp) - ramp
    covered = np.maximum(ramping_up, ramping_down)
    return _fill_valleys(covered, longest=int(2 * swap_cost_steps)) * replica_gpus


def _fill_valleys(held: Ints, longest: int) -> Ints:
    if not longest:
        return held
    windows = np.lib.stride_tricks.sliding_window_view
    widened = windows(np.pad(held, longest), longest + 1).max(axis=1)
    return np.asarray(windows(widened, longest + 1).min(axis=1))
