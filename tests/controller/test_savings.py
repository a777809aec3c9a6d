from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from gpuplan.config.settings import Settings
from gpuplan.controller import savings as savings_module
from gpuplan.controller.savings import read_savings, refresh_savings
from gpuplan.controller.status.dashboard import read_dashboard
from gpuplan.controller.status.source import open_source
from gpuplan.controller.writer import commit
from gpuplan.ingest.demand import demand_table
from gpuplan.installation import open_installation
from gpuplan.model.services import DemandSample
from gpuplan.model.snapshot import Refusal, StartJob
from gpuplan.model.units import DAY, HOUR, MINUTE
from gpuplan.reports.usage.generate import write_report
from gpuplan.reports.usage.months import month_of
from gpuplan.storage.state_folder import set_position
from gpuplan.training.champions import Models
from tests.controller.site import Manager
from tests.controller.test_directives import command

CHAT = {"name": "chat", "max_gpus": 4, "swap_cap": 4, "deployment": "web/chat", "apply": True}


@pytest.fixture
def lending(site):
    """chat wants 1 of its 4 GPUs. On a node of 8, two jobs of 3 fit only if it lends 2."""
    site.configure(nodes=[{"name": "n", "names": ["n0"], "gpus": 8}], pools=[{"price": 2}], services=[CHAT])
    site.restart()
    site.holdings["chat"] = {"n0": 4}
    with open_installation(site.loop.settings, site.clock, read_only=True) as installation:
        times = (site.clock() + n * 30 * MINUTE for n in range(-14 * 48, 12))
        installation.history.add_demand(demand_table(DemandSample(time, "chat", 1) for time in times))
    for name in "ab":
        site.submit(name, gpus=3, hours=9)
    site.cycle(0)
    assert site.running.keys() == {"a", "b"}
    return site


def run(site, hours):
    for _ in range(int(hours * 4)):
        site.cycle(15 * MINUTE)


def refreshed(site, **options):
    with open_installation(site.loop.settings, site.clock, read_only=True) as installation:
        refresh_savings(installation, **options)
        return read_savings(installation.journal, installation.settings, site.clock())


def test_the_controllers_loans_reach_the_summary_and_the_report_and_a_pause_earns_nothing(lending, tmp_path):
    run(lending, 2)
    set_position(lending.loop.settings.state_dir, "paused")
    lending.cycle(0)
    run(lending, 1)
    set_position(lending.loop.settings.state_dir, "running")
    lending.cycle(0)
    run(lending, 0.5)

    savings = refreshed(lending)
    assert (savings.applied_hours, savings.shadow_hours) == pytest.approx((2.5, 1))
    assert (savings.lent_gpu_hours, savings.worth) == pytest.approx((2 * 2.5, 2 * 2.5 * 2))
    assert savings.unserved_gpu_hours == 0
    # Under first fit, one of the two would still wait after these 3.5 hours, and would start just then.
    assert (savings.waits.mean_hours, savings.waits.baseline_mean_hours) == pytest.approx((0, 3.5 / 2))

    now = lending.clock()
    written = write_report(lending.loop.settings, tmp_path / "out", month=month_of(now, "UTC"), now=now)
    lent_now, *figures = written.tables["savings"].rows.itertuples(index=False)
    assert lent_now.value == "2 GPUs"
    assert figures == savings.figures()


def test_the_summary_is_refreshed_only_as_often_as_is_due_and_lapses_with_its_month(lending):
    run(lending, 1)
    first = refreshed(lending)
    lending.cycle(MINUTE)
    assert refreshed(lending) == first
    run(lending, 1)
    later = refreshed(lending)
    assert later.lent_gpu_hours > first.lent_gpu_hours
    assert later.waits == first.waits
    assert refreshed(lending, may_take_long=True).waits.end == lending.clock()
    with open_installation(lending.loop.settings, read_only=True) as installation:
        assert read_savings(installation.journal, installation.settings, lending.clock() + 31 * DAY) is None


def test_a_summary_made_between_cycles_ends_at_the_last_one_and_the_next_replan_renews_it(lending):
    run(lending, 1)
    lending.wait(29 * MINUTE)
    assert refreshed(lending, may_take_long=True).end == lending.clock() - 29 * MINUTE
    lending.cycle(MINUTE)
    assert refreshed(lending).lent_gpu_hours == pytest.approx(2 * 1.5)


def test_a_long_history_is_replayed_only_where_that_may_take_long(lending, monkeypatch):
    monkeypatch.setattr(savings_module, "MOST_JOBS_IN_A_REPLAN", -1)
    run(lending, 0.5)
    assert refreshed(lending).waits is None
    assert refreshed(lending, may_take_long=True).waits.jobs == 2


def test_the_measured_figures_are_stored_even_if_the_replay_fails(lending, monkeypatch):
    monkeypatch.setattr("gpuplan.simulation.policies.simulate", lambda *_: 1 / 0)
    lending.cycle(HOUR / 2)
    with pytest.raises(ZeroDivisionError):
        refreshed(lending)
    assert refreshed(lending).lent_gpu_hours == pytest.approx(2 * 0.5)


