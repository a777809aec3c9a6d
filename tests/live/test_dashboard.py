"""The dashboard of `gpuplan up` in Chromium, with real Slurm, PostgreSQL and outside Prefect and MLflow."""

# ruff: noqa: F811

import re
from contextlib import contextmanager, suppress

import httpx
from playwright.sync_api import expect

from gpuplan.config.settings import Settings
from gpuplan.controller.supervision.servers import free_port
from tests.browser.chromium import visit
from tests.browser.conftest import browser, no_token  # noqa: F401
from tests.browser.pages import figures, tile
from tests.harness import PATIENCE_SECONDS, call, eventually, forked, up
from tests.live.postgres_rig import database_url, postgres  # noqa: F401
from tests.live.slurm_rig import slurm, slurm_rig  # noqa: F401
from tests.live.test_own_servers import own  # noqa: F401

PATIENCE = {"timeout": 1000 * PATIENCE_SECONDS / 4}
REPLAN = re.compile(r"^\d{4}-\d\d-\d\dT")  # Its run is named after its time.


def reload_until(page, condition):
    def shown():
        page.reload()
        return condition()

    eventually(shown)


@contextmanager
def serving(folder, port):
    """`up` prints its addresses before the dashboard listens."""

    def answers():
        with suppress(httpx.TransportError):
            return call(port, "/docs")

    with up(folder):
        eventually(answers)
        yield


@contextmanager
def fresh_browser(browser, address):
    """A new profile. Another product's page may log errors, but reaches only its own server."""
    server = "/".join(address.split("/")[:3]) + "/"
    with browser.new_context(viewport={"width": 1500, "height": 900}) as context:
        context.route(lambda url: not url.startswith(server), lambda route: route.abort())
        page = context.new_page()
        page.goto(address, **PATIENCE)
        yield page


def test_the_pages_follow_a_real_cluster(browser, slurm, postgres, database_url, own, tmp_path):
    sections = {"database": {"url": database_url}, "web": {"port": free_port()}, **own.sections}
    config = slurm.config(tmp_path, name="staging", planning={"time_limit_seconds": 1}, **sections)
    settings = Settings.load(config)
    first, second = (slurm.submit("--nodes=2", gpus="a100:8", kind="training") for _ in "12")
    url = f"http://127.0.0.1:{settings.web.port}/"
    with serving(tmp_path, settings.web.port), visit(browser, url, [404, 503]) as page:
        reload_until(page, lambda: page.locator("#running a", has_text=re.compile(r"^\d+$")).count())
        runs = page.inner_text("#running tbody a")
        [waits] = {first, second} - {runs}
        slurm.wait_for("RUNNING", runs)
        assert "synthetic" not in page.inner_text("header")
        expect(page.locator("#running tbody")).to_contain_text("On n1 and n2.")

        page.locator("#next").get_by_role("link", name=waits).click()
        expect(page.locator("#reason")).to_contain_text(f"held by job {runs}")
        shown = figures(page, "#job")
        assert (shown["User"], shown["Kind"], shown["Start"].split()[0]) == ("alice", "training", "expected")

        slurm.cancel(runs)
        slurm.wait_for("RUNNING", waits)
        page.goto(url)
        mlflow = page.get_by_role("link", name="MLflow")
        reload_until(page, lambda: "/runs?" in mlflow.get_attribute("href"))
        expect(tile(page, "Last replan")).to_have_class("good")
        with fresh_browser(browser, mlflow.get_attribute("href")) as listed:
            expect(listed.get_by_role("link", name=REPLAN).first).to_be_visible(**PATIENCE)
            expect(listed.get_by_text(settings.names.experiment("replan")).first).to_be_visible()
        expect(page.get_by_role("link", name="Prefect")).to_have_attribute("href", own.url)

        assert forked(tmp_path, "pause").returncode == 0
        slurm.submit()
        page.goto(url + "queue")
        expect(page.locator("#mode")).to_contain_text("nothing will start in the queues that it holds")
        reload_until(page, lambda: "not while paused" in page.inner_text("main"))

        # Until Slurm's accounting has been read, a job that has ended is not found.
        page.goto(f"{url}jobs/{runs}")
        reload_until(page, lambda: "cancelled" in page.inner_text("main"))
        expect(page.locator("#attempts tbody")).to_contain_text("cancelled")
        expect(page.locator("#actions tbody")).to_contain_text("start")

        page.goto(url + "queue")
        postgres.stop()
        try:
            assert page.reload().status == 503
            expect(page.locator("h2")).to_have_text("The database cannot be read")
        finally:
            postgres.start()
        expect(page.get_by_role("link", name=waits, exact=True)).to_be_visible(**PATIENCE)
