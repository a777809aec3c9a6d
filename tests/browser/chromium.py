"""The Chromium on PATH, and a page in it that fails its test on a console error or an outside request."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def launch():
    path = shutil.which("chromium")
    assert path, "The browser tests need `chromium` on PATH. On Debian: apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@contextmanager
def visit(browser, url, statuses=(), **options):
    """A file may load only itself, and a server's page only from that server.

    `statuses` are expected. Among them, "refused" stands for a server that is gone.
    """
    own = url if url.startswith("file:") else "/".join(url.split("/")[:3]) + "/"
    expected = ["ERR_CONNECTION_" if status == "refused" else f"status of {status}" for status in statuses]
    faults = []

    def screen(route):
        if route.request.url.startswith(own):
            return route.continue_()
        faults.append(f"A request for {route.request.url}")
        return route.abort()

    def hear(message):
        if message.type == "error" and not any(words in message.text for words in expected):
            faults.append(message.text)

    with browser.new_context(**{"viewport": {"width": 1300, "height": 900}} | options) as context:
        context.set_default_timeout(120_000)  # Plotly takes seconds to load, and longer on a busy machine.
        context.route("**/*", screen)
        page = context.new_page()
        page.on("console", hear)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("dialog", lambda dialog: (faults.append(f"A dialog: {dialog.message}"), dialog.dismiss()))
        page.goto(url)
        yield page
    assert not faults, faults
