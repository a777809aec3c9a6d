"""A page keeps itself up to date without disturbing its reader, and says so when it cannot."""

from contextlib import ExitStack

from playwright.sync_api import expect

from gpuplan.model.errors import OutageError
from gpuplan.model.units import HOUR
from gpuplan.storage.tokens import revoke_token
from tests.browser.chromium import visit
from tests.browser.pages import PHONE, tile
from tests.browser.server import serve
from tests.web.builders import NOW, cycle_on, job
from tests.web.two_teams import OPERATORS_TOKEN, token_of

GREEN = "rgb(10, 125, 85)"
PATIENCE = {"timeout": 60_000}


def with_a_clock(page):
    page.clock.install()
    page.reload()


def refresh(page, installation):
    shown = page.inner_text("#stamp time")
    installation.clock.now += 15
    page.clock.fast_forward(15_000)
    expect(page.locator("#stamp time")).not_to_have_text(shown, **PATIENCE)


def test_with_text_selected_a_stopped_server_is_still_noticed(browser, installation):
    cycle_on(installation, waiting=[job("train")])
    with ExitStack() as server:
        url = server.enter_context(serve(installation.settings, installation.clock))
        with visit(browser, url, statuses=["refused"]) as page:
            with_a_clock(page)
            running = tile(page, "Planner").locator("b")
            expect(running).to_have_css("color", GREEN)
            page.locator("#actions h2").select_text()
            server.close()
            page.clock.fast_forward(15_000)
            expect(page.get_by_role("alert")).to_contain_text(
                "does not answer, so this page is stale", **PATIENCE
            )
            expect(page.get_by_role("alert")).to_be_in_viewport()
            expect(running).not_to_have_css("color", GREEN)
            assert page.evaluate("getSelection().toString()") == "Latest actions"


def test_a_selection_holds_the_page_and_that_is_said(browser, installation, url):
    with visit(browser, url) as page:
        with_a_clock(page)
        page.locator("h2").select_text()
        cycle_on(installation)
        page.clock.fast_forward(15_000)
        expect(page.get_by_role("alert")).to_contain_text("while text is selected", **PATIENCE)
        assert page.evaluate("getSelection().toString()") == "There is no plan yet"
        page.evaluate("getSelection().removeAllRanges()")
        refresh(page, installation)
        expect(page.get_by_role("alert")).to_be_hidden()
        expect(page.locator("#plan")).to_be_visible()


def test_a_server_that_fails_or_hangs_is_noticed_and_so_is_its_return(browser, installation, url):
    with visit(browser, url, statuses=[502]) as page:
        with_a_clock(page)
        expect(page.get_by_role("alert")).to_be_hidden()
        page.route(url, lambda route: route.fulfill(status=502, body="Bad gateway"), times=1)
        page.clock.fast_forward(15_000)
        expect(page.get_by_role("alert")).to_contain_text("out of date", **PATIENCE)
        refresh(page, installation)
        expect(page.get_by_role("alert")).to_be_hidden()
        page.route(url, lambda _: None)
        with page.expect_request(url):
            page.clock.fast_forward(15_000)
        page.clock.fast_forward(15_000)
        expect(page.get_by_role("alert")).to_contain_text("out of date")


def test_a_token_that_is_revoked_or_cannot_be_checked_is_not_taken_for_a_silent_server(
    browser, installation, monkeypatch
):
    def down(*_):
        raise OutageError("The database is down.")

    monkeypatch.setenv("GPUPLAN_API_TOKEN", OPERATORS_TOKEN)
    login = {"username": "anyone", "password": token_of(installation, "red")}
    with (
        serve(installation.settings, installation.clock) as url,
        visit(browser, url + "queue", statuses=[401, 503], http_credentials=login) as page,
    ):
        with_a_clock(page)
        with monkeypatch.context() as outage:
            outage.setattr("gpuplan.web.guard.find_token", down)
            page.clock.fast_forward(15_000)
            expect(page.get_by_role("alert")).to_contain_text(
                "stale. The token cannot be checked", **PATIENCE
            )
        revoke_token(installation.journal, login["password"], NOW)
        with page.expect_response(url + "queue") as refused:
            page.clock.fast_forward(15_000)
        expect(page.get_by_role("alert")).to_contain_text("no longer accepts your token", **PATIENCE)
        assert refused.value.header_value("www-authenticate") is None  # It would open a login box.


def test_scrolling_focus_and_what_is_unfolded_outlast_a_refresh(browser, installation, url):
    waiting = [job(f"late-{number}", deadline=NOW + 60) for number in range(6)]
    scene = {"waiting": waiting, "holdings": {"chat": {"node-0": 2}}}
    cycle_on(installation, **scene)
    with visit(browser, url, **PHONE) as page:
        with_a_clock(page)
        page.get_by_text("More warnings").click()
        page.get_by_role("link", name="By node").focus()
        chart = page.locator("#planned .scrolls")
        chart.evaluate("chart => chart.scrollLeft = 300")
        place = chart.bounding_box()["y"]
        refresh(page, installation)
        assert (chart.evaluate("chart => chart.scrollLeft"), chart.bounding_box()["y"]) == (300, place)
        expect(page.get_by_role("link", name="By node")).to_be_focused()
        expect(page.locator("#warnings p").first).to_be_visible()


def test_the_focus_follows_its_job_and_a_half_typed_search_stays(browser, installation, url):
    def queue(*ids):
        cycle_on(installation, waiting=[job(id, earliest=NOW + n * HOUR) for n, id in enumerate(ids, 1)])

    queue("a", "b", "c")
    with visit(browser, url + "queue") as page:
        with_a_clock(page)
        page.get_by_role("searchbox").fill("half a wo")
        refresh(page, installation)
        expect(page.get_by_role("searchbox")).to_be_focused()
        page.get_by_role("link", name="c", exact=True).focus()
        queue("c", "d", "a")
        refresh(page, installation)
        expect(page.locator("tbody a")).to_have_text(["c", "d", "a"])
        expect(page.get_by_role("link", name="c", exact=True)).to_be_focused()
        expect(page.get_by_role("searchbox")).to_have_value("half a wo")
