from dataclasses import replace

from playwright.sync_api import expect

from gpuplan.model.jobs import Attempt
from gpuplan.model.units import HOUR
from gpuplan.reports.formatting import clock, span
from tests.browser.chromium import visit
from tests.browser.pages import SCRIPT, figures
from tests.web.builders import NOW, cycle_on, job


def rows(page, part):
    return [row.locator("td").all_inner_texts() for row in page.locator(f"{part} tbody tr").all()]


def test_a_job_is_followed_from_its_wait_through_a_stop_to_its_end(browser, installation, url):
    spec = job("lab/train", kind="training", team="vision", submitted=NOW - 3 * HOUR, earliest=NOW + HOUR)
    stopped = Attempt(spec, NOW - 2 * HOUR, {"node-0": 8}, 0, NOW - HOUR / 2, "preempted")
    cycle_on(installation, waiting=[spec], ended=[stopped])
    low, median, high = installation.journal.last_cycle("apply").context.run_times[spec.id]
    assert 0 < low < median <= high <= spec.limit_seconds * 1.2
    with visit(browser, url + "jobs/lab/train") as page:
        shown = figures(page, "#job")
        assert (shown["Kind"], shown["Team"], shown["GPUs"]) == ("training", "vision", "8")
        assert shown["Start"].startswith(
            f"expected {clock(NOW + 89 * 60, NOW)}"
        )  # The next step that it may.
        assert shown["Run time, forecast"].startswith(f"about {span(median)} {span(low)} to {span(high)}")
        expect(page.locator("#reason")).to_contain_text("It may not start before")
        first = ["1", clock(stopped.started, NOW), clock(stopped.ended, NOW), "1.5 h", "8", "preempted"]
        assert rows(page, "#attempts") == [first]

        later = installation.clock.now = NOW + 2 * HOUR
        cycle_on(installation, waiting=[replace(spec, earliest=None)])
        page.reload()
        assert [row[-1] for row in rows(page, "#attempts")] == ["preempted", "starting"]
        # It ran for part of that time, so none of it is called a wait.
        assert figures(page, "#job")["Started"].endswith("5.0 h after it was submitted")
        assert "End, forecast" in figures(page, "#job")
        [(_, action, gpus, who, why)] = rows(page, "#actions")
        assert (action, gpus, who, "lab/train" in why) == ("start", "8", "the heuristic", True)
        page.goto(url + "queue")
        expect(page.locator("[data-label=Age]")).to_have_text("5.0 h")

        installation.clock.now += HOUR
        cycle_on(installation, ended=[Attempt(spec, later, {"node-0": 8}, 1, later + 1800, "completed")])
        page.goto(url + "queue?q=lab/train")
        page.get_by_role("link", name="open its page").click()
        expect(page.locator("#job .heading")).to_contain_text("ended completed")
        assert [row[3::2] for row in rows(page, "#attempts")] == [
            ["1.5 h", "preempted"],
            ["30 min", "completed"],
        ]
        assert figures(page, "#job")["Kind"] == "training"


def test_any_id_leads_to_its_own_page(browser, installation, url):
    ids = ["a/b/c", "a/../b", "a//b/", "7_[1-3]%2F?x=1#y", "größe 1", SCRIPT]
    cycle_on(installation, waiting=[job(id, 64) for id in ids])
    with visit(browser, url + "queue") as page:
        for id in ids:
            page.get_by_role("link", name=id, exact=True).click()
            expect(page.locator("h1")).to_have_text(f"Job {id}")
            assert page.locator("body script").count() == 0
            page.get_by_role("link", name="Queue", exact=True).click()
            expect(page).to_have_url(url + "queue")


def test_an_unknown_id_offers_the_jobs_like_it(browser, installation, url):
    with visit(browser, url + "jobs/%00", statuses=[404]) as page:
        expect(page.locator("h1")).to_contain_text("No job has the id")
        cycle_on(installation, waiting=[job("lab/train", 64), job("other", 64)])
        assert page.goto(url + "jobs/train").status == 404
        expect(page.locator("tbody a")).to_have_text(["lab/train"])
