import re
import subprocess
from itertools import pairwise

import pytest
import yaml

from gpuplan import load_problem
from gpuplan.config.settings import Settings
from tests.docs.pages import PAGES, ROOT, blocks, spans, tokens

NODES = [{"name": "node", "count": 8, "gpus": 8}]
SERVICE = {"name": "chat", "max_gpus": 8, "swap_cap": 2}
OTHER_PROGRAMS_KEYS = {"deployments", "scrape_configs", "rule_files", "apiVersion", "config"}


def links(page):
    found = [link.attrs["href"] for link in spans(tokens(page), "link_open")]
    found += [image.attrs["src"] for image in spans(tokens(page), "image")]
    for address in found:
        if "://" not in address:
            file, _, anchor = address.partition("#")
            yield ((ROOT / page).parent / file).resolve() if file else (ROOT / page).resolve(), anchor


def anchors(page):
    headings = (text for opening, text in pairwise(tokens(page)) if opening.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.content.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    broken = [(to, at) for to, at in links(page) if not to.exists() or (at and at not in anchors(to))]
    assert broken == []


def test_the_readme_leads_to_every_page():
    unlinked = set(ROOT.resolve().glob("docs/**/*.md")) - {target for target, _ in links("README.md")}
    assert [page.name for page in unlinked] == ["index.md"]


@pytest.mark.parametrize(
    "example", [pytest.param(text, id=page) for page in PAGES for text in blocks(page, "yaml")]
)
def test_a_yaml_example_is_valid(tmp_path, example):
    given, path = yaml.load(example, yaml.BaseLoader), tmp_path / "example.yaml"
    if "metrics" in given:
        example = yaml.safe_dump({"services": [SERVICE | given]})
    path.write_text(example if "nodes" in given else example + yaml.safe_dump({"nodes": NODES}))
    if "jobs" in given:
        assert load_problem(path).jobs
    elif not OTHER_PROGRAMS_KEYS & set(given):
        assert Settings.load(path).nodes


def test_the_written_pages_stay_short():
    """Generated pages and the benchmarks' tables are for looking things up, and do not count."""
    texts = {page: (ROOT / page).read_text(encoding="utf-8") for page in PAGES}
    texts["docs/benchmarks.md"] = re.sub(r"(?m)^\|.*", "", texts["docs/benchmarks.md"])
    assert (
        sum(len(text.split()) for text in texts.values() if not text.startswith("<!-- Generated")) <= 18_000
    )


def test_the_code_names_only_pages_that_exist():
    files = subprocess.check_output(
        ["git", "ls-files", "src", "configs", "deploy", "flows"], cwd=ROOT, text=True
    )
    texts = ((ROOT / name).read_text(encoding="utf-8") for name in files.splitlines())
    named = {page for text in texts for page in re.findall(r"docs/[\w/-]+\.md", text)}
    assert named
    assert named <= set(PAGES)
