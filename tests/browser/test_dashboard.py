import math
import re
from dataclasses import replace

import httpx
import pytest
from playwright.sync_api import expect

from gpuplan.controller.status.dashboard import store_accuracy
from gpuplan.controller.writer import commit
from gpuplan.installation import open_installation
from gpuplan.model.cluster import Maintenance, Node
from gpuplan.model.units import DAY, HOUR, WEEK
from gpuplan.scheduler.state import Proposal
from gpuplan.simulation.synthetic.demand import synthetic_demand
from gpuplan.storage.history import History
from gpuplan.storage.state_folder import set_position
from gpuplan.training import learners
from gpuplan.training.champions import Models
from gpuplan.training.drift import Drift
from gpuplan.training.learners import BacktestScore
from tests.browser.chromium import visit
from tests.browser.server import serve
from tests.installations import Clock, small_cluster
from tests.web.builders import NOW, Scene, cycle_on, job

SCRIPT = '"><script>alert(1)</script>'
TOKEN = "a-token-for-this-test"


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("GPUPLAN_API_TOKEN", raising=False)


@pytest.fixture
def installation(tmp_path):
    with open_installation(small_cluster(tmp_path), Clock()) as installation:
        yield installation


@pytest.fixture
def url(installation):
    with serve(installation.settings, installation.clock) as url:
        yield url


def tile(page, name):
    return page.locator(".tiles div", has=page.get_by_text(name, exact=True))


def titles(page, kind):
    return page.locator(f"#plan rect.{kind} title").all_text_contents()


def test_the_overview_shows_the_plan_the_service_and_their_health(browser, installation, url):
    installation.history.add_demand(synthetic_demand(installation.settings, NOW - DAY, NOW))
    cycle_on(replace(installation, clock=Clock(NOW - HOUR / 2)), holdings={"chat": {"node-0": 2}})
    cycle_on(installation, waiting=[job("train", kind="training")], holdings={"chat": {"node-0": 2}})
    installation.journal.put_proposal("apply", Proposal(NOW - 600, NOW - 60, cost=100, bound=97.5))
    drifts = [
        Drift("demand", learners.DEMAND_FORMAT, BacktestScore(0.1, 0.9, 99), BacktestScore(0.4, 0.5, 99)),
        Drift(
            "run-time",
            learners.RUN_TIME_FORMAT,
            BacktestScore(0.5, 0.9, 99),
            BacktestScore(math.nan, math.nan, 0),
        ),
    ]
    store_accuracy(installation.journal, drifts, NOW)
    with visit(browser, url) as page:
        assert "synthetic" in page.inner_text("header")
        assert (
            page.get_by_role("link", name="MLflow").get_attribute("href").startswith("http://127.0.0.1:5050/")
        )
        told = {
            "Mode": "Apply",
            "Last replan": "10 min ago",
            "Solver gap": "2.5%",
            "Data": "Fresh",
            "Demand forecasts": "Drifted Typical miss: 40.0% of demand (trial: 10.0% of demand)",
            "Run-time forecasts": "Too early to tell",
        }
        for name, text in told.items():
            expect(tile(page, name)).to_contain_text(text)
        step, now, train = (
            page.locator(f"#plan {part}").bounding_box()
            for part in (".committed rect", ".now path", "rect.training")
        )
        assert step["x"] < now["x"] + now["width"] / 2 < step["x"] + step["width"]
        assert train["x"] == pytest.approx(step["x"], abs=5)
        lengths = {
            line: page.locator(f".timeline .{line}").evaluate("path => path.getBBox().width")
            for line in ("band", "planned", "demand")
        }
        day = lengths["planned"]
        assert lengths == pytest.approx(dict.fromkeys(lengths, day), rel=0.05)
        held = page.locator(".timeline .held").evaluate("path => path.getTotalLength()")
        assert held == pytest.approx(day / 24, rel=0.02)
        page.locator("#plan rect.training").click()
        expect(page.locator("#job .heading")).to_contain_text("Job train starting")


