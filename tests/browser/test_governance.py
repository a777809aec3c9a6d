"""Savings, budgets and operators' directives on the pages, after the real event loop has produced them."""

import pytest
from playwright.sync_api import expect

from gpuplan.controller.budgets import refresh_budgets
from tests.browser.chromium import visit
from tests.browser.pages import PHONE, SCRIPT, figures, unreadable
from tests.browser.server import serve
from tests.controller.conftest import no_champions, site  # noqa: F401
from tests.controller.test_directives import command, opened
from tests.controller.test_savings import lending, refreshed, run  # noqa: F401


@pytest.fixture
def url(lending):  # noqa: F811
    """For two hours, chat lends 2 GPUs at 2 USD each. A job of team red then comes, and is held."""
    lending.configure(teams=[{"name": "red", "budget": {"gpu_hours": 500}}])
    lending.restart()
    run(lending, 2)
    refreshed(lending)
    lending.submit("lab/train", gpus=8, team="red")
    lending.cycle()
    command(lending, "hold", "lab/train", note=SCRIPT)
    lending.cycle()
    with opened(lending) as installation:
        refresh_budgets(installation)
    with serve(lending.loop.settings, lending.clock) as url:
        yield url


def test_the_overview_has_savings_budgets_and_directives_and_a_job_its_own(browser, url):
    with visit(browser, url, **PHONE) as page:
        assert figures(page, "#services")["Lent to jobs"].startswith("2 of")
        saved = figures(page, "#savings")
        assert saved["Lent"].startswith("4.0 GPU-hours measured")
        assert saved["Worth"].startswith("8 USD measured")
        assert saved["Demand unserved"].startswith("0.00% measured")
        assert "measured" in saved["Mean wait"] and "simulated" in saved["Baseline's mean wait"]
        expect(page.locator("#budgets td")).to_contain_text(["red", "500 GPU-hours", "0 GPU-hours"])
        expect(page.locator("#directives")).to_contain_text(f"Job lab/train is held. {SCRIPT}")
        assert unreadable(page) == []
        page.locator("#next").get_by_role("link", name="lab/train").click()
        expect(page.locator("#directives")).to_contain_text("Job lab/train is held.")
        expect(page.locator("#actions td").nth(1)).to_have_text("hold")
        page.goto(url + "jobs/a")
        expect(page.locator("#directives")).to_have_count(0)
