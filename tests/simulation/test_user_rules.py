from dataclasses import replace

import pytest

from gpuplan.config.documents import validate
from gpuplan.config.replay import ReplaySettings
from gpuplan.model.errors import InputError
from gpuplan.reports.replay import run_replay
from gpuplan.simulation.loading import with_rules, with_warnings
from gpuplan.simulation.metrics import replay_metrics
from gpuplan.simulation.policies import POLICIES
from gpuplan.simulation.user_rules import user_of
from tests.scheduler.builders import cluster
from tests.simulation.builders import replayed, start_hours, synthetic_case
from tests.simulation.test_own_history import own, ran


def of(user, name, gpus=1, hours=1, submitted=0, called="run", **job):
    return ran(name, submitted, gpus, hours, description={"user": user, "name": called}, **job)


def ruled(*attempts, **rules):
    return own(*attempts, settings=cluster(nodes=4, replay=rules))


@pytest.mark.usefixtures("quick_training")
@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_keeps_to_limits_and_chains_on_an_idle_cluster(policy):
    case = ruled(
        *(of("default", f"d{n}") for n in range(3)),
        *(of("narrow", f"n{n}", gpus=2) for n in range(3)),
        *(of("free", f"f{n}") for n in range(3)),
        *(of("free", f"s{n}", called="series") for n in range(2)),
        limits=[{"max_jobs": 2}, {"user": "narrow", "max_gpus": 3}, {"user": "free"}],
        chains=[{"jobs": ["f2", "f0"]}, {"user": "free", "name": "series"}],
    )
    trace = replayed(replace(case, end=case.start + 3 * 3600), policy)
    starts = start_hours(trace)
    assert sorted(starts[f"d{n}"] for n in range(3)) == [0, 0, 1]
    assert sorted(starts[f"n{n}"] for n in range(3)) == [0, 1, 2]
    assert [starts[name] for name in ("f0", "f1", "f2", "s0", "s1")] == [1, 0, 0, 0, 1]
    assert replay_metrics(trace).mean_wait_hours == pytest.approx(6 / 11)


@pytest.mark.usefixtures("quick_training")
@pytest.mark.parametrize("policy", ["fast", "least-attained-service"])
def test_limits_hold_while_jobs_are_stopped_and_could_grow(policy):
    case = synthetic_case(days=1)
    case = replace(case, jobs=case.jobs.assign(checkpointable=True, max_gpus=case.jobs["gpus"] * 4))

    def peaks(attempts):
        def beside(one):
            same = (a for a in attempts if user_of(a.job) == user_of(one.job))
            return [a.gpus for a in same if a.started <= one.started < a.ended]

        together = [gpus for gpus in map(beside, attempts) if len(gpus) > 1]
        return max(map(len, together)), max(map(sum, together))

    limited = with_rules(case, ReplaySettings(limits=[{"max_jobs": 2, "max_gpus": 6}]))
    jobs, gpus = peaks(replayed(limited, policy).attempts)
    assert (jobs, gpus <= 6) == (2, True)
    assert peaks(replayed(case, "first-fit").attempts) > (2, 6)


def test_a_job_with_no_user_counts_as_its_teams_and_one_of_nobody_is_free():
    jobs = [ran(f"{team}{n}", 0, 1, 1, team=team) for team in ("a", "") for n in range(2)]
    case = ruled(*jobs, limits=[{"max_jobs": 1}])
    assert start_hours(replayed(case, "fifo")) == {"a0": 0, "a1": 1, "0": 0, "1": 0}
    assert "No limit binds 2 jobs with neither a user nor a team." in case.notes


def test_a_job_larger_than_its_limit_runs_alone_and_is_reported():
    case = ruled(of("u", "small"), of("u", "large", gpus=8), limits=[{"max_gpus": 4}])
    assert start_hours(replayed(case, "fifo")) == {"small": 0, "large": 1}
    assert "1 job larger than max_gpus" in case.notes[-1]


@pytest.mark.usefixtures("quick_training")
def test_waits_behind_a_limit_do_not_make_an_idle_cluster_contended(tmp_path):
    case = ruled(*(of("u", f"j{n}") for n in range(3)), limits=[{"max_jobs": 1}])
    finding = run_replay(case, tmp_path, ["fifo"]).findings[0]
    assert "wait 1.0 h on average. That includes any time behind the configured limits" in finding
    assert "contended" not in finding


def test_a_rule_that_matches_nothing_is_reported():
    case = ruled(of("ann", "a"), limits=[{"user": "anne", "max_jobs": 1}], chains=[{"jobs": ["a", "z"]}])
    assert "user anne" in case.notes[-2]
    assert "fewer than two jobs are found for 1 chain" in case.notes[-1]


def test_a_job_from_before_a_case_folders_start_counts_against_the_limit():
    history = ruled(of("u", "earlier", hours=3, submitted=-1), of("u", "new"), limits=[{"max_jobs": 1}])
    folder = with_warnings(replace(history, carried=frozenset()))
    assert start_hours(replayed(folder, "fifo")) == {"earlier": -1, "new": 2}


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"limits": [{"max_jobs": 0}]}, r"limits\[0\].max_jobs"),
        ({"limits": [{"max_jobs": 1}, {"max_gpus": 1}]}, "two limits name no user"),
        ({"limits": [{"user": "a"}, {"user": "a"}]}, "'a' appears 2 times"),
        ({"chains": [{"user": "a"}]}, "both a user and a name"),
        ({"chains": [{"jobs": [1, 2]}, {"jobs": [2, 1]}]}, "'1' appears 2 times"),
    ],
)
def test_unclear_rules_are_refused(rules, message):
    with pytest.raises(InputError, match=message):
        validate(ReplaySettings, rules, "replay")
