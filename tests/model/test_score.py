from dataclasses import astuple

import pytest

from gpuplan.model.plan import PlacedJob, Plan, ServiceHolding
from gpuplan.model.score import score
from tests.optimizer.builders import gpus, job, one_node, service


def scored(problem, *jobs, services=()):
    return score(problem, Plan("fast", 0, jobs, (), services))


def test_value_decays_and_the_penalty_does_not():
    # The job works 1 hour at weight 1/2 and half an hour at 1/4. The service is 0.5 short, in the last step.
    problem = one_node(service([1, 1, 1, 2.5], priority=2), job("j", 2, 1.5, priority=3))
    held = ServiceHolding("chat", (gpus(6, 7),) * 4)
    value = 3 * 2 * (1 / 2 + 0.5 / 4)
    found = scored(problem, PlacedJob("j", 1, gpus(0, 1)), services=(held,))
    assert astuple(found) == pytest.approx((value - 8 * 2 * 0.5, value, (3 + 5) / 32, 0.5))


def test_a_bigger_block_earns_nothing_for_the_gpus_that_it_wastes():
    found = scored(one_node(job("j", 2, 1.5, max_gpus=4, speedup=1.5)), PlacedJob("j", 0, gpus(0, 1, 2, 3)))
    assert found.value == pytest.approx(2 * 1.5)


def test_work_past_the_horizon_earns_nothing():
    assert scored(one_node(job("j", 1, 99)), PlacedJob("j", 3, gpus(0))).value == pytest.approx(1 / 8)
