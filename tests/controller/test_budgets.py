from threading import Event

import pytest
from rich.console import Console

from gpuplan.controller import budgets
from gpuplan.controller.status.overview import read_status
from gpuplan.controller.status.terminal import draw_status
from gpuplan.controller.status.viewer import Viewer
from gpuplan.model.units import HOUR, MINUTE
from gpuplan.reports.usage.generate import write_report
from gpuplan.reports.usage.months import month_bounds, month_of

ONE_NODE = [{"name": "n", "names": ["n0"], "gpus": 8}]


def configure(site, **budget):
    teams = [{"name": "vision", "budget": budget}, {"name": "speech", "budget": {"gpu_hours": 9000}}]
    site.configure(nodes=ONE_NODE, pools=[{"price": 2.5}], teams=teams)


def cycle(site, after=60):
    site.cycle(after)
    site.loop.budgets.wait()


def status(site):
    return read_status(site.loop.settings, site.clock())


def spend(site):
    """Each team holds 4 GPUs from now on. After two hours, each has used 8 GPU-hours."""
    for team in ("vision", "speech"):
        site.submit(f"{team} 1", gpus=4, hours=2.75, team=team)
    cycle(site, 0)
    cycle(site, 2 * HOUR)


def order_of_starts(site):
    """Each team submits a job that needs the whole node. That of vision has twice the priority."""
    site.submit("vision 2", gpus=8, team="vision", priority=2)
    site.submit("speech 2", gpus=8, team="speech")
    starts = {}
    for _ in range(9):
        cycle(site, 15 * MINUTE)
        starts |= {job: run.started for job, run in site.running.items() if job.endswith("2")}
    assert len(starts) == 2
    return sorted(starts, key=starts.get)


@pytest.mark.parametrize(
    ("budget", "first"),
    [
        ({"gpu_hours": 8, "priority_factor": 0.1}, "speech 2"),
        ({"money": 20, "priority_factor": 0.1}, "speech 2"),
        ({"gpu_hours": 8}, "vision 2"),
        ({"gpu_hours": 100, "priority_factor": 0.1}, "vision 2"),
    ],
)
def test_a_spent_teams_job_starts_later_if_its_budget_says_so(site, budget, first):
    configure(site, **budget)
    spend(site)
    assert order_of_starts(site)[0] == first


def test_raising_the_budget_restores_the_priority_at_once(site):
    configure(site, gpu_hours=8, priority_factor=0.1)
    spend(site)
    site.submit("next", gpus=8, team="vision")
    for _ in range(2):  # It is lowered once, however many cycles see it.
        cycle(site)
        assert site.shown("next").priority == pytest.approx(0.1)
    configure(site, gpu_hours=80, priority_factor=0.1)
    cycle(site, 1)
    assert site.shown("next").priority == 1


def test_the_months_turn_in_the_billing_zone_restores_the_priority(site):
    zone = "America/Los_Angeles"
    _, turn = month_bounds(month_of(site.clock(), zone), zone)
    site.clock.now = turn - 2.25 * HOUR
    site.configure(billing={"time_zone": zone})
    configure(site, gpu_hours=8, priority_factor=0.1)
    spend(site)
    site.submit("next", gpus=8, team="vision")
    cycle(site, 14 * MINUTE)
    assert site.shown("next").priority == pytest.approx(0.1)
    cycle(site, 2 * MINUTE)
    assert site.shown("next").priority == 1
    assert status(site).budgets[0].spent == 0
    cycle(site, 14 * MINUTE)
    assert status(site).budgets[0].spent == 4 * 0.25


def test_the_spending_is_the_reports_bill_with_running_jobs_and_services(site, tmp_path):
    configure(site, money=1000)
    chat = {"name": "chat", "team": "vision", "max_gpus": 2, "swap_cap": 2, "deployment": "web/chat"}
    site.configure(services=[chat])
    site.holdings["chat"] = {"n0": 2}
    site.clock.now = site.loop.settings.step_start(site.clock())
    site.submit("ends", gpus=2, hours=0.5, team="vision")
    site.submit("runs on", gpus=3, hours=9, team="vision")
    for after in (0, 30 * MINUTE, 30 * MINUTE):
        cycle(site, after)

    settings, now = site.loop.settings, site.clock()
    written = write_report(settings, tmp_path / "out", month=month_of(now, "UTC"), now=now)
    bill = written.tables["cost_by_team"].rows.set_index("payer")["cost"]
    assert status(site).budgets[0].spent == bill["vision"] == (2 * 0.5 + 3 * 1 + 2 * 1) * 2.5
    assert written.tables["budgets"].rows["projected"][0] == status(site).budgets[0].projected


def test_the_status_warns_first_of_the_projection_and_then_of_a_spent_budget(site):
    configure(site, gpu_hours=10, priority_factor=0.5)
    spend(site)
    month = month_of(site.clock(), "UTC")
    (warning,) = (text for text in status(site).warnings if "budget" in text)
    assert warning.startswith(
        f"Team vision is projected to exceed its budget of 10.00 GPU-hours for {month}."
    )

    cycle(site, 30 * MINUTE)
    assert (
        f"Team vision has spent its budget of 10.00 GPU-hours for {month}. It has used 10.00 GPU-hours. Its "
        "jobs have 0.5 times their priority until the month ends or the budget is raised."
    ) in status(site).warnings
    console = Console(record=True, width=120)
    console.print(draw_status(status(site)))
    assert "Spent; priority × 0.5" in console.export_text()
    other = Viewer("speech").status(status(site), site.loop.settings)
    assert [budget.team for budget in other.budgets] == ["speech"]
    assert "vision" not in other.model_dump_json()


def test_a_refresh_that_hangs_or_fails_holds_up_no_cycle(site, monkeypatch, caplog):
    released, calls = Event(), []

    def hang(*_):
        calls.append(released.wait(60))
        raise OSError("the database has gone")

    monkeypatch.setattr(budgets, "refresh_budgets", hang)
    configure(site, gpu_hours=8)
    site.cycle()
    site.submit("job")
    site.cycle(10 * MINUTE)
    assert "job" in site.running
    released.set()
    site.loop.budgets.wait()
    assert calls == [True]
    assert "The budgets were not refreshed" in caplog.text
