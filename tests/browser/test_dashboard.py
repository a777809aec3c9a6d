import math
from dataclasses import replace

import httpx
import pytest
from playwright.sync_api import expect

from gpuplan.controller.status.dashboard import store_accuracy, store_experiment
from gpuplan.controller.supervision.supervisor import banner
from gpuplan.controller.writer import commit
from gpuplan.installation import open_installation
from gpuplan.model.cluster import Maintenance, Node
from gpuplan.model.jobs import Attempt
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
from tests.browser.pages import RED, figures, tile, titles
from tests.browser.server import serve
from tests.installations import Clock, small_cluster
from tests.web.builders import NOW, Scene, cycle_on, job

TOKEN = "a-token-for-this-test"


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


def test_the_overview_leads_with_what_services_lend_and_what_runs(browser, installation, url):
    # Beside chat's peak of 8, jobs would have 16 of the 24 GPUs. They hold 20, and chat grows into the rest.
    sizes = {"node-0": 4, "node-1": 8, "node-2": 8}
    running = [Attempt(job(f"on/{node}", n), NOW - 60, {node: n}) for node, n in sizes.items()]
    cycle_on(installation, running=running, waiting=[job("next")], holdings={"chat": {"node-0": 2}})
    with visit(browser, url) as page:
        shown = figures(page, "#services")
        assert [shown[name].split()[0] for name in ("GPUs held", "Lent to jobs", "Peak")] == ["4", "4", "8"]
        assert shown["Lent to jobs"] == "4 of 4 freed"
        assert "3 jobs on 20 of 24 GPUs" in page.inner_text("#running .heading")
        expect(page.locator("#running tbody a")).to_have_text([attempt.job.id for attempt in running])
        for part in ("#services", "#running"):
            expect(page.locator(part)).to_be_in_viewport(ratio=1)
        cycle_on(installation, waiting=[job("new")], holdings={"chat": {"node-0": 2}})
        page.reload()
        assert figures(page, "#services")["Lent to jobs"] == "0 of 6 freed"


def test_what_has_never_run_is_red(browser, installation, url):
    with visit(browser, url) as page:
        for name in ("Planner", "Last replan"):
            expect(tile(page, name).locator("b")).to_have_css("color", RED)
        cycle_on(installation)
        page.reload()
        expect(tile(page, "Planner").locator("b")).not_to_have_css("color", RED)
        expect(tile(page, "Last replan").locator("b")).to_have_css("color", RED)
        expect(page.locator("#unwell")).to_contain_text("Last replan")
        installation.journal.put_proposal("apply", Proposal(NOW - 60, NOW - 60, cost=1, bound=1))
        page.reload()
        expect(tile(page, "Last replan").locator("b")).not_to_have_css("color", RED)
        expect(page.locator("#unwell")).to_have_count(0)


def test_the_link_to_mlflow_asks_for_the_runs_of_this_installations_replans(browser, installation, url):
    """tests/live/test_dashboard.py follows it on a real server."""
    settings = installation.settings
    with visit(browser, url) as page:
        for stored_by, path in ((settings, "/7/runs"), (settings.model_copy(update={"name": "staging"}), "")):
            store_experiment(stored_by, "7")
            page.reload()
            address = f"http://127.0.0.1:5050/#/experiments{path}?workflowType=machine_learning"
            expect(page.get_by_role("link", name="MLflow")).to_have_attribute("href", address)
    assert f"MLflow     {address}\n" in banner(settings)
