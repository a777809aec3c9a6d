from tests.browser.chromium import visit
from tests.reports.usage.test_report import MARCH, cluster, ran, report, store

NAMES = ["</script><script>alert(1)</script>", "=cmd()", '<a href="#x">x</a>']


def test_names_stay_text_in_the_tables_and_the_charts(browser, tmp_path):
    store(cluster(tmp_path), *(ran(name, MARCH, 2, outcome="failed", team=name) for name in NAMES))
    report(cluster(tmp_path))

    with visit(browser, (tmp_path / "out/report.html").as_uri()) as page:
        page.wait_for_selector("#chart-1 .ytick text")
        assert set(NAMES) <= set(page.locator("#cost_by_team td").all_inner_texts())
        assert set(page.locator("#chart-1 .ytick text").all_text_contents()) == {name[:30] for name in NAMES}
        assert "12 USD" in page.locator(".finding").first.inner_text()


def test_an_empty_history_says_what_to_do(browser, tmp_path):
    report(cluster(tmp_path, pools=[]), zone="UTC")

    with visit(browser, (tmp_path / "out/report.html").as_uri()) as page:
        assert "gpuplan import" in page.locator(".banner").inner_text()
        assert "unknown" in page.locator(".totals").inner_text()
