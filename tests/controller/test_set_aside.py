"""No single job stops a cycle."""

import math
from dataclasses import replace

import pytest
from sqlalchemy.exc import OperationalError

from gpuplan.controller import set_aside
from gpuplan.controller.solving import propose
from gpuplan.forecast.run_time import history_index
from gpuplan.installation import open_installation
from gpuplan.model import checker
from gpuplan.model.units import HOUR, MINUTE
from gpuplan.optimizer.explanations import reasons
from gpuplan.scheduler import cycle, proposals
from gpuplan.training.champions import Models

# Where each stage is entered, and how to find the jobs that it was given.
STAGES = {
    "forecast": (history_index.JobHistoryIndex, "submit", lambda _, job: [job]),
    "cycle": (cycle, "meet_obligations", lambda context, _: jobs_in(context.snapshot)),
    "checker": (checker, "violations", lambda problem, _: problem.jobs),
    "explanation": (reasons, "explained", lambda problem, *_: problem.jobs),
}


def jobs_in(snapshot):
    return [*snapshot.waiting, *(attempt.job for attempt in snapshot.running)]


@pytest.fixture
def break_on(monkeypatch):
    """Make a stage fail on some jobs. Returns a list that grows with each call of the stage."""

    def break_on(is_odd, stage=STAGES["cycle"]):
        owner, name, jobs_of = stage
        real, calls = getattr(owner, name), []

        def broken(*arguments):
            calls.append(arguments)
            if any(map(is_odd, jobs_of(*arguments))):
                raise ValueError("an odd job")
            return real(*arguments)

        monkeypatch.setattr(owner, name, broken)
        return calls

    return break_on


def is_odd(job):
    return job.kind == "quantization"


def aside(site):
    with open_installation(site.loop.settings, site.clock) as installation:
        return set(set_aside.load(installation.journal, "apply"))


@pytest.mark.parametrize("stage", STAGES)
def test_a_job_that_breaks_a_stage_is_set_aside_and_stays_visible(site, break_on, stage):
    break_on(is_odd, STAGES[stage])
    for job_id in ("a", "odd", "b"):
        site.submit(job_id, kind="quantization" if job_id == "odd" else None)
    site.submit("next", after=("odd",))
    site.submit("last", after=("next",))
    [warning] = (warning for warning in site.cycle().warnings if "set aside" in warning)
    assert warning.startswith("Job odd is set aside") and "an odd job" in warning
    site.cycle()
    assert set(site.running) == {"a", "b"}
    assert (site.shown("odd").state, site.shown("odd").reason[:16]) == ("waiting", "It is set aside.")
    assert site.shown("last").reason == "It waits for job odd, which is set aside."


@pytest.mark.parametrize(
    "fields",
    [
        {"description": {"name": ["no", "text"]}},
        {"deadline": math.nan},
        {"gpus": 2**70},
    ],
    ids=str,
)
def test_a_job_that_cannot_be_planned_or_stored_does_not_stop_this_cycle_or_the_next(site, fields):
    site.submit("odd", **fields)
    for job_id in ("a", "b"):
        site.submit(job_id)
        site.cycle()
    assert (set(site.running), aside(site)) == ({"a", "b"}, {"odd"})


def test_a_running_job_that_is_set_aside_keeps_its_gpus_and_is_not_taken_to_have_ended(site, break_on):
    break_on(lambda job: job.id == "odd")
    site.submit("odd", 12, hours=9, checkpointable=True)
    site.start("odd", {"n0": 8, "n2": 4})
    for number in range(8):
        site.submit(f"job-{number}", 4)
    site.cycle()
    site.cycle()
    assert sorted(node for job_id, a in site.running.items() if job_id != "odd" for node in a.nodes) == [
        *("n1", "n1", "n2", "n3", "n3")
    ]
    assert (site.shown("odd").state, site.shown("odd").nodes) == ("running", {"n0": 8, "n2": 4})
    with open_installation(site.loop.settings, site.clock) as installation:
        assert installation.history.jobs().empty


