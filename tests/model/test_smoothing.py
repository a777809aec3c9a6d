import numpy as np
import pytest

from gpuplan.model.services import smooth


def held(demand, **limits):
    return smooth(np.array(demand, float), **{"min_gpus": 0, "max_gpus": 8, "swap_cap": 8} | limits).tolist()


def test_a_holding_rises_early_and_falls_late_within_the_swap_cap():
    assert held([1, 1, 1, 7, 1, 1, 1], swap_cap=2) == [1, 3, 5, 7, 5, 3, 1]


def test_a_holding_is_whole_replicas_within_the_limits():
    assert held([0, 2.1, 4, 99], min_gpus=2, replica_gpus=2) == [2, 4, 4, 8]


@pytest.mark.parametrize(
    ("warmup_steps", "expected"),
    [(0.49, [4, 1, 4, 1, 1, 4]), (0.5, [4, 4, 4, 1, 1, 4]), (1, [4, 4, 4, 4, 4, 4])],
)
def test_only_a_valley_within_twice_the_warm_up_is_filled(warmup_steps, expected):
    assert held([4, 1, 4, 1, 1, 4], swap_cost_steps=warmup_steps) == expected
