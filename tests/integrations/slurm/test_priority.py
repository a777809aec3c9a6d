import random

import pytest

from gpuplan.integrations.slurm.jobs import read_jobs
from gpuplan.integrations.slurm.levels import (
    HIGHEST_LEVEL,
    LOWEST_LEVEL,
    MOST_PRIORITY,
    MOST_RAISED,
    Factor,
    levels_for,
)


def job(number, priority=1, **more):
    entry = {"job_id": number, "job_state": "PENDING", "partition": "gpu", "submit_time": number}
    return read_jobs([entry | {"priority": priority, **more}])[0][0]


@pytest.mark.parametrize("own", [0, 7, -400_000, 400_000])
def test_a_raised_factor_remembers_the_jobs_own(own):
    assert Factor.of(Factor(own, level=1234).value) == (own, 1234)


@pytest.mark.parametrize("value", [500_000, 1_000_000_000, 2_000_000_000, 2_147_483_645])
def test_an_administrators_large_factor_is_not_taken_for_gpuplans_and_stays(value):
    factors = {1: Factor.of(value), 2: Factor(0), 3: Factor(0)}
    assert factors[1] == (value, 0)
    assert set(levels_for([job(3), job(2), job(1, value)], [], factors)) == {2, 3}


@pytest.mark.parametrize("seed", range(20))
def test_slurms_order_follows_the_plans_whatever_the_sites_priorities(seed):
    rng = random.Random(seed)
    most = rng.choice([1, 10_000, 5_000_000, MOST_PRIORITY])
    own = {number: rng.randint(1, most) for number in range(1, rng.choice([3, 40, 150]))}
    order, factors = list(own), dict.fromkeys(own, Factor(0))
    for _ in range(5):
        order.insert(rng.randrange(len(order)), order.pop(rng.randrange(len(order))))
        levels = levels_for([job(n, own[n] + factors[n].value) for n in order], [], factors)
        factors = {number: Factor(0, levels.get(number, 0)) for number in own}
        by_priority = sorted(own, key=lambda number: -own[number] - factors[number].value)
        assert by_priority[:MOST_RAISED] == order[:MOST_RAISED]
        assert all(LOWEST_LEVEL <= level <= HIGHEST_LEVEL for level in levels.values())


def test_a_job_with_a_huge_priority_of_its_own_leaves_the_rest_in_order():
    levels = levels_for([job(3), job(2, 2_000_000_000), job(1)], [], dict.fromkeys((1, 2, 3), Factor(0)))
    assert set(levels) == {1, 3} and levels[3] > levels[1]


def test_moving_one_job_changes_one_factor():
    before = levels_for([job(n) for n in range(1, 21)], [], dict.fromkeys(range(1, 21), Factor(0)))
    factors = {number: Factor(0, level) for number, level in before.items()}
    order = [*range(1, 6), 17, *range(6, 17), 18, 19, 20]
    after = levels_for([job(n, factors[n].value) for n in order], [], factors)
    assert [number for number in after if after[number] != before[number]] == [17]


@pytest.mark.parametrize(("rival", "raised"), [(0, set()), (2.5, {4, 3}), (9, {4, 3, 2, 1})])
def test_only_as_many_are_raised_as_are_ahead_of_another_queues_first_job(rival, raised):
    rivals = [job(99, submit_time=int(rival * 10))]
    order = [job(number, submit_time=number * 10) for number in (4, 3, 2, 1)]
    assert set(levels_for(order, rivals, dict.fromkeys(range(5), Factor(0)))) == raised
