import ast
import re
from itertools import pairwise
from typing import get_args

import pytest
import yaml

from gpuplan import load_problem
from gpuplan.config.documents import Schema
from gpuplan.config.problem_file import ProblemFile
from gpuplan.config.settings import Settings
from tests.docs.pages import PAGES, ROOT, blocks, spans, table, tokens

SOURCE = ROOT / "src/gpuplan"
NODES = [{"name": "node", "count": 8, "gpus": 8}]
SERVICE = {"name": "chat", "max_gpus": 8, "swap_cap": 2}
OTHER_PROGRAMS_KEYS = {"deployments", "scrape_configs", "rule_files", "apiVersion"}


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
    assert set(ROOT.resolve().glob("docs/*.md")) - {target for target, _ in links("README.md")} == set()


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


def keys_of(kind):
    if isinstance(kind, type) and issubclass(kind, Schema):
        for name, field in kind.model_fields.items():
            yield name
            yield from keys_of(field.annotation)
    for part in get_args(kind):
        yield from keys_of(part)


@pytest.mark.parametrize(
    ("model", "pages"),
    [
        (ProblemFile, ["model"]),
        (Settings, ["configuration", "slurm", "kubernetes", "prometheus", "monitoring", "report"]),
    ],
)
def test_every_key_is_documented(model, pages):
    quoted = [code.content for page in pages for code in spans(tokens(f"docs/{page}.md"), "code_inline")]
    assert set(keys_of(model)) - set(re.findall(r"\w+", " ".join(quoted))) == set()


def defined_in(*packages):
    """Each module, function and class, under every dotted name by which a page may call it."""
    names = set()
    for path in (path for package in packages for path in (SOURCE / package).rglob("*.py")):
        scopes = [(path.relative_to(SOURCE).with_suffix("").parts, ast.parse(path.read_bytes()))]
        for parts, scope in scopes:
            names |= {".".join(parts[start:]) for start in range(len(parts))} | {f"{parts[1]}.{parts[-1]}"}
            inner = (node for node in scope.body if isinstance(node, ast.FunctionDef | ast.ClassDef))
            scopes += [((*parts, node.name), node) for node in inner]
    return names


def test_the_model_names_functions_that_exist():
    in_model, in_optimizer = defined_in("model"), defined_in("optimizer")
    for _, checker, fast, milp in table("docs/model.md", "Rule", "Checker", "Fast", "MILP"):
        assert checker
        assert set(checker) <= in_model
        assert {*fast, *milp} <= in_optimizer
    for *_, functions in table("docs/model.md", "Rule", "Effect", "Function"):
        assert functions
        assert set(functions) <= in_model
