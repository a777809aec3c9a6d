"""The API's reference, wrong addresses, and what a team's token is shown."""

from playwright.sync_api import expect

from gpuplan.installation import open_installation
from tests.browser.chromium import visit
from tests.browser.server import serve
from tests.installations import Clock
from tests.web.two_teams import MARK, OPERATORS_TOKEN, play, token_of, two_teams

STYLED = ("background-color", "rgb(29, 36, 51)")


def test_the_reference_has_every_route_parameter_and_document(browser, url):
    with visit(browser, url) as page:
        page.get_by_role("link", name="API").click()
        schema = page.request.get(url + "openapi.json").json()
        for path, operations in schema["paths"].items():
            section = page.locator("section", has=page.get_by_role("heading", name=f"GET {path}", exact=True))
            named = [parameter["name"] for parameter in operations["get"].get("parameters", ())]
            expect(section.locator("td:first-child")).to_have_text([*named, *operations["get"]["responses"]])
        expect(page.locator("h3")).to_have_text(list(schema["components"]["schemas"]))
        limit = page.locator("tr", has=page.get_by_text("limit", exact=True))
        expect(limit).to_contain_text("Optional, at least 1, at most 10000, by default 200")
        page.get_by_role("link", name="list of JobView").first.click()
        expect(page.locator("#JobView")).to_be_in_viewport()


def test_a_wrong_address_gets_a_page_except_under_the_api(browser, url):
    with visit(browser, url, statuses=[404]) as page:
        for path in ("nope", "static/nope.css", "apiary", "a/b/%3Cscript%3Ealert(1)%3C/script%3E"):
            assert page.goto(url + path).status == 404
            expect(page.locator("h1")).to_have_text("Not found")
            expect(page.locator("header")).to_have_css(*STYLED)
        expect(page.locator("main code")).to_have_text("/a/b/<script>alert(1)</script>")
        page.get_by_role("link", name="overview", exact=True).click()
        expect(page).to_have_url(url)
        answer = page.request.get(url + "api/v1/nope", headers={"accept": "text/html"})
        assert (answer.status, answer.json()) == (404, {"detail": "Not Found"})


def test_a_team_lands_on_its_own_jobs_and_no_link_leads_to_anothers(browser, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUPLAN_API_TOKEN", OPERATORS_TOKEN)
    with open_installation(two_teams(tmp_path), Clock()) as installation:
        play(installation)
        login = {"username": "anyone", "password": token_of(installation, "red")}
    with (
        serve(installation.settings, installation.clock) as url,
        visit(browser, url, statuses=[403, 404], http_credentials=login) as page,
    ):
        expect(page.locator("#queue h2")).to_have_text("The jobs of team red")
        links = page.locator("a").evaluate_all("links => links.map(link => link.href)")
        assert url + "jobs/red-blocked" in links
        for address in (*links, url + "jobs/red-old", url + "jobs/hog", url + "queue?q=hog"):
            assert address.startswith(url)
            page.goto(address)
            assert MARK not in page.content(), address
        assert page.goto(f"{url}jobs/{MARK}hog").status == 404
        assert page.goto(url + "metrics").status == 403
        expect(page.locator("main")).to_contain_text("A team's token does not open this address")
