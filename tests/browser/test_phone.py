"""At a phone's width, no column lies off the screen and no number is broken."""

from playwright.sync_api import expect

from gpuplan.model.jobs import Attempt
from gpuplan.model.units import DAY
from gpuplan.reports.replay import run_replay
from tests.browser.chromium import visit
from tests.browser.pages import PHONE, unreadable
from tests.reports.usage import test_report as usage
from tests.scheduler.builders import cluster
from tests.simulation.builders import written_case
from tests.web.builders import NOW, cycle_on, job

LONG = "research-platform/a_job_whose_generated_name_has_no_place_to_break_0123456789abcdef"


def test_the_dashboard_fits_and_shows_job_start_and_reason_together(browser, installation, url):
    running = [Attempt(job("hog", 16), NOW - 60, {"node-1": 8, "node-2": 8})]
    waiting = [job(LONG, team=LONG, submitted=NOW - 3 * DAY), job("small", 1), job("huge", 1024)]
    cycle_on(installation, running=running, waiting=waiting, holdings={"chat": {"node-0": 2}})
    with visit(browser, url + "queue", statuses=[404], **PHONE) as page:
        row = page.locator("tr", has=page.get_by_role("link", name=LONG))
        for text in ("expected", "The GPUs that it needs are held"):
            expect(row.locator("td", has_text=text)).to_be_in_viewport(ratio=1)
        expect(row.get_by_role("link")).to_be_in_viewport(ratio=1)
        for path in ("queue", f"jobs/{LONG}", "jobs/small", f"jobs/{LONG}x", "docs", LONG, ""):
            page.goto(url + path)
            assert unreadable(page) == [], path
        page.locator(".timeline").evaluate("chart => scrollBy(0, chart.getBoundingClientRect().y)")
        expect(page.locator(".timeline .now text")).to_be_in_viewport()


def test_a_replay_report_fits(browser, tmp_path):
    case = written_case(cluster(), 2, [(f"job-{number}", 0, 8, 1) for number in range(8)])
    case.jobs["team"] = [f"team-{number}" for number in range(8)]
    run_replay(case, tmp_path, ["fifo"])
    with visit(browser, (tmp_path / "report.html").as_uri(), **PHONE) as page:
        expect(page.locator(".js-plotly-plot .cartesianlayer")).to_have_count(2)
        assert unreadable(page) == []
        wait = page.locator("td[data-label='Mean wait']").first
        assert wait.evaluate("cell => getComputedStyle(cell, '::before').content") == '"Mean wait"'


def test_a_usage_report_fits(browser, tmp_path):
    settings = usage.cluster(tmp_path)
    usage.store(settings, usage.ran(LONG, usage.MARCH, 200, outcome="failed", team=LONG))
    usage.report(settings)
    with visit(browser, (tmp_path / "out/report.html").as_uri(), **PHONE) as page:
        page.locator("details").evaluate_all("all => all.forEach(details => details.open = true)")
        assert unreadable(page) == []
