"""The benchmark of situations applies its guards as stated, and resumes from the results that it has."""

import json

import pytest

from benchmarks.judging import Variant
from benchmarks.situations import Comparison, Standing, compare, fewest, situation_targets

FIRST_FIT = {
    "mean_wait_hours": 10,
    "gpu_weighted_wait_hours": 20,
    "max_wait_hours": 100,
    "batch_gpu_hours": 1000,
    "lost_gpu_hours": 0,
    "unmet_demand": 0,
    "jobs_killed": 0,
    "faults": [],
}


def beside_first_fit(**changes):
    return Comparison(FIRST_FIT | changes, FIRST_FIT, least_work=0.99)


@pytest.mark.parametrize(
    ("figure", "limit", "beyond", "guard"),
    [
        ("unmet_demand", 0.01, 0.011, "unmet"),
        ("gpu_weighted_wait_hours", 20, 20.1, "GPU-weighted wait"),
        ("max_wait_hours", 150, 151, "longest wait"),
        ("batch_gpu_hours", 990, 989, "job GPU-hours"),
        ("lost_gpu_hours", 40, 41, "work lost"),
        ("jobs_killed", 0, 1, "kills jobs"),
        ("faults", [], ["a: runs outside its pool"], "illegal"),
    ],
)
def test_a_guard_breaks_just_beyond_its_limit(figure, limit, beyond, guard):
    assert beside_first_fit(**{figure: limit}).broken_guards == []
    assert beside_first_fit(**{figure: beyond}).broken_guards == [guard]


def test_a_situation_is_judged_by_its_geometric_mean_gain_and_its_mean_unmet_demand():
    # Gains of 2 and 10 make 4.47, which misses 5. Neither case has over 1% unmet, but their mean is 0.6%.
    cases = {str(wait): beside_first_fit(mean_wait_hours=wait, unmet_demand=0.006) for wait in (5, 1)}
    found = Standing("fast", "mean_wait_hours", cases)
    assert (found.gain, found.broken_guards) == (pytest.approx(20**0.5), ["mean unmet"])
    assert list(situation_targets("plain", found).values()) == [False, False]


def test_kept_results_are_reused_and_a_tight_case_meets_first_fit_on_the_whole_cluster(tmp_path):
    tight = FIRST_FIT | {"mean_wait_hours": 4, "batch_gpu_hours": 960}
    for path, figures in {"first-fit/stoppable-x.json": FIRST_FIT, "fast/tight-x.json": tight}.items():
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).write_text(json.dumps(figures))
    found = compare(tmp_path, Variant("tight-x"), "fast")
    assert (found.gain(), found.broken_guards) == (2.5, [])


@pytest.mark.parametrize(("needed", "found"), [(9, 9), (13, 13), (17, 17), (18, None)])
def test_the_fewest_nodes_are_found(needed, found):
    assert fewest(lambda nodes: nodes >= needed, 17) == found
