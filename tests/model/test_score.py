from dataclasses import astuple

import numpy as np
import pytest

from gpuplan.model.forecasts import SurvivalCurve
from gpuplan.model.plan import PlacedJob, Plan, ServiceHolding
from gpuplan.model.problem import RiskTable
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


def test_waiting_is_charged_until_the_start_or_the_horizon():
    problem = one_node(job("late", 1, 1, wait_cost=10), job("never", 1, 1, wait_cost=100))
    assert scored(problem, PlacedJob("late", 2, gpus(0))).objective == pytest.approx(1 / 4 - 20 - 400)


def test_risk_prices_the_expected_load_of_new_jobs_only():
    # Doubled, the job's median of 4 hours becomes 2. So 1 of its 2 GPUs is expected at hour 3.
    risk = RiskTable(np.array([0.0, 3.0]), {"default": np.array([10.0 * np.arange(9)] * 2)})
    new = job("new", 1, 4, max_gpus=2, speedup=2, survival=SurvivalCurve.log_normal(4 * 3600, 1))
    problem = one_node(job("old", 1, 9, holding=gpus(7)), new, risk=risk)
    found = scored(problem, PlacedJob("old", 0, gpus(7)), PlacedJob("new", 1, gpus(0, 1)))
    assert found.value - found.objective == pytest.approx(10, rel=1e-3)