def test_later_cycles_plan_once_even_after_a_restart(site, break_on):
    calls = break_on(is_odd)
    for number in range(200):
        site.submit(f"job-{number}", 16, limit_seconds=HOUR + number)
    site.edit("job-77", kind="quantization")
    site.cycle()
    assert len(calls) <= 4 + 2 * math.log2(256)
    site.restart()
    calls.clear()
    site.cycle()
    assert (len(calls), aside(site)) == (1, {"job-77"})


def test_an_array_of_odd_tasks_is_set_aside_without_a_trial_for_each(site, break_on):
    calls = break_on(is_odd)
    for task in range(500):
        site.submit(f"7_{task}", kind="quantization")
    site.submit("8")
    warnings = site.cycle().warnings
    assert len(calls) < 25 and set(site.running) == {"8"} and len(aside(site)) == 500
    assert any("495 more jobs" in warning for warning in warnings)


def test_a_search_among_many_odd_jobs_is_spread_over_cycles(site, break_on):
    calls = break_on(is_odd)
    for number in range(60):
        site.submit(f"job-{number}", kind="quantization" if number % 2 else None, limit_seconds=HOUR + number)
    for _ in range(4):
        calls.clear()
        site.cycle()
        assert len(calls) <= set_aside.MOST_TRIALS + 12
    assert set(site.running) == {f"job-{number}" for number in range(0, 60, 2)}


def test_a_job_is_tried_again_when_it_is_edited_and_after_a_pause(site, break_on):
    odd = {"edited", "cured"}
    break_on(lambda job: job.id in odd)
    for job_id in sorted(odd):
        site.submit(job_id)
    site.cycle()
    odd.clear()
    site.edit("edited", gpus=2)
    site.cycle()
    assert set(site.running) == {"edited"}
    assert not [warning for warning in site.cycle(5 * MINUTE).warnings if "set aside" in warning]
    assert set(site.running) == {"edited", "cured"}


def test_a_fault_that_every_job_meets_is_a_failure(site, break_on):
    break_on(lambda job: job.managed)
    site.submit("a")
    with pytest.raises(ValueError, match="an odd job"):
        site.cycle()
    assert not aside(site)


def test_no_job_is_blamed_for_the_database_or_for_a_fault_that_passes(site, monkeypatch):
    faults, forecast = [ValueError("once"), OperationalError("", None, OSError("disk"))], Models.forecast

    def failing(*arguments):
        if faults:
            raise faults.pop()
        return forecast(*arguments)

    monkeypatch.setattr(Models, "forecast", failing)
    site.submit("a")
    with pytest.raises(Exception, match="disk"):
        site.cycle()
    site.cycle()
    assert (set(site.running), aside(site)) == ({"a"}, set())


def test_a_job_that_only_the_milp_fails_on_is_left_to_the_heuristic(site, break_on):
    break_on(is_odd, (proposals, "step_0_limits", lambda step, *_: step.queue.jobs))
    site.submit("a")
    site.submit("odd", kind="quantization")
    with open_installation(site.loop.settings, site.clock) as installation:
        proposal = propose(installation, Models())
    assert proposal.cost is not None and "such as odd" in proposal.warning
    site.cycle()
    assert set(site.running) == {"a", "odd"}


def test_an_ended_job_that_the_history_cannot_hold_keeps_no_other_out(site):
    for job_id in ("a", "odd", "b"):
        site.submit(job_id)
    site.cycle()
    site.wait(HOUR)
    site.ended = [replace(a, nodes={"n0": 2**70}) if a.job.id == "odd" else a for a in site.ended]
    assert any("Job odd is left out of the history" in warning for warning in site.cycle().warnings)
    with open_installation(site.loop.settings, site.clock) as installation:
        assert set(installation.history.jobs().query("outcome == 'completed'")["id"]) == {"a", "b"}


def test_an_ended_job_that_breaks_the_forecast_stops_no_later_cycle(site, break_on):
    break_on(is_odd, (history_index.JobProfile, "of", lambda job: [job]))
    site.submit("odd", hours=0.1, kind="quantization")
    site.start("odd", {"n0": 1})
    site.submit("a")
    site.cycle()
    for job_id, seconds in {"in its step": 10 * MINUTE, "in the next": 30 * MINUTE}.items():
        site.submit(job_id)
        site.cycle(seconds)
        assert job_id in site.running and not aside(site)
