import pytest

from tests.browser.chromium import launch


@pytest.fixture(scope="module")
def browser():
    """For one module only: while Playwright runs, its event loop is in the way of other tests."""
    with launch() as browser:
        yield browser
