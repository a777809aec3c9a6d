import re

import pytest
from playwright.sync_api import expect

from gpuplan.model.jobs import Attempt
from gpuplan.model.units import HOUR
from gpuplan.storage.state_folder import set_position
from tests.browser.chromium import visit
from tests.browser.pages import SCRIPT, titles
from tests.web.builders import NOW, cycle_on, job


def test_the_queue_is_searched_and_names_stay_text(browser, installation, url):
    waiting = [job(SCRIPT, team=SCRIPT), job("huge", 64, team="Vision"), job("late", earliest=NOW + 5 * HOUR)]
    cycle_on(installation, waiting=waiting)
    with visit(browser, url) as page:
        assert any(title.startswith(SCRIPT) for title in titles(page, "job"))
        assert page.locator("body script").count() == 0
        page.get_by_role("link", name="Queue", exact=True).click()
        expect(page.locator("tbody tr")).to_have_count(3)
        for query, shown in {
            "vision waiting": ["huge.*none expected.*GPUs"],
            "late": [r"late.*expected .*\d\d:\d\d"],
            "nobody": [],
            SCRIPT: [f"{re.escape(SCRIPT)}.*{re.escape(SCRIPT)}"],
        }.items():
            with page.expect_navigation():
                page.get_by_role("searchbox").fill(query)
                page.keyboard.press("Enter")
            expect(page.locator("tbody tr")).to_have_text([re.compile(row, re.DOTALL) for row in shown])
        assert page.get_by_role("searchbox").input_value() == SCRIPT
        assert page.locator("body script").count() == 0


def test_a_long_queue_comes_in_pages(browser, installation, url):
    cycle_on(installation, waiting=[job(f"huge-{number}", 64) for number in range(103)])
    with visit(browser, url + "queue?q=huge&page=no-number") as page:
        expect(page.locator("tbody tr")).to_have_count(100)
        page.get_by_role("link", name="Next").click()
        expect(page.locator("tbody tr")).to_have_count(3)


def found(page, query):
    with page.expect_navigation():
        page.get_by_role("searchbox").fill(query)
        page.keyboard.press("Enter")
    return page.locator("tbody a").all_inner_texts()


def test_a_search_finds_the_job_before_those_that_name_it_and_finds_kinds(browser, installation, url):
    running = [
        Attempt(job("lab/job-4711", 24, kind="training"), NOW - 60, {f"node-{n}": 8 for n in range(3)})
    ]
    blocked = [job(f"other-{number}", kind="batch_inference") for number in range(6)]
    named = [job("job-47110", 64), job("no-training", 64), job("tuning", 64, kind="training")]
    cycle_on(installation, running=running, waiting=[*blocked, *named])
    with visit(browser, url + "queue") as page:
        for part in ("4711", "JOB-4711", " lab/job-4711 "):
            first, *others = found(page, part)
            assert (first, "other-0" in others) == ("lab/job-4711", True)
        assert found(page, "4711")[1] == "job-47110"
        assert found(page, "training") == ["tuning", "lab/job-4711", "no-training"]
        for kind in ("batch inference", "batch_inference"):
            assert sorted(found(page, kind)) == [each.id for each in blocked]


@pytest.mark.parametrize("has_planned_since", [False, True])
def test_while_paused_every_page_says_that_nothing_will_start(browser, installation, url, has_planned_since):
    waiting = [job("now"), job("late", earliest=NOW + 5 * HOUR)]
    cycle_on(installation, waiting=waiting)
    with visit(browser, url + "queue") as page:
        assert ("expected" in page.inner_text("tbody"), page.locator("#mode").count()) == (True, 0)
        set_position(installation.settings.state_dir, "paused")
        if has_planned_since:
            installation.clock.now += 60
            cycle_on(installation, waiting=waiting)
        for path, starts in {"queue": "tbody", "jobs/late": "#forecast", "": "#next tbody"}.items():
            page.goto(url + path)
            expect(page.locator("#mode")).to_contain_text(
                "paused, so nothing will start until gpuplan resume"
            )
            expect(page.locator("#mode")).to_be_in_viewport()
            expect(page.locator(starts)).to_contain_text("not while paused")
            expect(page.locator(starts)).not_to_contain_text(re.compile("expected|shadow"))
        set_position(installation.settings.state_dir, "released")
        page.goto(url + "queue")
        expect(page.locator("#mode")).to_contain_text("released, so it starts nothing")


def test_all_that_run_are_those_that_the_overview_counts(browser, installation, url):
    running = [Attempt(job(f"old-{n}", 1), NOW - 60, {"node-0": 1}) for n in range(6)]
    starting = [job(f"new-{n}", 1) for n in range(4)]
    cycle_on(installation, running=running, waiting=[*starting, job("long-running", 64)])
    with visit(browser, url) as page:
        expect(page.locator("#running .heading")).to_contain_text("10 jobs on")
        page.get_by_role("link", name="All that run").click()
        expect(page.locator("#queue tbody tr")).to_have_count(10)
        expect(page.locator("#queue .starting")).to_have_count(4)
        assert len(found(page, "running")) == 11