def test_closed_nodes_are_marked_and_a_large_cluster_is_drawn_by_pool(browser, tmp_path):
    settings = small_cluster(tmp_path, nodes=[{"name": "node", "count": 256, "gpus": 8}], services=[])
    _failed, *up, last = settings.cluster_nodes()

    class Troubled(Scene):
        def observe(self, now):
            window = Maintenance("firmware", now + HOUR, now + 3 * HOUR, ("node-1", "node-2"))
            return replace(super().observe(now), maintenance=[window])

    with open_installation(settings, Clock()) as installation:
        commit(replace(installation, cluster=Troubled([*up, Node(last.name, 8, state="drained")])), Models())
    with serve(settings, Clock()) as url, visit(browser, url) as page:
        assert "2,048 GPUs" in page.text_content("#plan .row")
        assert [title.split(",")[0] for title in titles(page, "maintenance")] == [
            "maintenance: 16 GPUs of default"
        ]
        page.get_by_role("link", name="By node").click()
        expect(page.locator("#plan .row")).to_have_count(256)
        for kind, nodes in {"failed": [0], "maintenance": [1, 2], "drained": [255]}.items():
            marked = [title.split(",")[0] for title in titles(page, kind)]
            assert marked == [f"{kind}: 8 GPUs of node-{node}" for node in nodes]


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
    with visit(browser, url + "queue?q=huge") as page:
        expect(page.locator("tbody tr")).to_have_count(100)
        page.get_by_role("link", name="Next").click()
        expect(page.locator("tbody tr")).to_have_count(3)


def test_imported_demand_is_shown_until_the_page_finds_a_plan_by_itself(browser, installation, url):
    old_export = synthetic_demand(installation.settings, NOW - 9 * WEEK, NOW - 7 * WEEK)
    History(installation.engine, "real").add_demand(old_export)
    with visit(browser, url + "queue") as page:
        assert "There is no plan yet" in page.inner_text("main")
        page.clock.install()
        page.goto(url)
        assert "gpuplan up starts planning" in page.inner_text("ol")
        assert page.locator("#imported .timeline .demand").bounding_box()["width"] > 1000
        cycle_on(installation, waiting=[job("train")])
        installation.clock.now += 3 * HOUR
        page.clock.fast_forward(15_000)
        expect(page.locator("#plan")).to_be_visible()
        expect(tile(page, "Data")).to_contain_text("Stale")
        expect(tile(page, "Planner")).to_contain_text("Silent")


def test_a_broken_database_is_explained(browser, tmp_path):
    (tmp_path / "gpuplan.db").write_text("not a database" * 100)
    with serve(small_cluster(tmp_path), Clock()) as url:
        for path in ("", "queue"):
            with visit(browser, url + path, statuses=[503]) as page:
                assert "gpuplan.db" in page.inner_text("section .alert")
                expect(tile(page, "Planner")).to_contain_text("Not started")


def test_a_browser_logs_in_with_the_token_as_its_password(browser, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUPLAN_API_TOKEN", TOKEN)
    with serve(small_cluster(tmp_path), Clock()) as url:
        with visit(browser, url, http_credentials={"username": "anyone", "password": TOKEN}) as page:
            assert "There is no plan yet" in page.inner_text("main")
            policy = page.reload().headers["content-security-policy"]
        assert policy.startswith("default-src 'none'")
        assert "unsafe" not in policy
        assert httpx.get(url, auth=("anyone", "wrong"), trust_env=False).status_code == 401
        assert httpx.get(url, headers={"Authorization": "Basic ?"}, trust_env=False).status_code == 401


def test_in_shadow_no_step_is_called_committed(browser, installation, url):
    set_position(installation.settings.state_dir, "paused")
    cycle_on(installation, waiting=[job("train")])
    with visit(browser, url) as page:
        expect(tile(page, "Mode")).to_contain_text("Paused")
        expect(page.locator("#plan .step")).to_contain_text("shadow step")
        assert "committed" not in page.inner_text("main")


def test_a_page_says_that_it_is_out_of_date_while_the_server_fails(browser, url):
    with visit(browser, url, statuses=[502]) as page:
        page.clock.install()
        page.reload()
        expect(page.get_by_role("alert")).to_be_hidden()
        page.route(url, lambda route: route.fulfill(status=502, body="Bad gateway"))
        page.clock.fast_forward(15_000)
        expect(page.get_by_role("alert")).to_contain_text("out of date")
