"""The search for the smallest cluster, and what the answer then says."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from gpuplan.cli.app import app
from gpuplan.model.cluster import Outage
from gpuplan.model.units import DAY, HOUR
from gpuplan.reports.sizing import summary_tables, write_size_json
from gpuplan.reports.sizing_findings import assumptions, conclusion, details, findings, warnings
from gpuplan.simulation.incidents import RandomFailures
from gpuplan.simulation.sizing import (
    BASELINE,
    CHECKPOINTED,
    PLANNER,
    SizingOption,
    SizingResult,
    SizingTargets,
    SizingTrial,
    run_trial,
    summarize,
    sweep_options,
)
from gpuplan.simulation.sizing.assumptions import Assumptions, Checkpoints, read_growth
from gpuplan.simulation.sizing.backlog import late_attempts
from gpuplan.simulation.sizing.growth import Growth
from gpuplan.simulation.sizing.result import SizingPeriod
from gpuplan.simulation.sizing.search import SizeSearch
from gpuplan.simulation.sizing.trials import PeriodOutcome, limits_alone
from tests.scheduler.builders import NOW, cluster
from tests.simulation.builders import replayed, save_case, written_case
from tests.simulation.test_own_history import own, ran

AN_HOUR = SizingTargets(1, None, {})


def searched(needs, nodes=(), settings=None, **how):
    """A sweep of ten days at 2 USD a GPU-hour, in which each policy needs so many nodes in each period."""
    search = SizeSearch(sweep_options(settings or cluster(nodes=20), nodes), **how)
    trials = []
    while options := search.next_round(trials):
        for option in options:
            count = sum(option.nodes.values())
            periods = [PeriodOutcome(None, ("mean wait",) * (count < need)) for need in needs[option.policy]]
            misses = max(period.misses for period in periods)
            trial = SizingTrial(option.policy, option.nodes, None, 8 * count, 8 * count * 480, None, misses)
            trials.append(replace(trial, periods=tuple(periods)))
    periods = [SizingPeriod(0, DAY, 1, 1, 0)] * len(needs[PLANNER])
    assumed = Assumptions(checkpoints=Checkpoints() if search.with_checkpoints else None)
    return SizingResult(0, 10 * DAY, "USD", AN_HOUR, trials, (), 160, assumed, periods)


@pytest.mark.parametrize("need", [1, 3, 10, 17, 20, 39, 41, 160])
def test_the_search_finds_the_size_to_a_node(need):
    needs = {policy: [need] for policy in (PLANNER, BASELINE, CHECKPOINTED)}
    sizing = searched(needs, refine=True, go_lower=True, go_higher=True, with_checkpoints=True)
    assert [sizing.smallest(policy).gpus for policy in needs] == [8 * need] * 3
    assert len(sizing.of(CHECKPOINTED)) < len(sizing.of(PLANNER)) <= (11 if 10 <= need <= 40 else 16)
    assert "coarse" not in conclusion(sizing)


def test_the_search_refines_several_groups_together():
    groups = cluster(nodes=[{"name": "a", "count": 10, "gpus": 8}, {"name": "b", "count": 30, "gpus": 8}])
    sizing = searched({PLANNER: [45], BASELINE: [49]}, settings=groups, refine=True)
    assert sizing.smallest(PLANNER).nodes == {"a": 11, "b": 34}
    assert sizing.smallest(BASELINE).gpus == 8 * 49
    assert "another mix may cost less" in warnings(sizing)[0]
    every_mix = searched({PLANNER: [45], BASELINE: [49]}, ["a=10,20", "b=30,40"], groups)
    assert not any("mix" in warning for warning in warnings(every_mix))


def test_the_search_goes_lower_even_if_it_may_not_go_higher():
    sizing = searched({PLANNER: [3], BASELINE: [999]}, refine=True, go_lower=True)
    assert (sizing.smallest(PLANNER).gpus, sizing.of(BASELINE)[-1].gpus) == (24, 320)


def test_named_sizes_are_the_only_ones_tried():
    needs = {PLANNER: [15], BASELINE: [25], CHECKPOINTED: [5]}
    sizing = searched(needs, ["10,20,30"], with_checkpoints=True)
    assert {trial.nodes["node"] for trial in sizing.trials} == {10, 20, 30}
    assert sizing.smallest(CHECKPOINTED).gpus == 80


@pytest.mark.parametrize(
    ("ours", "theirs", "said"),
    [
        (17, 22, "136 GPUs (17 × node) meet the targets, 24 fewer than today's 160."),
        (17, 22, "saves 40 GPUs, and costs 19,200 USD less over these 10.0 days, or 700,800 USD less a year"),
        (
            20,
            20,
            "it takes 160, so gpuplan saves nothing.",
        ),
        (22, 21, "needs 8 GPUs more, and costs 3,840 USD more over these 10.0 days, or 140,160 USD more a"),
        (17, 999, "none does, up to 1,280 GPUs, so the saving cannot be stated."),
        (999, 17, "meets the targets with gpuplan. Under first fit with the peaks reserved, 136 GPUs"),
        (999, 999, "No cluster tried, up to 1,280 GPUs, meets the targets under either policy."),
    ],
)
def test_the_conclusion_states_the_saving_whatever_it_is(ours, theirs, said):
    assert said in conclusion(
        searched({PLANNER: [ours], BASELINE: [theirs]}, refine=True, go_lower=True, go_higher=True)
    )


@pytest.mark.parametrize(
    ("unit", "gpus", "cost", "said"),
    [
        ("GPU-hours", 16, 32, "gpuplan saves 8 GPUs."),
        ("EUR", 8, 20, "needs as many GPUs, and costs 4 EUR less over these 2.0 h, or 17,520 EUR less a"),
        ("EUR", 16, 12, "saves 8 GPUs, and costs 4 EUR more"),
        ("EUR", 16, 16, "gpuplan saves 8 GPUs."),
    ],
)
def test_gpus_and_money_are_stated_apart(unit, gpus, cost, said):
    trials = [SizingTrial(PLANNER, {"a": 1}, 0.99, 8, 16), SizingTrial(BASELINE, {"a": 1}, None, gpus, cost)]
    found = conclusion(SizingResult(0, 2 * HOUR, unit, AN_HOUR, trials))
    assert said in found
    assert "That is with served: 99%." in found


def test_the_prices_are_stated():
    case = written_case(cluster(pools=[{"name": "default", "price": 2.5}]), 2, [("job", 0, 1, 1)])
    assert assumptions(summarize(case, AN_HOUR, []))[0].startswith("A GPU-hour costs 2.5 USD,")


def test_jobs_that_are_too_large_for_today_are_warned_of():
    case = own(ran("small", 0, 8, 1), ran("large", 0, 24, 1))
    trials = [run_trial(case, AN_HOUR, SizingOption(BASELINE, {"node": 9}))]
    said = warnings(summarize(case, AN_HOUR, trials))[0]
    assert "Every size, however large, leaves out 1 job of up to 24 GPUs" in said
    assert "75.0% of the jobs' GPU-hours" in said
    assert summarize(own(ran("small", 0, 8, 1)), AN_HOUR, trials).left_out is None


@pytest.mark.parametrize(("failures", "count"), [(RandomFailures(0.01, 1), 0), (RandomFailures(1e9, 99), 2)])
def test_the_answer_says_how_many_failures_it_allows_for(failures, count):
    case, assumed = written_case(cluster(), 2, [("job", 0, 1, 1)]), Assumptions(failures=failures)
    targets = SizingTargets(999, None, {})
    trials = [run_trial(case, targets, SizingOption(PLANNER, {"node": 2}), assumed)]
    sizing = summarize(case, targets, trials, assumed)
    assert f"The 16 GPUs met {count} failures." in " ".join(assumptions(sizing))
    assert any("no allowance for failures" in warning for warning in warnings(sizing)) == (not count)


@pytest.mark.parametrize(
    ("theirs", "doubt", "bounds"),
    [(19, "whether there is a saving", "-72 to 72"), (35, "exactly", "88 to 232")],
)
def test_coarse_sizes_give_the_saving_as_a_range(theirs, doubt, bounds):
    said = conclusion(searched({PLANNER: [15], BASELINE: [theirs]}, ["10,20,30,40"]))
    assert f"too coarse to tell {doubt}" in said
    assert f"anything from {bounds} GPUs. Give --refine" in said


def test_refining_is_not_advised_where_the_only_miss_is_one_node_below_a_pass():
    assert conclusion(searched({PLANNER: [5], BASELINE: [9]}, ["8-9"])).endswith("Give --nodes lower counts.")


def test_refining_is_not_advised_where_no_size_misses():
    said = conclusion(searched({PLANNER: [15], BASELINE: [19]}, ["30"]))
    assert said.endswith("Give --nodes lower counts.")


def test_several_periods_give_a_range_and_one_gives_a_warning():
    sizing = searched({PLANNER: [14, 23, 20], BASELINE: [18, 25, 28]}, refine=True)
    assert "184 GPUs (23 × node) meet the targets in all 3 periods" in conclusion(sizing)
    assert "from 112 to 184 GPUs" in conclusion(sizing)
    rows = [row[-2:] for row in summary_tables(sizing)[0].rows]
    assert rows == [("112", "144"), ("184", "200"), ("160", "224"), ("184", "224")]
    assert warnings(sizing) == []
    assert not any("left from earlier" in line for line in assumptions(sizing))
    assert "rests on one period, of 10.0 days" in warnings(searched({PLANNER: [14], BASELINE: [18]}))[0]


def test_checkpointing_is_reported_apart_from_the_old_fields(tmp_path):
    sizing = searched({PLANNER: [18], BASELINE: [22], CHECKPOINTED: [15]}, refine=True, with_checkpoints=True)
    assert "every 30 min and restarted in 5 min, gpuplan would need 120 GPUs" in details(sizing)[3]
    assert "saves a further 24 GPUs, and costs 11,520 USD less" in details(sizing)[3]
    write_size_json(sizing, tmp_path / "size.json")
    found = json.loads((tmp_path / "size.json").read_text())
    assert {trial["policy"] for trial in found["trials"]} == found["smallest"].keys() == {PLANNER, BASELINE}
    assert (found["saving"]["gpus"], found["checkpointing"]["saving"]["gpus"]) == (32, 24)


def test_checkpoints_let_the_planner_stop_a_long_job_for_short_ones():
    history = [(f"h{n}", -n - 2, 8, 0.25) for n in range(30)]
    case = written_case(cluster(), 12, [*history, ("long", 0, 8, 100), ("short", 9, 8, 0.25)])
    assumed = Assumptions(checkpoints=Checkpoints(10, 5))
    plain, stoppable = (
        run_trial(case, AN_HOUR, SizingOption(policy, {"node": 1}), assumed)
        for policy in (PLANNER, CHECKPOINTED)
    )
    assert plain.measured.mean_wait_hours == pytest.approx(91 / 2)
    # The long job loses 15 minutes, and waits 15 for the short one.
    assert stoppable.measured.mean_wait_hours == pytest.approx(0.5 / 2)


def ruled_case(rule):
    """Three jobs of ten hours, which that rule allows to run only one at a time."""
    more = {
        "jobs": {"replay": {"limits": [{"max_jobs": 1}]}},
        "gpus": {"replay": {"limits": [{"user": "t", "max_gpus": 3}]}},
        "oversize": {"replay": {"limits": [{"max_gpus": 1}]}},
        "quota": {"teams": [{"name": "t", "quota": 2}]},
        "chain": {},
    }
    case = written_case(cluster(**more[rule]), 1, [(name, 0, 2, 10) for name in "abc"])
    case.jobs["team"] = "t"
    if rule == "chain":
        case.jobs.loc[1:, "after"] = ["a", "b"]
    return case


@pytest.mark.parametrize("rule", ["jobs", "gpus", "oversize", "quota", "chain"])
def test_the_waits_still_to_come_obey_limits_which_then_take_the_blame(rule):
    case = ruled_case(rule)
    trials = [run_trial(case, AN_HOUR, option) for option in sweep_options(case.settings, ["9"])]
    assert [(t.measured.waiting_at_end, t.measured.mean_wait_hours) for t in trials] == [(2, 10)] * 2
    said = warnings(summarize(case, AN_HOUR, trials, limits=limits_alone([case], AN_HOUR)))[0]
    assert "Limits, and not the cluster's size, miss the targets" in said
    assert "wait 10.0 h on average, and 20.0 h at P99" in said


def test_a_small_cluster_is_not_blamed_on_limits():
    case = written_case(cluster(), 1, [(name, 0, 8, 10) for name in "abc"])
    assert limits_alone([case], AN_HOUR).misses == ()


def test_a_job_above_its_quota_is_not_said_to_lack_room():
    case = written_case(cluster(teams=[{"name": "t", "quota": 2}]), 1, [("big", 0.5, 4, 1)])
    case.jobs["team"] = "t"
    trial = run_trial(case, AN_HOUR, SizingOption(BASELINE, {"node": 9}))
    assert trial.misses == limits_alone([case], AN_HOUR).misses == ("a limit never admits job big (4 GPUs)",)


def test_the_waits_still_to_come_include_a_repair():
    case = written_case(cluster(), 2, [("job", 1.5, 8, 1)])
    trace = replayed(replace(case, outages=(Outage("node-0", NOW + HOUR, NOW + 30 * HOUR),)), "first-fit")
    assert [attempt.started for attempt in late_attempts(trace, trace.jobs)] == [NOW + 30 * HOUR]


def test_maintenance_of_a_node_that_is_left_out_rules_nothing_out():
    window = {"name": "m", "start": "2026-03-02T00:00Z", "end": "2026-03-03T00:00Z", "nodes": ["node-2"]}
    case = written_case(cluster(nodes=3, maintenance=[window]), 2, [("job", 0, 8, 1)])
    assert run_trial(case, AN_HOUR, SizingOption(BASELINE, {"node": 1})).misses == ()


def test_the_answer_says_that_data_is_synthetic_and_that_there_is_no_price():
    case = written_case(cluster(), 2, [("job", 0, 1, 1)])
    trials = [run_trial(case, AN_HOUR, option) for option in sweep_options(case.settings, ["1"])]
    assert not any("synthetic" in line for line in findings(summarize(case, AN_HOUR, trials)))
    said = findings(summarize(replace(case, synthetic=True), AN_HOUR, trials))
    assert said[1].startswith("The data is synthetic")
    assert any("no figure in money" in line for line in said)


def test_growth_is_a_percentage_or_a_multiple():
    assert read_growth("+50%", "1.5x") == Growth(1.5, 1.5)
    assert read_growth(None, "0%") == Growth(1, 1)


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--job-growth 1.5", "write 50% or 1.5x"),
        ("--job-growth -10%", "0% to 900%"),
        ("--job-growth nanx", "not a growth"),
        ("--demand-growth 11x", "1x to 10x"),
        ("--demand-growth 2x", "there is no service"),
        ("--failure-rate -1", "from 0 to 100"),
        ("--failure-rate nan", "from 0 to 100"),
        ("--failure-rate 1 --repair-time 5", "not a duration"),
        ("--failure-rate 1 --repair-time 999d", "at most 365d"),
        ("--repair-time 2d", "without --failure-rate"),
        ("--seed 3", "without --failure-rate"),
        ("--periods 0", "from 1 to 52"),
        ("--periods 2", "Give fewer periods"),
        ("--checkpoint-interval 2d", "at most 1d"),
        ("--no-checkpointing --restart-time 1m", "has no effect"),
    ],
)
def test_a_bad_assumption_is_refused_before_any_replay(flags, advice, tmp_path):
    folder = save_case(written_case(cluster(), 2, [("job", 0, 1, 1)]), tmp_path / "case")
    result = CliRunner().invoke(app, ["size", str(folder), "--out", str(tmp_path / "out"), *flags.split()])
    assert result.exit_code == 1
    assert advice in f"{result.output}{result.exception}"
    assert not (tmp_path / "out").exists()


def test_a_file_that_cannot_be_written_is_refused_before_the_sweep(tmp_path):
    folder = save_case(written_case(cluster(), 2, [("job", 0, 1, 1)]), tmp_path / "case")
    (tmp_path / "out" / "size.html").mkdir(parents=True)
    result = CliRunner().invoke(app, ["size", str(folder), "--out", str(tmp_path / "out")])
    assert "size.html cannot be written" in f"{result.output}{result.exception}"
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["size.html"]
