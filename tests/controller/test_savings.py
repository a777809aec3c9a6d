import pytest

from gpuplan.controller import savings as savings_module
from gpuplan.controller.savings import read_savings, refresh_savings
from gpuplan.ingest.demand import demand_table
from gpuplan.installation import open_installation
from gpuplan.model.services import DemandSample
from gpuplan.model.units import DAY, HOUR, MINUTE
from gpuplan.reports.usage import baseline_waits
from gpuplan.reports.usage.generate import write_report
from gpuplan.reports.usage.months import month_of
from gpuplan.storage.state_folder import set_position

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


def test_a_long_history_is_replayed_only_where_that_may_take_long(lending, monkeypatch):
    monkeypatch.setattr(savings_module, "MOST_JOBS_IN_A_REPLAN", -1)
    run(lending, 0.5)
    assert refreshed(lending).waits is None
    assert refreshed(lending, may_take_long=True).waits.jobs == 2


def test_the_measured_figures_are_stored_even_if_the_replay_fails(lending, monkeypatch):
    monkeypatch.setattr(baseline_waits, "simulate", lambda *_: 1 / 0)
    lending.cycle(HOUR / 2)
    with pytest.raises(ZeroDivisionError):
        refreshed(lending)
    assert refreshed(lending).lent_gpu_hours == pytest.approx(2 * 0.5)
