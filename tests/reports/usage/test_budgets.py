import pytest
from pydantic import ValidationError

from gpuplan.model.units import DAY, HOUR
from gpuplan.reports.usage.generate import write_report
from tests.reports.usage.test_report import APRIL, MARCH, cluster, costs, ran, report, store


def teams(**budgets):
    return [{"name": name, "budget": budget} for name, budget in budgets.items()]


def standing(written):
    rows = written.tables["budgets"].rows.set_index("team")
    return {team: tuple(row) for team, row in rows[["spent", "projected", "state"]].iterrows()}


def on_day(settings, day, **period):
    period = period or {"month": "2026-03"}
    return write_report(settings, settings.state_dir.parent / "out", now=MARCH + day * DAY, **period)


def test_a_budget_is_held_against_the_bill_and_projected_at_the_months_pace(tmp_path):
    budgets = teams(a={"money": 1000}, b={"gpu_hours": 100}, c={"gpu_hours": 20}, d={"money": 5})
    settings = cluster(tmp_path, teams=[*budgets, {"name": "free"}])
    february = ran("early", MARCH - 50 * HOUR, 60, gpus=2)  # Only 10 of its hours are in March.
    store(settings, february, ran("b", MARCH + DAY, 40, team="b"), ran("c", MARCH + DAY, 20, team="c"))
    written = on_day(settings, 10)

    assert standing(written) == {
        "a": (2 * 10 * 2, 40 * 31 / 10, "Within budget"),
        "b": (40, 40 * 31 / 10, "Projected to exceed"),
        "c": (20, 20 * 31 / 10, "Spent"),
        "d": (0, 0, "Within budget"),
    }
    assert costs(written)["a"] == 40


def test_lost_work_that_the_cluster_pays_for_is_not_taken_from_a_budget(tmp_path):
    store(cluster(tmp_path), ran("stopped", MARCH, 10, outcome="preempted"), ran("done", MARCH, 3))
    for payer, spent in (("cluster", 3), ("team", 13)):
        settings = cluster(tmp_path, teams=teams(a={"gpu_hours": 500}), billing={"lost_work": payer})
        assert standing(on_day(settings, 5))["a"][0] == spent


def test_the_month_is_the_billing_zones_whatever_the_reports_period(tmp_path):
    settings = cluster(tmp_path, teams=teams(a={"gpu_hours": 500}), billing={"time_zone": "Asia/Tokyo"})
    store(settings, ran("j", MARCH - 12 * HOUR, 14))  # March begins there 9 hours before it does in UTC.
    written = on_day(settings, 5, start="2026-03-03", until="2026-03-04", zone="UTC")
    assert written.tables["budgets"].title == "Budgets for 2026-03"
    assert standing(written)["a"][0] == 9 + 2


def test_the_pace_is_taken_from_the_clusters_first_use_and_over_a_day_at_least(tmp_path):
    settings = cluster(tmp_path, teams=teams(a={"gpu_hours": 500}))
    store(settings, ran("j", MARCH + 20 * DAY, 6))
    assert standing(on_day(settings, 20.25))["a"][1] == 6 + 6 * 10.75
    assert standing(on_day(settings, 22))["a"][1] == 6 + 6 / 2 * 9


def test_a_closed_month_keeps_the_spending_of_its_bill(tmp_path):
    store(cluster(tmp_path), ran("j", APRIL - DAY, 10))
    report(cluster(tmp_path), month="2026-03")
    dearer = cluster(tmp_path, pools=[{"price": 9}], teams=teams(a={"money": 50}))
    assert standing(report(dearer, month="2026-03")) == {"a": (20, 20, "Within budget")}


def test_a_report_without_budgets_has_no_such_section(tmp_path):
    store(cluster(tmp_path), ran("j", MARCH, 1))
    assert "Budgets" not in [section.title for section in report(cluster(tmp_path)).sections]


@pytest.mark.parametrize(
    ("budget", "said"),
    [
        ({}, "give either gpu_hours or money"),
        ({"gpu_hours": 1, "money": 1}, "give either gpu_hours or money"),
        ({"gpu_hours": 0}, "greater than or equal to 0.01"),
        ({"gpu_hours": 1, "priority_factor": 2}, "less than or equal to 1"),
        ({"money": 100}, r"teams\[0\].budget.money: the pool .default. has no price"),
    ],
)
def test_a_budget_that_means_nothing_is_refused(tmp_path, budget, said):
    with pytest.raises(ValidationError, match=said):
        cluster(tmp_path, pools=[], teams=teams(a=budget))