def test_cycles_far_apart_credit_what_the_simulated_clusters_own_history_shows(tmp_path, clock):
    nodes, chat = [{"name": "n", "count": 4, "gpus": 8}], {"name": "chat", "max_gpus": 12, "swap_cap": 4}
    settings = Settings.model_validate({"state_dir": tmp_path, "nodes": nodes, "services": [chat]})
    times = clock() + 12 * HOUR + 30 * MINUTE * np.arange(9)  # At night, when chat wants little.
    with open_installation(settings, clock) as installation:
        for time in times:
            commit(last := replace(installation, clock=partial(float, time)), Models())
        refresh_savings(last)
        credited = read_savings(last.journal, settings, times[-1]).lent_gpu_hours
        state = installation.cluster._cluster.state

    seconds = np.arange(times[0], times[-1]) + 0.5
    attempts = [*state.ended, *state.running.values()]
    by_jobs = sum(a.gpus * ((a.started <= seconds) & (seconds < (a.ended or np.inf))) for a in attempts)
    beyond_the_peak = np.maximum(by_jobs - (32 - 12), 0).sum() / HOUR
    assert beyond_the_peak > 2
    assert credited == pytest.approx(beyond_the_peak, abs=0.01)


def shown(site):
    with open_source(site.loop.settings, site.clock()) as source:
        loan = read_dashboard(source.in_brief).loans["chat"]
    return loan.held, loan.freed, loan.lent


def test_lent_now_has_what_the_cycle_has_just_scaled_and_started(lending, tmp_path):
    assert shown(lending) == (2, 2, 2)
    now = lending.clock() + 1
    lending.end("b", "completed")
    lending.submit("c", gpus=2, hours=9)
    lending.cycle(1)
    assert shown(lending) == (2, 2, 1)
    written = write_report(lending.loop.settings, tmp_path / "out", month=month_of(now, "UTC"), now=now)
    assert written.tables["savings"].rows["value"][0] == "1 GPU"


def test_a_start_that_is_refused_lends_nothing(lending, monkeypatch):
    monkeypatch.setattr(Manager, "apply", lambda _, actions: [Refusal(each, "No.") for each in actions])
    lending.end("b", "completed")
    lending.submit("c", gpus=2, hours=9)
    assert StartJob("c", {"n0": 2}) in lending.cycle(0).actions
    assert shown(lending) == (2, 2, 0)
    run(lending, 0.5)
    assert refreshed(lending).lent_gpu_hours == 0


def test_a_job_earns_up_to_its_recorded_end_and_nothing_once_it_may_have_vanished(lending):
    lending.wait(15 * MINUTE)
    lending.end("b", "completed")
    lending.submit("c", gpus=3, hours=9)
    lending.cycle(15 * MINUTE)
    del lending.running["c"]
    lending.cycle(30 * MINUTE)
    assert refreshed(lending).lent_gpu_hours == pytest.approx(2 * 0.25)


def test_a_node_that_an_operator_drains_is_no_room_for_jobs(lending):
    lending.configure(nodes=[{"name": "n", "names": ["n0", "n1"], "gpus": 8}])
    lending.cycle(0)
    assert shown(lending) == (2, 2, 0)
    command(lending, "drain", ["n1"], lending.clock(), lending.clock() + 9 * HOUR, False)
    lending.cycle(0)
    run(lending, 2)
    assert shown(lending) == (2, 2, 2)
    assert refreshed(lending).lent_gpu_hours == pytest.approx(2 * 2)


@pytest.mark.parametrize(
    ("jobs", "subject", "commands"),
    [(["h"], "h", ["hold", "unhold"]), (["7_0", "7_1"], "7", ["hold", "unhold"]), (["h"], "h", ["approve"])],
)
def test_jobs_that_waited_for_an_operator_are_left_out_of_both_waits(lending, jobs, subject, commands):
    lending.end("a", "completed")
    if commands == ["approve"]:
        lending.configure(approval={"above_gpu_hours": 5})
    for name in jobs:
        lending.submit(
            name, hours=0.25, limit_seconds=6 * HOUR, manager="slurm" if jobs[1:] else "kubernetes"
        )
    for name in commands[:-1]:
        command(lending, name, subject)
    run(lending, 1)
    command(lending, commands[-1], subject)
    run(lending, 0.5)

    savings = refreshed(lending)
    waits = savings.waits
    assert (waits.jobs, waits.held, waits.left_out) == (2, len(jobs), 0)
    assert (waits.mean_hours, waits.baseline_mean_hours) == pytest.approx((0, 0), abs=0.01)
    assert savings.figures()[-2].remark == f"of 2 jobs, leaving out {len(jobs)} that waited for an operator"


def test_a_held_jobs_work_is_in_the_baselines_way_from_its_release(lending):
    lending.end("a", "completed")
    lending.end("b", "completed")
    lending.submit("h", gpus=4, hours=1)
    command(lending, "hold", "h")
    run(lending, 1)
    command(lending, "unhold", "h")
    lending.cycle(0)
    lending.wait(15 * MINUTE)
    lending.submit("next", gpus=1, hours=1)
    lending.cycle(0)
    run(lending, 1)
    waits = refreshed(lending).waits
    assert (waits.max_hours, waits.baseline_max_hours) == pytest.approx((0, 0.75), abs=0.01)


@pytest.mark.parametrize("by", ["operator", "budget"])
def test_a_job_that_vanishes_enters_the_history_with_its_own_priority(site, by):
    site.configure(teams=[{"name": "t", "budget": {"gpu_hours": 1, "priority_factor": 0.1}}])
    site.submit("a", gpus=8, hours=9, priority=2, team="t" if by == "budget" else "")
    site.cycle()
    if by == "operator":
        command(site, "prioritize", "a", 50)
    for _ in range(3):
        site.cycle(15 * MINUTE)
        site.loop.budgets.wait()
    assert site.shown("a").priority == pytest.approx(50 if by == "operator" else 0.2)
    del site.running["a"]
    site.cycle()
    assert (site.shown("a").outcome, site.shown("a").priority) == ("cancelled", 2)
